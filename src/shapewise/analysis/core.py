"""Analysis: what a model needs, as formulas in the sizes that are still free."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property

from onnx import ModelProto

from shapewise.analysis.annotate import annotate
from shapewise.analysis.conflicts import find_conflicts
from shapewise.analysis.derivation import Derivation
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown
from shapewise.analysis.requirements import enforce, readable, with_advice
from shapewise.analysis.sizes import not_found, read_input, read_sizes, sizes_from_shapes
from shapewise.cost.modules import module_of
from shapewise.dims import Dim, Size, Substitution, ge, le
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.save import save
from shapewise.graph.source import load
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.ops.tensor import Fact, Tensor
from shapewise.ops.trace import Need


def analyze(model: object) -> Analysis:
    """Analyse a path, bytes, a ModelProto or an onnx_ir.Model, which is never changed."""
    derivation = Derivation(Program(load(model)), Given())
    return Analysis(derivation, Given(), {}, derivation)


class Analysis:
    """The shapes, cost and requirements of a model. `analyze` makes one; `at` and `with_inputs` narrow it."""

    def __init__(self, derivation: Derivation, given: Given, pending: Mapping[str, Size], general: Derivation) -> None:
        self._derivation, self._program, self._trace = derivation, derivation.program, derivation.trace
        self._given = given
        self._pending = Substitution(pending)  # those of the given sizes that the walk did not have
        self._general = general  # the walk with every symbol free, which knows the sizes that would run

    def __repr__(self) -> str:
        return f"<Analysis of {self._program.source.name!r} in ({', '.join(self.symbols)})>"

    # Tensors

    @property
    def symbols(self) -> tuple[str, ...]:
        """The input dimensions that are still free."""
        return tuple(name for name in self._program.symbols if name not in self._given.sizes)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, but for those that keep a stored default."""
        return self._derivation.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._trace.graph.outputs)

    def shape(self, tensor: str) -> tuple[Size, ...] | None:
        """None where the rank is unknown, or it is no tensor."""
        dims = self._walked(tensor).dims
        return None if dims is None else tuple(map(self._sized, dims))

    def dtype(self, tensor: str) -> int:
        """The element type, as its number in `onnx.TensorProto`: 0 where it is unknown."""
        return self._walked(tensor).dtype

    def _walked(self, tensor: str) -> Fact:
        if tensor not in self._trace.facts:
            raise not_found("tensor", tensor, self._trace.facts)
        return self._trace.facts[tensor]

    def _fact(self, tensor: str) -> Fact:
        return self._sized_fact(self._walked(tensor))

    def _sized_fact(self, fact: Fact) -> Fact:
        return fact.map(self._sized) if self._pending.sizes else fact

    def _sized(self, size: Size) -> Size:
        try:
            return self._pending(size)
        except ZeroDivisionError:
            raise ShapeError(f"{size} divides by zero at these sizes") from None

    # Cost

    def _figure(self, figure: Size) -> Size:
        return self._sized(self._derivation.tidied(figure)) if isinstance(figure, Dim) else figure

    @property
    def macs(self) -> Size:
        """Multiply-accumulates in contractions, without bias."""
        return self._figure(self._derivation.work.total.macs)

    @property
    def flops(self) -> Size:
        """All arithmetic."""
        return self._figure(self._derivation.work.total.flops)

    @property
    def traffic(self) -> Size:
        """Bytes read and written in one run."""
        return self._figure(self._derivation.work.total.traffic)

    @property
    def parameters(self) -> Size:
        return self._sized(self._derivation.weights.total.parameters)

    @property
    def weight_bytes(self) -> Size:
        return self._sized(self._derivation.weights.total.nbytes)

    @property
    def load_macs(self) -> Size:
        """The part of `macs` that depends on no input, which a runtime does once."""
        return self._figure(self._derivation.work.total.load_macs)

    @property
    def load_flops(self) -> Size:
        """The part of `flops` that depends on no input."""
        return self._figure(self._derivation.work.total.load_flops)

    @property
    def load_bytes(self) -> Size:
        """The bytes that load-time work makes and keeps, beside the weights."""
        return self._sized(self._derivation.weights.load_bytes)

    @cached_property
    def nodes(self) -> tuple[NodeInfo, ...]:
        """The main graph's nodes, in running order."""
        work, weights = self._derivation.work, self._derivation.weights
        return tuple(
            NodeInfo(
                node.name,
                node.op_type,
                node.signature.domain,
                module_of(node),
                tuple(node.inputs),
                tuple(node.outputs),
                self._figure(done.macs),
                self._figure(done.flops),
                self._figure(done.traffic),
                self._sized(stored.parameters),
                self._sized(stored.nbytes),
                work.fixed.issuperset(node.outputs),
            )
            for node, done, stored in zip(self._trace.graph.nodes, work.by_node, weights.by_node)
        )

    # Findings

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return readable(self._trace.findings.needs, self._pending)

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(
            Unknown(str(size), node.name, None if bound is None else self._sized(bound))
            for size, node, bound in self._trace.findings.unknowns
            if str(size) not in self._given.sizes
        )

    @property
    def gaps(self) -> tuple[Gap, ...]:
        gaps = (Gap(node.name, node.op_type, reason) for node, reason in self._trace.findings.gaps)
        return tuple(dict.fromkeys(gaps))

    @property
    def assumptions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._trace.findings.assumptions))

    @cached_property
    def conflicts(self) -> tuple[Conflict, ...]:
        symbols = {**self._program.symbols, **self._given.sizes}
        found = find_conflicts(self._program.source.proto.graph, self._trace, symbols, self._sized)
        return tuple(dict.fromkeys(found))

    # Narrowing

    def at(self, sizes: Mapping[str, object] | None = None, /, **named: object) -> Analysis:
        """The analysis at these sizes, each a whole number or a formula in the other symbols.

        Raises ShapeError where the model cannot run at them.
        """
        if not isinstance(sizes, Mapping | None):
            raise UsageError(f"sizes come as keywords or as a mapping, not as {type(sizes).__name__}")
        return self._narrowed(read_sizes({**(sizes or {}), **named}, self._free), {})

    def with_inputs(self, inputs: Mapping[str, object]) -> Analysis:
        """The analysis for these inputs: a tuple is a shape, and an array gives its value too."""
        if not isinstance(inputs, Mapping):
            raise UsageError(f"inputs come as a mapping from names, not as {type(inputs).__name__}")
        pairs = {}
        for name, value in inputs.items():
            if name not in self._program.graph.inputs:
                raise not_found("input", name, self.inputs)
            known = self._fact(name)
            if name not in self.inputs:  # a stored default gives way to any shape
                known = Tensor(known.dtype, None)
            pairs[name] = known, read_input(name, value, known, self._free)
        sizes = sizes_from_shapes(pairs, self._free)
        beyond_shapes = {
            name: given
            for name, (known, given) in pairs.items()
            if known.dims is None or given.key() != Tensor(given.dtype, given.dims).key()
        }
        return self._narrowed(sizes, beyond_shapes)

    @property
    def _free(self) -> dict[str, Dim]:
        unknowns = {str(unknown.symbol): unknown.symbol for unknown in self._trace.findings.unknowns}
        return {
            name: size for name, size in (self._program.symbols | unknowns).items() if name not in self._given.sizes
        }

    def _narrowed(self, sizes: Mapping[str, Size], inputs: Mapping[str, Fact]) -> Analysis:
        def joined(earlier: Mapping[str, Size]) -> dict[str, Size]:
            return {**{name: change(size) for name, size in earlier.items()}, **sizes}

        change = Substitution(sizes)
        given = Given(joined(self._given.sizes), {**self._given.inputs, **inputs})
        derivation, pending = self._derivation, joined(self._pending.sizes)
        of_inputs = [size for name, size in sizes.items() if name in self._program.symbols]
        try:
            # Formulas hold for sizes of at least 1, and a tie may let them simplify further.
            if inputs or any(
                isinstance(size, Dim) or size == 0 or self._trace.findings.provisional for size in of_inputs
            ):
                derivation = Derivation(self._program, given)
                pending = {name: size for name, size in given.sizes.items() if name not in self._program.symbols}
            narrowed = Analysis(derivation, given, pending, self._general if given.sizes else derivation)
            enforce([*narrowed._bounds_on_given(), *derivation.trace.findings.needs], narrowed._pending)
        except ShapeError as error:
            raise with_advice(error, self._general.trace.findings.needs, given.sizes) from None
        return narrowed

    def _bounds_on_given(self) -> list[Need]:
        """What the sizes given for unknowns must meet."""
        needs = []
        for size, node, bound in self._trace.findings.unknowns:
            if str(size) in self._given.sizes:
                inputs = [self._trace.facts.get(name) for name in node.inputs]
                needs.append(Need((ge(size, 0),), node, inputs))
                needs += [] if bound is None else [Need((le(size, bound),), node, inputs)]
        return needs

    # Output

    def annotated(self) -> ModelProto:
        """A copy of the model, weights included, with the type and shape of every tensor filled in."""
        return self._program.source.with_weights(self._annotated())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the annotated model, streaming its weights instead of loading them."""
        save(self._annotated(), self._program.source, path)

    def _annotated(self) -> ModelProto:
        copy = ModelProto()
        copy.CopyFrom(self._program.source.proto)
        self._annotate_in_place(copy)
        return copy

    def _annotate_in_place(self, model: ModelProto) -> None:
        annotate(model.graph, self._trace, self._program.inputs, self._sized_fact)

"""Analysis: what a model needs, as formulas in the sizes that are still free."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import repeat
from numbers import Integral

from onnx import GraphProto, ModelProto

from shapewise.analysis.annotate import annotate
from shapewise.analysis.conflicts import find_conflicts
from shapewise.analysis.derivation import Derivation, WhatIf, first_derivation
from shapewise.analysis.fitting import largest_size, read_bytes, require_settled
from shapewise.analysis.loading import load_any
from shapewise.analysis.metadata import write_metadata
from shapewise.analysis.narrowing import Narrowing
from shapewise.analysis.nodes import main_nodes, with_bodies_opened
from shapewise.analysis.notebook import html_table
from shapewise.analysis.records import Conflict, Gap, NodeInfo, Requirement, Unknown
from shapewise.analysis.requirements import clause_at, readable
from shapewise.analysis.sizes import new_symbols, not_found, read_float_type, read_input, read_sizes, sizes_from_shapes
from shapewise.dims import Dim, Size, at_least, le
from shapewise.dims.ranges import has_extremes
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.save import save
from shapewise.graph.source import Source
from shapewise.graph.text import TEXT_SUFFIXES
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.memory.caches import cache_pairs, one_to_one, pairs_by_pattern
from shapewise.memory.plan import Plan, make_plan
from shapewise.ops.tensor import Fact, Tensor


def analyze(model: object) -> Analysis:
    """Analyse a path, bytes, a ModelProto, an onnx_ir.Model or a torch ExportedProgram, which is never changed."""
    return analysis_of(load_any(model))


def analysis_of(source: Source, unknown_names: Mapping[str, str] | None = None) -> Analysis:
    return Analysis(Narrowing.of(first_derivation(Program(source, unknown_names))))


class Analysis:
    """The shapes, cost and requirements of a model. `analyze` makes one; `at` and `with_inputs` narrow it."""

    def __init__(self, narrowing: Narrowing) -> None:
        self._narrowing = narrowing
        self._derivation, self._given, self._pending, self._general = narrowing
        self._program, self._trace = self._derivation.program, self._derivation.trace

    def __repr__(self) -> str:
        return f"<Analysis of {self._program.source.name!r} in ({', '.join(self.symbols)})>"

    def _repr_html_(self) -> str:
        return html_table(self)

    # Tensors

    @property
    def symbols(self) -> tuple[str, ...]:
        """The input dimensions that are still free."""
        return tuple(name for name in self._narrowing.symbols if name not in self._given.sizes)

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
        return None if dims is None else tuple(map(self._figure, dims))

    def dtype(self, tensor: str) -> int:
        """The element type, as its number in `onnx.TensorProto`: 0 where it is unknown."""
        return self._walked(tensor).dtype

    def _walked(self, tensor: str) -> Fact:
        if not isinstance(tensor, str) or tensor not in self._trace.facts:
            raise not_found("tensor", tensor, self._trace.facts)
        return self._trace.facts[tensor]

    def _fact(self, tensor: str) -> Fact:
        return self._sized_fact(self._walked(tensor))

    def _sized_fact(self, fact: Fact) -> Fact:
        return fact.map(self._figure) if self._pending.sizes or any(map(has_extremes, fact.dims or ())) else fact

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
        return main_nodes(self._derivation, self._figure, self._derivation.profile.by_node())

    @cached_property
    def _nodes_without_memory(self) -> tuple[NodeInfo, ...]:
        """For adding up cost: live bytes are slow to write out."""
        return main_nodes(self._derivation, self._figure, repeat(0))

    @cached_property
    def _innermost_nodes(self) -> tuple[NodeInfo, ...]:
        return tuple(with_bodies_opened(self._derivation.work, self._nodes_without_memory, self._figure))

    # Memory

    @property
    def peak_memory(self) -> Size:
        """The most activation bytes that are live at once, the inputs and outputs included."""
        return self._derivation.profile.peak_at(self._figure)

    def plan(self, alignment: int = 64) -> Plan:
        """An offset for each activation in one arena. Every size must have been given."""
        if not isinstance(alignment, Integral) or alignment < 1:
            raise UsageError(f"the alignment must be a whole number of at least 1, not {alignment!r}")

        @cache
        def sized(size: Size) -> int:
            require_settled(size := self._sized(size), "a plan")
            return int(size)

        return make_plan(self._derivation.lifetimes, sized(self.peak_memory), sized, int(alignment))

    def largest(self, symbol: str, memory: int | str) -> int | None:
        """The largest size of a symbol at which the model runs, and its weights plus its peak fit in `memory`.

        None where there is no limit. Raises ShapeError where nothing fits.
        """
        limit = read_bytes(memory)
        if not isinstance(symbol, str):
            raise UsageError(f"a symbol comes as its name, not as {type(symbol).__name__}")
        if symbol in self._given.sizes or symbol in self._pending.sizes:
            raise UsageError(f"{symbol} has been given a size: leave it free to find its largest")
        if symbol not in self._free:
            raise not_found("free symbol", symbol, self._free)
        needed = self.weight_bytes + self.peak_memory
        require_settled(needed, f"the largest {symbol}", but_for=symbol)

        def fits(size: int) -> bool:
            try:
                sized = self.at({symbol: size})
            except ShapeError:
                return False
            return at_least(limit, sized.weight_bytes + sized.peak_memory) is True

        needs = self._trace.findings.needs
        clauses = [clause_at(need.clause, self._pending) for need in needs if need.branch is None]
        clauses += [
            (le(self._free[symbol], each.bound),)
            for each in self.unknowns
            if each.name == symbol and each.bound is not None
        ]
        size = largest_size(symbol, needed, limit, clauses, fits)
        # An empty cache is an answer, but an empty batch is not.
        if size == -1 or (size == 0 and self.at({symbol: 0}).flops == self.at({symbol: 0}).load_flops):
            raise ShapeError(f"no {symbol} fits in {limit:,} bytes, of which the weights take {self.weight_bytes:,}")
        return size

    def with_dtype(self, dtype: object) -> Analysis:
        """The analysis with float weights and activations sized as this type. Shapes and `dtype` stay as they are."""
        return self._supposing(replace(self._derivation.what_if, float_type=read_float_type(dtype)))

    def with_shared_cache(self, pairs: Mapping[str, str] | None = None) -> Analysis:
        """The analysis with each cache output in its input's buffer.

        `pairs` maps inputs to outputs, by name or by pattern: `{"past.*": "present.*"}`. Without it, they are found.
        """
        is_named = isinstance(pairs, Mapping) and all(isinstance(name, str) for name in (*pairs, *pairs.values()))
        if not (pairs is None or is_named):
            raise UsageError("pairs come as a mapping, such as {'past.*': 'present.*'}")
        trace = self._general.trace  # a cache is told by its growth, which given sizes hide
        found = cache_pairs(trace, self.inputs) if pairs is None else pairs_by_pattern(trace, self.inputs, pairs)
        if not found:
            raise UsageError("found no cache: name its inputs and outputs, as in 'past.*=present.*'")
        what_if = self._derivation.what_if
        return self._supposing(replace(what_if, shared=one_to_one([*what_if.shared.items(), *found.items()])))

    def _supposing(self, what_if: WhatIf) -> Analysis:
        derivation = Derivation(self._program, self._given, what_if, self._trace)
        return Analysis(self._narrowing._replace(derivation=derivation))

    # Findings

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return readable(self._narrowing.needs, self._pending)

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(
            Unknown(str(size), node.name, None if bound is None else self._sized(bound))
            for size, node, bound in self._trace.findings.unknowns
            if str(size) not in self._pending.sizes
        )

    @property
    def gaps(self) -> tuple[Gap, ...]:
        gaps = (Gap(node.name, node.op_type, reason) for node, reason in self._trace.findings.gaps)
        return tuple(dict.fromkeys(gaps))

    @property
    def assumptions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._narrowing.assumptions))

    @cached_property
    def conflicts(self) -> tuple[Conflict, ...]:
        symbols = {**self._narrowing.symbols, **self._given.sizes}
        found = find_conflicts(self._program.source.proto.graph, self._trace, symbols, self._sized)
        return tuple(dict.fromkeys(found))

    # Narrowing

    def at(self, sizes: Mapping[str, object] | None = None, /, **named: object) -> Analysis:
        """The analysis at these sizes, each a whole number or a formula in the other symbols.

        Raises ShapeError where the model cannot run at them.
        """
        if not isinstance(sizes, Mapping | None):
            raise UsageError(f"sizes come as keywords or as a mapping, not as {type(sizes).__name__}")
        return Analysis(self._narrowing.further(read_sizes({**(sizes or {}), **named}, self._free), {}, {}))

    def with_inputs(self, inputs: Mapping[str, object]) -> Analysis:
        """The analysis for these inputs: a tuple is a shape, and an array gives its value too."""
        if not isinstance(inputs, Mapping):
            raise UsageError(f"inputs come as a mapping from names, not as {type(inputs).__name__}")
        try:
            return self._with_inputs(inputs)
        except ShapeError:
            if not self._program.name_assumptions:
                raise
        return self._without_formula_names()._with_inputs(inputs)

    def _without_formula_names(self) -> Analysis:
        """The analysis in which an axis whose name reads as a formula has a symbol of its own."""
        general = Derivation(self._program.without_formula_names(), Given(), self._derivation.what_if)
        given = self._given
        return Analysis(Narrowing.of(general).further(given.sizes, given.inputs, given.symbols))

    def _with_inputs(self, inputs: Mapping[str, object]) -> Analysis:
        declared = {}
        for name in inputs:
            if name not in self._program.graph.inputs:
                raise not_found("input", name, self.inputs)
            known = self._fact(name)
            # A stored default gives way to any shape.
            declared[name] = known if name in self.inputs else Tensor(known.dtype, None)
        rankless = (inputs[name] for name, known in declared.items() if known.dims is None)
        added = new_symbols(rankless, {*self._free, *self._given.sizes, *self._pending.sizes})
        free = self._free | added
        pairs = {name: (known, read_input(name, inputs[name], known, free)) for name, known in declared.items()}
        sizes = sizes_from_shapes(pairs, free)
        beyond_shapes = {
            name: given
            for name, (known, given) in pairs.items()
            if known.dims is None or given.key() != Tensor(given.dtype, given.dims).key()
        }
        return Analysis(self._narrowing.further(sizes, beyond_shapes, added))

    @property
    def _free(self) -> dict[str, Dim]:
        unknowns = {str(unknown.symbol): unknown.symbol for unknown in self._trace.findings.unknowns}
        settled = {*self._given.sizes, *self._pending.sizes}
        return {name: size for name, size in (self._narrowing.symbols | unknowns).items() if name not in settled}

    # Output

    def annotated(self, *, tags: bool = False, reuse: bool = False, cost: bool = False) -> ModelProto:
        """A copy of the model, weights included, with the type and shape of every tensor filled in.

        The flags add metadata: tags for nodes and values, in-place reuse and releases, and each node's cost.
        """
        return self._program.source.with_weights(self._annotated(tags, reuse, cost))

    def save(
        self, path: str | os.PathLike[str], *, tags: bool = False, reuse: bool = False, cost: bool = False
    ) -> None:
        """Write the annotated model, streaming its weights instead of loading them."""
        if (tags or reuse or cost) and os.fsdecode(path).lower().endswith(TEXT_SUFFIXES):
            raise UsageError("ONNX text drops the metadata for tags, reuse and cost: name a .onnx file")
        save(self._annotated(tags, reuse, cost), self._program.source, path)

    def _annotated(self, tags: bool, reuse: bool, cost: bool) -> ModelProto:
        self._program.source.require_onnx("annotating")
        copy = ModelProto()
        copy.CopyFrom(self._program.source.proto)
        self._annotate_in_place(copy.graph)
        if tags or reuse or cost:
            write_metadata(copy.graph, self._derivation, self._figure, tags=tags, reuse=reuse, cost=cost)
        return copy

    def _annotate_in_place(self, graph: GraphProto) -> None:
        annotate(graph, self._trace, self._program.inputs, self._sized_fact)

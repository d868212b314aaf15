"""Op: a rule's handle on its node, through which it states requirements, costs and its index map."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from onnx import AttributeProto, SparseTensorProto, TensorProto

from shapewise.dims import Dim, Relation, Size, eq, le, maximum, minimum
from shapewise.graph.records import Graph, Node
from shapewise.io.formulas import Formulas
from shapewise.opkit import stated_maps
from shapewise.opkit.indexing import Link, Slide, Spread, Window
from shapewise.opkit.registry import MapKind
from shapewise.opkit.tensor import MAX_SIZE, Fact, Shape, Tensor, Undetermined
from shapewise.opkit.trace import Append, Body, Clause, Constraint, Factors, Findings, Step, Trace


class CannotRun(Exception):
    """Raised where a node fails at every size. The walk adds the node's name and input shapes."""


class Context(Protocol):
    """The walk, as far as rules use it."""

    findings: Findings
    formulas: Formulas

    def decide(self, relation: Relation) -> bool | None: ...
    def require(self, constraint: Constraint) -> None: ...
    def assume(self, assumption: str) -> None: ...
    def simplest(self, size: Size) -> Size: ...
    def broadcast(self, left: Size, right: Size, node: Node, step: Step) -> Size: ...
    def unknown(self, node: Node, tag: int, low: int, high: Size | None, same_as: Hashable = None) -> Dim: ...
    def origin(self, node: Node, input_index: int, element: int | None) -> Hashable: ...
    def withdraw(self, unknowns: Collection[Size]) -> None: ...
    def formula(self, text: str) -> Size: ...
    def define(self, name: str, size: Size) -> None: ...
    def resolved(self, size: Size) -> Size: ...
    def uncosted(self, node: Node, step: Step, reason: str) -> None: ...
    def nodes_walked(self) -> int: ...
    def counter(self, node: Node, high: Size | None) -> Dim: ...
    def size_in(self, node: Node, input_index: int, element: int) -> Dim: ...
    def stored(self, proto: TensorProto | SparseTensorProto) -> Tensor: ...
    def run(self, node: Node, graph: Graph, inputs: Sequence[Fact], assuming: Sequence[Relation]) -> Trace: ...
    def include(self, body: Body, step: Step, unless: Clause, branch: str | None) -> None: ...


class Op:
    __slots__ = ("_context", "_node", "_step", "_unknowns", "opset")

    def __init__(self, context: Context, node: Node, step: Step, opset: int) -> None:
        self._context, self._node, self._step, self._unknowns = context, node, step, 0
        self.opset = opset

    # The node

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def op_type(self) -> str:
        return self._node.signature.op_type

    @property
    def inputs(self) -> Sequence[Any]:
        return self._step.inputs

    @property
    def output_count(self) -> int:
        return len(self._node.outputs)

    def wants(self, output: int) -> bool:
        """Whether the node names this optional output."""
        return output < self.output_count and self._node.signature.wanted[output]

    def attribute(self, name: str, default: Any = None) -> Any:
        """Text comes as str, a list as a tuple, a tensor as a Tensor, and a subgraph ready for `run`."""
        proto = self._node.signature.attributes.get(name)
        if proto is None:
            return default
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints[:])
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats[:])
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case AttributeProto.TENSOR:
                return self._context.stored(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._context.stored(proto.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._node.signature.bodies[name]
            case AttributeProto.TYPE_PROTO:
                return proto.tp
        raise Undetermined(f"attribute {name!r} has a type that rules cannot read")

    def formula(self, text: str) -> Size:
        """The size that a formula in an attribute stands for, in the input symbols and what `define` has named."""
        return self._context.formula(text)

    def define(self, name: str, size: Size) -> None:
        """Name a size for the formulas of this node and of those after it."""
        self._context.define(name, size)

    @property
    def formulas(self) -> Formulas:
        """For a node of a torch program: the objects that its attributes stand for."""
        return self._context.formulas

    def resolved(self, size: Size) -> Size:
        """A size from `formulas`, with what the input symbols and the names from `define` stand for in this walk."""
        return self._context.resolved(size)

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        if not -rank <= axis < rank:
            raise CannotRun(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in axes]

    def shape_of(self, tensor: Tensor, rank: int) -> Shape:
        """The shape of an input that must have this rank."""
        if tensor.rank != rank:
            raise CannotRun(f"it needs an input of rank {rank}, not {tensor.rank}")
        return tensor.shape

    # Questions, answered with what earlier nodes required

    def decide(self, relation: Relation) -> bool | None:
        return self._context.decide(relation)

    def simplest(self, size: Size) -> Size:
        """The shortest way to write a size."""
        return self._context.simplest(size)

    def maximum(self, left: Size, right: Size) -> Size:
        return left if self.decide(le(right, left)) else right if self.decide(le(left, right)) else maximum(left, right)

    def minimum(self, left: Size, right: Size) -> Size:
        if MAX_SIZE in (left, right):  # how a model says "no limit"
            return left if right == MAX_SIZE else right
        return left if self.decide(le(left, right)) else right if self.decide(le(right, left)) else minimum(left, right)

    # Requirements

    def require(self, *alternatives: Relation) -> None:
        """The node runs only where at least one of these holds."""
        if len(alternatives) == 1 and alternatives[0].decide():  # most are plain checks of attributes
            return
        self._context.require(Constraint(alternatives, self._node, self._step.inputs))

    def require_equal(self, first: Size, *others: Size) -> Size:
        """Require sizes to be equal, and give the simplest way to write them."""
        if others.count(first) == len(others):
            return first
        for other in others:
            self.require(eq(first, other))
        return self.simplest(first)

    def require_at_least(self, size: Size, least: Size) -> None:
        self.require(le(least, size))

    def require_same_shape(self, first: Sequence[Size], *others: Sequence[Size]) -> Shape:
        if any(len(other) != len(first) for other in others):
            raise CannotRun("its inputs' ranks do not match")
        return tuple(map(self.require_equal, first, *others))

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        longest = max(shapes, key=len)
        result = list(longest)
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if size == 1 or size == result[axis]:
                    continue
                known = result[axis]
                result[axis] = size if known == 1 else self._context.broadcast(known, size, self._node, self._step)
        return tuple(result)

    def require_broadcastable(self, shape: Sequence[Size], onto: Sequence[Size]) -> None:
        """Broadcasting in one direction: `onto` does not grow."""
        if len(shape) > len(onto):
            raise CannotRun(f"rank {len(shape)} does not broadcast to rank {len(onto)}")
        for size, target in zip(reversed(shape), reversed(onto)):
            if size != 1 and size != target:
                self.require(eq(size, target), eq(size, 1))

    # What the input shapes do not settle

    def unknown(self, high: Size | None = None, low: int = 0, *, same_as: Hashable = None) -> Size:
        """A new symbol for a size that depends on the data.

        `same_as` names all that settles the size, so that nodes which name the same share one symbol.
        """
        if high is not None and self.decide(le(high, low)):
            return high
        self._unknowns += 1
        return self._context.unknown(self._node, self._unknowns - 1, low, high, same_as)

    def approximately(self, formula: Size, *, same_as: Hashable = None) -> Size:
        """A new symbol for a size that float rounding may put 1 away from this. Concrete sizes settle it."""
        low = 1 if self.decide(le(2, formula)) else 0
        size, unknowns = self.unknown(formula + 1, low, same_as=same_as), self._context.findings.unknowns
        if unknowns and unknowns[-1].symbol == size:
            self._context.findings.approximations[str(size)] = formula
        return size

    def origin(self, input_index: int, element: int | None = None) -> Hashable:
        """A key for `same_as`: equal keys mean equal elements or, without `element`, equal counts of non-zeros."""
        return self._context.origin(self._node, input_index, element)

    def withdraw(self, unknowns: Collection[Size]) -> None:
        """Take back unknowns that the result does not need after all."""
        self._context.withdraw(unknowns)

    def size_from(self, input_index: int, element: int = 0) -> Size:
        """One element of an input that holds sizes.

        Where it depends on the data, this is a symbol for max(0, element): the same wherever it is used.
        """
        size: Size | None = self.inputs[input_index].elements[element]
        return self._context.size_in(self._node, input_index, element) if size is None else size

    def gap(self, reason: str) -> None:
        """Say why an output is left without a shape, where the rule can go on with the rest."""
        self._context.findings.gaps.append((self._node, reason))

    def assume(self, assumption: str) -> None:
        self._context.assume(assumption)

    def provisional(self, *, states_every_need: bool = False) -> None:
        """Say that concrete sizes could give a better answer, so that `at` runs the rules again."""
        self._context.findings.provisional = True
        self._context.findings.may_hide_faults |= not states_every_need

    # Cost. Each call adds the product of its factors, in which a tensor stands for its element count.

    def macs(self, *factors: Size | Tensor) -> None:
        """Multiply-accumulates of a contraction, which also count as two flops each."""
        self._step.contractions += (factors,)

    def flops(self, *factors: Size | Tensor) -> None:
        """Any other arithmetic."""
        self._step.arithmetic += (factors,)

    def cost_is_unknown_unless_stated(self) -> None:
        """For a user's rule, where saying nothing does not mean that the node is free."""
        self._step.costed &= bool(self._step.contractions or self._step.arithmetic)

    def reads(self, input_index: int, *factors: Size | Tensor) -> None:
        """Only so many of this input's elements are read."""
        self._step.reads = {**(self._step.reads or {}), input_index: factors}

    def writes(self, output: int, *factors: Size | Tensor) -> None:
        """Only so many of this output's elements are written."""
        self._step.writes = {**(self._step.writes or {}), output: factors}

    def appends(self, output: int, input_index: int, *, read: Factors, written: Factors) -> None:
        """This output is that input with more in it. Where they share a buffer, only so many elements move."""
        self._step.appends += (Append(output, input_index, read, written),)

    def holds_scores(self, scores: Tensor) -> None:
        """The attention scores that onnxruntime's CPU kernel allocates, which can outweigh all its inputs."""
        self._step.scores = scores

    def packed(self, input_index: int, count: Size) -> None:
        """This input holds so many parameters, whatever its shape says."""
        self._step.packed = {**(self._step.packed or {}), input_index: count}

    def uncosted(self, reason: str) -> None:
        """The rule knows the shapes but not the cost, which makes the node a gap."""
        self._context.uncosted(self._node, self._step, reason)

    def buffers(self, *, view: bool = False, mutates: bool = False, inplace: bool | Collection[int] = False) -> None:
        """This node's buffer behaviour, in place of its operator's, where that depends on the attributes."""
        if operator := self._step.operator:
            self._step.operator = replace(operator, view=view, mutates=mutates, inplace=inplace)

    # The index map. Inputs and outputs go by their places, and a negative axis counts from the end.
    # An axis of an input that no statement names is read whole.

    def link(
        self,
        axis: int | Mapping[int, int],
        inputs: Mapping[int, int],
        *,
        broadcasts: bool = False,
        stated: tuple[int, int] | None = None,
        shifted: tuple[int, int] | None = None,
    ) -> None:
        """Run on a tile of each of these inputs, along its axis, the node gives that tile of `axis` of every output.

        `axis` is a mapping where the outputs have it in different places. `Link` explains the options.
        """
        self.maps(stated_maps.link, axis, inputs, broadcasts, stated, shifted)

    def link_all_but(self, *axes: int, inputs: Collection[int] | None = (0,), broadcasts: bool = True) -> None:
        """A link for every other axis. The inputs (None: all) line up with the output from the last axis."""
        self.maps(stated_maps.all_but, axes, inputs, broadcasts)

    def slide(
        self,
        axis: int,
        kernel: Size,
        *,
        stride: int = 1,
        dilation: int = 1,
        pads: tuple[Size, Size] = (0, 0),
        input: int = 0,
    ) -> None:
        """Position `i` of every output reads a window of the input's same axis, from `i * stride - pads[0]` on."""
        self.maps(stated_maps.slide, axis, Window(kernel, stride, dilation, *pads, same=False), input)

    def maps(self, statement: Callable[..., Iterable[Link | Slide | Spread]], *arguments: Any) -> None:
        """Add a lazy statement: `statement(operands, *arguments)` is called only if the map is asked for."""
        if self._step.statements is not None:
            self._step.statements += ((statement, arguments),)

    def map_is_undetermined(self) -> None:
        """The rule knows the shapes, but the map depends on values that it does not know."""
        self._step.statements = None

    def opaque(self) -> None:
        """This node has no index map, although its operator has."""
        if operator := self._step.operator:
            self._step.operator = replace(operator, index_map=None)

    def check_map(self, kind: MapKind | None, outputs: Sequence[Fact]) -> None:
        """For a user's rule: raises MalformedMap for a mistake, and makes the node opaque if nothing was stated."""
        step = self._step
        if kind and step.statements:
            raise stated_maps.MalformedMap(f'it is both "{kind}" and stated in the body')
        if not kind and not step.statements:
            self.opaque()
            return
        operands = stated_maps.Operands.of(step.inputs, outputs, step.wanted, is_strict=True)
        with suppress(Undetermined):
            stated_maps.check(kind or "stated", step.statements or (), operands, self.decide)

    # Subgraphs

    def run(self, graph: Graph, inputs: Sequence[Fact] = (), assuming: Sequence[Relation] = ()) -> Trace:
        """Walk a subgraph. Nothing that it finds counts until it is included. Raises ShapeError if it cannot run."""
        return self._context.run(self._node, graph, inputs, assuming)

    @property
    def nodes_walked(self) -> int:
        """The work spent on subgraphs so far, for a rule that keeps to a budget."""
        return self._context.nodes_walked()

    def counter(self, high: Size | None) -> Dim:
        """A symbol for the iteration of a loop, from 0."""
        return self._context.counter(self._node, high)

    def adopt(self, need: Constraint) -> None:
        """Require what a node of a subgraph requires, whether or not that subgraph is included."""
        self._context.require(need)

    def include(self, body: Body, unless: Clause = (), branch: str | None = None) -> None:
        """Count a body's cost and findings.

        Its requirements are waived where one of `unless` holds. `branch` names it where sizes alone do not say
        whether it runs: its requirements are then shown, but not enforced.
        """
        self._context.include(body, self._step, unless, branch)

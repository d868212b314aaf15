"""A model in onnx_ir while it is being rewritten, with a fact for each value."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from shapewise.analysis import Roles
from shapewise.analysis.derivation import first_derivation
from shapewise.analysis.proofs import Verdict
from shapewise.dims import Relation, symbols_of
from shapewise.dims.expr.atoms import symbols_in
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import FLOAT, INT64, STRING, UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.infer.derive import certain_trace
from shapewise.infer.one_node import Applied, OneNode
from shapewise.infer.program import Program
from shapewise.infer.stored import array_tensor
from shapewise.infer.walk import Shared
from shapewise.io.tensors import leading_bytes
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause, Trace
from shapewise.rewrite.engine.names import Names
from shapewise.rewrite.engine.nonempty import NonEmpty
from shapewise.rewrite.engine.requirements import Enforced, enforcers, only_bars_empty_inputs, required_by_then
from shapewise.rewrite.engine.sensitivity import Reach, last_bit_reach, zero_sign_reach
from shapewise.rewrite.engine.stand_ins import StandIns
from shapewise.rewrite.options import Options

NO_FACT = Tensor(UNDEFINED, None)
SMALL_BYTES = 4096
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_LITERALS = {
    **dict.fromkeys((ir.AttributeType.INT, ir.AttributeType.INTS), INT64),
    **dict.fromkeys((ir.AttributeType.FLOAT, ir.AttributeType.FLOATS), FLOAT),
    **dict.fromkeys((ir.AttributeType.STRING, ir.AttributeType.STRINGS), STRING),
}


@dataclass(eq=False)
class Scope:
    """One graph of the model."""

    graph: ir.Graph
    decide_anywhere: Callable[[Relation], bool | None] = Relation.decide  # uses the graph's requirements
    known: Sequence[Clause] = ()  # what holds wherever it runs
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)
    literals: dict[Hashable, ir.Value] = field(default_factory=dict)  # its small initializers, by content
    nonempty: NonEmpty = field(default_factory=NonEmpty)
    named: ChainMap[str, ir.Value] = field(default_factory=ChainMap)  # for an Editor, by the names in the file

    def decide(self, relation: Relation) -> bool | None:
        answer = self.decide_anywhere(relation)
        return (
            self.nonempty.decide(relation, self.decide_anywhere) if answer is None and self.nonempty.symbols else answer
        )


def bodies_of(node: ir.Node) -> list[tuple[str, ir.Graph]]:
    bodies = []
    for name, attribute in node.attributes.data.items():
        if (kind := attribute.type) is _GRAPH:
            bodies.append((name, attribute.as_graph()))
        elif kind is _GRAPHS:
            bodies += [(f"{name}[{at}]", graph) for at, graph in enumerate(attribute.as_graphs())]
    return bodies


def _values_of(graph: ir.Graph) -> list[ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *made]))


def content_of(array: NDArray[Any]) -> Hashable:
    return array.dtype, array.shape, tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()


def _constant_value(node: ir.Node) -> ir.TensorProtocol | None:
    """A Constant's value. onnx_ir's own way would rename a tensor inside the proto, and cannot write strings again."""
    (attribute,) = node.attributes.values()
    if attribute.type == ir.AttributeType.TENSOR:
        return cast(ir.TensorProtocol, attribute.value)  # `as_tensor` tests a protocol, which is very slow
    if attribute.type not in _LITERALS or attribute.name != f"value_{attribute.type.name.lower()}":
        return None
    listed = list(attribute.value) if attribute.name.endswith("s") else [attribute.value]
    shape = [len(listed)] if attribute.name.endswith("s") else []
    return ir.serde.TensorProtoTensor(helper.make_tensor("", _LITERALS[attribute.type], shape, listed))


def _as_stored(tensor: ir.TensorProtocol | None) -> TensorProto | None:
    """For a tensor from the file. Only Source knows where an external one is, and whether it may be opened."""
    if isinstance(tensor, ir.ExternalTensor):
        return ir.serde.serialize_tensor(tensor)
    return tensor.raw if isinstance(tensor, ir.serde.TensorProtoTensor) else None


def _without_dead_nodes(program: Program) -> Program:
    """Dead nodes will be removed, so no fact may rest on what they require."""
    pruned = copy(program)
    pruned.graph = replace(program.graph, nodes=program.graph.live_nodes())
    return pruned


class Workspace:
    def __init__(
        self,
        program: Program,
        options: Options,
        nonempty: Container[str] = (),
        *,
        records: Graph | None = None,
        trace: Trace | None = None,
    ) -> None:
        """`records` is the same graph as an earlier analysis read it, and `trace` a walk of that to take facts from."""
        self.options = options
        self.program, self._shared = program, Shared(program, {}, certain=True)
        self._stand_ins, proto = StandIns(), ModelProto()
        proto.CopyFrom(program.source.proto)
        self._stand_ins.hide(proto)
        self.model = ir.from_proto(proto)
        self.names = Names.of(proto)
        self.domains = {node.domain for graph in self.graphs() for node in graph}  # those of the original model
        self.facts: dict[ir.Value, Fact] = {}
        self.scopes: dict[ir.Graph, Scope] = {}
        self.enforced: dict[ir.Node, list[Enforced]] = {}
        self.required_before: dict[ir.Value, Sequence[Clause]] = {}  # by its producer and the nodes before that
        self.all_ones: frozenset[ir.Value] = frozenset()  # masks that are promised, and checked, to have no padding
        self.orphans: set[ir.Value] = set()  # initializers that lost a consumer, and go at the end if it was the last
        self.removed: set[ir.Node] = set()  # detached but still listed: onnx_ir removes nodes slowly
        self._small_arrays: dict[ir.Value, NDArray[Any]] = {}
        self._literals: dict[ir.Value, ir.TensorProtocol | None] = {}
        self._unwalked: list[Scope] = []
        self._interfaces = self._named_interfaces()
        trace = trace or certain_trace(_without_dead_nodes(program), nonempty)
        self.symbols = {
            name
            for value in program.graph.inputs
            for size in trace.facts[value].dims or ()
            for name in symbols_of(size)
        }
        self._enter(self.model.graph, trace.graph, trace)
        self.loaded_nodes: dict[Node, ir.Node] = {}
        self.loaded_graphs: dict[Graph, ir.Graph] = {}
        if records:
            self._match(self.model.graph, records, ChainMap())
        has_bodies = len(self.scopes) > 1
        if has_bodies or not program.graph.is_sorted:
            self.model.graph.sort()
        if has_bodies:
            self._unshadow(self.model.graph, frozenset())
        for scope in self._unwalked:
            self._walk_node_by_node(scope)

    @cached_property
    def roles(self) -> Roles:
        return first_derivation(self.program).roles

    def _walk_node_by_node(self, scope: Scope) -> None:
        """For a body without a trace. As in a trace, the first node that has a requirement is the one to enforce it."""
        required: list[Clause] = []
        for node in scope.graph:
            with suppress(ShapeError):
                if applied := self.derive(scope, node):
                    for clause in applied.clauses:
                        if clause not in required and not only_bars_empty_inputs(clause):
                            required.append(clause)
                            self.enforced.setdefault(node, []).append(Enforced(required, len(required) - 1))

    def graphs(self) -> list[ir.Graph]:
        """The main graph and its subgraphs."""
        graphs = [self.model.graph]
        for graph in graphs:
            graphs += [body for node in graph for _, body in bodies_of(node)]
        return graphs

    def apply(self, scope: Scope, node: ir.Node) -> Applied | None:
        """None where the node has bodies. Raises ShapeError where it cannot run."""
        if any(bodies_of(node)):
            return None
        inputs = [None if value is None else self.fact_of(value) for value in node.inputs]
        return OneNode(self._shared, ir.serde.serialize_node(node), scope.decide).apply(inputs)

    def derive(self, scope: Scope, node: ir.Node) -> Applied | None:
        """As `apply`, and its outputs get their facts."""
        applied = self.apply(scope, node)
        self.facts.update(zip(node.outputs, applied.step.outputs if applied else ()))
        return applied

    def _enter(self, graph: ir.Graph, record: Graph, trace: Trace | None) -> None:
        """Create a graph's scope. `trace` is None for a body not walked exactly once, whose inputs are unknown."""
        scope = self.scopes[graph] = Scope(graph)
        nodes = list(graph)
        if trace is None:
            self._unwalked.append(scope)
        else:
            scope.decide_anywhere, scope.known = cache(trace.decide), sorted(trace.known, key=str)
            self.facts.update(
                (value, fact) for value in _values_of(graph) if (fact := trace.facts.get(value.name or ""))
            )
            for source, clauses in required_by_then(trace).items():
                self.required_before.update(dict.fromkeys(nodes[source.index].outputs, clauses))
            for enforcer, requirement in enforcers(trace):
                self.enforced.setdefault(nodes[enforcer.index], []).append(requirement)
        for at, source in enumerate(record.nodes):
            if source.signature.bodies:
                walked = [body.trace for body in trace.steps[at].bodies] if trace else []
                for name, body in bodies_of(nodes[source.index]):
                    traces = [each for each in walked if each.graph is source.signature.bodies[name]]
                    self._enter(body, source.signature.bodies[name], traces[0] if len(traces) == 1 else None)
                    if len(traces) > 1:
                        self._learn_steady_inputs(body, traces)

    def _match(self, graph: ir.Graph, record: Graph, outer: ChainMap[str, ir.Value]) -> None:
        """Pair the analysis's nodes and graphs with onnx_ir's, before anything is sorted or renamed."""
        self.loaded_graphs[record], nodes = graph, list(graph)
        named = self.scopes[graph].named = outer.new_child({each.name or "": each for each in _values_of(graph)})
        for source in record.nodes:
            self.loaded_nodes[source] = nodes[source.index]
            for name, body in bodies_of(nodes[source.index]) if source.signature.bodies else ():
                self._match(body, source.signature.bodies[name], named)

    def _learn_steady_inputs(self, body: ir.Graph, iterations: Sequence[Trace]) -> None:
        """Give facts to those inputs of an unrolled loop's body whose type and shape never change."""
        for value in body.inputs:
            first, *others = (each.facts.get(value.name or "") for each in iterations)
            is_steady = all(isinstance(each, Tensor) and first and each.dims == first.dims for each in others)
            if isinstance(first, Tensor) and is_steady:
                self.facts[value] = first.blank()

    def _unshadow(self, graph: ir.Graph, outer: frozenset[str | None]) -> None:
        """Rename a body's values whose names an outer graph has too. A rewrite may move the outer one into scope."""
        values = _values_of(graph)
        for value in values:
            if value.name and value.name in outer:
                value.name = self.names.fresh(value.name)
        names = outer | {value.name for value in values}
        for node in graph:
            for _, body in bodies_of(node):
                self._unshadow(body, names)

    def _named_interfaces(self) -> list[tuple[ir.Node, ir.Graph, list[str | None]]]:
        """Outside the standard domain, a kernel may find its body's inputs and outputs by their names."""
        owners = (node for graph in self.graphs() for node in graph if node.domain)
        return [
            (node, body, [value.name for value in (*body.inputs, *body.outputs)])
            for node in owners
            for _, body in bodies_of(node)
        ]

    def to_proto(self) -> ModelProto:
        for owner, body, names in self._interfaces:
            if owner.graph is not None:
                self._restore_interface(owner, owner.graph, body, names)
        proto = ir.to_proto(self.model)
        self._stand_ins.restore(proto)
        return proto

    def _restore_interface(self, owner: ir.Node, outer: ir.Graph, body: ir.Graph, names: list[str | None]) -> None:
        interface = (*body.inputs, *body.outputs)
        for node in ir.traversal.RecursiveGraphIterator(body):
            for index, value in enumerate(node.inputs):
                if value is not None and value.name in names and value not in interface:  # the body would shadow it
                    alias = ir.Value(name=self.names.fresh(f"{value.name}_outer"))
                    outer.insert_before(owner, ir.node("Identity", [value], outputs=[alias]))
                    node.replace_input_with(index, alias)
        for value, name in zip(interface, names):
            value.name = name

    @property
    def symbols_of_unread_masks(self) -> set[str]:
        """The symbols that only the masks in `all_ones` have. Their requirements may go with the masks' consumers."""
        symbols: dict[bool, set[str]] = {False: set(), True: set()}
        for value in self.model.graph.inputs if self.all_ones else ():
            symbols[value in self.all_ones].update(symbols_in(self.fact_of(value).dims or ()))
        return symbols[True] - symbols[False]

    @cached_property
    def last_bit(self) -> Reach:
        return last_bit_reach(self)

    @cached_property
    def zero_sign(self) -> Reach:
        return zero_sign_reach(self)

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Pass the old value's earlier requirements, and its sensitivity to rounding, on to the new value."""
        if old in self.required_before:
            self.required_before.setdefault(new, self.required_before[old])
        for reach in self.reaches:
            if culprit := reach.culprit(old):
                reach.mark(new, culprit)

    @property
    def reaches(self) -> list[Reach]:
        """The sensitivity analyses that have been computed, and so must be kept up to date."""
        return [vars(self)[name] for name in ("last_bit", "zero_sign") if name in vars(self)]

    def sweep(self) -> None:
        """Take the removed nodes out of their graphs."""
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in self.removed:
            if node.graph is not None:
                by_graph.setdefault(node.graph, []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self.removed.clear()

    def forget(self, value: ir.Value) -> None:
        self.facts.pop(value, None)
        self._small_arrays.pop(value, None)

    def tensor_of(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor of a constant value, or None. An initializer that is also an input is only a default."""
        if (node := value.producer()) is None:
            return None if value.is_graph_input() else value.const_value
        if node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
            return None
        if value not in self._literals:
            self._literals[value] = _constant_value(node)
        return self._literals[value]

    def array_of(self, value: ir.Value) -> NDArray[Any] | None:
        """None where it is no constant, or its weights' file is missing."""
        if (known := self._small_arrays.get(value)) is not None:
            return known
        tensor = self.tensor_of(value)
        if (proto := _as_stored(tensor)) is not None:
            array = self.program.source.array(proto)
        else:
            array = None if tensor is None else np.asarray(tensor.numpy())
        if array is not None and array.nbytes <= SMALL_BYTES:
            self._small_arrays[value] = array
        return array

    def leading_bytes(self, value: ir.Value) -> bytes | None:
        """None where `array_of` is."""
        if isinstance(tensor := self.tensor_of(value), ir.ExternalTensor):
            return self.program.source.leading_bytes(ir.serde.serialize_tensor(tensor))
        array = self.array_of(value)
        return None if array is None else leading_bytes(array)

    def fact_of(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            if (tensor := self.tensor_of(value)) is None:
                return NO_FACT
            array = self.array_of(value) if tensor.size <= SMALL_BYTES else None
            dtype = int(tensor.dtype)
            self.facts[value] = Tensor(dtype, tensor.shape.numpy()) if array is None else array_tensor(dtype, array)
        return self.facts[value]

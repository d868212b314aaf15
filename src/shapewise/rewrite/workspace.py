"""A model in onnx_ir while it is being rewritten, with a fact for each value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.infer.program import Program
from shapewise.infer.stored import array_tensor
from shapewise.ops.tensor import Fact, Tensor
from shapewise.ops.trace import Step, Trace
from shapewise.rewrite.facts import NodeWalk, certain_trace

NO_FACT = Tensor(UNDEFINED, None)
SMALL_BYTES = 4096


@dataclass(eq=False)
class Scope:
    """One graph of the model."""

    graph: ir.Graph
    walk: NodeWalk
    literals: dict[Hashable, ir.Value] = field(default_factory=dict)  # its small initializers, by content


def bodies_of(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.name, attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from ((f"{attribute.name}[{at}]", graph) for at, graph in enumerate(attribute.as_graphs()))


def _values_of(graph: ir.Graph) -> list[ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *made]))


def content_of(array: NDArray[Any]) -> Hashable:
    return array.dtype, array.shape, tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()


class Workspace:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.model = ir.from_proto(program.source.proto)
        self.facts: dict[ir.Value, Fact] = {}
        self.scopes: dict[ir.Graph, Scope] = {}
        self.orphans: set[ir.Value] = set()  # initializers that lost a reader, and go at the end if it was the last
        self.removed: set[ir.Node] = set()  # cut off, but still listed: onnx_ir takes long over each removal
        self._names: Counter[str | None] = Counter()
        self._suffixes: Counter[str] = Counter()
        self._small_arrays: dict[ir.Value, NDArray[Any]] = {}
        self._unwalked: list[Scope] = []
        self._enter(self.model.graph, program.graph, certain_trace(program))
        self.model.graph.sort()
        self._unshadow(self.model.graph, frozenset())
        for scope in self._unwalked:
            for node in scope.graph:
                if applied := self.apply(scope, node):
                    self.facts.update(zip(node.outputs, applied[1].outputs))

    def apply(self, scope: Scope, node: ir.Node) -> tuple[Node, Step] | None:
        return scope.walk.apply(node, [None if value is None else self.fact_of(value) for value in node.inputs])

    def _enter(self, graph: ir.Graph, record: Graph, trace: Trace | None) -> None:
        """`trace` is None for a body that was not walked exactly once, whose inputs are then unknown."""
        self.scopes[graph] = Scope(graph, NodeWalk(self.program, self.program.opsets, trace))
        nodes = list(graph)
        values = _values_of(graph)
        self._names.update([*(value.name for value in values), *(node.name for node in nodes)])
        if trace is None:
            self._unwalked.append(self.scopes[graph])
        else:
            self.facts.update((value, fact) for value in values if (fact := trace.facts.get(value.name or "")))
        for at, source in enumerate(record.nodes):
            if source.signature.bodies:
                walked = [body.trace for body in trace.steps[at].bodies] if trace else []
                for name, body in bodies_of(nodes[source.index]):
                    traces = [each for each in walked if each.graph is source.signature.bodies[name]]
                    self._enter(body, source.signature.bodies[name], traces[0] if len(traces) == 1 else None)

    def _unshadow(self, graph: ir.Graph, outer: frozenset[str | None]) -> None:
        """A body may use a name that its outer graph defines only later, but a rewrite may move that name forward."""
        values = _values_of(graph)
        for value in values:
            if value.name and value.name in outer:
                value.name = self.fresh_name(value.name)
        names = outer | {value.name for value in values}
        for node in graph:
            for _, body in bodies_of(node):
                self._unshadow(body, names)

    def fresh_name(self, hint: str) -> str:
        """A name that no value or node of any graph has."""
        name = hint
        while name in self._names:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._names[name] = 1
        return name

    def release_name(self, name: str | None) -> None:
        del self._names[name]

    def is_ambiguous(self, name: str) -> bool:
        return self._names[name] > 1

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
        """What a value is fixed to. An initializer that is also an input is only a default."""
        if (node := value.producer()) is None:
            return None if value.is_graph_input() else value.const_value
        if node.op_type == "Constant" and not node.domain and "sparse_value" not in node.attributes:
            # onnx_ir's own way would rename a tensor inside the caller's proto.
            written = node.attributes.get("value")
            return written.as_tensor() if written else ir.convenience.get_const_tensor(value)
        return None

    def array_of(self, value: ir.Value) -> NDArray[Any] | None:
        """None where it is no constant, or its weights' file is missing."""
        if (known := self._small_arrays.get(value)) is not None:
            return known
        tensor = self.tensor_of(value)
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            array = self.program.source.array(tensor.raw)
        elif isinstance(tensor, ir.ExternalTensor):  # only Source knows where it is, and whether it may be opened
            array = self.program.source.array(ir.serde.serialize_tensor(tensor))
        else:
            array = None if tensor is None else np.asarray(tensor.numpy())
        if array is not None and array.nbytes <= SMALL_BYTES:
            self._small_arrays[value] = array
        return array

    def fact_of(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            if (tensor := self.tensor_of(value)) is None:
                return NO_FACT
            array = self.array_of(value) if tensor.size <= SMALL_BYTES else None
            dtype = int(tensor.dtype)
            self.facts[value] = Tensor(dtype, tensor.shape.numpy()) if array is None else array_tensor(dtype, array)
        return self.facts[value]

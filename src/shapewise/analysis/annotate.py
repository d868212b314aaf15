"""Writing what we derived into a graph's protobuf."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache

from onnx import GraphProto, TypeProto, ValueInfoProto

from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import atom_of
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.metadata import subgraphs
from shapewise.graph.records import Node
from shapewise.infer.inputs import declared_dims
from shapewise.io.wire import header
from shapewise.opkit.tensor import Fact, Shape, Tensor
from shapewise.opkit.trace import Step, Trace

_NAME, _TYPE, _VALUE_INFO = 1, 2, 13  # field numbers in ValueInfoProto and GraphProto


def annotate(graph: GraphProto, trace: Trace, inputs: Mapping[str, Fact], change: Callable[[Fact], Fact]) -> None:
    """`inputs` are the graph's inputs as it declares them."""
    for value in graph.input:
        if value.name in inputs:
            _annotate_input(value.type, inputs[value.name], change(trace.facts[value.name]))
    _annotate_graph(graph, trace, change)


def _annotate_input(proto: TypeProto, declared: Fact, fact: Fact) -> None:
    """An input keeps its own spelling of each dimension that has a name and has not been given a size."""
    names = declared_dims(proto)
    if not isinstance(fact, Tensor) or fact.dims is None:
        return
    _fill(proto, fact.type_proto())
    for dim, name, before, after in zip(proto.tensor_type.shape.dim, names or (), declared.dims or (), fact.dims):
        is_dropped = isinstance(atom_of(before), Symbol) and str(before) != name  # a disproved formula name
        if isinstance(name, str) and before == after and not is_dropped:
            dim.dim_param = name


def _fill(proto: TypeProto, derived: TypeProto) -> None:
    """Replace a type, and keep its denotations."""
    denotation, of_dims = proto.denotation, [dim.denotation for dim in proto.tensor_type.shape.dim]
    proto.CopyFrom(derived)
    if denotation:
        proto.denotation = denotation
    if any(of_dims) and len(of_dims) == len(proto.tensor_type.shape.dim):
        for dim, text in zip(proto.tensor_type.shape.dim, of_dims):
            dim.denotation = text


def _annotate_graph(graph: GraphProto, trace: Trace, change: Callable[[Fact], Fact]) -> None:
    facts = trace.facts
    # Fields are joined as bytes, which is several times quicker than building thousands of messages.
    encoded: dict[Fact, bytes] = {}
    encode = _type_encoder(change)
    pending = {name: facts[name] for node in trace.graph.nodes for name in node.outputs if name}
    for value in graph.output:
        pending.pop(value.name, None)
        item = value.type.sequence_type.elem_type  # some tools write a sequence of maps as one of untyped tensors
        is_untyped = not value.type.WhichOneof("value") or (
            item.HasField("tensor_type") and not item.tensor_type.elem_type
        )
        if (fact := facts[value.name]).dims is not None or is_untyped:
            _update(value, change(fact))
    outputs = set(trace.graph.outputs)
    for value in graph.value_info:
        if value.name in pending or value.name in outputs:
            _update(value, change(facts[value.name]))
            pending.pop(value.name, None)
    parts: list[bytes] = []
    for name, fact in pending.items():
        typed = encoded.get(fact)
        if typed is None:
            typed = encoded[fact] = encode(fact)
        if typed:
            label = name.encode()
            parts += _entry_headers(len(label), len(typed)), label, typed
    graph.MergeFromString(b"".join(parts))
    for node, step in zip(trace.graph.nodes, trace.steps):
        for body, walk in walked_bodies(graph, node, step) if step.bodies else ():
            if walk is not None:
                _annotate_graph(body, step.bodies[walk].trace, change)


def _type_encoder(change: Callable[[Fact], Fact]) -> Callable[[Fact], bytes]:
    """Gives the type field of a value_info entry. Tensors that differ only in their values share one."""

    def encoded(fact: Fact) -> bytes:
        return _field(_TYPE, change(fact).type_proto().SerializeToString()) if _is_typed(fact) else b""

    @cache
    def of_tensor(dtype: int, dims: Shape | None) -> bytes:
        return encoded(Tensor(dtype, dims))

    return lambda fact: of_tensor(fact.dtype, fact.dims) if isinstance(fact, Tensor) else encoded(fact)


def walked_bodies(graph: GraphProto, node: Node, step: Step) -> Iterator[tuple[GraphProto, int | None]]:
    """Each subgraph of a node, with its place in `step.bodies` if it was walked exactly once.

    A body that was walked several times has no one shape for each tensor.
    """
    if node.signature.bodies:
        walked = [body.trace.graph for body in step.bodies]
        walks = Counter(walked)
        for name, proto in subgraphs(graph.node[node.index].attribute):
            body = node.signature.bodies.get(name)
            yield proto, walked.index(body) if body and walks[body] == 1 else None


def _is_typed(fact: Fact) -> bool:
    return fact.dtype != UNDEFINED or not isinstance(fact, Tensor)


def _update(value: ValueInfoProto, fact: Fact) -> None:
    if _is_typed(fact):
        _fill(value.type, fact.type_proto())


@lru_cache(512)
def _entry_headers(name_length: int, type_length: int) -> bytes:
    """What precedes the name in a graph's value_info entry."""
    before_name = header(_NAME, name_length)
    return header(_VALUE_INFO, len(before_name) + name_length + type_length) + before_name


def _field(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload

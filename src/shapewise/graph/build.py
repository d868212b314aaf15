"""From protobuf to records, refusing what is not a graph: a cycle, an undefined or a twice-defined tensor."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from shapewise.errors import LimitError, ModelError
from shapewise.graph.records import Graph, Node, Signature

MAX_NESTING = 64
_LARGEST_SHARED_ATTRIBUTE = 4096
_serialized = AttributeProto.SerializeToString


def standard(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {standard(entry.domain): entry.version for entry in imports}


def require_text(names: Iterable[object]) -> None:
    """Refuse names that are not valid UTF-8, which protobuf hands over as bytes."""
    if bytes in map(type, names):
        raise ModelError("the model is damaged: a name in it is not valid UTF-8")


def build_graph(proto: GraphProto) -> Graph:
    return _closed(_Builder({}).graph(proto))


def build_body(proto: GraphProto) -> Graph:
    """It may read tensors that it does not define."""
    return _Builder({}).graph(proto)


def build_function(proto: FunctionProto, given: Mapping[str, AttributeProto]) -> Graph:
    """A function's body, with a call's attributes in place of its references to them."""
    defaults = {attribute.name: attribute for attribute in proto.attribute_proto}
    return _closed(_Builder({**defaults, **given}).graph(proto))


def _closed(graph: Graph) -> Graph:
    if graph.captures:
        name = graph.captures[0]
        consumer = next((f"node {node.name!r}" for node in graph.nodes if name in node.reads), "a graph output")
        raise ModelError(f"tensor {name!r} is undefined: {consumer} needs it, and nothing makes it")
    return graph


class _Builder:
    def __init__(self, references: Mapping[str, AttributeProto]) -> None:
        self.references = references
        self.signatures: dict[Hashable, Signature] = {}
        self.depth = 0

    def graph(self, proto: GraphProto | FunctionProto) -> Graph:
        if isinstance(proto, FunctionProto):
            graph = Graph([], proto.input[:], proto.output[:], {}, (), proto)
        else:
            sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
            stored = {tensor.name: tensor for tensor in proto.initializer} | sparse
            graph = Graph([], [v.name for v in proto.input], [v.name for v in proto.output], stored, (), proto)
        given = {"", *graph.inputs, *graph.initializers}
        defined = set(given)
        early: list[str] = []  # read before they are defined: captured, out of order or undefined
        nodes: list[Node] = []
        made = 0
        for index, source in enumerate(proto.node):
            # The garbage collector skips tuples of strings.
            inputs, outputs = tuple(source.input[:]), tuple(source.output[:])
            node = Node(self._signature(source, outputs), inputs, outputs, index, source)
            if node.signature.captures or not defined.issuperset(inputs):
                early += [name for name in node.reads if name not in defined]
            defined.update(outputs)
            made += len(outputs)
            nodes.append(node)
        require_text(defined.union(early, graph.outputs))
        if len(defined) != len(given) + made:
            _refuse_duplicates(nodes, given)
        graph.nodes = nodes if defined.isdisjoint(early) else _in_running_order(nodes)
        graph.captures = tuple(name for name in dict.fromkeys([*early, *graph.outputs]) if name not in defined)
        return graph

    def _body(self, proto: GraphProto) -> Graph:
        if self.depth == MAX_NESTING:
            raise LimitError(f"subgraphs nest more than {MAX_NESTING} deep")
        self.depth += 1
        graph = self.graph(proto)
        self.depth -= 1
        return graph

    def _signature(self, proto: NodeProto, outputs: tuple[str, ...]) -> Signature:
        attributes = proto.attribute
        wanted = tuple(map(bool, outputs)) if "" in outputs else len(outputs)
        domain = proto.domain
        encoded = tuple(map(_serialized, attributes[:])) if attributes else ()
        key = proto.op_type, domain and (domain, proto.overload), wanted, encoded
        signature = self.signatures.get(key)
        if signature is None:
            signature = self._new_signature(proto, outputs)
            if not signature.bodies and sum(map(len, encoded)) <= _LARGEST_SHARED_ATTRIBUTE:
                self.signatures[key] = signature
        return signature

    def _new_signature(self, proto: NodeProto, outputs: tuple[str, ...]) -> Signature:
        attributes: dict[str, AttributeProto] = {}
        bodies: dict[str, Graph] = {}
        for written in proto.attribute:
            attribute = self.references.get(written.ref_attr_name) if written.ref_attr_name else written
            if attribute is None:
                continue
            name = written.name
            attributes[name] = attribute
            if attribute.type == AttributeProto.GRAPH:
                bodies[name] = self._body(attribute.g)
            elif attribute.type == AttributeProto.GRAPHS:
                bodies.update({f"{name}[{at}]": self._body(g) for at, g in enumerate(attribute.graphs)})
        captures = tuple(dict.fromkeys(name for body in bodies.values() for name in body.captures))
        require_text([proto.op_type, proto.domain, *attributes])
        wanted = tuple(map(bool, outputs))
        return Signature(proto.op_type, standard(proto.domain), wanted, attributes, bodies, captures, proto.overload)


def _refuse_duplicates(nodes: list[Node], given: set[str]) -> None:
    seen = set(given)
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in seen:
                raise ModelError(f"tensor {name!r} is defined twice, the second time by node {node.name!r}")
            seen.add(name)


def _in_running_order(nodes: list[Node]) -> list[Node]:
    """A topological order that stays as near to the file's as it can."""
    producer = {name: node.index for node in nodes for name in node.outputs if name}
    waiting = [{producer[name] for name in node.reads if name in producer} for node in nodes]
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, producers in enumerate(waiting):
        for source in producers:
            consumers[source].append(index)
    ready = [index for index, producers in enumerate(waiting) if not producers]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for consumer in consumers[index]:
            waiting[consumer].remove(index)
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) == len(nodes):
        return ordered
    # Following unmet inputs backwards must reach some node twice, and that node is on the cycle.
    index, visited = next(index for index, producers in enumerate(waiting) if producers), set()
    while index not in visited:
        visited.add(index)
        index = min(waiting[index])
    raise ModelError(f"the graph has a cycle: node {nodes[index].name!r} depends on its own output")

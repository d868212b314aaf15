"""The rule Constant, done in bulk before the model is loaded. In many exports, half of the nodes are Constants."""

from __future__ import annotations

import math

from onnx import GraphProto, NodeProto

from shapewise.rewrite.engine.names import graphs_in

_MOST_COMPARED = 1024  # elements; larger duplicates are left to DuplicateInitializer


def hoist_constants(graph: GraphProto) -> int:
    """Turn the graph's plain Constant nodes into initializers, one for each small content. Returns their number.

    The rule itself takes the rest: other forms of Constant, and those that an output or a subgraph names.
    """
    nodes = graph.node[:]
    if not (constants := {at: node for at, node in enumerate(nodes) if node.op_type == "Constant"}):
        return 0
    bodies = list(graphs_in(graph))[1:]
    left = {name for body in bodies for node in body.node for name in (*node.input, *node.output)}
    left.update(value.name for each in (graph, *bodies) for value in each.output)
    constants = {at: node for at, node in constants.items() if _holds_tensor(node) and node.output[0] not in left}
    first: dict[bytes | str, str] = {}
    renamed: dict[str, str] = {}
    for node in constants.values():
        tensor, name = node.attribute[0].t, node.output[0]
        tensor.ClearField("name")
        content = tensor.SerializeToString() if math.prod(tensor.dims) <= _MOST_COMPARED else name
        if (known := first.setdefault(content, name)) != name:
            renamed[name] = known
        else:
            tensor.name = name
            graph.initializer.append(tensor)
    for node in nodes:
        if not renamed.keys().isdisjoint(inputs := node.input[:]):
            node.input[:] = [renamed.get(name, name) for name in inputs]
    hoisted = {*first.values(), *renamed}
    declared = [value for value in graph.value_info if value.name not in hoisted]  # a declared shape may be wrong
    del graph.node[:], graph.value_info[:]
    graph.node.extend(node for at, node in enumerate(nodes) if at not in constants)
    graph.value_info.extend(declared)
    return len(constants)


def _holds_tensor(node: NodeProto) -> bool:
    is_plain = not node.domain and len(node.output) == len(node.attribute) == 1 and not node.input
    return is_plain and bool(node.output[0]) and node.attribute[0].name == "value" and node.attribute[0].HasField("t")

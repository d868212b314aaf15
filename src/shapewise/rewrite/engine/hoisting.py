"""The rule Constant, done in bulk before the model is loaded. In many exports, half of the nodes are Constants."""

from __future__ import annotations

import math

from onnx import GraphProto, NodeProto, helper

from shapewise.io.tensors import is_external
from shapewise.rewrite.engine.names import graphs_in

_MOST_COMPARED = 1024  # elements; larger duplicates are left to DuplicateInitializer


def hoist_constants(graph: GraphProto) -> int:
    """Turn the graph's plain Constant nodes into initializers, one for each small content. Returns their number.

    The rule itself takes the rest: other forms of Constant, those that an output or a subgraph names, and small
    external ones, which it brings inline, where a runtime's shape inference can read them.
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
    _drop_declarations(graph, {*first.values(), *renamed})
    del graph.node[:]
    graph.node.extend(node for at, node in enumerate(nodes) if at not in constants)
    return len(constants)


def _drop_declarations(graph: GraphProto, hoisted: set[str]) -> None:
    """A declared type may be wrong. A declaration that holds notes stays, with the type of its tensor."""
    noted = {value.name: value for value in graph.value_info if value.doc_string or value.metadata_props}
    dropped = set(hoisted)
    for tensor in graph.initializer if noted else ():
        if tensor.name in hoisted and tensor.name in noted:
            noted[tensor.name].type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
            dropped.remove(tensor.name)
    declared = [value for value in graph.value_info if value.name not in dropped]
    del graph.value_info[:]
    graph.value_info.extend(declared)


def _holds_tensor(node: NodeProto) -> bool:
    is_plain = not node.domain and len(node.output) == len(node.attribute) == 1 and not node.input
    if not (is_plain and node.output[0] and (value := node.attribute[0]).name == "value" and value.HasField("t")):
        return False
    return not is_external(value.t) or math.prod(value.t.dims) > _MOST_COMPARED

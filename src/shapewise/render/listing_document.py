"""The listing as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto

from shapewise.graph.metadata import NODE_TAG, as_text, read_entry, read_released, read_reuses, subgraphs
from shapewise.render import protos
from shapewise.render.listing import Layers

_UNTYPED = protos.Type("?")


def listing_document(model: ModelProto, shown: Layers) -> dict[str, Any]:
    functions = [_function(function, shown) for function in model.functions]
    return {"opsets": _opsets(model.opset_import), **_graph(model.graph, shown), "functions": functions}


def tensor_names(graph: GraphProto | FunctionProto) -> Iterator[str]:
    """Every name in the listing that can be highlighted."""
    if isinstance(graph, GraphProto):
        yield from (as_text(value.name) for value in (*graph.input, *graph.output))
        yield from (as_text(name) for name, _ in protos.initializers(graph))
    for node in graph.node:
        yield from map(as_text, filter(None, (*node.input, *node.output)))
        for _, body in subgraphs(node.attribute):
            yield from tensor_names(body)


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {as_text(entry.domain): entry.version for entry in imports}


def _value(name: str, its_type: protos.Type) -> dict[str, Any]:
    return {"name": as_text(name), "type": its_type.text, "dtype": its_type.dtype, "shape": its_type.shape}


def _values(values: Iterable[ValueInfoProto]) -> list[dict[str, Any]]:
    return [_value(value.name, protos.declared_type(value.type)) for value in values]


def _graph(graph: GraphProto, shown: Layers) -> dict[str, Any]:
    types = protos.declared_types(graph) if shown.shapes else None
    return {
        "name": as_text(graph.name),
        "inputs": _values(graph.input),
        "initializers": [_value(*stored) for stored in protos.initializers(graph)],
        "nodes": [_node(node, shown, types) for node in graph.node],
        "outputs": _values(graph.output),
    }


def _function(function: FunctionProto, shown: Layers) -> dict[str, Any]:
    return {
        **{key: as_text(getattr(function, key)) for key in ("name", "domain", "overload")},
        "opsets": _opsets(function.opset_import),
        "attributes": dict.fromkeys(map(as_text, function.attribute))
        | protos.plain_attributes(function.attribute_proto),
        "inputs": list(map(as_text, function.input)),
        "nodes": [_node(node, shown, None) for node in function.node],
        "outputs": list(map(as_text, function.output)),
    }


def _node(node: NodeProto, shown: Layers, types: Mapping[str, protos.Type] | None) -> dict[str, Any]:
    document: dict[str, Any] = {key: as_text(getattr(node, key)) for key in ("name", "op_type", "domain", "overload")}
    document |= {"inputs": list(map(as_text, node.input)), "outputs": list(map(as_text, node.output))}
    if types is not None:
        document["types"] = [_value(name, types.get(name, _UNTYPED)) for name in node.output]
    if shown.attributes:
        document["attributes"] = protos.plain_attributes(node.attribute)
    if shown.tags:
        document["tag"] = read_entry(node, NODE_TAG) or None
    if shown.reuse:
        document["reuse"] = [dict(zip(("output", "input", "kind"), reuse)) for reuse in read_reuses(node)]
    if shown.release:
        document["release"] = read_released(node)
    document["subgraphs"] = {as_text(name): _graph(graph, shown) for name, graph in subgraphs(node.attribute)}
    return document

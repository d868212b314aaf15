"""The part of a model that runs before one node."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from shapewise.analysis.model import SizedModel, model_of
from shapewise.graph.records import Node


def before_node(model: SizedModel, name: str) -> SizedModel | None:
    """The nodes before this one, as a model without outputs. A node in a body counts as the body's owner."""
    nodes = model.trace.graph.nodes
    if (at := next((at for at, node in enumerate(nodes) if _holds(node, name)), None)) is None:
        return None
    proto = ModelProto()
    proto.CopyFrom(model.source.proto)
    for field in ("node", "output", "value_info"):
        proto.graph.ClearField(field)
    proto.graph.node.extend(node.proto for node in nodes[:at])
    return model_of(replace(model.source, proto=proto, traced=None))


def _holds(node: Node, name: str) -> bool:
    return node.name == name or any(
        _holds(each, name) for body in node.signature.bodies.values() for each in body.nodes
    )

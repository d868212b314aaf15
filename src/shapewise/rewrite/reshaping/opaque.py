"""Nodes whose axes cannot be followed: those with bodies, and those after a size that depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto

from shapewise.graph.records import Node
from shapewise.opkit.trace import Step
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.reshaping.repairs import Stuck
from shapewise.rewrite.reshaping.stated import INDEXING
from shapewise.rewrite.reshaping.visit import Visit

# Operators that state sizes, with the inputs that hold them.
HOLD_SIZES = {"Reshape": (1,), "Expand": (1,), "Slice": (1, 2), "Resize": (3,), "Tile": (1,), "Split": (1,)}
_STATE_PLACES = (*INDEXING, "DFT", "OneHot", "Pad", "TopK", "Trilu")


def graphs_inside(node: Node) -> list[GraphProto]:
    """Its bodies, at every depth."""
    protos = (body.proto for body in node.signature.bodies.values())
    return [graph for body in protos if isinstance(body, GraphProto) for graph in graphs_in(body)]


def refuse_sizes(visit: Visit) -> None:
    """No axis is known here, so any constant size or place may lie on one that varies."""
    node, stating = visit.node, HOLD_SIZES.get(visit.node.op_type, ())
    inside = [each for graph in graphs_inside(node) for each in graph.node]
    if any(map(visit.is_fixed, stating)) or any(each.op_type in HOLD_SIZES for each in inside):
        raise Stuck(node, "holds sizes that cannot be followed, in a body or after a size that depends on the data")
    is_at_an_end = set(visit.values(1) or [None]) <= {0, 1, -1}
    has_places = node.op_type in _STATE_PLACES and visit.is_fixed(1) and not is_at_an_end
    has_counts = any(visit.sizes.could_make(x) for at in stating for x in visit.values(at) if isinstance(x, int))
    has_windows = any(x.op_type.endswith("Pool") and "Global" not in x.op_type for x in (node.proto, *inside))
    if has_places or has_counts or has_windows:
        visit.follows("has constants for axes that cannot be followed", "they stay so")


def decided_branches(node: Node, step: Step) -> Iterator[Node]:
    """The Ifs, at any depth, that provably take one branch at the old sizes."""
    yield from [node] if node.op_type == "If" and len(step.bodies) == 1 else []
    for body in step.bodies:
        for inner in zip(body.trace.graph.nodes, body.trace.steps):
            yield from decided_branches(*inner)

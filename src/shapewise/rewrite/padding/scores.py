"""The masks on the scores of a Softmax, or on the bias of a kernel."""

from __future__ import annotations

from typing import NamedTuple

from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.padding.demands import Masking
from shapewise.rewrite.padding.grid import Grid, Place

# The inputs at which the scores may enter. Small scores then move the result only a little.
_MASKING = {"Add": (0, 1), "Sub": (0,), "Max": (0, 1), "Where": (1, 2), "Cast": (0,)}


class Masked(NamedTuple):
    steps: tuple[Masking, ...]  # in running order
    name: str  # their result
    parts: list[Part]  # where that has the parts that were asked about

    @property
    def entry(self) -> tuple[Node, int]:
        """The node and the input at which the scores are not yet masked."""
        return self.steps[0].node, self.steps[0].inputs.index("")


def masking_of(grid: Grid, name: str, parts: list[Part]) -> Masked | None:
    """None unless all that masks this tensor is one run of nodes, perhaps with views after it, that has one reader."""
    flow = grid.flow
    while _has_one_reader(grid, name) and flow.node_map(view := flow.producer[name]).is_view:
        routes = [flow.node_map(view).backward(part).inputs for part in parts]
        if not all(routes):
            return None
        name, parts = view.inputs[0], [route[0] for route in routes]
    steps, scores = list[Masking](), name
    while _has_one_reader(grid, scores) and (step := _step(grid, flow.producer[scores])):
        steps.insert(0, step)
        scores = step.node.inputs[step.inputs.index("")]
    is_masked = any(grid.masks_in(step.inputs) for step in steps)
    has_one_shape = len(flow.dims(scores)) == len(flow.dims(name)) and all(
        flow.same(flow.dims(scores)[part.axis], part.axis_size) for part in parts
    )
    if not is_masked or not has_one_shape or _may_hide_keys(grid, scores):
        return None
    return Masked(tuple(steps), name, parts)


def _has_one_reader(grid: Grid, name: str) -> bool:
    flow = grid.flow
    readers = [node for node in flow.consumers.get(name, ()) if not grid.is_sizes(node)]
    is_read_once = len(readers) == 1 and readers[0].reads.count(name) == 1
    return name in grid.activations and name not in flow.outputs and is_read_once


def _step(grid: Grid, node: Node) -> Masking | None:
    entries = [at for at, name in enumerate(node.inputs) if name in grid.activations]
    if len(entries) != 1 or entries[0] not in _MASKING.get(node.signature.qualified_name, ()):
        return None
    dtype = grid.flow.facts[node.inputs[entries[0]]].dtype
    if dtype not in FLOATS or grid.flow.facts[node.outputs[0]].dtype not in FLOATS:
        return None
    inputs = tuple("" if at in entries else name for at, name in enumerate(node.inputs))
    return Masking(node.op_type, inputs, grid.flow.facts[node.outputs[0]].dtype, node)


def _may_hide_keys(grid: Grid, scores: str) -> bool:
    """Whether another mask may lie between the contractions and these scores. A query might then see no key."""
    flow, pending, seen = grid.flow, [scores], {scores}
    while pending:
        node = flow.producer[pending.pop()]
        if flow.steps[node].contractions:
            continue
        if node.op_type == "Where" or node.signature.bodies or flow.steps[node].is_opaque:
            return True
        for name in set(node.reads) - seen:
            fact = flow.facts[name]
            if name in grid.activations:
                seen.add(name)
                pending.append(name)
            elif fact.dtype in FLOATS and (fact.dims is None or any(size != 1 for size in fact.dims)):
                return True
    return False


def softmax_axis(grid: Grid, node: Node, opset: int) -> int | None:
    """None for another node, and for an old Softmax over several axes."""
    rank = len(grid.flow.dims(node.outputs[0])) if node.signature.qualified_name == "Softmax" else 0
    if not rank:
        return None
    axis: int = node.attribute("axis", -1 if opset >= 13 else 1) % rank
    return axis if opset >= 13 or axis == rank - 1 else None


def is_readable(place: Place) -> bool:
    """Whether a tensor that is broadcast against these axes can be reduced to [batch, seq]."""
    return place.token is not None and place.token.is_whole and place.token.axis != place.batch.axis

"""Constant operands with an axis that may stand for an old size, though it is combined with no varying axis."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shapewise.dims import symbols_of
from shapewise.rewrite.reshaping.grids.pieces import is_flattened
from shapewise.rewrite.reshaping.layouts import whole
from shapewise.rewrite.reshaping.readings import Nearness
from shapewise.rewrite.reshaping.stated import is_data
from shapewise.rewrite.reshaping.stored import is_weight
from shapewise.rewrite.reshaping.visit import Visit, is_known


def loose_axes(visit: Visit, probes: Collection[str]) -> Iterator[tuple[int, int, int]]:
    """(input, axis, size) of each: the zeros in `cat([x, zeros_like(x)])`, or a table that a mean is added to."""
    node, flow = visit.node, visit.flow
    if is_known(*flow.steps[node].outputs) or node.op_type == "Slice":
        return  # sizes are checked where they are used, and a table may be sliced to the new length
    for at in visit.inputs:
        if _is_constant(visit, at) and is_data(node.op_type, at) and not is_weight(flow, node, at):
            for axis, size in enumerate(visit.dims(at)):
                if isinstance(size, int) and size > 1 and _is_loose(visit, at, axis, size, probes):
                    yield at, axis, size


def _is_constant(visit: Visit, at: int) -> bool:
    """Whether it depends on no input's values. It may depend on a size, as `arange(16) + row * length` does."""
    return visit.is_fixed(at) or (is_known(visit.facts[at]) and is_known(visit.old_fact(at)))


def _is_loose(visit: Visit, at: int, axis: int, size: int, probes: Collection[str]) -> bool:
    node, readings = visit.node, visit.sizes.of_count(size)
    if node.op_type == "Gather" and at == 0:
        if axis == visit.axis and visit.flow.made_by(visit.origin(1)) and _counts_cells(visit, size):
            return True
        return _is_table_of_places(visit, axis) and any(each.nearness == Nearness.SAME for each in readings)
    if node.op_type == "Concat" and axis == visit.axis:
        is_on_varying = any(axis in visit.varying(each) for each in visit.inputs)
        return bool(readings) or (is_on_varying and _is_uniform(visit, at))
    if (node.op_type, at) == ("ScatterND", 1) and (axis in visit.varying(2) or axis == visit.rank(1) - 1):
        return False  # the updates set its first axes, and the last has the coordinates
    if not readings:
        return False
    for link in (each for each in visit.flow.node_map(node).links if each.inputs.get(at) == axis):
        met = [visit.dims(x)[own] for x, own in link.inputs.items() if not _is_constant(visit, x)]
        if any(each != 1 and not any(name in probes for name in symbols_of(each)) for each in met):
            return False
    return True


def _counts_cells(visit: Visit, size: int) -> bool:
    """Whether it is the size of a flattened image. Indices into that name other cells in an image of another shape."""
    return any(is_flattened(whole(each).new) for each in visit.layouts.all_of(size))


def _is_table_of_places(visit: Visit, axis: int) -> bool:
    """Whether a Gather may index past this axis unnoticed: its indices have no known range, and are no input."""
    is_known = not visit.flow.made_by(visit.origin(1)) or getattr(visit.facts[1], "span", None) or visit.values(1)
    return axis == visit.axis and not is_known


def _is_uniform(visit: Visit, at: int) -> bool:
    """Whether a stored input holds one value, as zeros do."""
    array = visit.stored(visit.origin(at, "CastLike", "Expand", "Tile"))
    return array is not None and bool((array == array.flat[0]).all())

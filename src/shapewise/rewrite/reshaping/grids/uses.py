"""Numbers near a grid that an old size could have made, and whose use shows what they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.dims import maximum, symbol
from shapewise.graph.records import Node
from shapewise.rewrite.reshaping.grids.forms import Axis, axis_of
from shapewise.rewrite.reshaping.grids.sides import BOX, may_be_fitted
from shapewise.rewrite.reshaping.readings import Nearness, Reading
from shapewise.rewrite.reshaping.visit import Visit

_REACH = 64  # nodes
_FEWEST_SIDES, _MOST_SIDES = 4, 32  # of a level's anchors
_ON_COORDINATES = (
    *("Mul", "Div", "Add", "Sub", "Cast", "Identity"),
    *("Concat", "Slice", "Split", "Gather", "Reshape", "Unsqueeze", "Squeeze", "Transpose"),
)


def is_a_stride(visit: Visit, at: int, number: float) -> bool:
    """Whether it turns the cells of a level that has a grid into pixels, as in `(offset + grid) * 8`."""
    axes = _level_of(visit, at)
    may_be_cells = any(number == each.cells.old for each in axes) and not _comes_from_cells(visit)
    if not axes or number != axes[0].stride or may_be_cells:
        return False
    visit.grids.constant_strides.add(int(number))
    return True


def are_anchors(visit: Visit, at: int, array: NDArray[Any], numbers: Sequence[float]) -> bool:
    """Whether they are the sides of a level's anchors. Some of those lie near a size by chance."""
    if array.dtype.kind != "f" or not (axes := _level_of(visit, at)):
        return False
    scales_sides = array.shape[-1:] == (2,) or visit.flow.made_by(visit.origin(1 - at)) in ("Exp", "Pow")
    sides = np.unique(np.abs(array)).astype(np.float64)
    if scales_sides and 2 < len(sides) <= _MOST_SIDES and may_be_fitted([[(each, sides) for each in axes]]):
        visit.follows("has stored values that may be fitted to the image's size", "they stay so")
    sizes = [each for each in numbers if any(x.nearness == Nearness.SAME for x in visit.sizes.of_number(each))]
    return len(numbers) >= _FEWEST_SIDES and len(sizes) <= 1


def _level_of(visit: Visit, at: int) -> list[Axis]:
    """For a Mul whose other input lies on a level that has a grid, that level's axes."""
    if visit.node.op_type != "Mul" or not visit.grids.strides:
        return []
    layouts = (visit.layouts.of(visit.node.inputs[1 - at], axis) for axis in visit.varying(1 - at))
    axes = [axis_of(x, visit.sizes) for layout in layouts for block in layout for x in block if x.varies]
    strides = {each.stride for each in axes} - {1}
    return [x for x in axes if x.stride > 1] if len(strides) == 1 and strides <= visit.grids.strides else []


def longer_side(visit: Visit, at: int, number: float) -> Reading | None:
    """The image's longer side, where it only divides the boxes that a NonMaxSuppression compares.

    No overlap changes with the scale. It lets an offset move each class clear of the others, which takes that side.
    """
    sides = {each: visit.sizes.olds[each] for each in map(symbol, sorted(visit.freed)) if visit.sizes.is_an_input(each)}
    divides_boxes = (visit.node.op_type, at) == ("Div", 1) and visit.dims()[-1:] == (BOX,)
    if number != max(sides.values(), default=None) or not divides_boxes or not _scales_boxes(visit, at):
        return None
    return Reading(maximum(*sides) if len(sides) > 1 else next(iter(sides)))


def counts_classes(visit: Visit, at: int, number: float, tolerance: float) -> bool:
    """Whether it is one over a fixed width, and only scales such boxes."""
    return _scales_boxes(visit, at) and any(math.isclose(number * x, 1, rel_tol=tolerance) for x in visit.sizes.widths)


def _scales_boxes(visit: Visit, at: int) -> bool:
    is_scale = visit.node.op_type in ("Mul", "Div") and visit.facts[at].dims in ((), (1,))
    return is_scale and bool(_sole_readers(visit, "NonMaxSuppression", 0))


def normaliser(visit: Visit, readings: Sequence[Reading]) -> Reading | None:
    """The size that brings a grid in pixels into a GridSample's range, as in `2 * (grid + flow) / (width - 1) - 1`."""
    samplers = _sole_readers(visit, "GridSample", 1)
    if visit.node.op_type not in ("Mul", "Div") or not samplers or not _comes_from_cells(visit):
        return None
    lengths = {size for each in samplers for size in visit.flow.dims(each.inputs[0])[2:]}
    sizes = [new for new, old in visit.sizes.olds.items() if old in lengths and new in visit.dims(0) + visit.dims(1)]
    is_divisor = visit.node.op_type == "Div"
    found = [x for x in readings if x.inverted != is_divisor and not x.function and x.divisor == 1 and x.factor > 0]
    found = [x for x in found if x.size in sizes or x.size + 1 in sizes]
    return found[0] if len({each.size for each in found}) == 1 else None


def is_sampled(visit: Visit) -> bool:
    """Whether the node's result only tells a GridSample where to read, which gives each axis a range of its own."""
    return visit.node.op_type == "GridSample" or bool(_sole_readers(visit, "GridSample", 1))


def _comes_from_cells(visit: Visit) -> bool:
    nodes = [visit.node]
    for node in islice(nodes, _REACH):
        if node in visit.grids.readers:
            return True
        producers = (visit.flow.producer.get(name) for name in node.inputs)
        nodes += [each for each in producers if each and each.op_type in _ON_COORDINATES]
    return False


def _sole_readers(visit: Visit, op_type: str, at: int) -> list[Node]:
    """The nodes of this operator that take the node's result as that input. Empty if anything else does."""
    flow = visit.flow
    nodes, found = [visit.node], list[Node]()
    for node in nodes:
        if len(nodes) > _REACH or node.op_type not in _ON_COORDINATES or not flow.outputs.isdisjoint(node.outputs):
            return []
        for name, reader in ((x, each) for x in node.outputs if x for each in flow.consumers[x]):
            if reader.op_type == op_type and reader.inputs[at] == name and reader.inputs.count(name) == 1:
                found.append(reader)
            elif reader.op_type != "Shape" and reader not in nodes:
                nodes.append(reader)
    return found

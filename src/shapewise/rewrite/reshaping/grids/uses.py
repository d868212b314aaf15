"""Numbers near a grid that an old size could have made, and whose use shows what they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

from shapewise.dims import maximum, symbol
from shapewise.graph.records import Node
from shapewise.rewrite.reshaping.grids.forms import axis_of
from shapewise.rewrite.reshaping.readings import Nearness, Reading
from shapewise.rewrite.reshaping.visit import Visit

_REACH = 64  # nodes
_FEWEST_SIDES = 4  # of two anchors
_ON_COORDINATES = (
    *("Mul", "Div", "Add", "Sub", "Cast", "Identity"),
    *("Concat", "Slice", "Split", "Gather", "Reshape", "Unsqueeze", "Squeeze", "Transpose"),
)


def is_a_stride(visit: Visit, at: int, number: float) -> bool:
    """Whether it turns the cells of a level that has a grid into pixels, as in `(offset + grid) * 8`."""
    if number != _stride_of_level(visit, at):
        return False
    visit.grids.constant_strides.add(int(number))
    return True


def are_anchors(visit: Visit, at: int, numbers: Sequence[float]) -> bool:
    """Whether they are the sides of a level's anchors. Some of those lie near a size by chance."""
    if len(numbers) < _FEWEST_SIDES or _stride_of_level(visit, at) is None:
        return False
    return sum(any(x.nearness == Nearness.SAME for x in visit.sizes.of_number(each)) for each in numbers) <= 1


def _stride_of_level(visit: Visit, at: int) -> int | None:
    """For a Mul whose other input lies on a level that has a grid, that level's stride."""
    if visit.node.op_type != "Mul" or not visit.grids.strides:
        return None
    layouts = (visit.layouts.of(visit.node.inputs[1 - at], axis) for axis in visit.varying(1 - at))
    cells = [factor for layout in layouts for block in layout for factor in block if factor.varies]
    strides = {axis_of(each, visit.sizes).stride for each in cells} - {1}
    return strides.pop() if len(strides) == 1 and strides <= visit.grids.strides else None


def longer_side(visit: Visit, at: int, number: float) -> Reading | None:
    """The image's longer side, where it only scales the boxes that a NonMaxSuppression compares.

    No overlap changes with the scale. It lets an offset move each class clear of the others, which takes that side.
    """
    sides = {each: visit.sizes.olds[each] for each in map(symbol, sorted(visit.freed)) if visit.sizes.is_an_input(each)}
    if number != max(sides.values(), default=None) or not _scales_boxes(visit, at):
        return None
    return Reading(maximum(*sides) if len(sides) > 1 else next(iter(sides)))


def counts_classes(visit: Visit, at: int, number: float, tolerance: float) -> bool:
    """Whether it is one over a fixed width, and only scales such boxes."""
    return _scales_boxes(visit, at) and any(math.isclose(number * x, 1, rel_tol=tolerance) for x in visit.sizes.widths)


def _scales_boxes(visit: Visit, at: int) -> bool:
    return visit.facts[at].dims in ((), (1,)) and bool(_sole_readers(visit, "NonMaxSuppression", 0))


def normaliser(visit: Visit, readings: Sequence[Reading]) -> Reading | None:
    """The size that brings a grid in pixels into a GridSample's range, as in `2 * (grid + flow) / (width - 1) - 1`."""
    samplers = _sole_readers(visit, "GridSample", 1)
    if not samplers or not _comes_from_cells(visit):
        return None
    lengths = {size for each in samplers for size in visit.flow.dims(each.inputs[0])[2:]}
    sizes = [new for new, old in visit.sizes.olds.items() if old in lengths and new in visit.dims(0) + visit.dims(1)]
    is_divisor = visit.node.op_type == "Div"
    found = [x for x in readings if x.inverted != is_divisor and not x.function and x.divisor == 1 and x.factor > 0]
    found = [x for x in found if x.size in sizes or x.size + 1 in sizes]
    return found[0] if len({each.size for each in found}) == 1 else None


def _comes_from_cells(visit: Visit) -> bool:
    nodes = [visit.node]
    for node in islice(nodes, _REACH):
        if node in visit.grids.readers:
            return True
        producers = (visit.flow.producer.get(name) for name in node.inputs)
        nodes += [each for each in producers if each and each.op_type in _ON_COORDINATES]
    return False


def _sole_readers(visit: Visit, op_type: str, at: int) -> list[Node]:
    """The nodes of this operator that take a Mul's or a Div's result as that input. Empty if anything else does."""
    flow = visit.flow
    nodes, found = [visit.node] if visit.node.op_type in ("Mul", "Div") else [], list[Node]()
    for node in nodes:
        if len(nodes) > _REACH or node.op_type not in _ON_COORDINATES or not flow.outputs.isdisjoint(node.outputs):
            return []
        for name, reader in ((x, each) for x in node.outputs if x for each in flow.consumers[x]):
            if reader.op_type == op_type and reader.inputs[at] == name and reader.inputs.count(name) == 1:
                found.append(reader)
            elif reader.op_type != "Shape" and reader not in nodes:
                nodes.append(reader)
    return found

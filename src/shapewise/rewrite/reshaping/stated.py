"""The sizes, bounds and counts that nodes state as constants, and which of them are safe as they are.

A rule yields each one that is not shown to be independent of the old sizes. A probe or the user then settles it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, total
from shapewise.graph.dtypes import FLOATS
from shapewise.rewrite.reshaping.factors import Factor
from shapewise.rewrite.reshaping.readings import SMALL, Nearness, Reading
from shapewise.rewrite.reshaping.visit import Visit, is_known
from shapewise.rewrite.reshaping.windows import is_padding_of_windows, same_padding

_ARITHMETIC = "Add Sub Mul Div Mod Min Max Clip Equal Less LessOrEqual Greater GreaterOrEqual"
_THE_END = 2**31 - 1  # a Slice bound at or beyond this means "to the end"


class Stated(NamedTuple):
    at: int  # the input
    element: int
    noun: str
    axis: int | None = None
    likeliest: Sequence[Reading] = ()  # readings that rank before those of the number alone


def is_at_an_end(index: int, axis: Factor) -> bool:
    """Whether it is 0, 1 or -1, on an axis that was long enough to tell them apart."""
    return abs(index) <= 1 and (not isinstance(axis.old, int) or axis.old > 1 + (index == 1))


def _constants(visit: Visit, at: int) -> Iterator[tuple[int, int]]:
    return ((element, value) for element, value in enumerate(visit.values(at)) if isinstance(value, int))


def _from_the_far_end(index: int, axis: Factor) -> list[Reading]:
    """Read an index from the axis's other end: 15 of 16 as `n-1`. Further from the end, that is only a guess."""
    if not isinstance(axis.old, int) or abs(index) > axis.old:
        return []
    gap = axis.old - abs(index)
    reading = Reading(axis.new - gap, Nearness.SAME if gap <= 1 else Nearness.ANY)
    return [reading if index >= 0 else reading.negated()]


def _arithmetic(visit: Visit) -> Iterator[Stated]:
    """Constants in size arithmetic, as in `past + 16`. On fixed widths, only an exact old size is suspect."""
    flow, (made,) = visit.flow, visit.node.outputs
    if not is_known(flow.facts[made]) or visit.facts[0].dtype in FLOATS:
        return
    is_on_widths = all(visit.values(at) == visit.old_fact(at).values for at in visit.inputs)
    for at in filter(visit.is_fixed, visit.inputs):
        for element, number in _constants(visit, at):
            is_small = abs(number) <= SMALL
            nearness = Nearness.SAME if is_on_widths or is_small else Nearness.NEAR
            is_suspect = not (is_on_widths and is_small) and visit.sizes.could_make(number, nearness)
            if is_suspect and not _is_only_for_reshapes(flow, made):
                yield Stated(at, element, "number")


def _is_only_for_reshapes(flow: Flow, name: str) -> bool:
    """Whether it only feeds Reshape targets, which we follow from the input's shape whatever computes them."""
    names = [name]
    for each in names:
        if each in flow.outputs or not is_known(flow.facts[each]):
            return False
        readers = (x for x in flow.consumers[each] if x.op_type != "Reshape" or x.inputs[0] == each)
        names += [made for node in readers for made in node.outputs if made and made not in names]
    return True


def _expand(visit: Visit) -> Iterator[Stated]:
    dims, count = visit.dims(), len(visit.values(1))
    for element, size in _constants(visit, 1):
        own = dims[element - count] if count - element <= len(dims) else 1
        if own == 1 and visit.sizes.could_make(size):
            yield Stated(1, element, "size", element + max(len(dims) - count, 0))


def _constant_of_shape(visit: Visit) -> Iterator[Stated]:
    return (Stated(0, axis, "size", axis) for axis, size in _constants(visit, 0) if visit.sizes.could_make(size))


def _affine_grid(visit: Visit) -> Iterator[Stated]:
    return (Stated(1, at, "size", at) for at, size in _constants(visit, 1) if at != 1 and visit.sizes.could_make(size))


def _tile(visit: Visit) -> Iterator[Stated]:
    for axis, count in _constants(visit, 1):
        if visit.sizes.could_make(count) or (axis in visit.varying() and count > SMALL):
            yield Stated(1, axis, "count", axis)


def _resize(visit: Visit) -> Iterator[Stated]:
    axes = [axis % visit.rank() for axis in visit.node.attribute("axes") or range(visit.rank())]
    for element, size in _constants(visit, 3):
        axis = axes[element]
        if own := visit.varying().get(axis):
            is_multiple = isinstance(own.old, int) and own.old > 0 and size % own.old == 0
            multiples = [Reading(size // own.old * own.new, Nearness.NEAR)] if is_multiple else []
            yield Stated(3, element, "size", axis, multiples)
        elif size != visit.dims()[axis] and visit.sizes.could_make(size):
            yield Stated(3, element, "size", axis)


def _slice(visit: Visit) -> Iterator[Stated]:
    starts, ends = visit.values(1), visit.values(2)
    axes = visit.values(3) if 3 in visit.inputs else range(len(starts))
    for element, (listed, start, end) in enumerate(zip(axes, starts, ends)):
        axis, step = listed % visit.rank(), (visit.values(4) or [1] * len(starts))[element]
        if (own := visit.varying().get(axis)) is None:
            siblings = (each for each in visit.flow.consumers[visit.node.inputs[0]] if each is not visit.node)
            is_one_of_several = any(each.op_type == "Slice" for each in siblings)  # which share out a width
            is_whole = start == 0 and end == visit.dims()[axis]
            nearness = Nearness.NEAR if isinstance(visit.dims()[axis], int) else Nearness.FAR
            for at, bound in ((1, start), (2, end)) if not (is_one_of_several or is_whole) else ():
                if isinstance(bound, int) and abs(bound) > SMALL and visit.sizes.could_make(bound, nearness):
                    yield Stated(at, element, "bound", axis)
            continue
        if isinstance(step, int) and (abs(step) > 2 or (abs(step) == 2 and visit.sizes.could_make(step))):
            yield Stated(4, element, "step", axis)
        if step == 1 and _undoes_a_fixed_growth(visit, own, start, end):
            continue
        for at, bound in ((1, start), (2, end)):
            if isinstance(bound, int) and not _is_safe_bound(visit, bound, own):
                yield Stated(at, element, "bound", axis, _from_the_far_end(bound, own))


def _is_safe_bound(visit: Visit, bound: int, axis: Factor) -> bool:
    is_beyond = isinstance(axis.old, int) and abs(bound) > axis.old + 1 and not visit.sizes.could_make(bound)
    return bound == 0 or abs(bound) >= _THE_END or is_beyond or is_at_an_end(bound, axis)


def _undoes_a_fixed_growth(visit: Visit, axis: Factor, start: object, end: object) -> bool:
    """Whether a Slice removes a fixed number of added positions, such as extra tokens or causal padding."""
    if not isinstance(start, int) or not isinstance(end, int) or start < 0 or 0 <= end < _THE_END:
        return False
    return axis.new - start + min(end, 0) in visit.sizes.olds and not visit.sizes.could_make(start, Nearness.SAME)


def _indices(visit: Visit) -> Iterator[Stated]:
    """Indices that all pick one inner position of a varying axis. `keep_only` handles several positions."""
    axes = indexed_axes(visit)
    for column, axis in enumerate(axes):
        if own := visit.varying().get(axis):
            inner = [x for x in _constants(visit, 1) if x[0] % len(axes) == column and not is_at_an_end(x[1], own)]
            if len({index for _, index in inner}) == 1 and len(inner) * len(axes) == len(visit.values(1)):
                yield from (Stated(1, at, "index", axis, _from_the_far_end(index, own)) for at, index in inner)


def indexed_axes(visit: Visit) -> Sequence[int]:
    """The axis that each column of a node's indices points into."""
    if not visit.node.op_type.endswith("ND"):
        return [visit.axis]
    first, count = visit.node.attribute("batch_dims", 0), (visit.facts[1].dims or (None,))[-1]
    return range(first, first + count if isinstance(count, int) else visit.rank())


def _count_along(visit: Visit, axis: object, noun: str) -> Iterator[Stated]:
    axis = axis % visit.rank() if isinstance(axis, int) else None
    own = visit.varying().get(-1 if axis is None else axis)
    for element, count in _constants(visit, 1):
        if own and (count > 1 or not is_at_an_end(count, own)):
            yield Stated(1, element, noun, axis, _from_the_far_end(count, own))
        elif count > SMALL and visit.sizes.could_make(count):
            yield Stated(1, element, noun, axis)


def _dft(visit: Visit) -> Iterator[Stated]:
    default = visit.node.attribute("axis", 1) if visit.editor.opset < 20 else -2
    return _count_along(visit, (*visit.values(2), default)[0], "length")


def _one_hot(visit: Visit) -> Iterator[Stated]:
    return (Stated(1, at, "depth") for at, depth in _constants(visit, 1) if visit.sizes.could_make(depth))


def _trilu(visit: Visit) -> Iterator[Stated]:
    axes = [own for axis, own in visit.varying().items() if axis >= visit.rank() - 2]
    for element, offset in _constants(visit, 1):
        if visit.sizes.could_make(offset) or (axes and abs(offset) > 1):
            yield Stated(1, element, "offset")


def _split(visit: Visit) -> Iterator[Stated]:
    """The parts of a Split, except the largest, which takes the rest, and a leading 1, which is a class token."""
    largest = _largest_part(visit)
    if (own := visit.varying().get(visit.axis)) and (largest is not None or not visit.is_fixed(1)):
        for element, size in _constants(visit, 1):
            if element != largest and not (element == 0 and is_at_an_end(size, own)):
                yield Stated(1, element, "part", visit.axis)


def rest_of_split(visit: Visit) -> tuple[int, Size] | None:
    """For a Split along an axis that varies, its largest part, and what the others leave for it."""
    if visit.node.op_type != "Split" or (largest := _largest_part(visit)) is None:
        return None
    own, parts = visit.varying().get(visit.axis), visit.values(1)
    return (largest, own.new - total(parts) + parts[largest]) if own else None


def _largest_part(visit: Visit) -> int | None:
    """The position of a Split's largest part. None unless all its parts were constants."""
    parts = visit.old_fact(1).values if visit.is_fixed(1) else None
    if not parts or None in parts or (max(parts) == 1 and len(parts) > 2) or len(parts) == 1:
        return None  # in a split into single positions, the number of parts would change
    return max(range(len(parts)), key=lambda at: (parts[at], at))


def _pad(visit: Visit) -> Iterator[Stated]:
    pads = visit.values(1)
    axes = [axis % visit.rank() for axis in visit.values(3) or range(visit.rank())]
    for element, amount in _constants(visit, 1):
        place = element % len(axes)
        axis, (before, after) = axes[place], pads[place :: len(axes)]
        if (own := visit.varying().get(axis)) is None:
            if abs(amount) > SMALL and visit.sizes.could_make(amount):
                yield Stated(1, element, "padding", axis)
        elif _is_safe_padding(visit, axis, before, after):
            continue
        elif same := same_padding(visit, axis, before, after):
            yield Stated(1, element, "padding", axis, [Reading(same[element >= len(axes)])])
        elif amount:
            yield Stated(1, element, "padding", axis, _up_to_a_length(amount, own) if before == 0 else [])


def _is_safe_padding(visit: Visit, axis: int, before: object, after: object) -> bool:
    """Whether it is a shift by 1, a border of 1 or a window's own padding, and not padding to a multiple."""
    if not isinstance(before, int) or not isinstance(after, int):
        return False
    old, added = visit.varying()[axis].old, before + after
    made_a_multiple = added > 0 and isinstance(old, int) and (old + added) % (2 * added) == 0
    is_shift_or_border = before == 1 and after in (0, 1, -1) and not made_a_multiple
    return is_shift_or_border or is_padding_of_windows(visit, axis, before, after)


def _up_to_a_length(amount: int, axis: Factor) -> list[Reading]:
    """Read the amount as padding up to a multiple, or up to one fixed length."""
    if not isinstance(axis.old, int) or amount <= 0:
        return []
    length = axis.old + amount
    steps = [step for step in range(amount + 1, min(length, 2**16) + 1) if length % step == 0]
    return [Reading(size, Nearness.FAR) for size in (*(-axis.new % step for step in steps), length - axis.new)]


INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Scatter")

STATED: dict[str, Callable[[Visit], Iterator[Stated]]] = {
    **dict.fromkeys(_ARITHMETIC.split(), _arithmetic),
    **dict.fromkeys(INDEXING, _indices),
    "AffineGrid": _affine_grid,
    "ConstantOfShape": _constant_of_shape,
    "DFT": _dft,
    "Expand": _expand,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "TopK": lambda visit: _count_along(visit, visit.node.attribute("axis", -1), "count"),
    "Trilu": _trilu,
}

# Inputs that hold sizes or axes, and no data. The rules above, or `targets`, handle the sizes.
NOT_DATA: dict[str, Sequence[int]] = {
    **dict.fromkeys(["AffineGrid", "Expand", "Reshape", "Split", "Tile", "TopK", "Trilu", "OneHot"], (1,)),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "CumSum", "Reduce"], (1,)),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Pad": (1, 3),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}


def is_data(op_type: str, at: int) -> bool:
    return at not in NOT_DATA.get("Reduce" if op_type.startswith("Reduce") else op_type, ())

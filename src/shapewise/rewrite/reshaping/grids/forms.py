"""Recognising grids: arrays each of whose entries counts along an axis that varies, or is the same along them all.

Anchor points, anchor boxes and the base of a `grid_sample` are all `rest + coordinate(i)`, where cell `i` of `n` has
the coordinate `low + span * (i + offset) * unit`. One such form must give every value, on every axis and every level.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapewise.dims import Size, Substitution, maximum, symbol, symbols_of
from shapewise.rewrite.reshaping.constants import FEWEST_TO_TELL
from shapewise.rewrite.reshaping.factors import Factor
from shapewise.rewrite.reshaping.grids.pieces import Piece, is_flattened, pieces_of
from shapewise.rewrite.reshaping.layouts import Layout
from shapewise.rewrite.reshaping.readings import OldSizes, is_round
from shapewise.rewrite.reshaping.visit import Visit

_LATEST_START = 2  # a count that starts later, or runs down, may depend on the length
_LARGE = 105 * 2**20  # a size at which borders and rounding no longer show
_NEARLY_0 = 2e-3  # as float16 may leave it
_OFFSETS = (0, 0.5, 1)  # a cell's start, its centre and its end


class Axis(NamedTuple):
    """An axis of a feature map, with the input's axis that it comes from."""

    cells: Factor
    image: Factor
    stride: int


def axis_of(cells: Factor, sizes: OldSizes) -> Axis:
    """Where it is not a whole number of times shorter than one axis of an input, it is its own image."""
    names = symbols_of(cells.new)
    if len(names) == 1 and (image := symbol(min(names))) in sizes.olds:
        stride = _LARGE / max(int(Substitution({min(names): _LARGE})(cells.new)), 1)
        if stride >= 1 and abs(stride - round(stride)) < 0.01:
            return Axis(cells, Factor(sizes.olds[image], image), round(stride))
    return Axis(cells, cells, 1)


# A unit is a fraction, from the number of cells, the image's size and the stride.
Unit = Callable[[Size, Size, int], tuple[Size, Size]]
CELL: Unit = lambda cells, image, stride: (1, 1)  # noqa: E731
IN_PIXELS: Sequence[Unit] = (  # these agree where the image is a multiple of the stride
    lambda cells, image, stride: (stride, 1),
    lambda cells, image, stride: (image // cells, 1),
    lambda cells, image, stride: (image, cells),
)
NORMALISED: Sequence[Unit] = (  # and so do the first two of these
    lambda cells, image, stride: (1, cells),
    lambda cells, image, stride: (stride, image),
    lambda cells, image, stride: (1, maximum(cells - 1, 1)),  # a linspace
)


class Form(NamedTuple):
    unit: Unit
    offset: float = 0
    low: float = 0
    span: float = 1

    def step(self, axis: Axis) -> float:
        """At the old size."""
        top, bottom = self.unit(axis.cells.old, axis.image.old, axis.stride)
        return self.span * int(top) / int(bottom)

    def start(self, axis: Axis) -> float:
        return self.low + self.offset * self.step(axis)


class Line(NamedTuple):
    """A piece that is `first` plus a multiple of each axis's `steps`. Those are 1 long on the axes that vary."""

    piece: Piece
    first: NDArray[Any]
    steps: Mapping[int, NDArray[Any]]  # for the axes along which some entry counts
    axes: Mapping[int, Axis]
    slack: NDArray[Any]  # how far rounding may have moved each entry

    @property
    def is_still(self) -> NDArray[Any]:
        """Which entries count along no axis."""
        return np.asarray(sum((each != 0 for each in self.steps.values()), np.zeros(self.first.shape)) == 0)


def lines_of(array: NDArray[Any], layouts: Mapping[int, Layout], visit: Visit) -> list[Line]:
    """One for each piece. Empty unless every piece is a line."""
    lines = [_line_of(piece, visit) for piece in pieces_of(array, layouts)]
    return [] if any(each is None for each in lines) else list(filter(None, lines))


@np.errstate(all="ignore")  # a mask may hold the lowest float, whose multiples overflow
def _line_of(piece: Piece, visit: Visit) -> Line | None:
    array, cells = piece.array, piece.cells
    if array.dtype.kind not in "if" or array.itemsize < 2 or not array.size or not np.isfinite(array).all():
        return None
    if any(each.old == 1 for each in cells.values()):
        return None  # one cell does not show which entries count
    axes = {at: axis_of(each, visit.sizes) for at, each in cells.items()}
    slack, array = _slack(array, axes), array.astype(np.float64)
    first = array[tuple(slice(1 if at in cells else None) for at in range(array.ndim))]
    indices, steps = np.indices(array.shape, sparse=True), {}
    for at, each in cells.items():
        rise = array.take([-1], at)[tuple(map(slice, first.shape))] - first
        if (is_counting := np.abs(rise) > slack).any():
            steps[at] = np.where(is_counting, rise / (int(each.old) - 1), 0)
    is_line = (np.abs(first + sum(steps[at] * indices[at] for at in steps) - array) <= slack).all()
    for at in (each for each in steps if is_flattened(cells[each].new)):  # only to name every place of such an axis
        is_line &= cells[at].new in visit.places and (steps[at] == ((steps[at] != 0) & (first == 0))).all()
    return Line(piece, first, steps, axes, slack) if is_line else None


def _slack(array: NDArray[Any], axes: Mapping[int, Axis]) -> NDArray[Any]:
    largest = np.abs(array.astype(np.float64)).max(tuple(axes), keepdims=True)
    if array.dtype.kind != "f":
        return np.asarray(largest * 1e-13)
    if array.itemsize == 2:
        return np.asarray(largest * 1.5 * float(np.finfo(np.float16).eps))
    # A box's side is a difference of coordinates, and has their rounding.
    image = max((int(each.image.old) for each in axes.values()), default=1)
    scale = np.where(largest > _LATEST_START, image, np.minimum(100 * largest, 1))
    return np.asarray(np.maximum(largest, scale) * 4 * float(np.finfo(np.float32).eps))


def counted(lines: Sequence[Line]) -> list[tuple[Line, int]]:
    """Each axis along which something counts."""
    return [(line, at) for line in lines for at in line.steps]


def forms_of(lines: Sequence[Line]) -> list[Form]:
    """The forms that give every coordinate, the likeliest first."""
    runs = counted(lines)
    if not runs or any(np.max(sum(each != 0 for each in line.steps.values())) > 1 for line in lines):
        return []
    line, at = max(runs, key=lambda run: run[0].piece.array.shape[run[1]])
    if line.piece.array.shape[at] < FEWEST_TO_TELL:
        return []
    forms = [form for form in _candidates(line, at) if all(_gives(form, *run) for run in runs)]
    if fixed := [form for form in forms if form.unit not in NORMALISED]:
        return fixed
    is_blurred = len({form.unit is NORMALISED[-1] for form in forms}) > 1  # as float16 may leave them
    return [] if is_blurred else forms


def shows_levels(lines: Sequence[Line]) -> bool:
    """Whether it has coordinates in the rows and columns of an image, or values that change just where levels do."""
    if counted(lines):
        return bool(forms_of(lines)) and all(len(line.axes) > 1 for line in lines)
    return len({line.first.tobytes() for line in lines if len(line.axes) > 1}) > 1


def _candidates(line: Line, at: int) -> Iterator[Form]:
    yield from (Form(CELL, offset) for offset in (*_OFFSETS, -0.5))
    for unit in IN_PIXELS if line.axes[at].stride > 1 else ():
        yield from (*(Form(unit, offset) for offset in _OFFSETS), Form(unit, 0.5, -0.5))
    is_counting = line.steps[at] != 0
    step, start = line.steps[at][is_counting].mean(), line.first[is_counting].mean()
    for unit in NORMALISED if line.piece.array.dtype.kind == "f" else ():
        for offset in _OFFSETS[: 1 if unit is NORMALISED[-1] else None]:
            low = start - offset * step
            ends = [_typed(each) for each in (low, low + step / Form(unit).step(line.axes[at]))]
            yield Form(unit, offset, ends[0], ends[1] - ends[0])


def _typed(number: float) -> float:
    """The nearest number of one digit, or multiple of pi."""
    if abs(number) < _NEARLY_0:
        return 0
    return min(float(f"{number:.0e}"), round(number / math.pi) * math.pi, key=lambda each: abs(each - number))


def _gives(form: Form, line: Line, at: int) -> bool:
    """Whether it gives the coordinates, or the centres of boxes whose corners lie evenly about them."""
    axis, is_counting = line.axes[at], line.steps[at] != 0
    slack = 2 * line.slack[is_counting].max()
    drift = (line.steps[at][is_counting] - form.step(axis)) * (int(axis.cells.old) - 1)
    around = np.sort(line.first[is_counting] - form.start(axis))
    return bool(np.abs(drift).max() <= slack and np.abs(around + around[::-1]).max() <= slack)


def is_surely_normalised(form: Form, lines: Sequence[Line]) -> bool:
    """Whether a divisor that somebody typed would hardly have given the same values, as `i / 16` does for 16 cells."""
    axes = [line.axes[at] for line, at in counted(lines)]
    if not {abs(form.low), abs(form.low + form.span)} <= {0, 0.5, 1, math.pi, math.tau}:
        return False
    is_centred = form.low == -form.span / 2 and (form.offset == 0.5 or form.unit is NORMALISED[-1])
    if len({each.image.old for each in axes}) > 1 or is_centred:
        return True
    steps = [abs(form.step(each)) for each in axes]
    is_typed = all(is_round(step, 1e-6) or not math.log2(step) % 1 or round(1 / step) == 255 for step in steps)
    return form.unit is NORMALISED[-1] and not is_typed


def counts_in_whole_steps(line: Line) -> bool:
    """Each entry has its own start and step. Along two axes one may count down, as differences of positions do."""
    steps = list(line.steps.values())
    if not steps:
        return True
    if any(line.piece.array.shape[at] < FEWEST_TO_TELL for at in line.steps) or any((x % 1).any() for x in steps):
        return False
    lowest, highest = min(map(np.min, steps)), max(map(np.max, steps))
    starts_early = 0 <= line.first.min() <= line.first.max() <= _LATEST_START and not (line.first % 0.5).any()
    return bool(starts_early and lowest >= 1 - len(steps) and (highest <= 1 or len(steps) == 1))

"""The sides of anchor boxes. One family of detectors gives them in pixels, and another as shares of the image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.rewrite.reshaping.grids.forms import Axis, Line

Level = Sequence[tuple[Axis, NDArray[Any]]]  # for each axis of one level, the sides along it, in pixels
BOX = 4  # numbers: a centre, and then its sides
_CLOSE = 1e-4
_USUAL_SIZES = range(32, 2049, 32)


def side_entries(line: Line, rest: NDArray[Any]) -> Mapping[int, tuple[NDArray[Any], int]]:
    """By axis, which entries of `rest` measure a box along it, and 2 where those are half sides about its centre."""
    found = {}
    boxes = [axis for axis, size in enumerate(rest.shape) if size == BOX]
    for at, steps in line.steps.items():
        if (rest[steps != 0] != 0).any():
            found[at] = steps != 0, 2
        elif after := [x for x in (np.roll(steps != 0, 2, axis) for axis in boxes) if line.is_still[x].all()]:
            found[at] = after[-1], 1
    return found


def may_be_shares(levels: Sequence[Level]) -> bool:
    """Whether the finest level's sides look typed as shares, and do not just follow the strides."""
    shares = [sides / int(axis.image.old) for axis, sides in levels[0]]
    is_typed = np.concatenate([_is_whole(100 * each) for each in shares])
    if not _is_square(levels[0]):
        return _have_a_square(shares) or bool(is_typed.all())
    is_rounded = all(_is_whole(sides).all() for _, sides in levels[0])
    return not _follow_strides(levels) and bool(is_typed.all() if is_rounded else is_typed.any())


def may_be_pixels(levels: Sequence[Level]) -> bool:
    pixels = [sides for _, sides in levels[0]]
    if _is_square(levels[0]):
        return any(_is_whole(each).any() for each in pixels)
    return _have_a_square(pixels) or all(_is_whole(each).all() for each in pixels)


def may_be_fitted(levels: Sequence[Level]) -> bool:
    """Whether numbers that belong to no known axis may be the sides of boxes, scaled by the size of either axis."""
    return any(
        np.median(sides) < 1
        or _are_rescaled(axis, sides)
        or may_be_shares([level[at : at + 1] for level in levels if level[at:]])
        for at, (axis, sides) in enumerate(levels[0])
    )


def _are_rescaled(axis: Axis, sides: NDArray[Any]) -> bool:
    """Whether they are whole pixels in an image of another usual size, as `anchors * size / 416` are."""
    in_others = np.outer(_USUAL_SIZES, sides) / int(axis.image.old)
    return not _is_whole(sides * axis.stride).all() and bool(_is_whole(in_others).all(1).any())


def _is_square(level: Level) -> bool:
    return len({axis.image.old for axis, _ in level}) == 1


def _have_a_square(sides: Sequence[NDArray[Any]]) -> bool:
    """Whether some box is as wide as it is high."""
    return sides[0].shape == sides[-1].shape and bool(np.isclose(sides[0], sides[-1], _CLOSE, 0).any())


def _follow_strides(levels: Sequence[Level]) -> bool:
    """Whether several levels each have a side of the same number of strides."""
    counts = [set((sides / axis.stride).round(3).tolist()) for level in levels for axis, sides in level]
    return len({level[0][0].stride for level in levels}) > 1 and bool(set.intersection(*counts))


def _is_whole(numbers: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.isclose(numbers, numbers.round(), _CLOSE / 10, 0))

"""Operators that pad, crop and fold the axes of an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shapewise.dims import Size, eq, ge, le, lt
from shapewise.graph.dtypes import FLOATS, STRING
from shapewise.opkit.indexing import Window
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import slide, spread
from shapewise.opkit.tensor import Element, Tensor
from shapewise.ops.common.shapes import sizes_from


def _padded_size(op: Op, x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Size:
    size = x.shape[axis]
    if before == after == 0:
        return size
    padded = size + before + after
    op.require(ge(padded, 0))
    if mode != "constant":  # the new elements are copies of those that cropping leaves
        kept = size + op.minimum(before, 0) + op.minimum(after, 0)
        op.require(ge(kept, 1), *(eq(other, 0) for other in x.shape))
        op.require(ge(size, 1), eq(padded, 0))
        if mode == "reflect":
            for amount in (before, after):
                op.require(lt(amount, kept), le(amount, 0), eq(x.size, 0))
    return padded


def _padded_values(x: Tensor, amounts: Sequence[tuple[int, int]], mode: Any, filler: Element) -> list[Element] | None:
    """Pads the positions of the elements, since numpy cannot pad with formulas."""
    places = np.arange(len(x.elements)).reshape(x.fixed_shape)
    for axis, (before, after) in enumerate(amounts):
        if (cropped := max(-before, 0) + max(-after, 0)) > places.shape[axis]:
            return None
        places = places.take(np.arange(places.shape[axis] - cropped) + max(-before, 0), axis)
    widths = [(max(before, 0), max(after, 0)) for before, after in amounts]
    elements = (filler, *x.elements)
    return [elements[place] for place in np.pad(places + 1, widths, mode).flat]


@operator("Pad", since=2, index_map="stated")
@operator("Pad", domain="com.microsoft", index_map="stated")
def pad(
    op: Op, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise CannotRun(f"{mode!r} is not a way to pad")
    listed = range(x.rank) if axes is None else axes.ints
    if listed is None:
        op.map_is_undetermined()
        return x.with_shape([op.unknown() for _ in x.shape])
    count = len(listed)
    op.require_equal(pads.size, 2 * count)
    given = pads.values or (None,) * (2 * count)
    amounts: list[tuple[Element, Element]] = [(0, 0)] * x.rank
    places = {}
    for at, axis in enumerate(op.axes(listed, x.rank)):
        amounts[axis] = given[at], given[count + at]
        places[axis] = at, count + at

    def padded(axis: int) -> Size:
        if None not in amounts[axis]:
            return _padded_size(op, x, axis, *amounts[axis], mode)
        added = [op.origin(1, at) if given[at] is None else given[at] for at in places[axis]]
        return op.unknown(same_as=("pad", op.simplest(x.shape[axis]), *added))  # not size_from: a pad may be negative

    result = x.with_shape(map(padded, range(x.rank)))
    for axis, amount in enumerate(amounts):
        if amount == (0, 0):
            op.link(axis, {0: axis}, broadcasts=True)
        elif None not in amount:
            op.maps(slide, axis, Window(1, 1, 1, *amount, same=False), 0, mode)
    if x.values is None or x.dtype == STRING or not pads.ints or not result.is_small or not result.size:
        return result
    filler = (0.0 if x.dtype in FLOATS else 0) if value is None else value.item if value.dtype == x.dtype else None
    return Tensor(x.dtype, result.dims, _padded_values(x, amounts, mode, filler))


@operator("CenterCropPad", index_map="stated")
def center_crop_pad(op: Op, x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = op.axes(axes or range(x.rank), x.rank)
    op.require_equal(shape.size, len(chosen))
    op.link_all_but(*chosen)
    new = dict(zip(chosen, sizes_from(op, 1)))
    return x.with_shape(new.get(axis, size) for axis, size in enumerate(x.shape))


def _divided(op: Op, size: Size, parts: int) -> Size:
    op.require(eq(size % parts, 0))
    return size // parts


@operator("DepthToSpace", "SpaceToDepth", index_map="stated")
def move_blocks(op: Op, x: Tensor, *, blocksize: int) -> Tensor:
    batch, channels, *spatial = op.shape_of(x, 4)
    op.require(ge(blocksize, 1))
    op.link(0, {0: 0})
    for axis in 2, 3:
        if op.op_type == "DepthToSpace":
            op.maps(spread, axis, blocksize, blocksize)
        else:
            op.slide(axis, blocksize, stride=blocksize)
    if op.op_type == "DepthToSpace":
        return x.with_shape((batch, _divided(op, channels, blocksize**2), *(size * blocksize for size in spatial)))
    return x.with_shape((batch, channels * blocksize**2, *(_divided(op, size, blocksize) for size in spatial)))

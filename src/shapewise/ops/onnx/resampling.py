"""Operators that sample an image at other positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shapewise.dims import Dim, Size, eq, exact_quotient, ge, maximum, minimum
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.opkit.indexing import Spread
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import Operands, spread
from shapewise.opkit.tensor import Element, Tensor, Undetermined
from shapewise.ops.common.float16 import AmbiguousFloat
from shapewise.ops.common.shapes import sizes_from
from shapewise.ops.common.values import as_ratio, assume_exact_floats, cast, multiply, stored_as
from shapewise.ops.common.windows import image, require_positive, require_shape

_SIZES = 3  # the input of Resize that holds them
_EVEN_COORDINATES = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# 152x95 in a box of 12 has a side of 7.5, which becomes 7. Nearly all other halves round up, as in the formula.
_NO_HALVES = "no side of a Resize that keeps the aspect ratio comes to exactly a half, which float32 may round down"


def _count_interpolation(op: Op, result: Tensor, mode: str, axes: int) -> Tensor:
    """A multiply and an add for each neighbour. Taking the nearest only moves data."""
    if mode != "nearest" and axes:
        op.flops(result, 2 * (4 if "cubic" in mode else 2) ** axes)
    return result


def _resized(op: Op, x: Tensor, axes: Sequence[int], sizes: Sequence[Size]) -> Tensor:
    new = dict(zip(axes, sizes))
    for axis in range(x.rank):
        if axis not in new:
            _link_unchanged(op, axis)
    result = x.with_shape(new.get(axis, size) for axis, size in enumerate(x.shape))
    # Which axes change can depend on the sizes, so the count goes by the rank: all but the batch and the channels.
    return _count_interpolation(op, result, op.attribute("mode", "nearest"), x.rank - 2 if x.rank > 2 else x.rank)


def _link_unchanged(op: Op, axis: int, stated: tuple[int, int] | None = None) -> None:
    """Link an axis that keeps its size, except in TensorFlow's coordinate modes, which shift even that axis."""
    if not op.attribute("coordinate_transformation_mode", "").startswith("tf_"):
        op.link(axis, {0: axis}, stated=stated)


def _spread_evenly(op: Op, axis: int, stated: tuple[int, int] | None = None) -> None:
    """Where the axis grows by a whole factor, most coordinate modes treat each position of the input alike."""
    mode, coordinates = op.attribute("mode", "nearest"), op.attribute("coordinate_transformation_mode", "half_pixel")
    if op.attribute("antialias") or coordinates not in _EVEN_COORDINATES:
        return
    rounding = op.attribute("nearest_mode", "round_prefer_floor")
    only_repeats = mode == "nearest" and rounding.startswith("floor" if coordinates == "asymmetric" else "round")
    op.maps(_spreads, axis, mode, 0 if only_repeats else 2 if "cubic" in mode else 1, stated)


def _spreads(node: Operands, axis: int, mode: str, neighbours: int, stated: tuple[int, int] | None) -> Iterator[Spread]:
    old, new = node.input(0)[axis], node.output()[axis]
    factor = None if old == 0 else exact_quotient(new, old)
    # Unless the factor is a power of 2, the weights of an interpolation round differently at each position.
    if isinstance(factor, int) and factor > 1 and (mode == "nearest" or factor.bit_count() == 1):
        yield from spread(node, axis, (2 * neighbours + 1) * factor, factor, neighbours * factor, stated)


def _scaled_size(op: Op, size: Size, scale: Element, at: int) -> Size:
    if isinstance(scale, AmbiguousFloat):
        outcomes = set() if isinstance(size, Dim) else {_scaled_size(op, size, each, at) for each in scale.outcomes}
        if len(outcomes) == 1:
            return outcomes.pop()
    if scale is None or isinstance(scale, AmbiguousFloat):
        scales = 1 if op.op_type == "Upsample" or op.opset < 11 else 2
        return op.unknown(same_as=("scale", op.simplest(size), op.origin(scales, at)))
    ratio = as_ratio(scale)
    if ratio is None:
        raise CannotRun(f"it cannot scale by {scale}")
    op.require(ge(ratio.numerator, ratio.denominator if op.op_type == "Upsample" else 1))
    if ratio.denominator == 1 and not ratio.drifts:
        return size * ratio.numerator
    scaled = cast(op, stored_as(FLOAT, multiply(cast(op, size, FLOAT), scale)), INT64)
    return op.unknown() if scaled is None else scaled


def _scaled(op: Op, x: Tensor, axes: Sequence[int], scales: Tensor) -> Tensor:
    factors = scales.values or (None,) * len(axes)
    op.require_equal(scales.size, len(axes))
    sizes = [_scaled_size(op, x.shape[axis], scale, at) for at, (axis, scale) in enumerate(zip(axes, factors))]
    for axis, scale in zip(axes, factors):
        if scale == 1:
            _link_unchanged(op, axis)
        elif isinstance(scale, float) and scale.is_integer():
            _spread_evenly(op, axis)
    return _resized(op, x, axes, sizes)


def _in_proportion(op: Op, old: Sequence[Size], limits: Sequence[Size], policy: str) -> list[Size]:
    """The sizes under `keep_aspect_ratio_policy`: one scale keeps all within their limits, or makes all reach them."""
    if policy not in ("not_larger", "not_smaller"):
        raise CannotRun(f"{policy!r} is not an aspect ratio policy")
    require_positive(op, *old, *(limits if policy == "not_larger" else ()))
    op.require(*(ge(limit, 1) for limit in limits))  # or the scale would be 0
    if Dim not in map(type, (*old, *limits)):
        scales = [np.float32(int(limit)) / np.float32(int(size)) for limit, size in zip(limits, old)]
        scale = min(scales) if policy == "not_larger" else max(scales)
        return [int(float(scale * np.float32(int(size))) + 0.5) for size in old]
    assume_exact_floats(op)
    if len(set(old)) > 1:
        op.assume(_NO_HALVES)
    pick = minimum if policy == "not_larger" else maximum
    return [
        pick(*(limit if by == size else (2 * limit * size + by) // (2 * by) for limit, by in zip(limits, old)))
        for size in old
    ]


@operator("Upsample", since=7, index_map="stated")
@operator("Resize", since=10, index_map="stated")
def upsample(op: Op, x: Tensor, scales: Tensor) -> Tensor:
    return _scaled(op, x, range(x.rank), scales)


@operator("Resize", since=11, index_map="stated")
def resize(
    op: Op,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """The region of interest does not affect the shape: onnxruntime scales the whole input."""
    chosen = op.axes(axes or range(x.rank), x.rank)
    if len(set(chosen)) != len(chosen):
        raise CannotRun("it names an axis twice")
    if sizes is None or sizes.size == 0:
        if scales is None:
            raise CannotRun("it has neither scales nor sizes")
        return _scaled(op, x, chosen, scales)
    if scales is not None and scales.dims is not None:
        if op.decide(eq(scales.size, 0)) is None and op.decide(eq(sizes.size, 0)) is None:
            raise Undetermined("either its scales or its sizes may be empty")
        op.require_equal(scales.size, 0)
    op.require_equal(sizes.size, len(chosen))
    old, new = [x.shape[axis] for axis in chosen], sizes_from(op, _SIZES)
    if keep_aspect_ratio_policy != "stretch":
        return _resized(op, x, chosen, _in_proportion(op, old, new, keep_aspect_ratio_policy))
    for at, (before, after) in enumerate(zip(old, new)):
        # A height or a width that happens to keep its size is still interpolated, as at any other size.
        if before == after and chosen[at] < 2 < x.rank:
            _link_unchanged(op, chosen[at], stated=(_SIZES, at))
        if before != after:  # an axis is empty before and after, or neither
            op.require(ge(before, 1), eq(after, 0))
            op.require(ge(after, 1), eq(before, 0))
            _spread_evenly(op, chosen[at], stated=(_SIZES, at))
    return _resized(op, x, chosen, new)


@operator("GridSample", index_map="stated")
@operator("GridSample", domain="com.microsoft", index_map="stated")
def grid_sample(op: Op, x: Tensor, grid: Tensor, *, mode: str = "linear") -> Tensor:
    batch, channels, spatial = image(x)
    other, *sizes, coordinates = op.shape_of(grid, x.rank)
    op.require_equal(coordinates, len(spatial))
    op.link(0, {0: 0, 1: 0})
    result = x.with_shape((op.require_equal(batch, other), channels, *sizes))
    return _count_interpolation(op, result, mode, len(spatial))


@operator("AffineGrid", index_map="stated")
def affine_grid(op: Op, theta: Tensor, size: Tensor) -> Tensor:
    rank = len(size.elements) - 2
    if rank not in (2, 3):
        raise CannotRun("it needs 4 or 5 sizes")
    batch = op.shape_of(theta, 3)[0]
    require_shape(op, theta, batch if size.elements[0] is None else size.elements[0], rank, rank + 1)
    result = theta.with_shape((batch, *(op.size_from(1, 2 + at) for at in range(rank)), rank))
    op.flops(result, 2 * rank)
    op.link(0, {0: 0}, stated=(1, 0))
    return result

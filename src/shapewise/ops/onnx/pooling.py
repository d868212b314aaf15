"""Pools, and the operators that put windows back together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from shapewise.dims import Size, ceil_divide, eq, ge, le, lt, product
from shapewise.graph.dtypes import INT64
from shapewise.opkit.indexing import Window
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import UNKNOWN_FACTOR
from shapewise.ops.common.indices import require_in_range, require_within
from shapewise.ops.common.shapes import sizes_from
from shapewise.ops.common.spans import column_span
from shapewise.ops.common.windows import (
    channels_last,
    image,
    image_shape,
    positions,
    require_positive,
    require_shape,
    slide_windows,
    windows,
)


def _pooled_size(op: Op, size: Size, window: Window, ceil_mode: int) -> Size:
    stride, slack = window.stride, window.slack(size)
    if window.same:  # onnxruntime pads as if there were no dilation
        slack = (ceil_divide(size, stride) - 1) * stride + window.kernel - window.extent
    elif ceil_mode:  # a last window that would start in the padding is dropped
        slack = op.minimum(slack, size + window.before - stride)
    count = ceil_divide(slack, stride) + 1
    op.require(ge(count, 0))
    # onnxruntime rounds toward zero, so a window that overhangs by less than a stride still gives one element.
    return count if ceil_mode else op.maximum(slack // stride + 1, op.minimum(count, 1))


def _pool_input(op: Op, x: Tensor) -> tuple[Size, Size, Sequence[Size]]:
    batch, channels, spatial = image(x, channels_last(op))
    for size in (channels, *spatial):
        if not op.decide(ge(size, 1)):
            op.require(ge(size, 1), eq(batch, 0))
    if not op.wants(1):  # MaxPool's indices count through the whole tensor
        for axis in 0, -1 if channels_last(op) else 1:
            op.link(axis, {0: axis})
    return batch, channels, [op.simplest(size) for size in spatial]


@operator("AveragePool", "LpPool", index_map="stated")
@operator("NhwcMaxPool", domain="com.microsoft", index_map="stated")
def pool(op: Op, x: Tensor) -> Tensor:
    batch, channels, spatial = _pool_input(op, x)
    kernel = op.attribute("kernel_shape", ())
    if len(kernel) != len(spatial):
        raise CannotRun(f"its kernel does not have {len(spatial)} axes")
    sizes, each = [], windows(op, kernel)
    for size, window in zip(spatial, each):
        op.require(lt(op.maximum(window.before, window.after), window.extent))
        sizes.append(_pooled_size(op, size, window, op.attribute("ceil_mode", 0)))
    slide_windows(op, each)
    op.flops(batch, channels, *sizes, *kernel)
    return x.with_shape(image_shape(batch, channels, sizes, channels_last(op)))


class _PoolIndices(Tensor):
    """Positions in a MaxPool's flattened input. Whatever the data, the greatest is at least `reach`."""

    __slots__ = ("reach",)

    def __init__(self, shape: Iterable[Size], reach: Size) -> None:
        super().__init__(INT64, shape)
        self.reach = reach

    def key(self) -> Hashable:
        return super().key(), self.reach

    def map(self, change: Callable[[Size], Size]) -> Tensor:
        return _PoolIndices(map(change, self.shape), change(self.reach))


@operator("MaxPool", index_map="stated")
def max_pool(op: Op, x: Tensor, *, kernel_shape: Sequence[int] = (), storage_order: int = 0) -> list[Tensor]:
    result = pool(op, x)
    if not op.wants(1):
        return [result]
    axes = list(zip(x.shape[2:], result.shape[2:], windows(op, kernel_shape)))
    position = x.shape[0] * x.shape[1] - 1  # of the last window's first element
    for size, count, window in reversed(axes) if storage_order else axes:
        position = position * size + (0 if window.same else op.maximum((count - 1) * window.stride - window.before, 0))
    return [result, _PoolIndices(result.shape, position)]


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", index_map="stated")
def global_pool(op: Op, x: Tensor) -> Tensor:
    batch, channels, spatial = _pool_input(op, x)
    op.flops(x)
    return x.with_shape(image_shape(batch, channels, [1] * len(spatial), channels_last(op)))


@operator("MaxUnpool", indices=[1])
def max_unpool(
    op: Op, x: Tensor, indices: Tensor, output_shape: Tensor | None = None, *, kernel_shape: Sequence[int]
) -> Tensor:
    batch, channels, *spatial = op.shape_of(x, len(kernel_shape) + 2)
    require_shape(op, indices, *x.shape)
    sizes = [window.covering(size) for size, window in zip(spatial, windows(op, kernel_shape))]
    require_positive(op, *sizes)
    result = least = x.with_shape((batch, channels, *sizes))
    if output_shape is not None:
        require_shape(op, output_shape, x.rank)
        result = x.with_shape(sizes_from(op, 2))
        op.require(le(least.size, result.size))
    if isinstance(indices, _PoolIndices):
        op.require(lt(indices.reach, result.size), eq(indices.size, 0))
    require_within(op, indices, 0, result.size)
    return result


@operator("Col2Im", index_map="batch")
def columns_to_image(op: Op, x: Tensor, image_sizes: Tensor, block_sizes: Tensor) -> Tensor:
    batch, rows, columns = op.shape_of(x, 3)
    require_shape(op, block_sizes, *image_sizes.shape)
    sizes, block = sizes_from(op, 1), sizes_from(op, 2)
    op.require_equal(columns, product([positions(op, *axis) for axis in zip(sizes, windows(op, block))]))
    op.require(eq(rows % product(block), 0))
    op.flops(x)
    return x.with_shape((batch, rows // product(block), *sizes))


@operator("RoiAlign", indices=[2], index_map="stated")
def roi_align(
    op: Op,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
) -> Tensor:
    count = op.require_equal(op.shape_of(rois, 2)[0], *op.shape_of(batch_indices, 1))
    op.require_equal(rois.shape[1], 4)
    result = x.with_shape((count, op.shape_of(x, 4)[1], output_height, output_width))
    require_in_range(op, batch_indices, x.shape[0], from_end=False)
    op.link(0, {1: 0, 2: 0})
    op.link(1, {0: 1})
    # An adaptive ratio depends on each region's size.
    op.flops(result, 8, sampling_ratio**2 if sampling_ratio > 0 else UNKNOWN_FACTOR)
    return result


@operator("MaxRoiPool", indices=[1], index_map="stated")
def max_roi_pool(op: Op, x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int]) -> Tensor:
    count, width = op.shape_of(rois, 2)
    op.require_equal(width, 5)
    batch_indices = Tensor(INT64, [count], span=column_span(op, rois, 0) if rois.shape[1] == 5 else None)
    require_in_range(op, batch_indices, op.shape_of(x, 4)[0], from_end=False)
    rows, columns = pooled_shape
    op.link(0, {1: 0})
    op.link(1, {0: 1})
    op.flops(UNKNOWN_FACTOR)  # it depends on each region's size
    return x.with_shape((count, op.shape_of(x, 4)[1], rows, columns))

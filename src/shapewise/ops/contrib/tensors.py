"""onnxruntime's variants of standard operators."""

from __future__ import annotations

from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.indices import require_in_range
from shapewise.ops.common.shapes import sizes_from
from shapewise.ops.onnx.convolution import transposed
from shapewise.ops.onnx.selection import unique
from shapewise.ops.onnx.slicing import gather
from shapewise.ops.onnx.sources import range_
from shapewise.ops.onnx.views import known_axes, unsqueeze


@operator("Range", domain="com.microsoft", flops=1, index_map="whole")
def range_with_default_step(op: Op, start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return range_(op, start, limit, delta or Tensor(start.dtype, (), [arithmetic.cast(op, 1, start.dtype)]))


@operator("ExpandDims", domain="com.microsoft", view=True, index_map="stated")
def expand_dims(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    result = unsqueeze(op, x, axis)
    added = op.axes(known_axes(axis), result.rank)
    for own, kept in enumerate(at for at in range(result.rank) if at not in added):
        op.link(kept, {0: own})
    return result


@operator("CropAndResize", domain="com.microsoft", indices=[2], index_map="stated")
def crop_and_resize(
    op: Op, x: Tensor, boxes: Tensor, batch_indices: Tensor, crop_size: Tensor, *, mode: str = "bilinear"
) -> Tensor:
    count, _ = op.require_same_shape(boxes.shape, (*op.shape_of(batch_indices, 1), 4))
    op.require_same_shape(crop_size.shape, [2])
    result = x.with_shape((count, op.shape_of(x, 4)[1], *sizes_from(op, 3)))
    require_in_range(op, batch_indices, x.shape[0], from_end=False)
    op.link(0, {1: 0, 2: 0})
    op.link(1, {0: 1})
    bilinear = mode.lower() == "bilinear"
    op.flops(8 if bilinear else 0, result)  # a product and a sum for each of four neighbours
    op.reads(0, op.minimum(x.size, result.size * (4 if bilinear else 1)))
    return result


@operator("ConvTransposeWithDynamicPads", domain="com.microsoft", index_map="batch")
def conv_transpose_padded(op: Op, x: Tensor, w: Tensor, pads: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    return transposed(op, x, w, b, None if pads is None else sizes_from(op, 2))


@operator("TorchEmbedding", domain="com.microsoft", indices=[1])
def torch_embedding(op: Op, weight: Tensor, indices: Tensor) -> Tensor:
    return gather(op, weight, indices)


@operator("Unique", domain="com.microsoft", index_map="whole")
def unique_in_order_of_appearance(op: Op, x: Tensor) -> list[Tensor]:
    op.shape_of(x, 1)
    distinct, _, inverse, counts = unique(op, x, sorted=0)
    return [distinct, inverse, counts]

"""Operators that onnxruntime had before ONNX gave them a standard form."""

from __future__ import annotations

from shapewise.ops import arithmetic
from shapewise.ops.op import Op
from shapewise.ops.registry import operator
from shapewise.ops.sources import range_, sizes_from
from shapewise.ops.tensor import Tensor
from shapewise.ops.views import unsqueeze


@operator("Range", domain="com.microsoft", flops=1)
def range_with_default_step(op: Op, start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return range_(op, start, limit, delta or Tensor(start.dtype, (), [arithmetic.cast(op, 1, start.dtype)]))


@operator("ExpandDims", domain="com.microsoft", view=True)
def expand_dims(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    return unsqueeze(op, x, axis)


@operator("CropAndResize", domain="com.microsoft")
def crop_and_resize(
    op: Op, x: Tensor, boxes: Tensor, batch_indices: Tensor, crop_size: Tensor, *, mode: str = "bilinear"
) -> Tensor:
    count, _ = op.require_same_shape(boxes.shape, (*op.shape_of(batch_indices, 1), 4))
    op.require_same_shape(crop_size.shape, [2])
    result = x.with_shape((count, op.shape_of(x, 4)[1], *sizes_from(op, 3)))
    bilinear = mode.lower() == "bilinear"
    op.flops(8 if bilinear else 0, result)  # a product and a sum for each of four neighbours
    op.reads(0, op.minimum(x.size, result.size * (4 if bilinear else 1)))
    return result

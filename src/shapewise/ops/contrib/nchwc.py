"""The operators of onnxruntime's blocked layout, in which channels are padded to the processor's vector width."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import ceil_divide, le
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.windows import channels_last, image, image_shape
from shapewise.ops.onnx.convolution import conv
from shapewise.ops.onnx.pooling import global_pool, pool
from shapewise.ops.onnx.resampling import upsample

_NCHWC = "com.microsoft.nchwc"
_WIDEST_BLOCK = 16  # every other block size divides it

operator("Conv", domain=_NCHWC)(conv)
operator("MaxPool", "AveragePool", domain=_NCHWC)(pool)
operator("GlobalMaxPool", "GlobalAveragePool", domain=_NCHWC)(global_pool)


@operator("ReorderInput", domain=_NCHWC)
def to_blocks(op: Op, x: Tensor) -> Tensor:
    """The file does not record the block size, so the padding is unknown unless no processor needs any."""
    batch, channels, spatial = image(x, channels_last(op))
    padding = op.unknown(ceil_divide(channels, _WIDEST_BLOCK) * _WIDEST_BLOCK - channels)
    return x.with_shape((batch, channels + padding, *spatial))


@operator("ReorderOutput", domain=_NCHWC)
def from_blocks(op: Op, x: Tensor, *, channels: int) -> Tensor:
    batch, padded, spatial = image(x)
    op.require(le(channels, padded))
    return x.with_shape(image_shape(batch, channels, spatial, channels_last(op)))


@operator("Upsample", domain=_NCHWC)
def blocked_upsample(op: Op, x: Tensor, *, scales: Sequence[int]) -> Tensor:
    return upsample(op, x, Tensor.vector(scales))

"""Operators that onnxruntime keeps in the default domain, though the standard does not have them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from shapewise.dims import Size, ge
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import shift
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.ops.onnx.slicing import slice_

Copied = TypeVar("Copied", bound=Fact)

_FLOPS = {"Scale": 1, "Affine": 2, "ImageScaler": 2, "ScaledTanh": 3, "ParametricSoftplus": 3}

operator("DynamicSlice", index_map="stated")(slice_)


@operator("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(op: Op, x: Copied) -> Copied:
    return x


@operator(*_FLOPS, inplace=True, index_map="stated")
def scaled(op: Op, x: Tensor) -> Tensor:
    op.flops(_FLOPS[op.op_type], x)
    if op.op_type == "ImageScaler":  # it has a bias for each channel
        op.link_all_but(1)
    else:
        op.link_all_but()
    return x.blank()


@operator("Crop", index_map="stated")
def crop(op: Op, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    batch, channels, height, width = op.shape_of(x, 4)
    left, top, right, bottom = border
    kept: Sequence[Size] = height - top - bottom, width - left - right
    for size in kept:
        op.require(ge(size, 0))
    for size, wanted in zip((height - top, width - left), scale):
        op.require(ge(size, wanted))
    result = x.with_shape((batch, channels, *(scale or kept)))
    op.reads(0, result)
    op.link_all_but(2, 3)
    op.maps(shift, 2, top)
    op.maps(shift, 3, left)
    return result

"""onnxruntime's linear algebra and Fourier transforms."""

from __future__ import annotations

from shapewise.dims import ge
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.shapes import replaced
from shapewise.ops.onnx.elementwise import broadcast_all
from shapewise.ops.onnx.linear_algebra import side
from shapewise.ops.onnx.spectral import count_fft


@operator("Inverse", domain="com.microsoft", index_map="stated")
def inverse(op: Op, x: Tensor) -> Tensor:
    op.flops(2, x, side(op, x))
    op.link_all_but(-2, -1)
    return x.blank()


@operator("CDist", domain="com.microsoft", index_map="stated")
def pairwise_distances(op: Op, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    (rows, left), (columns, right) = op.shape_of(a, 2), op.shape_of(b, 2)
    op.require(ge(left, 1))
    # |a|^2 + |b|^2 - 2ab, as onnxruntime has it
    op.macs(rows, columns, op.require_equal(left, right))
    op.flops(2, a.size + b.size)
    op.flops(3 if metric == "euclidean" else 2, rows, columns)
    op.link(0, {0: 0})
    op.link(1, {1: 0})
    return a.with_shape((rows, columns))


@operator("Rfft", "Irfft", domain="com.microsoft")
def real_fft(op: Op, x: Tensor, *, signal_ndim: int = 1, onesided: int = 1) -> Tensor:
    if op.op_type == "Rfft":
        *outer, points = x.shape
        shape = (*outer, points // 2 + 1 if onesided else points, 2)
    else:
        *outer, bins, parts = x.shape
        op.require_equal(parts, 2)
        points = 2 * (bins - 1) if onesided else bins
        shape = (*outer, points)
    real = (*outer, points)
    for axis in op.axes(range(-signal_ndim, 0), len(real)):
        count_fft(op, real[axis], *replaced(real, axis))
    return x.with_shape(shape)


@operator("ComplexMul", "ComplexMulConj", domain="com.microsoft", flops=3)  # four products and two sums a pair
def complex_product(op: Op, a: Tensor, b: Tensor) -> Tensor:
    op.require_equal(2, a.shape[-1], b.shape[-1])
    return broadcast_all(op, a.dtype, a, b)

"""Operators that compute on quantised tensors.

Each costs what its float form does: rescaling the result is not counted, just as a convolution's bias is not.
"""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import eq
from shapewise.graph.dtypes import FLOAT, INT32, UINT16, UINT32
from shapewise.ops.convolution import convolved
from shapewise.ops.elementwise import broadcast_all
from shapewise.ops.layout import concat
from shapewise.ops.matmul import gemm_product, matrix_product
from shapewise.ops.op import Op
from shapewise.ops.pooling import global_pool, pool
from shapewise.ops.reductions import reduction
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Tensor

_MICROSOFT = "com.microsoft"


def _optional(op: Op, index: int) -> Tensor | None:
    return op.inputs[index] if index < len(op.inputs) else None


@operator("MatMulInteger")
@operator("MatMulInteger16", domain=_MICROSOFT)
def integer_matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return Tensor(UINT32 if a.dtype == b.dtype == UINT16 else INT32, matrix_product(op, a.shape, b.shape))


@operator("QLinearMatMul")
def linear_matmul(op: Op, *inputs: Tensor) -> Tensor:
    a, _, _, b, _, _, _, zero = inputs
    return zero.with_shape(matrix_product(op, a.shape, b.shape))


@operator("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=_MICROSOFT)
def matmul_to_float(op: Op, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """Costs what the nodes that it replaces do: DynamicQuantizeLinear, MatMulInteger, Mul and Add."""
    dynamic = op.op_type == "DynamicQuantizeMatMul"
    result = scale.with_shape(matrix_product(op, a.shape, b.shape))
    bias = _optional(op, 4 if dynamic else 6)
    if bias is not None and b.rank > 1:
        op.require_equal(bias.size, b.shape[-1])
    op.flops(result, 1 + (bias is not None))
    if dynamic:
        op.flops(a, 4)
    return result


@operator("QGemm", domain=_MICROSOFT)
def linear_gemm(op: Op, *inputs: Tensor, transA: int = 0, transB: int = 0) -> Tensor:
    zero = _optional(op, 8)
    shape = gemm_product(op, inputs[0], inputs[3], _optional(op, 6), transA, transB)
    return Tensor(FLOAT if zero is None else zero.dtype, shape)


@operator("ConvInteger")
def integer_conv(op: Op, x: Tensor, w: Tensor) -> Tensor:
    return Tensor(INT32, convolved(op, x, w))


@operator("QLinearConv")
@operator("QLinearConv", domain=_MICROSOFT)
def linear_conv(op: Op, *inputs: Tensor) -> Tensor:
    x, _, _, w, scales, _, _, zero = inputs[:8]
    op.require(eq(scales.size, 1), eq(scales.size, w.shape[0]))
    return zero.with_shape(convolved(op, x, w, _optional(op, 8)))


@operator("QLinearAdd", "QLinearMul", domain=_MICROSOFT, flops=1, inplace=(0, 3))
def linear_binary(op: Op, *inputs: Tensor) -> Tensor:
    return broadcast_all(op, inputs[0].dtype, inputs[0], inputs[3])


@operator("QLinearWhere", domain=_MICROSOFT, flops=1, inplace=(1, 4))
def linear_where(op: Op, *inputs: Tensor) -> Tensor:
    return broadcast_all(op, inputs[1].dtype, inputs[0], inputs[1], inputs[4])


@operator("QLinearLeakyRelu", domain=_MICROSOFT, flops=1, inplace=(0,))
@operator("QLinearSigmoid", "QLinearSoftmax", domain=_MICROSOFT, flops=3, inplace=(0,))
def linear_activation(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("QLinearConcat", domain=_MICROSOFT)
def linear_concat(op: Op, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return concat(op, *inputs[::3], axis=axis).blank(zero.dtype)


@operator("QLinearReduceMean", domain=_MICROSOFT)
def linear_mean(op: Op, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    return reduction(op, x, Tensor.vector(axes), keepdims=keepdims)


operator("QLinearAveragePool", domain=_MICROSOFT)(pool)
operator("QLinearGlobalAveragePool", domain=_MICROSOFT)(global_pool)

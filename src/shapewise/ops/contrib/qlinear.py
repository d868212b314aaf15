"""onnxruntime's operators on quantised tensors. Each costs what its float form does."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.onnx.elementwise import broadcast_all
from shapewise.ops.onnx.integer_products import optional_input
from shapewise.ops.onnx.layout import concat
from shapewise.ops.onnx.matmul import gemm_product, matrix_product
from shapewise.ops.onnx.pooling import global_pool, pool
from shapewise.ops.onnx.reductions import reduction


@operator("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain="com.microsoft")
def matmul_to_float(op: Op, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """Costs what the nodes that it replaces do: DynamicQuantizeLinear, MatMulInteger, Mul and Add."""
    dynamic = op.op_type == "DynamicQuantizeMatMul"
    result = scale.with_shape(matrix_product(op, a.shape, b.shape))
    bias = optional_input(op, 4 if dynamic else 6)
    if bias is not None and b.rank > 1:
        op.require_equal(bias.size, b.shape[-1])
    op.flops(result, 1 + (bias is not None))
    if dynamic:
        op.flops(a, 4)
    return result


@operator("QGemm", domain="com.microsoft")
def linear_gemm(op: Op, *inputs: Tensor, transA: int = 0, transB: int = 0) -> Tensor:
    zero = optional_input(op, 8)
    shape = gemm_product(op, inputs[0], inputs[3], optional_input(op, 6), transA, transB)
    return Tensor(FLOAT if zero is None else zero.dtype, shape)


@operator("QLinearAdd", "QLinearMul", domain="com.microsoft", flops=1, inplace=(0, 3))
def linear_binary(op: Op, *inputs: Tensor) -> Tensor:
    return broadcast_all(op, inputs[0].dtype, inputs[0], inputs[3])


@operator("QLinearWhere", domain="com.microsoft", flops=1, inplace=(1, 4))
def linear_where(op: Op, *inputs: Tensor) -> Tensor:
    return broadcast_all(op, inputs[1].dtype, inputs[0], inputs[1], inputs[4])


@operator("QLinearLeakyRelu", domain="com.microsoft", flops=1, inplace=(0,))
@operator("QLinearSigmoid", "QLinearSoftmax", domain="com.microsoft", flops=3, inplace=(0,))
def linear_activation(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("QLinearConcat", domain="com.microsoft")
def linear_concat(op: Op, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return concat(op, *inputs[::3], axis=axis).blank(zero.dtype)


@operator("QLinearReduceMean", domain="com.microsoft")
def linear_mean(op: Op, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    return reduction(op, x, Tensor.vector(axes), keepdims=keepdims)


operator("QLinearAveragePool", domain="com.microsoft")(pool)
operator("QLinearGlobalAveragePool", domain="com.microsoft")(global_pool)

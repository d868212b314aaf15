"""onnxruntime's operators on quantised tensors. Each costs what its float form does."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.onnx.elementwise import broadcast_all
from shapewise.ops.onnx.integer_products import are_scalars, optional_input
from shapewise.ops.onnx.layout import concat
from shapewise.ops.onnx.matmul import gemm_product, link_product, matrix_product
from shapewise.ops.onnx.pooling import global_pool, pool
from shapewise.ops.onnx.reductions import reduction


@operator("MatMulIntegerToFloat", domain="com.microsoft", index_map="stated")
@operator("DynamicQuantizeMatMul", domain="com.microsoft", index_map="whole")  # all rows share one range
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
    elif are_scalars(op, 2, 4):
        link_product(op, 0, 1, per_column=[3, 5, 6])
    return result


@operator("QGemm", domain="com.microsoft", index_map="stated")
def linear_gemm(op: Op, *inputs: Tensor, transA: int = 0, transB: int = 0) -> Tensor:
    zero = optional_input(op, 8)
    shape = gemm_product(op, inputs[0], inputs[3], optional_input(op, 6), transA, transB)
    op.link(0, {0: -1 if transA else -2, 6: -2}, broadcasts=True)
    return Tensor(FLOAT if zero is None else zero.dtype, shape)


@operator("QLinearAdd", "QLinearMul", domain="com.microsoft", flops=1, inplace=(0, 3), index_map="stated")
def linear_binary(op: Op, *inputs: Tensor) -> Tensor:
    op.link_all_but(inputs=(0, 3))
    return broadcast_all(op, inputs[0].dtype, inputs[0], inputs[3])


@operator("QLinearWhere", domain="com.microsoft", flops=1, inplace=(1, 4), index_map="stated")
def linear_where(op: Op, *inputs: Tensor) -> Tensor:
    op.link_all_but(inputs=(0, 1, 4))
    return broadcast_all(op, inputs[1].dtype, inputs[0], inputs[1], inputs[4])


@operator("QLinearLeakyRelu", domain="com.microsoft", flops=1, inplace=(0,), index_map="unary")
@operator("QLinearSigmoid", domain="com.microsoft", flops=3, inplace=(0,), index_map="unary")
def linear_activation(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("QLinearSoftmax", domain="com.microsoft", flops=3, inplace=(0,), index_map="stated")
def linear_softmax(op: Op, x: Tensor, *, axis: int = -1, opset: int = 0) -> Tensor:
    """Before opset 13 it works on this axis and all that follow."""
    op.link_all_but(axis, *(() if opset >= 13 else range(axis, 0 if axis < 0 else len(x.dims or ()))))
    return x.blank()


@operator("QLinearConcat", domain="com.microsoft")
def linear_concat(op: Op, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return concat(op, *inputs[::3], axis=axis).blank(zero.dtype)


@operator("QLinearReduceMean", domain="com.microsoft")
def linear_mean(op: Op, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    return reduction(op, x, Tensor.vector(axes), keepdims=keepdims)


operator("QLinearAveragePool", domain="com.microsoft", index_map="stated")(pool)
operator("QLinearGlobalAveragePool", domain="com.microsoft", index_map="stated")(global_pool)

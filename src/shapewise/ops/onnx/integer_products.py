"""Matrix products and convolutions of quantised tensors.

Each costs what its float form does: rescaling the result is not counted, just as a convolution's bias is not.
"""

from __future__ import annotations

from shapewise.dims import eq
from shapewise.graph.dtypes import INT32, UINT16, UINT32
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.onnx.convolution import convolved
from shapewise.ops.onnx.matmul import link_product, matrix_product


def optional_input(op: Op, index: int) -> Tensor | None:
    return op.inputs[index] if index < len(op.inputs) else None


def are_scalars(op: Op, *places: int) -> bool:
    """Whether each of these scales and zero points is absent, or one number for the whole tensor."""
    return all(x is None or x.dims in ((), (1,)) for x in (optional_input(op, at) for at in places))


@operator("MatMulInteger", index_map="stated")
@operator("MatMulInteger16", domain="com.microsoft", index_map="stated")
def integer_matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    if are_scalars(op, 2):
        link_product(op, 0, 1, per_column=[3])
    return Tensor(UINT32 if a.dtype == b.dtype == UINT16 else INT32, matrix_product(op, a.shape, b.shape))


@operator("QLinearMatMul", index_map="stated")
def linear_matmul(op: Op, *inputs: Tensor) -> Tensor:
    a, _, _, b, _, _, _, zero = inputs
    if are_scalars(op, 1, 2, 6, 7):
        link_product(op, 0, 3, per_column=[4, 5])
    return zero.with_shape(matrix_product(op, a.shape, b.shape))


@operator("ConvInteger", index_map="stated")
def integer_conv(op: Op, x: Tensor, w: Tensor) -> Tensor:
    return Tensor(INT32, convolved(op, x, w))


@operator("QLinearConv", index_map="stated")
@operator("QLinearConv", domain="com.microsoft", index_map="stated")
def linear_conv(op: Op, *inputs: Tensor) -> Tensor:
    x, _, _, w, scales, _, _, zero = inputs[:8]
    op.require(eq(scales.size, 1), eq(scales.size, w.shape[0]))
    return zero.with_shape(convolved(op, x, w, optional_input(op, 8)))

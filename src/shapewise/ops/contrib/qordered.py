"""onnxruntime's int8 operators for cuBLASLt. An `order` changes where elements are stored, but not the shape."""

from __future__ import annotations

from shapewise.graph.dtypes import INT8
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import Heads, attend, evenly
from shapewise.ops.contrib.norms import NORM_FLOPS
from shapewise.ops.onnx.matmul import matrix_product


@operator("QuantizeWithOrder", "DequantizeWithOrder", domain="com.microsoft", flops=1)
def convert(op: Op, x: Tensor, *, to: int = INT8) -> Tensor:
    return x.blank(to)


@operator("QOrderedGelu", domain="com.microsoft", flops=1, inplace=[0])
@operator("QOrderedLayerNormalization", domain="com.microsoft", flops=NORM_FLOPS, inplace=[0])
def same_shape(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("QOrderedMatMul", domain="com.microsoft")
def ordered_matmul(op: Op, a: Tensor, a_scale: Tensor, b: Tensor) -> Tensor:
    result = a.with_shape(matrix_product(op, a.shape, b.shape))
    op.flops(sum(addend is not None for addend in op.inputs[5:7]), result)
    return result


@operator("QOrderedAttention", domain="com.microsoft")
def ordered_attention(op: Op, x: Tensor, *, num_heads: int) -> Tensor:
    batch, length, _ = op.shape_of(x, 3)
    widths = [evenly(op, matrix_product(op, x.shape, weight.shape)[-1], num_heads) for weight in op.inputs[5:8]]
    queries, _, values = (Heads(batch, num_heads, length, width) for width in widths)
    op.flops(batch, length, num_heads, sum(widths))  # the biases
    return x.with_shape(attend(op, queries, values, *op.inputs[17:18], *op.inputs[19:20])[0].merged)

"""onnxruntime's element-wise operators. Each costs what the standard operators that it replaces would."""

from __future__ import annotations

from shapewise.dims import ceil_divide, eq, product
from shapewise.graph.dtypes import BOOL, UINT32
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import SOFTMAX_FLOPS, evenly
from shapewise.ops.common.shapes import add_bias
from shapewise.ops.onnx.matmul import matrix_product


@operator("Gelu", domain="com.microsoft", flops=1, inplace=[0], index_map="unary")
@operator("FastGelu", "BiasGelu", domain="com.microsoft", flops=1, inplace=[0], index_map="rowwise")
def gelu(op: Op, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return add_bias(op, x, bias)


@operator("QuickGelu", domain="com.microsoft", flops=5, inplace=[0], index_map="unary")
@operator("ScaledSiLU", domain="com.microsoft", flops=5, inplace=[0], index_map="rowwise")
def sigmoid_weighted(op: Op, x: Tensor) -> Tensor:
    return x.blank()


def _halved(op: Op, x: Tensor) -> Tensor:
    return x.with_shape((*x.shape[:-1], evenly(op, x.shape[-1], 2)))


@operator("BiasSplitGelu", domain="com.microsoft", flops=2)
def bias_split_gelu(op: Op, x: Tensor, bias: Tensor) -> Tensor:
    return _halved(op, add_bias(op, x, bias))


@operator("SwiGLU", domain="com.microsoft", flops=5)
def swiglu(op: Op, gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _halved(op, gate) if up is None else gate.with_shape(op.require_same_shape(gate.shape, up.shape))


@operator("BiasAdd", domain="com.microsoft", flops=1, inplace=[0, 2])
def bias_add(op: Op, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    op.require_same_shape(x.shape, skip.shape)
    return add_bias(op, x, bias)


@operator("GatedAdd", domain="com.microsoft", flops=2, inplace=[0, 1], index_map="stated")
def gated_add(op: Op, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    per_row = gate.shape
    if gate_weight is not None:
        per_row = matrix_product(op, gate.shape, gate_weight.shape)
        op.flops(3, *per_row)
    op.require_same_shape((*x.shape[:-1], 1), per_row)
    op.link_all_but(-1, inputs=(0, 1, 2), broadcasts=False)
    return x.with_shape(op.require_same_shape(x.shape, y.shape))


@operator("BiasSoftmax", domain="com.microsoft", flops=1 + SOFTMAX_FLOPS, inplace=[0])
def bias_softmax(op: Op, x: Tensor, bias: Tensor, *, axis: int = 1) -> Tensor:
    op.require(eq(bias.size % product(x.shape[op.axis(axis, x.rank) :]), 0))
    return x.blank()


@operator("BiasDropout", "BitmaskBiasDropout", "BitmaskDropout", domain="com.microsoft", inplace=[0], random=True)
def dropout(op: Op, x: Tensor, *others: Tensor | None) -> list[Tensor]:
    if "Bias" in op.op_type:
        op.flops(sum(addend is not None for addend in others[:2]), x)
    is_packed = op.op_type.startswith("Bitmask")
    return [x.blank(), Tensor(UINT32, [ceil_divide(x.size, 32)]) if is_packed else x.blank(BOOL)]

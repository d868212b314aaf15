"""Products and look-ups whose weights are packed several to a byte.

Unpacking is part of reading a weight, and costs no flops.
"""

from __future__ import annotations

from shapewise.dims import Size, ceil_divide
from shapewise.graph.dtypes import UINT8
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.indices import require_in_range
from shapewise.ops.common.shapes import add_bias, replaced
from shapewise.ops.contrib.norms import RMS_FLOPS
from shapewise.ops.onnx.matmul import matrix_product


def _times_packed(
    op: Op, a: Tensor, rows: Size, columns: Size, bias: Tensor | None = None, *, weights_input: int = 1
) -> Tensor:
    op.packed(weights_input, rows * columns)
    return add_bias(op, a.with_shape(matrix_product(op, a.shape, (rows, columns))), bias)


@operator("MatMulNBits", domain="com.microsoft", index_map="rowwise")
def matmul_n_bits(
    op: Op,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
) -> Tensor:
    if b.dims is not None and 0 in b.dims:  # a projection that is switched off gives zeros
        op.require_equal(a.shape[-1], K)
        return add_bias(op, a.with_shape((*a.shape[:-1], N)), bias)
    return _times_packed(op, a, K, N, bias)


def _normalise(op: Op, a: Tensor, skip: Tensor | None, scale: Tensor | None) -> None:
    op.flops((skip is not None) + (0 if scale is None else RMS_FLOPS), a)


def _projection(op: Op, weights_input: int, columns: int) -> Tensor:
    """One of several projections, each given as weights, scales and an optional bias."""
    bias = op.inputs[weights_input + 2 : weights_input + 3]
    return _times_packed(op, op.inputs[0], op.attribute("K"), columns, *bias, weights_input=weights_input)


@operator("MatMulNBitsQkv", domain="com.microsoft")
def qkv_n_bits(op: Op, a: Tensor, skip: Tensor | None, scale: Tensor, *, Nq: int, Nkv: int) -> list[Tensor]:
    _normalise(op, a, skip, scale)
    return [_projection(op, 3, Nq), _projection(op, 6, Nkv), _projection(op, 9, Nkv), a.blank()]


@operator("MatMulNBitsMlp", domain="com.microsoft", flops=5)  # SiLU of the gate, times the other projection
def mlp_n_bits(op: Op, a: Tensor, skip: Tensor | None, scale: Tensor | None, *, N: int) -> list[Tensor]:
    _normalise(op, a, skip, scale)
    _projection(op, 3, N)
    return [_projection(op, 6, N), a.blank()]


@operator("MatMulBnb4", domain="com.microsoft", index_map="rowwise")
def matmul_bnb4(op: Op, a: Tensor, *, K: int, N: int, transB: int = 1) -> Tensor:
    return _times_packed(op, a, K, N) if transB else _times_packed(op, a, N, K)


@operator("MatMulFpQ4", domain="com.microsoft")
def matmul_fp_q4(op: Op, a: Tensor, b: Tensor, b_shape: Tensor) -> Tensor:
    op.require_same_shape(b_shape.shape, [2])
    return _times_packed(op, a, op.size_from(2, 0), op.size_from(2, 1))


@operator("MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight", domain="com.microsoft")
def matmul_small_floats(op: Op, a: Tensor, b: Tensor, *others: Tensor | None) -> Tensor:
    per_byte, bias = (2, others[3:]) if "Fp4" in op.op_type else (1, others[2:])
    columns, stored = op.shape_of(b, 2)
    return _times_packed(op, a, stored * per_byte, columns, *bias)


@operator(
    "GatherBlockQuantized", domain="com.microsoft", flops=2, indices=[1], index_map="stated"
)  # a shift and a scale
def gather_block_quantized(
    op: Op,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    axis, blocked = op.axes((gather_axis, quantize_axis), data.rank)
    logical = data.with_shape((*data.shape[:-1], data.shape[-1] * (8 // bits if data.dtype == UINT8 else 1)))
    if block_size:
        blocks = ceil_divide(logical.shape[blocked], block_size)
        op.require_same_shape(scales.shape, replaced(logical.shape, blocked, blocks))
    require_in_range(op, indices, logical.shape[axis])
    op.packed(0, logical.size)
    for at, table in (0, data), (2, scales), (3, zero_points):
        if table is not None:
            op.reads(at, *replaced(table.shape, axis, *indices.shape))
    for own in range(indices.rank):
        op.link(axis + own, {1: own})
    return scales.with_shape(replaced(logical.shape, axis, *indices.shape))

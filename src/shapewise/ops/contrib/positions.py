"""onnxruntime's rotary and relative position embeddings."""

from __future__ import annotations

from shapewise.dims import le
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import ROTATION_FLOPS
from shapewise.ops.onnx.rotary import look_up, rotate


@operator("RotaryEmbedding", "MRotaryEmbedding", domain="com.microsoft", inplace=[0], indices=[1], index_map="stated")
def fused_rotary_embedding(
    op: Op, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, is_packed_batching: int = 0
) -> Tensor:
    batch, _, length, _ = rotate(op, x, cos, sin)
    if not is_packed_batching:
        op.require(le(length, cos.shape[0]))
    if positions.rank < 2:  # the position of the first token
        op.require_equal(positions.size, 1)
        look_up(op, 2, positions, length, length - 1)
        if op.op_type == "RotaryEmbedding" and not is_packed_batching:
            op.link(0, {0: 0})
            op.link(-2, {0: -2}, shifted=(1, 1))
    else:
        streams = (3,) if op.op_type == "MRotaryEmbedding" else ()
        op.require_same_shape(positions.shape, (*streams, batch, length))
        look_up(op, 2, positions, batch * length)
        op.link(0, {0: 0, 1: -2})
        op.link(-2, {0: -2, 1: -1})
    return x.blank()


@operator("GemmaRotaryEmbedding", domain="com.microsoft")
def gemma_rotary_embedding(op: Op, angles: Tensor, q: Tensor, q_turned: Tensor, k: Tensor) -> list[Tensor]:
    op.flops(2, angles)  # a sine and a cosine
    op.flops(ROTATION_FLOPS, q.size + k.size)
    return [q.blank(), k.blank()]


@operator("RelativePositionBias", domain="com.microsoft")
def relative_position_bias(op: Op, table: Tensor) -> Tensor:
    return table.with_shape((1, op.shape_of(table, 2)[1], op.size_from(1), op.size_from(2)))


@operator("GatedRelativePositionBias", domain="com.microsoft", flops=1)
def gated_relative_position_bias(
    op: Op,
    query: Tensor,
    query_bias: Tensor,
    relative: Tensor,
    weight: Tensor,
    bias: Tensor,
    scales: Tensor,
    token_offset: Tensor | None = None,
    *,
    num_heads: int,
) -> Tensor:
    batch, length = (token_offset or query).shape[:2]
    width, gates = op.shape_of(weight, 2)
    op.require_equal(query.shape[-1], num_heads * width)
    op.macs(batch, num_heads, length, width, gates)
    op.flops(batch, num_heads, length, width + 2 * gates + 10)  # two biases, two sums, two sigmoids and their blend
    return query.with_shape((batch, num_heads, length, length))

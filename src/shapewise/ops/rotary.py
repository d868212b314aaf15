"""Rotary and relative position embeddings."""

from __future__ import annotations

from shapewise.dims import Size, eq, ge, le, lt
from shapewise.ops.heads import ROTATION_FLOPS, Heads, evenly, split_heads
from shapewise.ops.op import Op
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Tensor


def _rotate(op: Op, x: Tensor, cos: Tensor, sin: Tensor) -> Heads:
    half = op.require_same_shape(cos.shape, sin.shape)[-1]
    count = op.attribute("num_heads") or (evenly(op, x.shape[-1], 2 * half) if x.rank == 3 else 0)
    heads = split_heads(op, x, count)
    rotated = op.attribute("rotary_embedding_dim") or heads.width
    op.require(le(rotated, heads.width))
    op.require(eq(half, rotated // 2), eq(half, heads.width // 2))
    op.flops(ROTATION_FLOPS, *heads[:3], rotated)
    return heads


def _look_up(op: Op, cos_input: int, positions: Tensor, rows_read: Size, following: Size = 0) -> None:
    """Each position that we know, and so many that follow it, must be a row of the tables."""
    rows, half = op.shape_of(op.inputs[cos_input], 2)
    unless_empty = [eq(size, 0) for size in op.inputs[0].shape]
    for position in dict.fromkeys(positions.values or positions.span or ()):
        if position is not None:
            op.require(ge(position, 0), *unless_empty)
            op.require(lt(position + following, rows), *unless_empty)
    for at in cos_input, cos_input + 1:
        op.reads(at, rows_read, half)


@operator("RotaryEmbedding", since=23, inplace=[0])
def rotary_embedding(op: Op, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    batch, _, length, _ = _rotate(op, x, cos, sin)
    if positions is None:
        op.require_same_shape(op.shape_of(cos, 3)[:2], (batch, length))
    else:
        op.require_same_shape(positions.shape, (batch, length))
        op.require(le(length, cos.shape[0]))
        _look_up(op, 1, positions, batch * length)
    return x.blank()


@operator("RotaryEmbedding", "MRotaryEmbedding", domain="com.microsoft", inplace=[0])
def fused_rotary_embedding(
    op: Op, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, is_packed_batching: int = 0
) -> Tensor:
    batch, _, length, _ = _rotate(op, x, cos, sin)
    if not is_packed_batching:
        op.require(le(length, cos.shape[0]))
    if positions.rank < 2:  # the position of the first token
        op.require_equal(positions.size, 1)
        _look_up(op, 2, positions, length, length - 1)
    else:
        streams = (3,) if op.op_type == "MRotaryEmbedding" else ()
        op.require_same_shape(positions.shape, (*streams, batch, length))
        _look_up(op, 2, positions, batch * length)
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

"""Rotary position embeddings."""

from __future__ import annotations

from shapewise.dims import Size, eq, le
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import ROTATION_FLOPS, Heads, evenly, split_heads
from shapewise.ops.common.indices import require_within


def rotate(op: Op, x: Tensor, cos: Tensor, sin: Tensor) -> Heads:
    half = op.require_same_shape(cos.shape, sin.shape)[-1]
    count = op.attribute("num_heads") or (evenly(op, x.shape[-1], 2 * half) if x.rank == 3 else 0)
    heads = split_heads(op, x, count)
    rotated = op.attribute("rotary_embedding_dim") or heads.width
    op.require(le(rotated, heads.width))
    op.require(eq(half, rotated // 2), eq(half, heads.width // 2))
    op.flops(ROTATION_FLOPS, *heads[:3], rotated)
    return heads


def look_up(op: Op, cos_input: int, positions: Tensor, rows_read: Size, following: Size = 0) -> None:
    """Each position that we know, and so many that follow it, must be a row of the tables."""
    rows, half = op.shape_of(op.inputs[cos_input], 2)
    unless_empty = [eq(size, 0) for size in op.inputs[0].shape]
    require_within(op, positions, 0, rows - following, *unless_empty)
    for at in cos_input, cos_input + 1:
        op.reads(at, rows_read, half)


@operator("RotaryEmbedding", since=23, inplace=[0], indices=[3], index_map="stated")
def rotary_embedding(op: Op, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    batch, _, length, _ = rotate(op, x, cos, sin)
    if positions is None:
        op.require_same_shape(op.shape_of(cos, 3)[:2], (batch, length))
    else:
        op.require_same_shape(positions.shape, (batch, length))
        op.require(le(length, cos.shape[0]))
        look_up(op, 1, positions, batch * length)
    by_token = [1, 2] if positions is None else [3]
    op.link(0, {0: 0, **dict.fromkeys(by_token, 0)})
    op.link(-2, {0: -2, **dict.fromkeys(by_token, 1)})
    return x.blank()

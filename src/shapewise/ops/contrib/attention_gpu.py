"""Attention that onnxruntime runs only on a GPU: without padding, in windows, or switched by its inputs.

These rules follow the operators' schemas, and require little.
"""

from __future__ import annotations

from shapewise.dims import eq
from shapewise.graph.dtypes import INT32
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.ops.common.heads import Heads, attend, evenly
from shapewise.ops.contrib.attention import project


@operator("RemovePadding", domain="com.microsoft")
def remove_padding(op: Op, x: Tensor) -> list[Tensor]:
    batch, length, hidden = op.shape_of(x, 3)
    tokens = x.with_shape((op.unknown(batch * length), hidden))
    op.reads(0, tokens)
    return [tokens, Tensor(INT32, (batch, length)), Tensor(INT32, (batch + 1,)), Tensor(INT32, (1,))]


@operator("RestorePadding", domain="com.microsoft")
def restore_padding(op: Op, x: Tensor, token_offset: Tensor) -> Tensor:
    return x.with_shape((*op.shape_of(token_offset, 2), op.shape_of(x, 2)[1]))


def _attend_unpadded(op: Op, x: Tensor, queries: Heads, values: Heads, score_bias: Tensor | None) -> Tensor:
    op.assume("attention without padding is costed as if each token attended to the padded length")
    return x.with_shape(attend(op, queries, values, score_bias)[0].merged[1:])


@operator("PackedAttention", domain="com.microsoft")
def packed_attention(
    op: Op,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    token_offset: Tensor,
    offsets: Tensor,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
) -> Tensor:
    width, _, value_width = project(op, x, weights, bias)
    queries = Heads(1, num_heads, op.shape_of(x, 2)[0], width)
    values = Heads(1, num_heads, op.shape_of(token_offset, 2)[1], value_width)
    return _attend_unpadded(op, x, queries, values, score_bias)


@operator("PackedMultiHeadAttention", domain="com.microsoft")
def packed_multi_head_attention(
    op: Op,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    token_offset: Tensor,
    offsets: Tensor,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
) -> Tensor:
    width = op.shape_of(query, 4)[3] if key is None else evenly(op, op.shape_of(query, 2)[1], num_heads)
    value_width = width if value is None else evenly(op, op.shape_of(value, 2)[1], num_heads)
    if bias is not None:
        op.flops(query.shape[0], bias)
    values = Heads(1, num_heads, op.shape_of(token_offset, 2)[1], value_width)
    return _attend_unpadded(op, query, Heads(1, num_heads, query.shape[0], width), values, score_bias)


@operator("LongformerAttention", domain="com.microsoft")
def longformer_attention(
    op: Op, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, *, num_heads: int, window: int
) -> Tensor:
    batch, length, hidden = op.shape_of(x, 3)
    op.require(eq(length % (2 * window), 0))
    op.macs(x, 3 * hidden)
    op.flops(3, x)
    local = Heads(batch, num_heads, length, evenly(op, hidden, num_heads))
    global_tokens = op.unknown(length)
    attend(op, local, local._replace(length=2 * window + 1 + global_tokens), mask)
    # Global tokens have projections of their own, and attend to every token.
    op.macs(batch, global_tokens + 2 * length * op.minimum(global_tokens, 1), hidden, hidden)
    attend(op, local._replace(length=global_tokens), local, mask)
    return x.blank()


@operator("DecoderAttention", domain="com.microsoft")
def decoder_attention(op: Op, query: Tensor, key: Tensor, *others: Tensor | None, num_heads: int) -> list[Tensor]:
    _, _, _, mask, cache, _, *switches = others
    is_cross, uses_past, has_state = (switch and switch.item for switch in switches[:3])
    length, batch, hidden = op.shape_of(query, 3)
    queries = Heads(batch, num_heads, length, evenly(op, hidden, num_heads))
    if None in (is_cross, uses_past, has_state):
        raise Undetermined("its switches are set at run time")
    past = cache.shape[2] if cache is not None and uses_past and has_state else None
    new = length if not is_cross else key.shape[0] if past is None else 0
    op.macs(batch, length + 2 * new, hidden, hidden)
    op.flops(batch, length + 2 * new, hidden)
    keys = queries._replace(length=new if past is None else past + new)
    attend(op, queries, keys, mask)
    return [query.blank(), query.with_shape(keys), query.with_shape(keys)]

"""onnxruntime's multi-head attention, with and without its input projection."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, eq, le, total
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.ops.common.heads import (
    ROTATION_FLOPS,
    Heads,
    after,
    attend,
    cached_length,
    evenly,
    extend_cache,
    require_matching,
    require_score_bias,
    split_heads,
    split_packed,
)
from shapewise.ops.onnx.matmul import matrix_product


def project(op: Op, x: Tensor, weights: Tensor, bias: Tensor | None) -> Sequence[Size]:
    """Count the product that makes queries, keys and values, and give the width of one head of each."""
    projected = matrix_product(op, x.shape, op.shape_of(weights, 2))
    if bias is not None:
        op.require_same_shape(bias.shape, projected[-1:])
        op.flops(*projected)
    sizes = op.attribute("qkv_hidden_sizes") or [evenly(op, projected[-1], 3)] * 3
    op.require_equal(projected[-1], total(sizes))
    op.require_equal(sizes[0], sizes[1])
    return [evenly(op, size, op.attribute("num_heads")) for size in sizes]


def _require_padding_mask(op: Op, mask: Tensor | None, scores: Shape) -> None:
    batch, _, length, keys = scores
    match None if mask is None else mask.shape:
        case (count,):  # ends; ends and starts; or the offsets of packed sequences
            op.require(eq(count, batch), eq(count, 2 * batch), eq(count, 3 * batch + 2))
        case (rows, columns) if op.op_type.endswith("MultiHeadAttention"):
            op.require_same_shape((rows, columns), (batch, keys))
        case (rows, columns):  # a mask of one column is dropped
            op.require(eq(columns, keys), eq(columns, 1))
            op.require(eq(rows, batch), eq(rows, 1))
            op.require(eq(rows, batch), eq(columns, 1))
        case (_, _, _) as shape:
            op.require_same_shape(shape, (batch, length, keys))
        case (_, _, _, longest) as shape:
            op.require_same_shape(shape, (batch, 1, longest, longest))
            op.require(le(keys, longest))


def _in_shared_buffer(op: Op, new: Heads, capacity: Size, length_input: int) -> Heads:
    """The rows attended to in a KV cache of fixed capacity. An input says how many are already filled."""
    filled = op.inputs[length_input].item
    if filled is None:
        return new._replace(length=op.unknown(capacity, low=1))
    op.require(le(filled + new.length, capacity))
    return new._replace(length=filled + new.length)


@operator("Attention", domain="com.microsoft", index_map="stated")
@operator("DecoderMaskedSelfAttention", domain="com.microsoft")
def projected_attention(
    op: Op,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, length, _ = op.shape_of(x, 3)
    queries, _, values = (
        Heads(batch, op.attribute("num_heads"), length, width) for width in project(op, x, weights, bias)
    )
    present = new = values
    if past is not None:
        op.require_equal(op.shape_of(past, 5)[0], 2)
        op.require_equal(queries.width, values.width)
        half = past.with_shape(past.shape[1:])
        if past_length is not None and op.attribute("past_present_share_buffer"):
            present = values._replace(length=cached_length(op, half, values))
            values = _in_shared_buffer(op, values, present.length, 6)
        else:
            present = values = after(op, half, values)
        if op.op_type != "QAttention":  # QAttention has its cache at another input, and never shares it
            extend_cache(op, 1, 4, new._replace(batch=2 * batch), values.length)
    result, scores = attend(op, queries, values, mask, score_bias)
    _require_padding_mask(op, mask, scores)
    require_score_bias(op, score_bias, scores)
    if op.op_type != "DecoderMaskedSelfAttention":
        op.holds_scores(x.with_shape(scores))
    if op.attribute("do_rotary"):
        op.flops(2 * ROTATION_FLOPS, *queries[:3], op.attribute("rotary_embedding_dim") or queries.width)
    # A mask of rank 1 may hold several lists of lengths, one after the other.
    if past is None and past_length is None and not op.wants(1) and (mask is None or mask.shape[:1] == (batch,)):
        op.link(0, {0: 0, 3: 0, 5: 0})
    return x.with_shape(result.merged), x.with_shape((2, *present))


@operator("QAttention", domain="com.microsoft")
def quantised_attention(
    op: Op,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if len(weights.dims or ()) > 2:  # these are the keys of a standard Attention
        raise CannotRun(
            "quantize_dynamic made it from a standard Attention, which it takes for onnxruntime's own."
            ' Quantise again with op_types_to_quantize=["MatMul", "Gather", "Conv", "LSTM"]'
        )
    return projected_attention(op, x.blank(bias.dtype), weights, bias, mask, past)


def _unpack(op: Op, query: Tensor, key: Tensor | None, value: Tensor | None) -> tuple[Heads, Heads, Heads]:
    heads = op.attribute("num_heads")

    def interleaved(packed: Tensor, parts: int) -> Heads:
        batch, length, _, _, width = op.shape_of(packed, 5)
        op.require_same_shape(packed.shape[2:4], (heads, parts))
        return Heads(batch, heads, length, width)

    if key is None:
        return split_packed(op, query, heads, heads) if query.rank == 3 else (interleaved(query, 3),) * 3
    op.shape_of(query, 3)
    queries = split_heads(op, query, heads)
    keys, values = (interleaved(key, 2),) * 2 if value is None else (split_heads(op, x, heads) for x in (key, value))
    require_matching(op, queries, keys, values)
    op.require_equal(keys.heads, heads)
    return queries, keys, values


@operator("MultiHeadAttention", domain="com.microsoft", index_map="stated")
def multi_head_attention(
    op: Op,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
) -> list[Tensor]:
    queries, keys, values = _unpack(op, query, key, value)
    new = keys, values
    is_cross = key is not None and key.rank == 4  # these keys and values come from a cache, with their bias in them
    if bias is not None:
        op.require_same_shape(bias.shape, [queries.heads * (2 * queries.width + values.width)])
        for biased in [queries] if is_cross else [queries, keys, values]:
            op.flops(*biased)
    if past_key is None or past_value is None:
        if past_key is not past_value:
            raise CannotRun("it needs both past keys and past values, or neither")
        present = keys, values
    elif past_length is None:
        present = keys, values = after(op, past_key, keys), after(op, past_value, values)
        op.require_equal(keys.length, values.length)
    else:
        capacity = op.require_equal(cached_length(op, past_key, keys), cached_length(op, past_value, values))
        present = keys._replace(length=capacity), values._replace(length=capacity)
        values = _in_shared_buffer(op, values, capacity, 8 if op.op_type == "MultiHeadAttention" else 7)
    first_cache = 6 if op.op_type == "MultiHeadAttention" else 5
    for at, rows in enumerate(new):
        extend_cache(op, 1 + at, first_cache + at, rows, values.length)
    result, scores = attend(op, queries, values, mask, score_bias)
    if past_length is None:  # with a shared buffer, a mask may span its whole capacity
        _require_padding_mask(op, mask, scores)
        require_score_bias(op, score_bias, scores)
    is_plain = mask is None and score_bias is None and past_key is None and not op.attribute("unidirectional")
    if not is_plain or is_cross or any(map(op.wants, (1, 2, 3))):  # otherwise the kernel tiles its scores
        op.holds_scores(query.with_shape(scores))
    if query.rank == 3 and not any(op.inputs[8:]):
        if mask is None:
            op.link(0, dict.fromkeys((0, 1, 2, 5, 6, 7), 0))
        is_by_query = not op.attribute("unidirectional") and not any(map(op.wants, (1, 2, 3))) and key is not None
        if is_by_query and (mask is None or mask.dims is not None):
            op.link(1, {0: 1, 5: 2, **({4: 1} if mask is not None and mask.rank == 3 else {})})
    return [query.with_shape(shape) for shape in (result.merged, *present, scores)]


@operator("DecoderMaskedMultiHeadAttention", domain="com.microsoft")
def one_token_attention(op: Op, query: Tensor, *others: Tensor | None) -> list[Tensor]:
    key, value, mask, score_bias, past_key, past_value, past_length, _, _, bias = (*others, *[None] * 10)[:10]
    op.require_equal(query.shape[1], 1)
    *outputs, scores = multi_head_attention(
        op, query, key, value, bias, mask, score_bias, past_key, past_value, past_length
    )
    return [*outputs, scores.blank(FLOAT)]

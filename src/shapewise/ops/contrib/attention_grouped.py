"""onnxruntime's attention for decoders, whose query heads share keys and values in groups."""

from __future__ import annotations

from shapewise.dims import Relation, Size, eq, ge, le
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import (
    ROTATION_FLOPS,
    Heads,
    attend,
    cached_length,
    evenly,
    extend_cache,
    require_matching,
    require_score_bias,
    split_heads,
    split_packed,
)
from shapewise.ops.common.indices import require_within
from shapewise.ops.contrib.norms import RMS_FLOPS


def _unpack(op: Op, query: Tensor, key: Tensor | None, value: Tensor | None) -> tuple[Heads, Heads]:
    """The queries and the new keys. The values have the same shape as the keys."""
    heads, kv_heads = op.attribute("num_heads"), op.attribute("kv_num_heads")
    if key is None or value is None:
        queries, keys, values = split_packed(op, query, heads, kv_heads)
    else:
        queries, keys, values = (
            split_heads(op, query, heads),
            split_heads(op, key, kv_heads),
            split_heads(op, value, kv_heads),
        )
    require_matching(op, queries, keys, values)
    op.require_equal(keys.width, values.width)
    op.require(eq(queries.width % 8, 0))
    return queries, keys


def _rotate(op: Op, queries: Heads, keys: Heads, cos_input: int) -> None:
    """Count the rotary embedding, which reads one row of each table for each token."""
    if not op.attribute("do_rotary"):
        return
    tables = [table for table in op.inputs[cos_input : cos_input + 2] if table is not None]
    if len(tables) < 2:
        raise CannotRun("do_rotary needs a cos_cache and a sin_cache")
    half = op.require_equal(*(op.shape_of(table, 2)[1] for table in tables))
    op.require(le(2 * half, queries.width))
    op.require(eq(queries.width % 16, 0))
    for rotated in queries, keys:
        op.flops(ROTATION_FLOPS, *rotated[:3], 2 * half)
    for at in cos_input, cos_input + 1:
        op.reads(at, queries.batch, queries.length, half)


def _total_length(op: Op, length_input: int, cos_input: int) -> Size:
    """The length of the past and the new tokens together, which the rotary tables must cover."""
    length = op.size_from(length_input)
    op.require(ge(length, 1))
    for table in op.inputs[cos_input : cos_input + 2]:
        if table is not None:
            op.require(le(length, table.shape[0]))
    return length


def _require_positions(op: Op, positions: Tensor, rows: Size, tokens: Size, is_prompt: Relation) -> None:
    """Each is a row of the rotary tables. A prompt reads only the first, and counts on from there."""
    require_within(op, positions, 0, rows, is_prompt)
    if positions.values:
        require_within(op, Tensor.vector(positions.values[:1]), 0, rows - tokens + 1, is_prompt.negated())


@operator("GroupQueryAttention", domain="com.microsoft", indices=[5, 9], index_map="stated")
def group_query_attention(
    op: Op,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    softcap: float = 0,
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
    local_window_size: int = -1,
) -> list[Tensor]:
    queries, keys = _unpack(op, query, key, value)
    length = _total_length(op, 6, 7)
    op.require(ge(queries.length, 1))
    op.require(ge(length, keys.length))
    if past_key is not None:  # no new keys means that the KV cache belongs to another layer
        op.require(eq(keys.length, queries.length), eq(keys.length, 0))
    if query_lengths is None:  # a batch takes a whole prompt, or one token at a time
        op.require(le(queries.batch, 1), eq(queries.length, 1), eq(queries.length, length))
    _rotate(op, queries, keys, 7)
    if last_positions.dims is not None:
        op.require_equal(last_positions.size, queries.batch)
    for norm, normalised in (query_norm, queries), (key_norm, keys):
        if norm is not None:
            op.flops(RMS_FLOPS, *normalised)
    stored = keys._replace(width=(keys.width + 1) // 2) if kv_cache_bit_width == 4 else keys
    capacity = op.require_equal(
        *(0 if past is None else cached_length(op, past, stored) for past in (past_key, past_value))
    )
    if sliding_window_cache:
        op.require(ge(capacity, local_window_size))
    else:
        # The cache grows by the new tokens, unless it is a buffer that has room for them.
        op.require(eq(length, capacity + keys.length), le(length, capacity))
    present = stored._replace(length=capacity if sliding_window_cache else op.maximum(length, capacity))
    if query_lengths is None:
        require_within(op, last_positions, 0, None if sliding_window_cache else present.length)
        is_prompt = eq(queries.length, length)
        # Only a prompt, which has no past, may be padded past its last position.
        require_within(op, last_positions, queries.length - 1, None, is_prompt)
        if cos is not None and op.attribute("do_rotary"):
            require_within(op, last_positions, 0, cos.shape[0])
            if positions is not None:
                _require_positions(op, positions, cos.shape[0], queries.length, is_prompt)
    attended = op.minimum(length, capacity) if sliding_window_cache else length
    result, scores = attend(op, queries, keys._replace(length=attended), score_bias, softcap=softcap)
    is_plain = query.dtype == FLOAT and not softcap and head_sink is None and not op.attribute("smooth_softmax")
    if not (is_plain and op.attribute("causal", 1) and op.wants(1) and not op.wants(3)):  # else scores are tiled
        op.holds_scores(Tensor(FLOAT, scores))
    scores = (*scores[:3], length)
    require_score_bias(op, score_bias, scores)
    for output, cache_input in (1, 3), (2, 4):
        extend_cache(op, output, cache_input, stored, attended)
    # For a prompt, onnxruntime reads only the first row's position ids, so with those the rows are not independent.
    takes_a_batch = query_lengths is not None or any(op.decide(eq(queries.length, n)) is not False for n in (1, length))
    if takes_a_batch and not any((positions, key_scale, value_scale, query_norm, key_norm, *op.inputs[17:])):
        op.link(0, dict.fromkeys((0, 1, 2, 3, 4, 5, 10, 16), 0))
    caches = [(past or query).with_shape(present) for past in (past_key, past_value)]
    return [query.with_shape(result.merged), *caches, query.with_shape(scores)]


@operator("SparseAttention", domain="com.microsoft", indices=[8])
def sparse_attention(
    op: Op,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    blocks: Tensor,
) -> list[Tensor]:
    queries, keys = _unpack(op, query, key, value)
    length = _total_length(op, 7, 9)
    _rotate(op, queries, keys, 9)
    require_within(op, op.inputs[8], 1, length + 1)
    op.require(le(length, op.require_equal(*(cached_length(op, past, keys) for past in (past_key, past_value)))))
    for output, cache_input in (1, 3), (2, 4):
        extend_cache(op, output, cache_input, keys, length)
    # The CPU kernel computes every score, and then masks the blocks that the layout leaves out.
    result, _ = attend(op, queries, keys._replace(length=length), blocks)
    return [query.with_shape(result.merged), past_key.blank(), past_value.blank()]


@operator("PagedAttention", domain="com.microsoft")
def paged_attention(
    op: Op,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    offsets: Tensor,
    past_lengths: Tensor,
    block_table: Tensor,
    *,
    num_heads: int,
    kv_num_heads: int,
    v_head_size: int = 0,
    softcap: float = 0,
) -> list[Tensor]:
    tokens, hidden = op.shape_of(query, 2)
    queries = Heads(1, num_heads, tokens, evenly(op, hidden, num_heads + (2 * kv_num_heads if key is None else 0)))
    keys = queries._replace(heads=kv_num_heads)
    _rotate(op, queries, keys, 8)
    sequences, pages = op.shape_of(block_table, 2)
    context = op.unknown(pages * op.shape_of(key_cache, 4)[1])
    op.assume("paged attention is costed as if every sequence had a context of the same length")
    result, _ = attend(op, queries, keys._replace(length=context, width=v_head_size or keys.width), softcap=softcap)
    caches = [cache.blank() for cache in (key_cache, value_cache) if cache is not None]
    for at, cache in enumerate(caches, 3):
        op.reads(at, sequences, context, *cache.shape[2:])
    return [query.with_shape(result.merged[1:]), *caches]

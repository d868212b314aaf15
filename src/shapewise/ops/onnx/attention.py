"""The standard attention operators."""

from __future__ import annotations

from shapewise.dims import Size, eq, le, total
from shapewise.graph.dtypes import DOUBLE, FLOAT
from shapewise.graph.records import Graph
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.opkit.trace import Trace
from shapewise.ops.common.heads import Heads, after, attend, extend_cache, require_matching, split_heads
from shapewise.ops.common.indices import require_sequence_lengths


@operator("Attention", since=23, indices=[6], index_map="stated")
def attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
) -> list[Tensor]:
    if not q.rank == k.rank == v.rank:
        raise CannotRun("its queries, keys and values differ in rank")
    queries = split_heads(op, q, q_num_heads)
    new_keys, new_values = split_heads(op, k, kv_num_heads), split_heads(op, v, kv_num_heads)
    keys, values = after(op, past_key, new_keys), after(op, past_value, new_values)
    require_matching(op, queries, keys, values)
    extend_cache(op, 1, 4, new_keys, keys.length)
    extend_cache(op, 2, 5, new_values, keys.length)
    scores = (*queries[:3], keys.length)
    if key_lengths is None:
        attend(op, queries, values, mask, softcap=softcap)
    else:  # the rest of each buffer is padding, which no kernel need touch
        require_sequence_lengths(op, key_lengths, queries.batch, keys.length)
        rows = _rows_in_use(op, key_lengths, keys)
        attend(op, queries._replace(batch=1), values._replace(length=rows), mask, softcap=softcap)
        op.reads(1, keys.heads, rows, keys.width)
        op.reads(2, keys.heads, rows, values.width)
    result = queries._replace(width=values.width)
    if mask is not None and mask.dims:
        op.require_broadcastable(mask.shape[:-1], scores[:-1])
        op.require(le(mask.shape[-1], keys.length), eq(mask.shape[-1], 1))  # a short mask is padded
    op.holds_scores(q.with_shape(scores))
    op.link(0, {0: 0, 1: 0, 2: 0, 3: -4, 4: 0, 5: 0, 6: 0})
    windows = [op.attribute(f"{side}_window_size", -1) for side in ("left", "right")]
    counts_positions = op.attribute("is_causal") or windows != [-1, -1] or key_lengths is not None
    if not counts_positions and not any(map(op.wants, (1, 2, 3))):
        op.link(-2, {0: -2, 3: -2})
    y = q.with_shape(result if q.rank == 4 else result.merged)
    return [y, k.with_shape(keys), v.with_shape(values), q.with_shape(scores)]


def _rows_in_use(op: Op, lengths: Tensor, keys: Heads) -> Size:
    """The number of key rows that are not padding, summed over the batch."""
    if lengths.values is not None and None not in lengths.values:
        return total(op.maximum(op.minimum(length, keys.length), 0) for length in lengths.values)
    return op.unknown(keys.batch * keys.length, same_as=("rows in use", op.origin(6), keys.batch, keys.length))


def _count_fused(op: Op, modifier: Trace) -> None:
    """A modifier runs inside the kernel: its arithmetic counts, but its tensors are never stored."""
    for step in modifier.steps:
        if step.operator is None or not step.costed or step.bodies:
            raise Undetermined("the cost of a modifier is unknown")
        for factors in step.contractions:
            op.macs(*factors)
        for factors in step.arithmetic:
            op.flops(*factors)
        if step.operator.flops and isinstance(output := step.outputs[0], Tensor):
            op.flops(step.operator.flops, output)


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    queries, keys, values = (Heads(*op.shape_of(x, 4)) for x in (q, k, v))
    require_matching(op, queries, keys, values)
    result, shape = attend(op, queries, values)
    scores = Tensor(softmax_precision or (DOUBLE if q.dtype == DOUBLE else FLOAT), shape)
    for modifier in filter(None, (score_mod, prob_mod)):
        _count_fused(op, op.run(modifier, [scores]))
    return q.with_shape(result)

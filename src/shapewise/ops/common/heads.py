"""What every form of attention shares: splitting into heads, a growing KV cache, and the cost of the scores."""

from __future__ import annotations

from typing import NamedTuple

from shapewise.dims import Size, eq
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.tensor import Shape, Tensor

SOFTMAX_FLOPS = 3
ROTATION_FLOPS = 3  # x*cos + y*sin


class Heads(NamedTuple):
    """Queries, keys or values, in the order of a cache's axes."""

    batch: Size
    heads: Size
    length: Size
    width: Size

    @property
    def merged(self) -> Shape:
        """The shape with the heads side by side."""
        return self.batch, self.length, self.heads * self.width


def evenly(op: Op, size: Size, parts: Size) -> Size:
    """`size // parts`, with the requirement that it divides evenly."""
    if isinstance(parts, int) and parts <= 0:
        raise CannotRun(f"it cannot split {size} into {parts} heads")
    op.require(eq(size % parts, 0))
    return op.simplest(size // parts)


def split_heads(op: Op, x: Tensor, heads: Size) -> Heads:
    """Read (batch, length, heads*width), or a tensor that is split already."""
    if x.rank == 4:
        return Heads(*x.shape)
    batch, length, hidden = op.shape_of(x, 3)
    return Heads(batch, heads, length, evenly(op, hidden, heads))


def split_packed(op: Op, qkv: Tensor, heads: int, kv_heads: int) -> tuple[Heads, Heads, Heads]:
    """Queries, keys and values that lie side by side in one tensor."""
    op.shape_of(qkv, 3)
    together = split_heads(op, qkv, heads + 2 * kv_heads)
    keys = together._replace(heads=kv_heads)
    return together._replace(heads=heads), keys, keys


def cached_length(op: Op, cache: Tensor, new: Heads) -> Size:
    """The length of a cache, which must be like `new` in every other way."""
    length = op.shape_of(cache, 4)[2]
    op.require_same_shape(new._replace(length=length), cache.shape)
    return length


def after(op: Op, past: Tensor | None, new: Heads) -> Heads:
    """The new keys or values, appended to the past ones."""
    return new if past is None else new._replace(length=cached_length(op, past, new) + new.length)


def require_matching(op: Op, queries: Heads, keys: Heads, values: Heads) -> None:
    op.require_equal(queries.batch, keys.batch, values.batch)
    op.require_equal(queries.width, keys.width)
    op.require_equal(keys.length, values.length)
    evenly(op, queries.heads, op.require_equal(keys.heads, values.heads))


def attend(op: Op, queries: Heads, values: Heads, *masks: Tensor | None, softcap: float = 0) -> tuple[Heads, Shape]:
    """Count both products, the scaling, the masks and the softmax. Gives the shapes of the result and the scores.

    A causal mask or a window saves nothing here, just as it saves nothing in the unfused graph.
    """
    scores = queries.batch, queries.heads, queries.length, values.length
    op.macs(*scores, queries.width + values.width)
    op.flops(*scores, 1 + SOFTMAX_FLOPS + sum(mask is not None for mask in masks) + (3 if softcap else 0))
    return queries._replace(width=values.width), scores


def require_score_bias(op: Op, bias: Tensor | None, scores: Shape) -> None:
    """onnxruntime's own operators broadcast a bias over the batch and the heads only."""
    if bias is not None:
        op.require_broadcastable(op.shape_of(bias, 4)[:2], scores[:2])
        op.require_same_shape(bias.shape[2:], scores[2:])


def extend_cache(op: Op, output: int, cache_input: int, new: Heads, length: Size) -> None:
    """Of a cache that holds `length` rows with the new ones, only those in use are read, whatever its capacity."""
    if cache_input < len(op.inputs) and op.inputs[cache_input] is not None:
        in_use = new._replace(length=op.maximum(length - new.length, 0))
        op.reads(cache_input, *in_use)
        op.appends(output, cache_input, read=in_use, written=new)

"""Layers that carry a state of fixed size from token to token: linear attention and causal convolution."""

from __future__ import annotations

from shapewise.dims import Size
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.ops.common.heads import evenly, split_heads


def recurrence(op: Op, tokens: Size, state_heads: Size, output_heads: Size, key_width: Size, width: Size) -> None:
    """Each token writes to the state and reads from it. The delta rule first reads what the key would recall."""
    rule = op.attribute("update_rule", "gated_delta")
    op.macs(tokens, state_heads * (2 if "delta" in rule else 1) + output_heads, key_width, width)
    op.flops(tokens, output_heads, width)  # the scale
    if "gated" in rule:
        op.flops(tokens, state_heads, key_width, width)
    if "delta" in rule:
        op.flops(2, tokens, state_heads, width)


def carried_state(op: Op, past: Tensor | None, like: Tensor, shape: Shape) -> Tensor:
    if window := op.attribute("state_window"):
        shape = (window, *shape)
    return like.with_shape(shape) if past is None else past.with_shape(op.require_same_shape(shape, past.shape))


@operator("LinearAttention", since=27, index_map="stated")
@operator("LinearAttention", domain="com.microsoft", index_map="stated")
def linear_attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
) -> list[Tensor]:
    batch, length = op.require_same_shape(*(op.shape_of(x, 3)[:2] for x in (query, key, value)))
    key_width = split_heads(op, query, q_num_heads).width
    evenly(op, key.shape[2], key_width)  # onnxruntime lets several heads share a key
    _, heads, _, width = split_heads(op, value, v_num_heads or kv_num_heads)
    output_heads = op.maximum(q_num_heads, heads)
    recurrence(op, batch * length, heads, output_heads, key_width, width)
    state = carried_state(op, past, query, (batch, heads, key_width, width))
    if not op.attribute("state_window") and not any(op.inputs[6:]):
        op.link(0, dict.fromkeys(range(6), 0))
    states = state.with_shape((batch, length, heads, key_width, width))
    return [query.with_shape((batch, length, output_heads * width)), state, states]

"""Layers that carry a state of fixed size from token to token: linear attention and causal convolution."""

from __future__ import annotations

from shapewise.dims import Size, product
from shapewise.graph.dtypes import FLOAT
from shapewise.ops.activations_fused import add_bias
from shapewise.ops.heads import evenly, split_heads
from shapewise.ops.op import Op
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Shape, Tensor, Undetermined


def _recurrence(op: Op, tokens: Size, state_heads: Size, output_heads: Size, key_width: Size, width: Size) -> None:
    """Each token writes to the state and reads from it. The delta rule first reads what the key would recall."""
    rule = op.attribute("update_rule", "gated_delta")
    op.macs(tokens, state_heads * (2 if "delta" in rule else 1) + output_heads, key_width, width)
    op.flops(tokens, output_heads, width)  # the scale
    if "gated" in rule:
        op.flops(tokens, state_heads, key_width, width)
    if "delta" in rule:
        op.flops(2, tokens, state_heads, width)


def _state(op: Op, past: Tensor | None, like: Tensor, shape: Shape) -> Tensor:
    if window := op.attribute("state_window"):
        shape = (window, *shape)
    return like.with_shape(shape) if past is None else past.with_shape(op.require_same_shape(shape, past.shape))


@operator("LinearAttention", since=27)
@operator("LinearAttention", domain="com.microsoft")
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
    _recurrence(op, batch * length, heads, output_heads, key_width, width)
    state = _state(op, past, query, (batch, heads, key_width, width))
    states = state.with_shape((batch, length, heads, key_width, width))
    return [query.with_shape((batch, length, output_heads * width)), state, states]


@operator("GatedDeltaNet", domain="com.microsoft")
def gated_delta_net(
    op: Op,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    offsets: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    past: Tensor | None = None,
    *,
    state_update_capacity: int = 0,
) -> list[Tensor]:
    if key is not None and value is not None:
        *tokens, heads, width = value.shape
        query_heads, key_width = query.shape[-2:]
        op.require_same_shape(tokens, query.shape[:-2], key.shape[:-2])
    elif past is not None:
        *tokens, packed = query.shape
        _, heads, width, key_width = op.shape_of(past, 4)
        query_heads = evenly(op, packed - heads * width, 2 * key_width)
    else:
        raise Undetermined("packed queries, keys and values come without a state")
    if offsets is not None:
        batch = offsets.size - 1
    else:
        batch = tokens[0] if len(tokens) == 2 else 1 if past is None else past.shape[0]
    output_heads = op.maximum(query_heads, heads)
    _recurrence(op, product(tokens), heads, output_heads, key_width, width)
    decays = heads * (key_width if decay is not None and decay.rank == len(tokens) + 2 else 1)
    captured = decays + (query_heads if key is None else key.shape[-2]) * key_width + heads * width
    return [
        query.with_shape((*tokens, output_heads, width)),
        _state(op, past, query, (batch, heads, width, key_width)).blank(FLOAT),
        Tensor(FLOAT, (batch, state_update_capacity * captured)),
    ]


@operator("LinearAttentionGate", domain="com.microsoft", flops=3)
def linear_attention_gate(op: Op, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    op.require_equal(a.shape[-1], bias.size, scale.size)
    if b is not None and op.wants(1):
        op.flops(3, *op.require_same_shape(a.shape, b.shape))
    return [a.blank(), a.blank()]


@operator("VarlenCausalConvWithState", domain="com.microsoft")
def packed_causal_conv(
    op: Op,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    past: Tensor,
    *,
    dilation: int = 1,
    activation: str = "none",
    state_update_capacity: int = 0,
) -> list[Tensor]:
    channels, _, kernel = op.shape_of(weight, 3)
    op.require_equal(channels, op.shape_of(x, 2)[1])
    op.macs(x, kernel)
    op.flops(x, 0 if activation == "none" else 4)  # SiLU
    batch = offsets.size - 1
    state = _state(op, past, x, (batch, channels, (kernel - 1) * dilation))
    return [add_bias(op, x, bias), state, x.with_shape((batch, state_update_capacity, channels))]

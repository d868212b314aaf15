"""onnxruntime's layers that carry a state of fixed size from token to token."""

from __future__ import annotations

from shapewise.dims import product
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.ops.common.heads import evenly
from shapewise.ops.common.indices import require_offsets
from shapewise.ops.common.shapes import add_bias
from shapewise.ops.onnx.attention_linear import carried_state, recurrence


@operator("GatedDeltaNet", domain="com.microsoft", indices=[3])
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
        require_offsets(op, offsets, product(tokens))
        batch = offsets.size - 1
    else:
        batch = tokens[0] if len(tokens) == 2 else 1 if past is None else past.shape[0]
    output_heads = op.maximum(query_heads, heads)
    recurrence(op, product(tokens), heads, output_heads, key_width, width)
    decays = heads * (key_width if decay is not None and decay.rank == len(tokens) + 2 else 1)
    captured = decays + (query_heads if key is None else key.shape[-2]) * key_width + heads * width
    return [
        query.with_shape((*tokens, output_heads, width)),
        carried_state(op, past, query, (batch, heads, width, key_width)).blank(FLOAT),
        Tensor(FLOAT, (batch, state_update_capacity * captured)),
    ]


@operator("LinearAttentionGate", domain="com.microsoft", flops=3)
def linear_attention_gate(op: Op, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    op.require_equal(a.shape[-1], bias.size, scale.size)
    if b is not None and op.wants(1):
        op.flops(3, *op.require_same_shape(a.shape, b.shape))
    return [a.blank(), a.blank()]


@operator("VarlenCausalConvWithState", domain="com.microsoft", indices=[2])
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
    require_offsets(op, offsets, x.shape[0])
    batch = offsets.size - 1
    state = carried_state(op, past, x, (batch, channels, (kernel - 1) * dilation))
    return [add_bias(op, x, bias), state, x.with_shape((batch, state_update_capacity, channels))]

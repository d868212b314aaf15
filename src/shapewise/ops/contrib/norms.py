"""onnxruntime's normalisations that take in a residual, a gate or the embeddings."""

from __future__ import annotations

from shapewise.dims import eq, le
from shapewise.graph.dtypes import FLOAT, INT32
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.heads import evenly
from shapewise.ops.common.indices import require_in_range
from shapewise.ops.common.windows import image, require_shape
from shapewise.ops.onnx.normalization import FIRST, require_affine, require_groups

NORM_FLOPS = 6
RMS_FLOPS = 4


@operator("SimplifiedLayerNormalization", flops=RMS_FLOPS, inplace=[0], index_map="stated")
def simplified_norm(op: Op, x: Tensor, scale: Tensor, *, axis: int = -1, stash_type: int = FLOAT) -> list[Tensor]:
    axis = op.axis(axis, x.rank)
    op.require_broadcastable(scale.shape, x.shape)
    op.link_all_but(*range(axis, x.rank), inputs=None)
    return [x.blank(scale.dtype), Tensor(stash_type, (*x.shape[:axis], *[1] * (x.rank - axis)))]


@operator(
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    domain="com.microsoft",
    inplace=[0],
    index_map="stated",
)
def skip_norm(op: Op, x: Tensor, skip: Tensor, *vectors: Tensor | None) -> list[Tensor]:
    if x.rank not in (2, 3) or not 2 <= skip.rank <= x.rank:
        raise CannotRun("it needs an input of rank 2 or 3, and a skip to match")
    op.require_same_shape(x.shape[-2:], skip.shape[-2:])
    for vector in filter(None, vectors):
        op.require_same_shape(vector.shape, x.shape[-1:])
    flops, bias = (NORM_FLOPS, vectors[2:]) if op.op_type == "SkipLayerNormalization" else (RMS_FLOPS, vectors[1:])
    op.flops(flops + 1 + any(bias), x)
    op.link_all_but(-1, inputs=(0, 1))
    statistic = Tensor(FLOAT, (*x.shape[:-1], 1))
    return [x.blank(), statistic, statistic, x.blank()]


@operator("GatedRMSNorm", domain="com.microsoft", inplace=[0], index_map="stated")
def gated_norm(op: Op, x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu") -> Tensor:
    evenly(op, x.shape[-1], *op.shape_of(scale, 1))
    op.flops(RMS_FLOPS + (4 if activation == "sigmoid" else 5), x)
    op.link_all_but(-1, inputs=(0, 2), broadcasts=False)
    return x.with_shape(op.require_same_shape(x.shape, gate.shape))


@operator(
    "EmbedLayerNormalization", domain="com.microsoft", flops=NORM_FLOPS + 1, indices=[0, 1, 8], index_map="stated"
)
def embed_norm(
    op: Op,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    op.shape_of(ids, 2)
    batch, length = op.require_same_shape(*(x.shape for x in (ids, segment_ids, mask) if x is not None))
    tables = {at: table for at, table in enumerate((words, positions, segments), 2) if table is not None}
    width = op.require_equal(*(op.shape_of(table, 2)[1] for table in tables.values()))
    op.require_same_shape([width], gamma.shape, beta.shape)
    if position_ids is None:
        op.require(le(length, positions.shape[0]), eq(batch, 0))
    else:
        op.require_equal(length, op.shape_of(position_ids, 2)[1])
        op.require_broadcastable(position_ids.shape, (batch, length))
    for indices, table in (ids, words), (segment_ids, segments), (position_ids, positions):
        if indices is not None and table is not None:
            require_in_range(op, indices, table.shape[0], eq(batch, 0), from_end=False)
    result = gamma.with_shape((batch, length, width))
    for at in tables:
        op.reads(at, result)
    op.reads(3, position_ids or length, width)
    if segments is not None:
        op.flops(result)
    op.link(0, dict.fromkeys((0, 1, 7, 8) if position_ids else (0, 1, 7), 0))
    return [result, Tensor(INT32, (batch,)), result]


@operator("QEmbedLayerNormalization", domain="com.microsoft", flops=NORM_FLOPS + 1, indices=[0, 1], index_map="stated")
def quantised_embed_norm(op: Op, *inputs: Tensor) -> list[Tensor]:
    result, lengths, _ = embed_norm(op, *inputs[:8])
    op.flops(2, sum(table is not None for table in inputs[2:5]), result)  # each row is shifted and scaled
    return [result.blank(inputs[8].dtype), lengths]


@operator("GroupNorm", "SkipGroupNorm", domain="com.microsoft", flops=6, inplace=FIRST)
def fused_group_norm(
    op: Op,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int = 0,
    channels_last: int = 1,
) -> tuple[Tensor, Tensor]:
    batch, channels, _ = image(x, bool(channels_last))
    require_groups(op, channels, groups)
    require_affine(op, channels, scale, shift, bias)
    if skip is not None and skip.rank == 2:
        require_shape(op, skip, batch, channels)
    elif skip is not None:
        op.require_broadcastable(skip.shape, x.shape)
    op.flops(x, (skip is not None) + (bias is not None) + 4 * bool(activation))  # SiLU is a Sigmoid and a Mul
    return x.blank(), x.blank()

"""The order in which the built-in rules are tried."""

from __future__ import annotations

from enum import IntEnum


class Stage(IntEnum):
    """Each stage runs to a fixed point, together with the stages before it, up to FINISH."""

    CLEAN = 0
    FUSE = 1  # before algebra, which would break up the patterns
    ALGEBRA = 2  # users' rules come last in it
    FINISH = 3
    ATTENTION = 4  # late, since it matches by meaning, which is easier in a clean graph
    KERNELS = 5  # after attention, whose MatMuls these rules would fuse first
    LAST = 6  # not run by the driver, but by a pass of its own in pipeline.py

    @property
    def fuses(self) -> bool:
        return self in (Stage.FUSE, Stage.ATTENTION, Stage.KERNELS)


# At a node, the first rule that applies ends the search. Rules for a whole graph run after each sweep.
ORDER = {
    Stage.CLEAN: """
        DeadCode Constant Identity CommonSubexpression DuplicateInitializer KnownBranch ConstantFolding
        KnownValue ReshapeTarget ExpandTarget SliceBounds
        Reshape Expand Slice Cast Pad Concat Transpose Neutral Where
    """,
    Stage.FUSE: """
        Gelu HardSigmoid HardSwish LayerNormalization RMSNormalization ReshapeGemmReshape
    """,
    Stage.ALGEBRA: """
        PadConv PadAveragePool ZeroState AttentionLength
        ViewChain PlainView ExpandBroadcast ExpandChain CastChain DoubleNegation NotWhere NotIf
        SlicesSplit PickView ConcatChain SplitConcat ConcatPick
        TransposeChain TransposeUnitAxes TransposeGather TransposeAcrossElementwise ViewAcrossElementwise
        SliceChain SequenceItem SequenceSplit
        MulMulMatMul MatMulAdd TransposeGemm NeutralWeight MulMul ReciprocalMul AddAdd ReluClip
        ConvBatchNormalization GemmBatchNormalization ConvMul ConvAdd BatchNormalizationMulAdd GemmBias
        MatMulMul MulIntoWeight AddIntoBias NormMulAdd TransposeMatMul TiedWeight OuterProduct
        MaxRelu LeakyRelu ZeroBias NeutralBatchNormalization ReduceSqueeze GatherChain GatherConcat PaddedSum
        ViewLast ViewOtherOperand ViewAroundMatMul TransposeAcrossViews ExpandLast ExpandUnsqueezeExpand RepeatLast
        GatherScales SmallOperandsFirst NarrowArithmetic TabulateDifferences
    """,
    Stage.FINISH: """
        SizesFromInputs ShapesFromInputs MatMulScales
    """,
    Stage.ATTENTION: """
        RotaryEmbedding Attention
    """,
    Stage.KERNELS: """
        EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization
        BiasGelu QuickGelu FusedMatMul KeyBias
    """,
    Stage.LAST: "UnreadElements SkipPadding NormApart Reorder",
}
STAGES = {name: stage for stage, names in ORDER.items() for name in names.split()}

"""yobx's pattern names, as our rules. docs/migrating.md has the same table, with why some are left out."""

from __future__ import annotations

import re
from collections.abc import Iterator

from shapewise.rewrite.options import ONNXRUNTIME, STANDARD

# Our rules, and the patterns that they stand in for. A pattern that has one of our names needs no entry.
DEFAULT = {
    "Attention": "FunctionAttention FunctionAttentionGQA AttentionGQA",
    "CastChain": "CastCast",
    "CommonSubexpression": "SameChildren SameChildrenFromInput",
    "Concat": "ConcatEmpty",
    "Constant": "ConstantToInitializer",
    "DoubleNegation": "NotNot",
    "ExpandBroadcast": "ShapeBasedExpandBroadcast ConstantOfShapeIdentity",
    "ExpandLast": "ExpandSwap ShapeBasedExpandSwap ShapeBasedExpandCastWhereSwap",
    "ExpandTarget": "ShapeBasedStaticExpand ShapeBasedConcatExpand",
    "GatherChain": "GatherGather",
    "GatherConcat ConcatPick": "ConcatGather",
    "GatherScales": "MulMulMulScalar",
    "Identity": "Dropout",
    "KnownValue": "ShapeBasedSameChildren ShapeBasedShapeShapeAdd",
    "NarrowArithmetic": "CastCastBinary CastOpCast CastLayerNormalizationCast",
    "NeutralBatchNormalization": "BatchNormalization",
    "NormMulAdd": "LayerNormalizationScale RMSNormalizationMul",
    "OuterProduct": "ShapeBasedMatMulToMul",
    "PaddedSum": "RotaryConcatPart",
    "PlainView": "ShapeBasedReshapeIsSqueeze",
    "ReduceSqueeze": "ReduceReshape",
    "ReluClip": "ClipClip",
    "RepeatLast": "ConcatTwiceUnary",
    "Reshape Expand Slice": "ShapeBasedIdentity ShapedBasedReshape",
    "ReshapeTarget": "ConcatReshape StaticConcatReshape ShapeBasedEditDistanceReshape",
    "RotaryEmbedding": "FunctionHalfRotaryEmbedding",
    "SequenceItem": "SequenceConstructAt",
    "SequenceSplit": "SplitToSequenceSequenceAt",
    "SliceChain": "SliceSlice",
    "SlicesSplit": "GathersSplit",
    "SmallOperandsFirst": "SwitchOrderBinary",
    "Transpose TransposeUnitAxes": "TransposeEqualReshape SwapUnsqueezeTranspose",
    "TransposeAcrossElementwise ViewAcrossElementwise": "SwapUnary SqueezeBinaryUnsqueeze",
    "TransposeAcrossViews": "TransposeReshapeTranspose",
    "TransposeChain": "TransposeTranspose",
    "ViewAcrossElementwise ViewOtherOperand": "Reshape2Of3",
    "ViewAroundMatMul": "MatMulReshape2Of3 ReshapeMatMulReshape",
    "ViewChain": "ReshapeReshape SqueezeUnsqueeze UnsqueezeUnsqueeze UnsqueezeReshape UnsqueezeOrSqueezeReshape",
    "ViewLast": "ReshapeReshapeBinary MulUnsqueezeUnsqueeze SqueezeAdd",
    "ZeroBias": "ConvBiasNull",
}
FOR_RUNTIME = {
    "Attention": "MultiHeadAttention3D GroupQueryAttention3D",
    "BiasGelu": "GeluOrt GeluErf FastGelu",
    "FusedMatMul": "FusedMatMulDiv TransposeFusedMatMulB",
    "RotaryEmbedding": "ContribRotaryEmbedding ContribRotaryEmbedding3D",
    "SkipSimplifiedLayerNormalization": "SkipSimplifiedLayerNormalizationMul",
}
# By the reason. These names are accepted, and select nothing.
LEFT_OUT = {
    "It removes neither a node nor any work": """
        BatchNormalizationTraining GemmTranspose TransposeReshapeMatMul SwitchReshapeActivation SwapRangeAddScalar
        Sub1Mul SwapExpandReshape SwapExpandUnsqueeze FunctionCausalMask FunctionCausalMaskMulAdd
        FunctionCosSinCache""",
    "It gives other results where a value is infinite or NaN": "WhereAdd ReduceArgTopK",
    "Not implemented, since it matches only one way to write the operation": """
        SoftmaxCrossEntropyLossCast ReduceSumNormalize UnsqueezeEqual""",
    "onnxruntime's CPU provider lacks its kernel, or does not need it": """
        BiasSplitGelu BiasSoftmax ComplexMul ComplexMulConj DecoderAttention ContribGemmaRotaryEmbedding
        RelativePositionBias GatedRelativePositionBias MissingRange MissingCosSin MissingReduceMax MissingTopK""",
    "onnxruntime does it when it loads a model": """
        SimplifiedLayerNormalization SimplifiedLayerNormalizationMul FusedConv""",
    "Not implemented": """
        ShapeBasedExpandBroadcastMatMul CausalConvWithState LinearAttention MoE GreedySearch Attention3D
        FusedMatMulx2 FusedMatMulTranspose ReshapeGemm""",
}
_ALL_FOR_RUNTIME = (
    *("RotaryEmbedding", "Attention", "EmbedLayerNormalization", "SkipLayerNormalization"),
    *("SkipSimplifiedLayerNormalization", "BiasGelu", "QuickGelu", "FusedMatMul"),
)


def _by_pattern(table: dict[str, str]) -> dict[str, list[str]]:
    return {pattern.lower(): ours.split() for ours, patterns in table.items() for pattern in patterns.split()}


_FOR_RUNTIME = _by_pattern(FOR_RUNTIME) | {ONNXRUNTIME: list(_ALL_FOR_RUNTIME)}
_RULES = _by_pattern(DEFAULT) | _FOR_RUNTIME | _by_pattern({"": " ".join(LEFT_OUT.values())})


def _words(text: str) -> Iterator[tuple[str, str, str]]:
    """Each with its sign, and its key in the tables."""
    for sign, word in re.findall(r"(-?)\s*([^\s,+-]+)", text):
        yield sign, word, word.lower().removesuffix("pattern")


def as_our_rules(text: str) -> list[str]:
    return [sign + name for sign, word, key in _words(text) for name in _RULES.get(key, [word])]


def target_of(text: str) -> str:
    return ONNXRUNTIME if any(key in _FOR_RUNTIME and not sign for sign, _, key in _words(text)) else STANDARD

"""Element-wise operators, and those that work along some axes and leave the others apart."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.opkit.axes import NodeAxes, axes_of
from shapewise.opkit.indexing import Link

_BROADCASTING = """
    Add Sub Mul Div Pow Mod And Or Xor Where Equal Less Greater LessOrEqual GreaterOrEqual Max Min Sum Mean PRelu
    BitShift BitwiseAnd BitwiseOr BitwiseXor
"""
_UNARY = """
    Abs Neg Not BitwiseNot Sign Ceil Floor Round Cast CastLike Clip IsNaN IsInf Identity Sqrt Reciprocal Exp Log Erf
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu Mish
    Softplus Softsign Shrink Sigmoid HardSigmoid HardSwish Swish
"""
_BY_ROW = """
    Imputer Scaler Normalizer OneHotEncoder LinearClassifier LinearRegressor SVMClassifier
    SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""
_REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare"


@axes_of(*_BROADCASTING.split())
@axes_of("BiasGelu", "FastGelu", domain="com.microsoft")
def broadcasting(node: NodeAxes) -> Iterator[Link]:
    # The bias of a fused Gelu must match the whole last axis.
    return node.all_but([-1] if node.node.signature.domain else [], None)


@axes_of(*_UNARY.split())
@axes_of("Gelu", "QuickGelu", domain="com.microsoft")
def unary(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([])


@axes_of("QuantizeLinear", "DequantizeLinear")
def quantizing(node: NodeAxes) -> Iterator[Link]:
    if not node.attribute("block_size"):
        yield from node.all_but([] if node.input(1).size == 1 else [node.attribute("axis", 1)])


@axes_of("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: NodeAxes) -> Iterator[Link]:
    if node.opset >= 13:
        return node.all_but([node.attribute("axis", -1)])
    return node.all_but(range(node.attribute("axis", 1) % node.rank, node.rank))


@axes_of("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(node: NodeAxes) -> Iterator[Link]:
    return node.all_but(range(node.attribute("axis", -1) % node.rank, node.rank), None)


@axes_of("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_norm(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([-1], (0, 1))


@axes_of("BatchNormalization")
def batch_norm(node: NodeAxes) -> Iterator[Link]:
    if node.made == [0] and not node.attribute("training_mode"):
        yield from node.all_but([1])


@axes_of("InstanceNormalization")
def instance_norm(node: NodeAxes) -> list[Link]:
    return [node.link(0, {0: 0}), node.link(1, {0: 1, 1: 0, 2: 0})]


@axes_of("GroupNormalization", "LRN", "DepthToSpace", "SpaceToDepth")
def by_sample(node: NodeAxes) -> list[Link]:
    return [node.link(0, {0: 0})]


@axes_of("AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def pool(node: NodeAxes) -> list[Link]:
    """MaxPool's indices count through the whole tensor."""
    return [node.link(axis, {0: axis}) for axis in (0, 1) if node.made == [0]]


@axes_of("LpNormalization", "TopK")
def along_one_axis(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([node.attribute("axis", -1)])


@axes_of("CumSum")
def cumulative(node: NodeAxes) -> Iterator[Link]:
    return node.all_but(node.ints("axis", 1) or ())


@axes_of("ArgMax", "ArgMin", *(f"Reduce{name}" for name in _REDUCTIONS.split()))
def reduction(node: NodeAxes) -> list[Link]:
    rank = node.input(0).rank
    axes = [node.attribute("axis", 0)] if node.node.op_type.startswith("Arg") else node.ints("axes", 1)
    kept = sorted(set(range(rank)) - {axis % rank for axis in axes or range(rank)})
    return [node.link(axis if node.rank == rank else at, {0: axis}) for at, axis in enumerate(kept)]


@axes_of(*_BY_ROW.split(), domain="ai.onnx.ml")
def by_row(node: NodeAxes) -> Iterator[Link]:
    if node.input(0).rank > 1:
        yield node.link(0, {0: 0})


@axes_of("ArrayFeatureExtractor", domain="ai.onnx.ml")
def features(node: NodeAxes) -> Iterator[Link]:
    yield from by_row(node)
    if node.input(1).rank and node.input(1).size == node.input(1).shape[-1]:
        yield node.link(node.rank - 1, {1: node.input(1).rank - 1})


@axes_of("LabelEncoder", "CategoryMapper", "Binarizer", domain="ai.onnx.ml")
def by_value(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([])

"""Each rule on a graph where it applies, and on one where it must not."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model
from support.rewrites import operators, rewritten

CONSTANTS = """float zero = {0}, float one = {1}, float tenth = {0.1}, float[4] w = {0.3, 1.7, -2.1, 0.9}, float[4] zeros = {0, 0, 0, 0},
    float[4] ones = {1, 1, 1, 1}, float[4,2] m = {0.3, 1, 2, 3, 4, 5, 6, 7}, int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1}"""


def graph(inputs, nodes, constants=""):
    return f"({inputs}) => (y) <{CONSTANTS}{', ' * bool(constants)}{constants}> {{ {nodes} }}"


X, XZ = "float[n,4] x", "float[n,4] x, float[n,4] z"
FAST_GELU = """c = Pow(x, three) k = Mul(c, cubic) s = Add(x, k) a = Mul(s, slope) t = Tanh(a) p = Add(one, t)
    h = Mul(x, half) y = Mul(h, p)"""
GELU_NUMBERS = "float three = {3}, float cubic = {0.044715}, float slope = {0.7978846}, float half = {0.5}"
CASES = [
    ("MaxRelu", graph(X, "y = Max(zero, x)"), ["Relu"]),
    ("MaxRelu", graph(X, "y = Max(one, x)"), None),
    ("LeakyRelu", graph(X, "c = Greater(x, zero) s = Mul(x, tenth) y = Where(c, x, s)"), ["LeakyRelu"]),
    ("LeakyRelu", graph(X, "c = Less(x, zero) s = Mul(x, tenth) y = Where(c, x, s)"), None),
    ("ZeroBias", graph("float[1,4,n] x, float[4,4,1] k", "y = Conv(x, k, zeros)"), ["Conv"]),
    ("ZeroBias", graph("float[1,4,n] x, float[4,4,1] k", "y = Conv(x, k, w)"), None),
    ("NeutralBatchNormalization", graph(X, "b = BatchNormalization<epsilon = 0.0>(x, ones, zeros, zeros, ones) y = Abs(b)"), ["Abs"]),
    ("NeutralBatchNormalization", graph(X, "y = BatchNormalization(x, ones, zeros, zeros, ones)"), None),
    ("ReduceSqueeze", graph("float[3,4] x", "r = ReduceSum(x, last) y = Squeeze(r, last)"), ["ReduceSum"]),
    ("ReduceSqueeze", graph("float[1,4] x", "r = ReduceSum(x, last) y = Reshape(r, none)", "int64[0] none = {}"), None),
    ("OuterProduct", graph("float[n,1] x, float[2,1,3] z", "y = MatMul(x, z)"), ["Mul"]),
    ("OuterProduct", graph("float[n,k] x, float[k,3] z", "y = MatMul(x, z)"), None),
    ("PaddedSum", graph("float[4] x, float[4] z", "a = Concat<axis = 0>(x, zeros) b = Concat<axis = 0>(zeros, z) y = Add(a, b)"), ["Concat"]),
    ("PaddedSum", graph("float[4] x, float[4] z", "a = Concat<axis = 0>(x, zeros) b = Concat<axis = 0>(z, zeros) y = Add(a, b)"), None),
    ("GatherChain", graph(X, "a = Gather<axis = 1>(x, picks) y = Gather<axis = -1>(a, last)", "int64[2] picks = {3, 1}"), ["Gather"]),
    ("GatherChain", graph(X, "a = Gather<axis = 1>(x, picks) y = Gather(a, last)", "int64[2] picks = {3, 1}"), None),
    ("GatherConcat", graph(XZ, "a = Concat<axis = 1>(x, z) y = Gather<axis = 1>(a, picks)", "int64[2] picks = {6, 4}"), ["Gather"]),
    ("GatherConcat", graph(XZ, "a = Concat<axis = 1>(x, z) y = Gather<axis = 1>(a, picks)", "int64[2] picks = {-5, -8}"), ["Gather"]),
    ("GatherConcat", graph(XZ, "a = Concat<axis = 1>(x, z) y = Gather<axis = 1>(a, picks)", "int64[2] picks = {3, 4}"), None),
    ("NormMulAdd", graph(X, "a = LayerNormalization(x, w) b = Mul(a, w) y = Sub(b, w)"), ["LayerNormalization"]),
    ("NormMulAdd", graph("float[4,4] x", "a = LayerNormalization(x, w) y = Mul(a, c)", "float[4,1] c = {1, 2, 3, 4}"), None),
    ("TransposeMatMul", graph(XZ, "t = Transpose(z) y = MatMul(x, t)"), ["Gemm"]),
    ("TransposeMatMul", graph("float[2,n,4] x, float[n,4] z", "t = Transpose(z) y = MatMul(x, t)"), None),
    ("ViewLast", graph(XZ, "a = Unsqueeze(x, second) b = Unsqueeze(z, second) y = Mul(a, b)"), ["Mul", "Unsqueeze"]),
    ("ViewLast", graph(XZ, "a = Unsqueeze(x, second) b = Unsqueeze(z, first) y = Mul(a, b)"), None),
    ("ViewOtherOperand", graph("float[n,4] x, float[n,1,4] z", "a = Unsqueeze(x, second) b = Sub(z, a) y = Squeeze(b, second)"), ["Squeeze", "Sub"]),
    ("ViewOtherOperand", graph("float[n,4] x, float[n,3,4] z", "a = Unsqueeze(x, second) b = Sub(z, a) y = Flatten(b)"), None),
    ("ViewAroundMatMul", graph("float[n,3,4] x", "a = Flatten<axis = 2>(x) b = MatMul(a, m) y = Reshape(b, s)", "int64[3] s = {-1, 3, 2}"), ["MatMul"]),
    ("ViewAroundMatMul", graph("float[2,3,5,4] x, float[2,3,4,5] z", "a = Reshape(x, s) b = Reshape(z, t) c = MatMul(a, b) y = Reshape(c, u)", "int64[3] s = {6, 5, 4}, int64[3] t = {6, 4, 5}, int64[4] u = {2, 3, 5, 5}"), ["MatMul"]),
    ("ViewAroundMatMul", graph("float[n,3,4] x", "a = Flatten<axis = 2>(x) b = MatMul(a, m) y = Reshape(b, s)", "int64[3] s = {-1, 2, 3}"), None),
    ("TransposeAcrossViews", graph("float[2,6,5] x", "a = Transpose<perm = [2, 0, 1]>(x) b = Reshape(a, s) y = Transpose<perm = [1, 2, 3, 0]>(b)", "int64[4] s = {5, 2, 2, 3}"), ["Reshape"]),
    ("TransposeAcrossViews", graph("float[2,3] x", "a = Transpose(x) b = Reshape(a, s) y = Transpose(b)", "int64[2] s = {2, 3}"), None),
    ("ExpandLast", graph("float[n,1] x", "a = Expand(x, s) b = Exp(a) y = Mul(b, tenth)", "int64[2] s = {1, 9}"), ["Exp", "Mul", "Expand"]),
    ("ExpandLast", graph("float[n,1] x", "a = Expand(x, s) y = Mul(a, w)", "int64[2] s = {1, 4}"), None),
    ("ExpandUnsqueezeExpand", graph("float[n,1] x", "a = Expand(x, s) b = Unsqueeze(a, first) y = Expand(b, t)", "int64[2] s = {1, 9}, int64[3] t = {2, 1, 1}"), ["Unsqueeze", "Expand"]),
    ("ExpandUnsqueezeExpand", graph("float[1] x", "a = Expand(x, s) b = Unsqueeze(a, second) y = Expand(b, t)", "int64[2] s = {2, 9}, int64[3] t = {1, 3, 1}"), None),
    ("RepeatLast", graph(X, "a = Concat<axis = 1>(x, x) y = Sin(a)"), ["Sin", "Concat"]),
    ("RepeatLast", graph(XZ, "a = Concat<axis = 1>(x, z) y = Sin(a)"), None),
    ("GatherScales", graph(XZ, "a = Mul(x, tenth) b = Div(z, tenth) y = Mul(a, b)"), ["Mul", "Mul"]),
    ("GatherScales", graph(XZ, "a = Mul(x, tenth) b = Div(z, w) y = Mul(a, b)"), None),
    ("SmallOperandsFirst", graph("float[n,4] x, float[4] z", "a = Add(x, z) y = Add(a, w)"), ["Add", "Add"]),
    ("SmallOperandsFirst", graph(XZ, "a = Add(x, z) y = Add(a, w)"), None),
    ("NarrowArithmetic", graph(X, "a = Cast<to = 11>(x) b = Mul(a, a) y = Cast<to = 1>(b)"), ["Mul"]),
    ("NarrowArithmetic", graph("float[n] x, double[n] z", "a = Cast<to = 11>(x) b = Mul(a, z) y = Cast<to = 1>(b)"), None),
    ("BiasGelu", graph(X, "a = Add(w, x) y = Gelu(a)"), ["BiasGelu"]),
    ("BiasGelu", graph(X, 'a = Add(x, w) y = Gelu<approximate = "tanh">(a)'), ["FastGelu"]),
    ("BiasGelu", graph(XZ, "a = Add(x, z) y = Gelu(a)"), None),
    ("BiasGelu", graph("float[n] x", FAST_GELU, GELU_NUMBERS), ["FastGelu"]),
    ("BiasGelu", graph("float x", FAST_GELU, GELU_NUMBERS), None),
    ("QuickGelu", graph("float x", "b = Sigmoid(x) y = Mul(x, b)"), ["QuickGelu"]),
    ("QuickGelu", graph(X, "a = Mul(x, tenth) b = Sigmoid(a) y = Mul(x, b)"), ["QuickGelu"]),
    ("QuickGelu", graph(XZ, "b = Sigmoid(z) y = Mul(x, b)"), None),
    ("FusedMatMul", graph("float[2,n,4] x", "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) y = Div(p, tenth)"), ["FusedMatMul"]),
    ("FusedMatMul", graph("float[4,4,4] x", "t = Transpose<perm = [1, 0, 2]>(x) y = MatMul(x, t)"), None),
    ("FusedMatMul", graph("float[2,4,n] x", "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, m)"), ["FusedMatMul"]),
    ("FusedMatMul", graph("float[n,4,3] x", "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, x)"), ["FusedMatMul"]),
    ("FusedMatMul", graph("float[n,4,3] x", "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, m)"), None),
    ("SkipLayerNormalization", graph(XZ, "a = Add(x, z) y = LayerNormalization(a, w, w)"), ["SkipLayerNormalization"]),
    ("SkipLayerNormalization", graph(XZ, "a = Add(x, z) b = LayerNormalization(a, w, w) y = Add(a, b)"), None),
    ("SkipLayerNormalization", graph(X, "a = Add(x, w) y = LayerNormalization(a, w, w)"), None),
    ("SkipSimplifiedLayerNormalization", graph(XZ, "a = Add(x, z) e = Exp(a) p = Mul(a, a) v = ReduceMean(p, last) t = Add(v, tenth) r = Sqrt(t) u = Div(a, r) b = Mul(u, w) y = Sub(e, b)"), ["SkipSimplifiedLayerNormalization", "Exp", "Sub"]),
]  # fmt: skip


@pytest.mark.parametrize(("rule", "text", "expected"), CASES, ids=[f"{case[0]}-{bool(case[2])}" for case in CASES])
def test_a_rule_and_its_near_miss(rule, text, expected):
    result = rewritten(text, rule)
    assert (operators(result) if result.applied else None) == expected


def test_rules_that_round_more_or_need_a_runtime_are_no_defaults():
    names = {rule.name for rule in sw.list_rules("default")}
    assert names.isdisjoint(["GatherScales", "SmallOperandsFirst", "NarrowArithmetic", "BiasGelu", "FusedMatMul"])
    assert "BiasGelu" in [rule.name for rule in sw.list_rules("default", target="onnxruntime")]


def with_tables(text, **tables):
    proto = model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in tables.items())
    return sw.analyze(proto).annotated()


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_weight_is_stored_once(change):
    table = np.random.default_rng(0).standard_normal((64, 32))
    head = table.T.copy()
    head[5, 7] += change
    text = "(int64[b,n] ids) => (y) { x = Gather(table, ids) h = Tanh(x) y = MatMul(h, head) }"
    proto = with_tables(text, table=table, head=head)
    assert operators(rewritten(proto)) == ["Gather", "Tanh", "MatMul"]  # which the quantisers take
    result = rewritten(proto, "default+TiedWeight")
    assert result.after.parameters == 64 * 32 * (1 + change) and "Transpose" not in operators(result)


def test_embeddings_and_their_norm_take_negative_indices():
    text = """(int64[2,3] ids, int64[1,3] places) => (y) {
        a = Gather(words, ids) b = Gather(positions, places) sum = Add(b, a) y = LayerNormalization(sum, gain, bias) }"""
    shapes = {"words": (9, 4), "positions": (5, 4), "gain": 4, "bias": 4}
    proto = with_tables(text, **{name: np.random.default_rng(1).standard_normal(size) for name, size in shapes.items()})
    values = {"ids": [[0, -1, 8], [3, -9, 2]], "places": [[4, 0, -2]]}
    assert operators(rewritten(proto, "EmbedLayerNormalization", values=values))[-1] == "EmbedLayerNormalization"

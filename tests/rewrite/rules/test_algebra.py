import numpy as np
import pytest

from support.rewrites import operators, rewritten
from support.weighted import weighted

IMAGE, MATRIX, BATCH = "float[N,4,H,4] x", "float[N,4] x", "float[N,S,4] x"
NORM = "y = BatchNormalization<epsilon = 0.1>(a, t4, u4, v4, w4)"
CONV, GEMM = "a = Conv(x, w4x4x3x3)", "a = Gemm<alpha = 2.0, beta = 3.0, transB = 1>(x, w4x4, t1x4)"
FLAT, BACK = "f = Reshape(x, flat)", "s = Shape(x) y = Reshape<allowzero = 1>(g, s)"
STEPS, STATE = "float[2,3,4] x", "s = Identity(state)"
LSTM = 'y = LSTM<hidden_size = 2>(x, w1x8x4, w1x8x2, "", "", z, z)'
CONSTANTS = {
    "state": [1, 3, 2],
    "rim": [0, 0, 1, 0, 0, 0, 2, 1],
    "ring": [0, 0, 2, 2, 0, 0, 2, 2],
    "crop": [0, 0, -1, 0, 0, 0, 0, 0],
    "deeper": [1, 0, 0, 0, 0, 0, 0, 0],
    "ends": [1, 2],
    "rows": [-2],
    "flat": [-1, 4],
    "heads": [0, 0, 2, 2],
}


def optimised(rule, inputs, nodes, opset=21, **options):
    return rewritten(weighted(inputs, nodes, opset, **CONSTANTS, **options), rule)


@pytest.mark.parametrize(
    ("rule", "inputs", "nodes", "left"),
    [
        ("MulMul", MATRIX, "a = Mul($3, x) y = Div(a, w4)", "Mul"),
        ("MulMul", MATRIX, "a = Div(x, $3) y = Div(a, $7)", "Div"),
        ("ReciprocalMul", MATRIX, "e = Exp(x) r = Reciprocal(e) y = Mul(r, x)", "Exp Div"),
        ("ReciprocalMul", MATRIX, "e = Exp(x) r = Div($1, e) y = Mul(x, r)", "Exp Div"),
        ("AddIntoBias", IMAGE, "a = Sub(x, $3) y = Conv<group = 2>(a, w4x2x3x3, t4)", "Conv"),
        ("ZeroState", STEPS, f"{STATE} z = ConstantOfShape(s) {LSTM}", "LSTM"),
        ("ZeroState", STEPS, f'{STATE} z = Expand($0, s) "", y = GRU<hidden_size = 2>(x, w1x6x4, w1x6x2, "", "", z)', "GRU"),
        ("AddAdd", MATRIX, "a = Add(w4, x) y = Sub(a, $3)", "Add"),
        ("ReluClip", MATRIX, "a = Relu(x) y = Clip(a, $-1, $0.2)", "Clip"),
        ("ReluClip", MATRIX, "a = Clip(x, $-0.4, $-0.2) y = Relu(a)", "Clip"),
        ("ReluClip", MATRIX, "a = Clip(x, $0.1) y = Relu(a)", "Clip"),
        ("ReluClip", MATRIX, "a = Relu(x) y = Relu(a)", "Relu"),
        ("ConvBatchNormalization", IMAGE, f"{CONV} {NORM}", "Conv"),
        ("ConvBatchNormalization", IMAGE, f"a = Conv<group = 2>(x, w4x2x1x1, t4) {NORM}", "Conv"),
        ("ConvBatchNormalization", IMAGE, f"a = ConvTranspose(x, w4x4x2x2, t4) {NORM}", "ConvTranspose"),
        ("ConvBatchNormalization", IMAGE, f"a = ConvTranspose<group = 2>(x, w4x2x2x2) {NORM}", "ConvTranspose"),
        ("GemmBatchNormalization", MATRIX, f"{GEMM} {NORM}", "Gemm"),
        ("GemmBatchNormalization", MATRIX, f"a = Gemm(x, w4x4) {NORM}", "Gemm"),
        ("ConvMul", IMAGE, "a = Conv(x, w4x4x3x3, t4) y = Div(a, w4x1x1)", "Conv"),
        ("ConvAdd", IMAGE, f"{CONV} y = Sub(a, w1x4x1x1)", "Conv"),
        ("ConvAdd", IMAGE, f"{CONV} y = Add($2, a)", "Conv"),
        ("BatchNormalizationMulAdd", IMAGE, "a = BatchNormalization(x, t4, u4, v4, w4) b = Mul(a, w4x1x1) y = Add(b, v4x1x1)", "BatchNormalization"),
        ("GemmBias", MATRIX, f"{GEMM} y = Add(a, w4)", "Gemm"),
        ("MatMulMul", MATRIX, f"{GEMM} y = Mul(a, w4)", "Gemm"),
        ("MatMulMul", BATCH, "a = MatMul(x, w4x4) b = Add(a, v4) y = Mul(b, w4)", "MatMul Add"),
        ("MatMulMul", BATCH, "a = MatMul(x, w4x4) b = Add(a, v4) c = Reshape(b, heads) d = Transpose(c) y = Div(d, $3)", "MatMul Add Reshape Transpose"),
        ("MulIntoWeight", IMAGE, "a = Div(x, $3) y = Conv<pads = [1, 1, 1, 1]>(a, w4x4x3x3, t4)", "Conv"),
        ("MulIntoWeight", BATCH, "a = Mul(x, $3) y = MatMul(a, w4x2)", "MatMul"),
        ("PadConv", IMAGE, "a = Pad(x, rim) y = Conv<pads = [0, 1, 1, 0]>(a, w4x4x3x3, t4)", "Conv"),
        ("PadConv", IMAGE, 'a = Pad(x, ends, $0, rows) y = Conv<auto_pad = "VALID">(a, w4x4x3x3)', "Conv"),
        ("PadAveragePool", "float[N,2,5,4] x", "a = Pad(x, ring) y = AveragePool<kernel_shape = [3, 3]>(a)", "AveragePool"),
        ("MulMulMatMul", BATCH, "a = Mul(x, $3) t = Transpose<perm = [0, 2, 1]>(x) b = Div(t, $2) y = MatMul(a, b)", "Transpose MatMul Mul"),
        ("MulMulMatMul", "float[4] x", "a = Mul(x, w1) b = Mul(x, v1) y = MatMul(a, b)", "MatMul Mul"),
        ("MatMulScales", "float[N,4,4] x", "a = Mul(x, $3) b = Div(x, $2) y = MatMul(a, b)", "Mul MatMul"),
        ("MatMulAdd", MATRIX, "a = MatMul(x, w4x4) y = Add(w4, a)", "Gemm"),
        ("MatMulAdd", MATRIX, "a = Gemm<alpha = 2.0, beta = 3.0, transB = 1>(x, w4x4) y = Add(a, x)", "Gemm"),
        ("TransposeGemm", "float[4,N] x", "a = Transpose(x) b = Transpose(w4x4) y = Gemm<transB = 1>(a, b, w4)", "Gemm"),
        ("ReshapeGemmReshape", BATCH, f"{FLAT} g = Gemm<transB = 1>(f, w4x4, w4) {BACK}", "MatMul Add"),
    ],
)  # fmt: skip
def test_a_rule_applies(rule, inputs, nodes, left):
    assert operators(optimised(rule, inputs, nodes)) == left.split()


@pytest.mark.parametrize(
    ("rule", "inputs", "nodes"),
    [
        ("MulMul", MATRIX, "a = Mul(x, $3) y = Div($2, a)"),
        ("MulMul", MATRIX, "a = Mul(x, $1e-30) y = Mul(a, $1e-30)"),
        ("MulMul", MATRIX, "a = Div(x, $3) b = Mul(a, $9) y = Floor(b)"),
        ("MulMul", MATRIX, "a = Mul(x, $3) b = Mul(a, $2) y = Sub(a, b)"),
        ("MulMul", MATRIX, "a = Mul(x, w4) y = Mul(a, w3x1x1)"),
        ("ReciprocalMul", MATRIX, "e = Exp(x) r = Div($2, e) y = Mul(x, r)"),
        ("ReciprocalMul", MATRIX, "e = Exp(x) r = Reciprocal(e) y = Mul(r, r)"),
        ("AddIntoBias", IMAGE, "a = Add(x, $3) y = Conv<pads = [1, 1, 1, 1]>(a, w4x4x3x3)"),
        ("AddIntoBias", IMAGE, 'a = Add(x, $3) y = Conv<auto_pad = "SAME_LOWER">(a, w4x4x3x3)'),
        ("ZeroState", STEPS, f"{STATE} z = ConstantOfShape<value = float[1] {{1}}>(s) {LSTM}"),
        ("MulIntoWeight", MATRIX, "a = Div(x, $1.4142135) e = Erf(a) p = Add(e, $1) m = Mul(x, p) g = Mul(m, $0.5) y = MatMul(g, w4x4)"),
        ("AddAdd", MATRIX, "a = Add(x, $12582912) y = Sub(a, $12582912)"),
        ("AddAdd", MATRIX, "a = Sub(x, $1) y = Add(a, $1e-12)"),
        ("AddAdd", MATRIX, "a = Sub($1, x) y = Add(a, $2)"),
        ("ReluClip", MATRIX, "m = ReduceMax<keepdims = 0>(x) a = Relu(x) y = Clip(a, m)"),
        ("ConvBatchNormalization", IMAGE, f"b = Conv(x, w4x4x3x3) c = Conv<pads = [2, 2, 2, 2]>(b, w4x4x3x3) a = Relu(c) {NORM}"),
        ("ConvBatchNormalization", IMAGE, f"b = Conv(x, w4x4x3x3) a = Conv<pads = [2, 2, 2, 2]>(b, w4x4x3x3) {NORM}"),
        ("ConvBatchNormalization", IMAGE, f"{CONV} y, m, v = BatchNormalization<training_mode = 1>(a, t4, u4, v4, w4)"),
        ("GemmBatchNormalization", MATRIX, f"a = Gemm(x, w4x4, x) {NORM}"),
        ("ConvMul", IMAGE, "a = Conv(x, w4x4x1x1) y = Mul(a, w4)"),
        ("ConvAdd", IMAGE, "a = Conv(x, w1x4x1x1) y = Add(a, w4x1x1)"),
        ("ConvAdd", IMAGE, f"{CONV} y = Sub(w4x1x1, a)"),
        ("BatchNormalizationMulAdd", IMAGE, "a = BatchNormalization(x, t4, u4, v4, w4) y = Add(a, w4)"),
        ("GemmBias", "float[4,4] x", f"{GEMM} y = Add(a, w4x1)"),
        ("MatMulMul", "float[4,4] x", "a = MatMul(x, w4x4) b = Transpose(a) y = Mul(b, w4)"),
        ("MatMulMul", MATRIX, "a = MatMul(x, w4) y = Mul(a, $2)"),
        ("MatMulMul", "float[N,16] x", "a = MatMul(x, w16x16) b = MatMul(a, w16x16) y = Mul(b, $2)"),
        ("MulIntoWeight", MATRIX, "a = Mul(x, w4) y = MatMul(a, w4x4)"),
        ("PadConv", IMAGE, "a = Pad(x, rim, $1) y = Conv(a, w4x4x3x3)"),
        ("PadConv", "float[N,4,5,4] x", 'a = Pad<mode = "edge">(x, rim) y = Conv(a, w4x4x3x3)'),
        ("PadConv", "float[N,4,5,4] x", "a = Pad(x, crop) y = Conv(a, w4x4x3x3)"),
        ("PadConv", IMAGE, "a = Pad(x, deeper) y = Conv(a, w4x4x3x3)"),
        ("PadConv", IMAGE, 'a = Pad(x, rim) y = Conv<auto_pad = "SAME_UPPER">(a, w4x4x3x3)'),
        ("PadAveragePool", "float[N,2,5,4] x", "a = Pad(x, ring) y = AveragePool<kernel_shape = [2, 2]>(a)"),
        ("PadAveragePool", "float[N,2,5,4] x", "a = Pad(x, ring) y = AveragePool<kernel_shape = [4, 4], pads = [1, 1, 1, 1]>(a)"),
        ("MulMulMatMul", "float[4,4] x", "a = Mul(x, w4) b = Mul(x, $2) y = MatMul(a, b)"),
        ("MatMulScales", "float[4,4] x", "a = Mul(x, w1x1x1) b = Mul(x, $2) y = MatMul(a, b)"),
        ("MatMulAdd", BATCH, "a = MatMul(x, w4x4) y = Add(a, w4)"),
        ("MatMulAdd", MATRIX, "a = MatMul(x, w4x1) y = Add(a, w4)"),
        ("MatMulAdd", MATRIX, "a = MatMul(x, w4x4) y = Add(a, a)"),
        ("TransposeGemm", MATRIX, "a = Transpose<perm = [0, 1]>(x) y = Gemm(a, w4x4)"),
        ("ReshapeGemmReshape", BATCH, f"{FLAT} g = Gemm<alpha = 2.0>(f, w4x4, w4) {BACK}"),
        ("ReshapeGemmReshape", "float[N,2,2] x", f"{FLAT} g = Gemm(f, w4x4, w4) {BACK}"),
    ],
)  # fmt: skip
def test_a_rule_must_not_apply(rule, inputs, nodes):
    assert optimised(rule, inputs, nodes).applied == {}


def test_the_oldest_opset_has_attributes_for_inputs():
    nodes = (
        f"p = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1]>(x) a = Conv(p, w4x4x3x3) {NORM} r = Relu(y) z = Clip<max = 0.5>(r)"
    )
    assert operators(optimised("default", IMAGE, nodes, 7, outputs="z")) == ["Conv", "Clip"]


def test_integers_are_regrouped_but_never_divided():
    def left(nodes):
        proto = weighted("int32[N] x", nodes, dtype=np.int32)
        return operators(rewritten(proto, "MulMul,AddAdd", values={"x": 7}))

    assert left("a = Mul(x, $3) b = Mul(a, $5) c = Add(b, $100000) y = Sub(c, $1)") == ["Mul", "Add"]
    assert left("a = Div(x, $3) y = Mul(a, $3)") == ["Div", "Mul"]


def test_float16_keeps_the_order_that_keeps_it_from_overflowing():
    nodes = "a = Mul(x, $0.01) b = Mul(x, $0.02) m = MatMul(a, b) c = Mul(m, $300) y = Mul(c, $400)"
    assert optimised("MulMulMatMul,MatMulScales,MulMul", "float16[4,4] x", nodes, dtype=np.float16).applied == {}


def test_cost_decides_where_the_scale_of_attention_goes():
    proto = weighted("float[S,8] q, float[8,S] k", "a = Mul(q, $3) b = Mul(k, $2) y = MatMul(a, b)")
    assert operators(rewritten(proto, at={"S": 4})) == ["MatMul", "Mul"]
    assert operators(rewritten(proto, at={"S": 64})) == operators(rewritten(proto)) == ["Mul", "MatMul"]


def test_mul_mul_matmul_names_its_product_and_uses_an_equal_scale_again():
    scales = {"scale_q": np.float32([0.125]), "scale_k": np.float32([1])}
    proto = weighted("float[S,D] q, float[D,S] k", "a = Mul(q, scale_q) b = Mul(k, scale_k) y = MatMul(a, b)", **scales)
    nodes = rewritten(proto, "MulMulMatMul").model.graph.node
    assert [node.input for node in nodes] == [["q", "k"], ["MulMulMatMulPattern_y", "scale_q"]]


def test_weights_that_change_nothing_go():
    def left(inputs, nodes):
        constants = {"ones": np.ones(300, "f"), "zeros": np.zeros(300, "f"), "last": np.float32(np.arange(300) == 299)}
        return operators(rewritten(weighted(inputs, f"{nodes} y = Relu(b)", **constants), "NeutralWeight"))

    assert left("float[N,300] x", "a = Mul(ones, x) b = Add(a, zeros)") == ["Relu"]
    assert left("float[N,300] x", "a = Mul(zeros, x) b = Add(a, last)") == ["Mul", "Add", "Relu"]
    assert left("float[N,1] x", "b = Mul(ones, x)") == ["Mul", "Relu"]


@pytest.mark.parametrize(("outputs", "gathers"), [("y", 0), ("y, n", 1)])
def test_attention_takes_its_length_as_a_vector(outputs, gathers):
    nodes = """s = Shape(x) n = Gather(s, one) total = Cast<to = 6>(n)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(x, x, x, "", "", last, total)"""
    proto = weighted("float[1,3,8] x", nodes, outputs=outputs, one=1, last=np.int32([2]))
    assert operators(rewritten(proto, "AttentionLength")).count("Gather") == gathers

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import shapewise as sw

from support.rewrites import operators, rewritten
from support.weighted import weighted

AXES = {"last": [-1], "both": [1, 2], "middle": [1]}
CENTRE = "m = ReduceMean(x, last) d = Sub(x, m)"
ROOT = "p = Pow(d, $2) q = ReduceMean(p, last) e = Add(q, $0.01) r = Sqrt(e)"
STANDARD = f"{CENTRE} {ROOT} n = Div(d, r)"
LAYER_NORM = f"{STANDARD} s = Mul(n, w4) y = Add(s, v4)"
RMS_ROOT = ROOT.replace("(d,", "(x,")
RMS_NORM = f"{RMS_ROOT} i = Reciprocal(r) n = Mul(x, i) y = Mul(w4, n)"
ERF = "a = Div(x, $1.4142135) e = Erf(a) p = Add(e, $1)"
GELU = f"{ERF} m = Mul(x, p) y = Mul(m, $0.5)"
TANH = "t = Tanh(a) p = Add($1, t) h = Mul(x, $0.5) y = Mul(h, p)"
TANH_GELU = f"c = Pow(x, $3) k = Mul(c, $0.044715) s = Add(x, k) a = Mul(s, $0.7978846) {TANH}"
RAMP = "a = Add(x, $3) c = Clip(a, $0, $6)"
HARD_SWISH = f"{RAMP} m = Mul(x, c) y = Div(m, $6)"
CENTRED_BY_POOL = ["GlobalAveragePool", "Sub", "LayerNormalization"]
WIDE = {"x": lambda shape: np.random.default_rng(1).normal(0, 3, shape)}


def fused(nodes, rules="default", opset=23, inputs="float[N,4,4] x", tolerance=1e-4, **options):
    return rewritten(weighted(inputs, nodes, opset, **AXES, **options), rules, values=WIDE, tolerance=tolerance)


@pytest.mark.parametrize(
    ("operator", "nodes"),
    [
        ("LayerNormalization", LAYER_NORM),
        ("RMSNormalization", RMS_NORM),
        ("RMSNormalization", RMS_NORM.replace("Reciprocal(r)", "Div($1, r)")),
        ("RMSNormalization", f"{RMS_ROOT} y = Div(x, r)"),
        ("Gelu", GELU),
        ("Gelu", f"{ERF} h = Mul($0.5, p) y = Mul(x, h)".replace("Div(x, $1.4142135)", "Mul($0.70710678, x)")),
        ("Gelu", TANH_GELU),
        ("Gelu", TANH_GELU.replace("c = Pow(x, $3)", "q = Mul(x, x) c = Mul(x, q)")),
        ("Gelu", f"k = Mul(x, $0.044715) q = Mul(k, x) s = Add(q, $1) b = Mul(x, $0.7978846) a = Mul(b, s) {TANH}"),
        ("HardSigmoid", f"{RAMP} y = Div(c, $6)"),
        ("HardSwish", HARD_SWISH),
        ("HardSwish", f"{RAMP} g = Mul(c, $0.16666667) y = Mul(g, x)"),
        ("HardSwish", "g = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, g)"),
    ],
)  # fmt: skip
def test_a_formula_becomes_one_node(operator, nodes):
    assert operators(fused(nodes)) == operators(fused(nodes, operator)) == [operator]


@pytest.mark.parametrize(
    "nodes",
    [
        LAYER_NORM,
        LAYER_NORM.replace("(s, v4)", "(v4, s)").replace("(n, w4)", "(w4, n)"),
        LAYER_NORM.replace("n = Div(d, r)", "again = Sub(x, m) n = Div(again, r)"),
        LAYER_NORM.replace("n = Div(d, r)", "i = Div($1, r) n = Mul(d, i)"),
        LAYER_NORM.replace("Pow(d, $2)", "Mul(d, d)"),
        LAYER_NORM.replace("Pow(d, $2)", "Mul(d, d)").replace("(s, v4)", "(v1x1x4, s)"),
        LAYER_NORM.replace("last", "both").replace("w4", "w4x1"),
        f"{CENTRE} {ROOT} y = Div(d, r)",
        f"{STANDARD} y = Mul($2, n)",
        f"{STANDARD} y = Add(n, v4)",
        f"{CENTRE} {ROOT} i = Reciprocal(r) g = Mul(i, w4) a = Mul(x, g) b = Mul(m, g) c = Sub(v4, b) y = Add(a, c)",
        LAYER_NORM.replace("ReduceMean(x, last)", "GlobalAveragePool(x)"),
    ],
)  # fmt: skip
def test_a_layer_norm_is_as_accurate_as_the_original_far_from_zero(nodes):
    original, x = weighted("float[N,4,4] x", nodes, 23, **AXES), np.float32(WIDE["x"]((9, 4, 4)) + 2000)
    result = fused(nodes)
    assert operators(result) in (["LayerNormalization"], ["ReduceMean", "Sub", "LayerNormalization"], CENTRED_BY_POOL)
    before, after = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, {"x": x})[0]
        for each in (original, result.model)
    )
    (exact,) = ReferenceEvaluator(original).run(None, {"x": x})
    assert abs(after - exact).max() <= abs(before - exact).max() + 5e-3
    assert operators(sw.optimize(original, target="onnxruntime:1.30")) == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [
        ("LayerNormalization", LAYER_NORM.replace("last", "middle")),
        ("LayerNormalization", LAYER_NORM.replace("(p, last)", "(p, both)")),
        ("LayerNormalization", LAYER_NORM.replace("$2", "$4")),
        ("LayerNormalization", LAYER_NORM.replace("Sub(x, m)", "Sub(m, x)")),
        ("LayerNormalization", LAYER_NORM.replace("$0.01", "w4")),
        ("LayerNormalization", LAYER_NORM.replace("$0.01", "w1x1x1x1")),
        ("LayerNormalization", f"{STANDARD} y = Sub(n, d)"),
        ("RMSNormalization", RMS_NORM.replace("last", "middle")),
        ("RMSNormalization", RMS_NORM.replace("Reciprocal(r)", "Div($2, r)")),
        ("Gelu", GELU.replace("1.4142135", "1.4")),
        ("Gelu", GELU.replace("Mul(x, p)", "Mul(a, p)")),
        ("Gelu", TANH_GELU.replace("0.044715", "0.045")),
        ("HardSigmoid", f"{RAMP} y = Div(c, $5)"),
        ("HardSwish", HARD_SWISH.replace("$0, $6", "$0, $5")),
        ("HardSwish", "g = HardSigmoid(x) y = Mul(x, g)"),
    ],
)
def test_a_near_miss_stays(rule, nodes):
    assert fused(nodes, rule).applied == {}


@pytest.mark.parametrize("nodes", [LAYER_NORM, RMS_NORM])
def test_a_norm_of_one_element_stays(nodes):
    result = fused(nodes.replace("w4", "w1").replace("v4", "v1"), inputs="float[N,1] x")
    assert not any(name.endswith("Normalization") for name in operators(result))


@pytest.mark.parametrize(
    "nodes",
    [
        "x = Add(left, right) " + LAYER_NORM.replace("last", "both").replace("Pow(d, $2)", "Mul(d, d)"),
        "a = Add(left, right) b = Neg(a) x = Neg(b) y = LayerNormalization<axis = 1>(x, w4x4, v4x4)",
    ],
    ids=["written out", "behind nodes that cancel"],
)
def test_a_norm_of_a_sum_over_two_axes_survives_the_runtimes_optimiser(nodes):
    result = fused(nodes, inputs="float[N,4,4] left, float[N,4,4] right")
    assert operators(result) != ["Add", "LayerNormalization"]
    x = np.float32(WIDE["x"]((2, 4, 4)))
    onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, {"left": x, "right": x})


def test_a_scale_along_another_axis_stays_outside():
    assert operators(fused(LAYER_NORM.replace("w4", "w4x1")))[-3:] == ["LayerNormalization", "Mul", "Add"]


def test_only_operators_of_the_opset_are_used():
    assert fused(GELU, "Gelu", 19).applied == fused(RMS_NORM, "RMSNormalization", 22).applied == {}
    assert operators(fused(HARD_SWISH, opset=11)) == ["HardSigmoid", "Mul"]
    old = LAYER_NORM.replace("ReduceMean", "ReduceMean<axes = [2]>").replace(", last", "")
    assert fused(old, "LayerNormalization", 16).applied == {}
    assert operators(fused(old, opset=17)) == ["LayerNormalization"]


def test_doubles_keep_their_precision():
    assert fused(LAYER_NORM, "LayerNormalization", inputs="double[N,4] x", dtype=np.float64).applied == {}


@pytest.mark.parametrize(
    ("operator", "core"), [("LayerNormalization", STANDARD), ("RMSNormalization", f"{RMS_ROOT} n = Div(x, r)")]
)
def test_a_float16_norm_that_is_computed_in_float32(operator, core):
    nodes = f"f = Cast<to = 1>(x) {core.replace('(x,', '(f,')} h = Cast<to = 10>(n) y = Mul(h, gain)"
    result = fused(nodes, inputs="float16[N,4] x", tolerance=2e-3, gain=np.float16([1, 2, 0.5, -1]))
    centred = ["Cast", "ReduceMean", "Sub", operator, "Cast"]
    assert operators(result) == (centred if operator == "LayerNormalization" else [operator])

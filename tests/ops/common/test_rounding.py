"""A size from float arithmetic has a formula only where the floats agree with it."""

import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, evaluate, session

SIZES = [{"n": n} for n in (1, 2, 7, 10, 20, 30, 41, 49, 50, 60, 90, 100, 170, 180, 1000)]
RESIZE = "y = Resize(x, , k)"
FLOAT = "s = Shape(x) f = Cast<to=1>(s)"
DOUBLE = "s = Shape(x) f = Cast<to=11>(s) d = Cast<to=11>(k)"
RANGE = "s = Size(x) f = Cast<to=1>(s) step = Squeeze(k) zero = Sub(step, step) y = Range(zero, f, step)"
AS_SIZE = "c = Cast<to=7>(r) y = ConstantOfShape(c)"


def computing(number, steps, dtype="float"):
    return model(f"(float[n] x) => (float[?] y) <{dtype}[1] k = {{{number!r}}}> {{ {steps} }}")


def real_length(proto, n):
    return session(proto).run(["y"], {"x": np.zeros(n, np.float32)})[0].size


@pytest.mark.parametrize(
    "number, steps, about, n",
    [
        (2.1, RESIZE, "21*n//10", 30),
        (1.3, RESIZE, "13*n//10", 90),
        (1.05, RESIZE, "21*n//20", 60),
        (0.53, RESIZE, "53*n//100", 100),
        (1 / 41, RESIZE, "n//41", 41),
        (1.414, RESIZE, "707*n//500", 23657),
        (2.1, f"{FLOAT} r = Mul(f, k) {AS_SIZE}", "21*n//10", 30),
        (2.1, f"{FLOAT} p = Mul(f, k) r = Floor(p) {AS_SIZE}", "21*n//10", 30),
        (0.6, f"{FLOAT} p = Mul(f, k) r = Ceil(p) {AS_SIZE}", "(3*n+4)//5", 25),
        (41, f"{FLOAT} i = Reciprocal(k) p = Mul(f, i) r = Mul(p, k) {AS_SIZE}", "n", 1),
        (301, f"{FLOAT} r = Mul(f, k) {AS_SIZE}", "301*n", 55739),
    ],
)
def test_a_size_that_rounding_moves_has_a_name(number, steps, about, n):
    proto = computing(number, steps)
    analysis = agrees(proto, [*SIZES, {"n": n}], unknowns=1)
    (unknown,) = analysis.unknowns
    assert (unknown.about, str(analysis.annotated().graph.output[0].type.tensor_type.shape.dim[0].dim_param)) == (
        sw.Dim(about),
        unknown.name,
    )
    assert analysis.at(n=n).shape("y") == (real_length(proto, n),) != (evaluate(unknown.about, {"n": n}),)


def test_a_double_rounds_too():
    proto = computing(0.7, f"s = Shape(x) f = Cast<to=11>(s) r = Mul(f, k) {AS_SIZE}", "double")
    assert agrees(proto, SIZES, unknowns=1).at(n=90).shape("y") == (62,)


@pytest.mark.parametrize(
    "number, steps, formula",
    [
        *((scale, RESIZE, formula) for scale, formula in [(0.7, "7*n//10"), (0.35, "7*n//20"), (1 / 3, "n//3")]),
        (3, f"{FLOAT} p = Div(f, k) r = Ceil(p) {AS_SIZE}", "(n+2)//3"),
        (0.9, f"{FLOAT} p = Mul(f, k) r = Floor(p) {AS_SIZE}", "9*n//10"),
        (0.1, RANGE, "10*n"),
        # float32(0.7) is below 0.7, and a double does not round the difference away.
        (0.7, f"{DOUBLE} r = Mul(f, d) {AS_SIZE}", "(7*n-1)//10"),
        (0.7, RANGE, "10*n//7+1"),
    ],
)
def test_a_formula_that_the_floats_agree_with(number, steps, formula):
    assert agrees(computing(number, steps), SIZES).shape("y") == (sw.Dim(formula),)


def test_what_is_computed_from_a_name_is_exact():
    analysis = agrees(
        f"""(float[n] x) => (y) <float[1] k = {{2.1}}, float[1] side = {{32}}> {{
            {FLOAT} p = Mul(f, k) q = Floor(p) whole = Cast<to=7>(q) z = ConstantOfShape(whole)
            r = Mul(q, side) {AS_SIZE} }}""",
        SIZES,
        unknowns=1,
    )
    assert str(analysis.shape("y")) == "(32*floor1,)"


def test_the_same_arithmetic_shares_a_name():
    steps = f"e = Neg(x) a = Resize(x, , k) b = Resize(e, , k) {FLOAT} r = Mul(f, k) {AS_SIZE}"
    analysis = agrees(computing(2.1, steps), SIZES, unknowns=1)
    assert analysis.shape("a") == analysis.shape("b") == analysis.shape("y")


@pytest.mark.parametrize(
    "number, steps, n",
    [
        (41, f"{FLOAT} i = Reciprocal(k) p = Mul(f, i) q = Mul(p, k) r = Less(q, f) {AS_SIZE}", 1),
        (1e9, f"{FLOAT} p = Add(f, k) r = Sub(p, k) {AS_SIZE}", 30),
    ],
)
def test_a_comparison_or_a_large_error_leaves_no_formula(number, steps, n):
    proto = computing(number, steps)
    analysis = agrees(proto, SIZES, unknowns=1)
    assert analysis.unknowns[0].about is None
    assert analysis.at(n=n).shape("y") == (real_length(proto, n),)


@pytest.mark.parametrize("runtime", ["arena", "onnxruntime"])
def test_the_largest_size_is_found_through_a_name(runtime):
    proto = computing(2.1, RESIZE)
    if runtime == "arena":  # the scale, 30 floats in, and 62 out where the fraction has 63
        assert sw.analyze(proto).largest("n", 4 * (1 + 30 + real_length(proto, 30)), runtime=runtime) == 30
    else:
        largest = sw.analyze(proto).largest("n", "20MiB")
        assert [sw.analyze(proto).at(n=n).fit("20MiB").fits for n in (largest, largest + 1)] == [True, False]


def test_why_blames_the_rounding():
    (explanation,) = sw.analyze(computing(2.1, RESIZE)).why("resize1").explanations
    assert explanation.question == "resize1 is about 21*n//10, and depends on how floats round"


def test_keeping_the_aspect_ratio_assumes_that_no_side_is_a_half():
    proto = model("""(float[h,w] x) => (y) <int64[2] box = {12,12}> {
        y = Resize<keep_aspect_ratio_policy="not_larger">(x, , , box) }""")
    analysis = sw.analyze(proto)
    assert any("exactly a half" in each for each in analysis.assumptions)
    (real,) = session(proto).run(None, {"x": np.zeros((95, 152), np.float32)})
    assert analysis.at(h=95, w=152).shape("y") == real.shape == (7, 12)

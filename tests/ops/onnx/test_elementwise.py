import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

SIZES = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one)"
CONSTANTS = (
    "<int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 minus = {-4}, float ratio = {0.7}, float two = {2}>"
)


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Sub(n, m) y = Div(d, three)",
        "d = Sub(n, m) y = Div(d, minus)",
        "d = Sub(n, three) y = Div(d, m)",
        "d = Sub(n, m) y = Mod(d, three)",
        "d = Sub(n, m) y = Mod(d, minus)",
        "d = Sub(n, m) y = Mod<fmod = 1>(d, three)",
        "y = Pow(n, three)",
        "d = Sub(n, m) a = Abs(d) b = Neg(d) c = Sign(d) y = Max(a, b, c)",
        "y = Min(n, m, three)",
        "y = Clip(n, m, three)",
        "a = Equal(n, m) b = Less(n, three) c = And(a, b) d = Or(a, b) e = Xor(c, d) y = Not(e)",
        "a = GreaterOrEqual(n, m) y = Where(a, n, minus)",
        "d = Sub(n, m) a = Cast<to = 9>(d) y = Cast<to = 6>(a)",
        "f = Cast<to = 1>(n) g = Mul(f, ratio) y = Cast<to = 7>(g)",
        "d = Sub(n, m) f = Cast<to = 1>(d) g = Div(f, two) y = Cast<to = 7>(g)",
        "d = Sub(n, m) f = Cast<to = 1>(d) g = Div(f, two) r = Round(g) y = Cast<to = 7>(r)",
        "f = Cast<to = 1>(n) g = Cast<to = 1>(m) q = Div(f, g) c = Ceil(q) y = CastLike(c, n)",
        "f = Cast<to = 1>(n) g = Cast<to = 1>(m) r = Reciprocal(g) y = Greater(f, r)",
        "y = ReduceProd<keepdims = 0>(s)",
        "y = ReduceMax<keepdims = 0>(s)",
    ],
)
def test_arithmetic_on_sizes(nodes):
    analysis = agrees(f"(float[N,M] x) => (y) {CONSTANTS} {{ {SIZES} {nodes} }}")
    assert analysis.inner.fact("y").item is not None


def test_a_narrow_integer_wraps():
    text = "(float[N] x) => (y) { s = Shape(x) b = Cast<to = 3>(s) y = Cast<to = 7>(b) }"
    assert agrees(text, [{"N": 200}]).inner.fact("y").item is None


def test_float_arithmetic_is_an_assumption_and_exact_at_given_sizes():
    text = """(float[N] x) => (y) <float scale = {0.5}> {
        s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, scale) n = Cast<to = 7>(g) y = ConstantOfShape(n) }"""
    analysis = sw.analyze(model(text))
    assert str(analysis.shape("y")[0]) == "N//2"
    assert "float" in analysis.assumptions[0]
    assert analysis.at(N=2**25 + 2).shape("y") == (2**24,)  # float32 holds only multiples of 4 there


@pytest.mark.parametrize(
    ("inputs", "shape"),
    [
        ("float[P,1] a, float[Q] b", "(P, Q)"),
        ("float[P] a, float[Q] b", "(max(P,Q),)"),
        ("float[P] a, float[3] b", "(3,)"),
        ("float[P,Q] a, float[Q,P] b", "(max(P,Q), max(P,Q))"),
    ],
)
def test_broadcasting(inputs, shape):
    text = f"({inputs}) => (y) {{ c = Add(a, b) d = Mul(c, a) y = Sum(d, b, c) }}"
    symbols = sw.analyze(model(text)).symbols
    assert str(agrees(text, grid(symbols, (0, 1, 2, 3))).shape("y")) == shape


def test_three_sizes_broadcast_pair_by_pair():
    analysis = agrees("(bool[P] a, float[Q] b, float[R] c) => (y) { y = Where(a, b, c) }", grid("PQR", (1, 2, 3)))
    assert str(analysis.shape("y")) == "(max(P,Q,R),)"


def test_sizes_that_never_broadcast_are_refused():
    with pytest.raises(sw.ShapeError, match=r"'y' \(Add\).*float\[2\], float\[3\]"):
        sw.analyze(model("(float[2] a, float[3] b) => (y) { y = Add(a, b) }"))

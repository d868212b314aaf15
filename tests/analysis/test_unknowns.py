"""One symbol for each quantity that depends on the data, and no more sharing than that."""

import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

MASK = """nought = Constant<value_float=0.5>() m = Greater(x, nought) found = NonZero(m)
    zero = Constant<value_int=0>() one = Constant<value_int=1>()"""


@pytest.mark.parametrize(
    ("use", "unknowns"),
    [
        ("y = Compress<axis=0>(z, m)", 1),
        ("f = Cast<to=1>(m) y = NonZero(f)", 1),
        ("c = Cast<to=7>(m) k = ReduceSum<keepdims=0>(c) y = Range(zero, k, one)", 1),
        ("y = Compress<axis=0>(other, m)", 2),
        ("c = Cast<to=7>(x) y = NonZero(c)", 2),
        ("c = Cast<to=7>(x) k = ReduceSum<keepdims=0>(c) y = Range(zero, k, one)", 2),
    ],
)
def test_counts_of_one_mask(use, unknowns):
    agrees(f"(float[N] x, float[N] z, float[M] other) => (y) {{ {MASK} {use} }}", unknowns=unknowns)


@pytest.mark.parametrize(
    ("data", "value", "call"),
    [
        ("int64[1] k", [-1], "Slice({}, zero, k)"),
        ("int64[2] k", [2, -1], "Pad({}, k)"),
        ("float[1] k", [1.5], "Resize({}, , k)"),
    ],
)
def test_equal_lengths_changed_by_the_same_data(data, value, call):
    text = f"""(float[N] x, float[N] z, float[M] other, {data}) => (a, b, c) {{
        zero = Constant<value_ints=[0]>() a = {call.format("x")} b = {call.format("z")} c = {call.format("other")}
    }}"""
    analysis = agrees(text, values={"k": np.array(value)}, unknowns=2)
    assert analysis.shape("a") == analysis.shape("b") != analysis.shape("c")


def test_tile_multiplies_by_the_size_that_the_data_gives():
    text = "(float[N] x, int64[1] k) => (a, b) { a = ConstantOfShape(k) b = Tile(x, k) }"
    analysis = agrees(text, values={"k": 3}, unknowns=1)
    assert str(analysis.shape("b")[0]) == "N*constantofshape1"


def test_an_unknown_that_a_requirement_fixes_leaves_its_bound():
    text = "(float[N] x, float[K,4] w) => (y) { i = NonZero(x) f = Cast<to=1>(i) y = MatMul(f, w) }"
    analysis = sw.analyze(model(text))
    assert (analysis.shape("i"), analysis.unknowns) == ((1, sw.Dim("K")), ())
    assert list(map(str, analysis.requirements)) == ["K <= N"]
    assert analysis.assumptions == ("unknown sizes are the only ones that run: K at 'i'",)
    assert analysis.at(N=5, K=3).macs == 12
    with pytest.raises(sw.ShapeError):
        analysis.at(N=2).at(K=3)

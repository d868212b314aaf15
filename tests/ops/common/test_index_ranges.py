"""Requirements on indices that a graph computes from sizes."""

import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

RANGES = """
    zero = Constant<value_int=0>() one = Constant<value_int=1>() minus = Constant<value_int=-2>()
    last = Constant<value_ints=[-1]>() few = Constant<value=int64[3,1] {4,0,2}>()
    count = Size(like) row = Range(zero, count, one) column = Unsqueeze(row, last)
"""


@pytest.mark.parametrize(
    "indices",
    [
        "i = Add(column, row)",
        "i = Sub(column, row)",
        "i = Sub(minus, row)",
        "i = Mul(row, minus)",
        "i = Neg(row)",
        "i = Add(few, row)",
        "scaled = Mul(count, column) i = Add(scaled, row)",
        "width = Shape(like) i = Expand(few, width)",
    ],
)
def test_computed_indices_must_fall_on_the_axis(indices):
    text = f"(float[N] x, float[M] like) => (y) {{ {RANGES} {indices} y = Gather(x, i) }}"
    assert agrees(text, grid("NM", (1, 2, 3, 4, 5, 6, 9), most=49)).requirements


def test_ends_that_never_meet_require_nothing():
    text = f"(float[N] x, float[M] like) => (y) {{ {RANGES} i = Sub(row, row) y = Gather(x, i) }}"
    assert agrees(text).requirements == ()


@pytest.mark.parametrize(
    "use", ["y = GatherND(x, i)", "y = ScatterND(x, i, like)", "wide = Cast<to=7>(i) y = GatherND(x, wide)"]
)
def test_each_column_of_indices_has_its_own_axis(use):
    text = f"""(float[A,B] x, float[M] like) => (y) {{
        {RANGES} shifted = Add(column, one) i = Concat<axis=-1>(column, shifted) {use}
    }}"""
    assert len(agrees(text, grid("ABM", (1, 2, 3, 4), most=64)).requirements) == 2


def test_no_index_falls_on_an_empty_axis():
    agrees("(float[N,W] x, int64[K] i) => (y) { y = Gather(x, i) }", grid("NWK", (0, 1, 2)))


@pytest.mark.parametrize(
    "ones",
    [
        "ones = ConstantOfShape<value=float[1] {1}>(s)",
        "whole = ConstantOfShape<value=int64[1] {1}>(s) ones = Cast<to=1>(whole)",
        "one = Constant<value_float=1.0>() ones = Expand(one, s)",
    ],
)
def test_float_ones_are_all_non_zero(ones):
    analysis = agrees(f"(float[N] x) => (y) {{ s = Shape(x) {ones} y = NonZero(ones) }}")
    assert analysis.shape("y") == (1, sw.Dim("N"))


def test_a_fraction_is_not_taken_for_a_whole_number():
    text = """(float[N] x) => (y) {
        s = Shape(x) halves = ConstantOfShape<value=float[1] {0.5}>(s) cut = Cast<to=7>(halves) y = NonZero(cut)
    }"""
    assert sw.analyze(model(text)).shape("y") != (1, sw.Dim("N"))

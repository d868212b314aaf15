"""How far the names of dimensions, and the arithmetic of narrow integers, are trusted."""

import numpy as np
import pytest

import shapewise as sw

from support.models import model


@pytest.mark.parametrize("name", ["None", "none", "UNK", "*", "dynamic", "<unknown>", "-1"])
def test_a_placeholder_ties_no_dimensions(name):
    analysis = sw.analyze(model(f'(float["{name}","{name}"] x) => (y) {{ y = Transpose(x) }}'))
    assert list(map(str, analysis.shape("y"))) == ["x_1", "x_0"]


def test_a_formula_name_is_an_assumption_that_gives_way():
    analysis = sw.analyze(model('(float[n] x, float["n + 1"] mask) => (y) { y = Concat<axis = 0>(x, mask) }'))
    assert analysis.shape("y") == (2 * sw.Dim("n") + 1,) and "as its name says" in analysis.assumptions[0]
    assert analysis.with_inputs({"x": (2,), "mask": (7,)}).shape("y") == (9,)


def test_a_formula_name_that_alone_pins_a_symbol_is_dropped():
    text = """(float[past] a, float[seq] b, float["past + 1"] mask) => (y) {
        both = Concat<axis = 0>(a, b) y = MatMul(both, mask) }"""
    assert sw.analyze(model(text)).at(past=3, seq=5).shape("y") == ()


SQUARED = """(float[n] x) => (y) <int32[1] scale = {%d}> {
    size = Shape(x) narrow = Cast<to = 6>(size) square = Mul(narrow, narrow) scaled = Mul(square, scale)
    positive = Abs(scaled) wide = Cast<to = 7>(positive) y = ConstantOfShape(wide) }"""


def test_int32_wraps_at_ordinary_sizes():
    wrapped = abs(int((np.array([100 * 100], np.int32) * np.int32(1 << 20))[0]))
    assert sw.analyze(model(SQUARED % (1 << 20))).at(n=100).shape("y") == (wrapped,)


def test_int32_that_wraps_only_at_large_sizes_says_where():
    analysis = sw.analyze(model(SQUARED % 1))
    assert analysis.shape("y") == (sw.Dim("n*n"),) and "up to 32,768" in analysis.assumptions[0]


def test_a_cache_written_in_place_moves_only_its_new_rows():
    text = """(float[1,2,4096,8] past, float[1,2,1,8] new, int64[1] at) => (present) {
        present = TensorScatter(past, new, at) }"""
    analysis, row = sw.analyze(model(text, 24)), 2 * 8 * 4
    assert analysis.traffic == 2 * 4096 * row + row + 8
    assert analysis.with_shared_cache().traffic == 2 * row + 8


def test_attention_counts_only_the_keys_in_use():
    text = """(float[1,2,1,8] q, float[1,2,4096,8] k, float[1,2,4096,8] v, int64[1] used) => (y) {
        y = Attention(q, k, v, , , , used) }"""
    assert sw.analyze(model(text, 24)).with_inputs({"used": np.array([10])}).macs == 2 * (2 * 10 * 8)

"""Formulas and requirements for people."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapewise as sw
from shapewise.dims import product, symbol, total
from shapewise.dims.expr.core import terms_of
from shapewise.dims.expr.factoring import expanded, factored
from shapewise.render.notation import Notation
from shapewise.render.wording import in_words

from support.cli import run, run_process, saved
from support.models import model
from support.shared import ROOT

A, B, C = map(symbol, "abc")
TERMS = st.tuples(
    st.sampled_from([-7, -1, 1, 2, 128]),
    st.lists(st.sampled_from([A, B, C, (A + 1) // 2, sw.Dim("max(b,c)")]), max_size=4),
)
INPUTS = model('(float[batch,past,seq,"p2o.Dim.1"] x) => (y) { y = Relu(x) }')


@given(st.lists(TERMS, max_size=8))
def test_the_short_form_equals_the_formula(terms):
    size = total(count * product(atoms) for count, atoms in terms)
    assert expanded(factored(terms_of(size))) == size


@pytest.mark.parametrize(
    ("formula", "width", "text"),
    [
        ("134000000*batch*seq+34560*batch*seq*past+34560*batch*seq*seq", 80, "B·S·(34.6 k·(P+S) + 134 M)"),
        ("3*seq*seq-past", 80, "3·S² - P"),
        ("64*((seq+3)//4)*((past+3)//4)+5*seq", 16, "≈ 4·P·S"),
        ("10**9*seq+seq*seq*past+7*past+past//3", 20, "≈ S·(P·S + 1.00 G)"),
    ],
)
def test_formulas(formula, width, text):
    assert Notation(sw.analyze(INPUTS).inner).cell(sw.Dim(formula))(width) == [text]


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        ("seq % 8 == 0", "seq is a multiple of 8"),
        ("(p2o.Dim.1+3) % 32 <= 3 or p2o.Dim.1 <= 4", "axis 3 of x is a multiple of 32, or up to 3 less, or at most 4"),
        ("(seq+3) % 32 <= 5", None),
        ("seq <= 4 or past <= 4", None),
    ],
)
def test_requirements(condition, text):
    assert in_words(sw.analyze(INPUTS).inner, condition) == (text or condition)


def test_all_gives_exact_formulas_and_a_plain_terminal_gets_ascii():
    decoder = ROOT / "examples" / "decoder.onnx"
    assert str(sw.analyze(decoder).macs) in run(decoder, "--all", columns=200).out
    assert "B*S*(128*(P+S) + 24.6 k)" in run_process(decoder, PYTHONIOENCODING="ascii").out


def test_a_masks_trial_length_follows_the_past_and_the_new_tokens(tmp_path):
    text = """(float[batch,seq] x, float[batch,past] past_x, float[batch,total] mask) => (present_x, y) {
        present_x = Concat<axis = 1>(past_x, x) y = Relu(mask) }"""
    assert "total=4097" in run(saved(tmp_path, text), "--at", "seq=1,past=4096").out

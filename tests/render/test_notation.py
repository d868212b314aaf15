"""Formulas and requirements for people."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shapewise as sw
from shapewise.dims import Condition, eq, ge, le, product, symbol, total
from shapewise.dims.expr.core import terms_of
from shapewise.dims.expr.factoring import expanded, factored
from shapewise.render.notation import Notation
from shapewise.render.wording import in_words

from support.cli import run, run_json, run_process, saved
from support.models import model
from support.shared import ROOT

A, B, C = map(symbol, ("batch", "past", "seq"))
TERMS = st.tuples(
    st.sampled_from([-7, -1, 1, 2, 128]),
    st.lists(
        st.sampled_from([A, B, C, (A + 1) // 2, sw.Dim("max(past,seq)"), sw.Dim("max(past,(batch+1)//2)")]), max_size=4
    ),
)
INPUTS = model('(float[batch,past,seq,"p2o.Dim.1"] x) => (y) { y = Relu(x) }')
NAMED = sw.analyze(INPUTS).inner


@given(st.lists(TERMS, max_size=8))
def test_the_short_form_equals_the_formula(terms):
    size = total(count * product(atoms) for count, atoms in terms)
    assert expanded(factored(terms_of(size))) == size


def read_back(text, legend):
    """The formula that a reader gets from the screen."""
    meanings = {letter: meaning for letter, _, meaning in (item.partition(" = ") for item in legend)}
    plain = text.replace("·", "*").replace("²", "**2").replace("³", "**3").replace("^", "**")
    return re.sub(r"\w+", lambda x: f"({read_back(meanings[x[0]], legend)})" if x[0] in meanings else x[0], plain)


@given(st.lists(TERMS, max_size=5))
def test_the_text_and_its_legend_read_back_as_the_formula(terms):
    """No count reaches 1,000, so none is rounded."""
    size, notation = total(count * product(atoms) for count, atoms in terms), Notation(NAMED)
    text = notation.text(size)
    assume("≈" not in text and "..." not in text)
    assert sw.Dim(read_back(text, notation.legend)) == size


@pytest.mark.parametrize(
    ("formula", "width", "text"),
    [
        ("134000000*batch*seq+34560*batch*seq*past+34560*batch*seq*seq", 80, "B·S·(34.6 k·(P+S) + 134 M)"),
        ("3*seq*seq-past", 80, "3·S² - P"),
        ("64*((seq+3)//4)*((past+3)//4)+5*seq", 16, "≈ 4·P·S"),
        ("10**9*seq+seq*seq*past+7*past+past//3", 20, "≈ S·(P·S + 1.00 G)"),
        ("(past+31)//32*((seq+31)//32)+(past+7)//8*((seq+7)//8)", 16, "≈ P·S/60.2"),
        ("-3*seq*seq-5*seq", 80, "-S·(3·S+5)"),
        ("max(48*seq*seq+past//3,900000*seq+past//5)", 28, "≈ max(900 k·S, 48·S²)"),
    ],
)
def test_formulas(formula, width, text):
    assert Notation(sw.analyze(INPUTS).inner).cell(sw.Dim(formula))(width) == [text]


def test_a_symbol_that_is_0_keeps_the_term_that_leads_as_it_grows():
    notation = Notation(sw.analyze(INPUTS).inner, near={"past": 0})
    assert notation.text(sw.Dim("192*seq*seq+192*seq*past+past//3+seq//7"), 20) == "≈ 192·S·(S+P)"


def test_a_remainder_that_is_mostly_rounding_is_not_called_near():
    """At 256 the padding to 100 is 44,000, and the smooth part is 3 * 256."""
    notation = Notation(sw.analyze(INPUTS).inner)
    assert notation.text(sw.Dim("100000*((seq+99)//100)-997*seq"), 12) == "3·S + ..."


SEQ, PAST, ODD, WITH_OR = map(symbol, ("seq", "past", "p2o.Dim.1", "rows or columns"))


@pytest.mark.parametrize(
    ("relations", "text"),
    [
        ([eq(SEQ % 8, 0)], "seq is a multiple of 8"),
        ([le(SEQ % 8, 2)], "seq is a multiple of 8, or up to 2 more"),
        ([le((ODD + 3) % 32, 3), le(ODD, 4)], "axis 3 of x is a multiple of 32, or up to 3 less, or at most 4"),
        ([ge(WITH_OR, 4)], "rows or columns is at least 4"),
        ([le((SEQ + 3) % 32, 5)], "(seq+3) % 32 <= 5"),
        ([le(SEQ, 4), le(PAST, 4)], "seq <= 4 or past <= 4"),
    ],
)
def test_requirements(relations, text):
    assert in_words(sw.analyze(INPUTS).inner, Condition(relations)) == text


def test_all_gives_exact_formulas_and_a_plain_terminal_gets_ascii():
    decoder = ROOT / "examples" / "decoder.onnx"
    assert str(sw.analyze(decoder).macs) in run(decoder, "--all", columns=200).out
    assert "B*S*(128*(P+S) + 24.6 k)" in run_process(decoder, PYTHONIOENCODING="ascii").out


def test_a_shape_too_long_for_its_line_takes_letters_and_keeps_its_numbers():
    analysis = sw.analyze(model('(float["a_long_name_for_the_batch",49152] x) => (y) { y = Relu(x) }')).inner
    notation = Notation(analysis)
    assert notation.shape_text(analysis.fact("y")) == "float[a_long_name_for_the_batch,49152]" and not notation.legend
    assert notation.shape_text(analysis.fact("y"), 20) == "float[A,49152]"
    assert notation.legend == ["A = a_long_name_for_the_batch"]


def test_a_repeated_part_is_named_once():
    notation = Notation(sw.analyze(INPUTS).inner)
    assert notation.text(sw.Dim("max(past*((seq+31)//32),7*((seq+31)//32)+batch)")) == "max(B+7·s, P·s)"
    assert notation.legend == ["B = batch", "P = past", "S = seq", "s = (S+31)//32"]


def test_a_saving_in_peak_memory_is_a_number(tmp_path):
    text = """(float[a,1] x, float[b] z) => (y) {
        wide = Add(x, z) unused = Neg(wide) s = ReduceSum(z) long = Concat<axis=0>(x, x, x) y = Add(long, s) }"""
    path = saved(tmp_path, text)
    assert "max(" in run_json("optimize", path)["saved"]["peak_memory"]
    (peak,) = (line for line in run("optimize", path, "--at", "a=100,b=1000").lines if line.startswith("Peak"))
    # Before, the inputs and `wide` are live. After, the inputs, `s` and `long`.
    assert peak == "Peak memory 395 KiB 5.47 KiB 389 KiB"

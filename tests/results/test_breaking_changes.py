"""`diff --fail-above` fails on what breaks the callers of the first model, and on nothing else."""

import numpy as np
import onnxruntime
import pytest

import shapewise as sw

from support.cli import DECODER, run, run_json, saved
from support.models import model

PLAIN = "(float[n, 4] x) => (y) { y = Relu(x) }"
TWO = "(float[n] a, float[m] b) => (y, z) { y = Relu(a)  z = Neg(b) }"
DEFAULT = "(float[n, 4] x, float k) => (y) <float k = {2}> { y = Mul(x, k) }"
PAIRS = "(float[n] x) => (y) <int64[2] s = {-1, 2}> { t = Reshape(x, s)  u = Shape(x)  y = Reshape(t, u) }"
FLAT = "(float[n] x) => (y) { y = Relu(x) }"
ANY_RANK = "(float[] x) => (y) { y = Relu(x) }"
LISTED = "(float[n] x) => (y) { y = SequenceConstruct(x, x) }"
ANY_DEFAULT = "(float[n] x, float[m] k) => (y) <float[2] k = {1, 2}> { s = ReduceSum(k)  y = Mul(x, s) }"
ITEMS = "(seq(float[n]) x) => (y) { y = SequenceLength(x) }"
TILED = "(float[n] x, int64[1] k) => (y) <int64[1] two = {2}> { y = Tile(x, k) }"
CHOICE = """(float[n] x, bool c) => (y) <int64[1] s = {3}>
    { y = If<then_branch = t () => (p) { p = Relu(x) }, else_branch = e () => (q) { q = Neg(x) }>(c) }"""
BAKED_CHOICE = CHOICE.replace("Relu(x)", "Reshape(x, s)")
GENEROUS = "100000%"


def found(before, after):
    result = sw.diff(model(before), model(after), fail_above=GENEROUS)
    return result, [f"{each.name} {each.what}" for each in result.breaks]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (PLAIN, PLAIN.replace("y", "out"), ["y was removed, or renamed to 'out'"]),
        (PLAIN, PLAIN.replace("x", "in"), ["x was removed, or renamed to 'in'", "in is new, and must be fed"]),
        (PLAIN, "(double[n, 4] x) => (y) { y = Cast<to = 1>(x) }", ["x was float, and is double"]),
        (PLAIN, "(float[n, 4] x) => (y) { y = Cast<to = 10>(x) }", ["y was float, and is float16"]),
        (PLAIN, PLAIN.replace("n,", "1,"), ["x axis 0 was n, and is now fixed at 1"]),
        (PLAIN, PLAIN.replace("4", "5"), ["x axis 1 was 4, and is now fixed at 5", "y axis 1 was 4, and is 5"]),
        (PLAIN, FLAT, ["x had rank 2, and has 1", "y had rank 2, and has 1"]),
        (PLAIN, PLAIN.replace("Relu(x)", "Concat<axis = 0>(x, x)"), ["y axis 0 was n, and is 2*n"]),
        (PLAIN, "(float[n, 4] x, float k) => (y) { y = Mul(x, k) }", ["k is new, and must be fed"]),
        (DEFAULT, "(float[n, 4] x, float k) => (y) { y = Mul(x, k) }", ["k must now be fed"]),
        (ANY_DEFAULT, ANY_DEFAULT.replace("[m]", "[2]"), ["k axis 0 was k_0, and is now fixed at 2"]),
        (ITEMS, ITEMS.replace("[n]", "[3]"), ["x axis 0 was x_0, and is now fixed at 3"]),
        (LISTED, LISTED.replace("x, x", "x"), ["y length was 2, and is 1"]),
        (
            LISTED,
            LISTED.replace("x, x", "t, t").replace("{", "{ t = Concat<axis = 0>(x, x)"),
            ["y axis 0 was n, and is 2*n"],
        ),
        (DEFAULT, PLAIN, ["k was removed"]),
        (ANY_RANK, FLAT, ["x took any rank, and now only 1"]),
        (TWO, TWO.replace("[m]", "[n]"), ["b axis 0 was m, and must now equal n"]),
        (TWO, TWO.replace("(y, z)", "(z)"), ["y was removed"]),
        (TWO.replace("(y, z)", "(z)"), TWO, ["z moved from place 0 to 1, by which callers may read it"]),
        (FLAT, PAIRS, ["t now needs n % 2 == 0, so it refuses n=1"]),
        (PLAIN, "(float[n, 4] x) => (y) { y = SequenceConstruct(x) }", ["y was float, and is a sequence of float"]),
    ],
)
def test_what_breaks_callers_fails(before, after, said):
    result, breaks = found(before, after)
    assert (breaks, result.passed) == (said, False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (PLAIN, PLAIN.replace("n,", "batch,")),
        (PLAIN, PLAIN.replace("n,", "?,")),
        (PLAIN, PLAIN.replace("4", "width")),
        (PLAIN.replace("n,", "1,"), PLAIN),
        (PLAIN, DEFAULT),
        (FLAT, ANY_RANK),
        (ANY_DEFAULT, ANY_DEFAULT.replace("[2] k = {1, 2}", "[1] k = {1}")),
        (ANY_DEFAULT.replace("<float[2] k = {1, 2}>", ""), ANY_DEFAULT),
        (BAKED_CHOICE, BAKED_CHOICE),
        (BAKED_CHOICE, CHOICE),
        (TWO, TWO.replace("[n]", "[k]").replace("[m]", "[n]")),
        (TWO, TWO.replace("float[n] a, float[m] b", "float[m] b, float[n] a")),
        (TWO.replace("[m]", "[n]"), TWO),
        (TWO.replace("(y, z)", "(y)"), TWO),
        (PAIRS, FLAT),
        (PAIRS.replace("2}", "4}"), PAIRS),
        (FLAT, "(optional(float[n]) x) => (y) { y = OptionalGetElement(x) }"),
        ("(float[n] x) => (y) { y = NonZero(x) }", "(float[n] x) => (y) { t = Relu(x)  y = NonZero(t) }"),
        (  # only 4 ever ran
            "(float[n] x) => (y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }",
            "(float[4] x) => (y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }",
        ),
    ],
)
def test_a_widening_or_another_symbol_breaks_nobody(before, after):
    assert found(before, after)[1] == []


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (TILED, TILED.replace("x, k)", "x, two)"), "y axis 0 depended on the data, and is 2*n"),
        (TILED.replace("x, k)", "x, two)"), TILED, "y axis 0 was 2*n, and is no longer known"),
        (PLAIN, PLAIN.replace("Relu", "Squeeze"), "y had a shape that is no longer known"),
        (CHOICE, BAKED_CHOICE, "p now needs n == 3 where its branch runs, so it refuses n=1"),
    ],
)
def test_what_may_break_callers_does_not_pass(before, after, said):
    result, breaks = found(before, after)
    assert said in breaks and not any(each.is_proved for each in result.breaks) and not result.passed


def test_onnxruntime_refuses_the_size_that_is_named():
    feeds = {"x": np.ones(1, np.float32)}
    onnxruntime.InferenceSession(model(FLAT).SerializeToString()).run(None, feeds)
    with pytest.raises(Exception, match="Reshape"):
        onnxruntime.InferenceSession(model(PAIRS).SerializeToString()).run(None, feeds)


def test_a_kv_cache_that_may_no_longer_be_empty():
    before = """(float[1, 2, seq, 4] x, float[1, 2, past, 4] past_key) => (y, present_key) <int64 last = {-1}> {
        present_key = Concat<axis = 2>(past_key, x)  y = Gather<axis = 2>(present_key, last) }"""
    after = before.replace("(present_key, last)", "(past_key, last)")
    assert found(before, after)[1] == ["y refuses an empty KV cache, which ran"]


def test_a_gap_may_have_needed_the_same(tmp_path):
    opaque = "(float[n] x) => (float[n] y) { y = local.Mystery(x) }"
    result = run(
        "diff", saved(tmp_path, opaque, "a.onnx"), saved(tmp_path, PAIRS, "b.onnx"), "--fail-above", "nodes=900"
    )
    assert result.status == 2 and "whether callers break" in result.err and "May break callers" in result.lines


def test_the_command_says_what_broke_at_any_size_and_can_let_it_pass(tmp_path):
    words = (
        "diff",
        saved(tmp_path, PLAIN, "a.onnx"),
        saved(tmp_path, PLAIN.replace("n,", "1,"), "b.onnx"),
        "--at",
        "n=1",
    )
    result = run(*words, "--fail-above", "5%")
    assert result.status == 1
    assert {"Breaks callers", "input x axis 0 was n, and is now fixed at 1", "Failed"} <= set(result.lines)
    assert run(*words, "--fail-above", "5%", "--ignore-interface").status == 0
    assert [(each["kind"], each["name"], each["is_proved"]) for each in run_json(*words)["breaks"]] == [
        ("input", "x", True)
    ]


def test_optimising_and_what_ifs_break_nobody():
    assert sw.diff(DECODER, sw.optimize(DECODER, target="onnxruntime").model).breaks == []
    assert sw.diff(DECODER, sw.analyze(DECODER).with_dtype("float16")).breaks == []

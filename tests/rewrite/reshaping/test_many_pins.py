"""Many pinned symbols are tried at once, with the findings that each has alone."""

import numpy as np
import onnxruntime
import pytest

import shapewise as sw
from shapewise.rewrite.reshaping import freeing
from shapewise.rewrite.reshaping.request import Freed, batches_apart
from shapewise.rewrite.reshaping.trying import trials

from support.models import model

CONSTANTS = """<int64[2] rows = {7, 4}, int64[2] row = {1, 4}, int64[2] halves = {2, 14},
    float[5,1] w = {1, 2, 3, 4, 5}>"""
KINDS = {
    "baked": ("n{n},4", "y{n} = Reshape(x{n}, rows)"),
    "width": ("2,n{n}", "y{n} = MatMul(x{n}, w)"),
    "unclear": ("n{n},4", "y{n} = Reshape(x{n}, halves)"),
    "batch": ("n{n},4", "y{n} = Reshape(x{n}, row)"),
    "doubtful": ("n{n},4", "r{n} = Reshape(x{n}, rows) z{n} = ConstantOfShape(rows) y{n} = Concat<axis=0>(r{n}, z{n})"),
}


def pinned(kinds):
    inputs = ", ".join(f"float[{KINDS[kind][0].format(n=n)}] x{n}" for n, kind in enumerate(kinds))
    outputs = ", ".join(f"float[?,?] y{n}" for n in range(len(kinds)))
    body = " ".join(KINDS[kind][1].format(n=n) for n, kind in enumerate(kinds))
    return model(f"({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize(
    "kinds", [["baked", "batch"] * 4, ["baked", "width", "unclear"] * 4, ["baked", "doubtful"] * 2]
)
def test_the_findings_are_those_of_each_pin_alone(kinds, monkeypatch):
    together = sw.analyze(pinned(kinds)).lint()
    monkeypatch.setattr(trials, "_MOST_ALONE", len(kinds))
    assert together.to_dict() == sw.analyze(pinned(kinds)).lint().to_dict()
    assert len(together.defects) >= len(kinds) - kinds.count("width")


STEPS = {
    "plain": "r{n} = Reshape(x{n}, rows)",
    "divided": "q{n} = Reshape(x{n}, rows) s{n} = Constant<value_float = 7.0>() r{n} = Div(q{n}, s{n})",
    "batch": "r{n} = Reshape(x{n}, row)",
    "offset": """q{n} = Reshape(x{n}, rows) s{n} = Constant<value = float[7,1] {{0, 1, 2, 3, 4, 5, 6}}>()
        r{n} = Add(q{n}, s{n})""",
}


def joined(step, join, count):
    inputs = ", ".join(f"float[n{n},4] x{n}" for n in range(count))
    body = " ".join(STEPS[step].format(n=n) for n in range(count))
    return model(f"({inputs}) => (y) {CONSTANTS} {{ {body} y = {join}({', '.join(f'r{n}' for n in range(count))}) }}")


@pytest.fixture
def trials_made(monkeypatch):
    calls, original = [], freeing.freeing
    monkeypatch.setattr(freeing, "freeing", lambda *arguments: calls.append(None) or original(*arguments))
    return calls


@pytest.mark.parametrize("join", ["Sum", "Concat<axis=0>", "Concat<axis=1>"])
@pytest.mark.parametrize("step", STEPS)
def test_pins_that_meet_get_their_own_findings_from_a_few_trials(step, join, trials_made, monkeypatch):
    together = sw.analyze(joined(step, join, 5)).lint()
    assert len(trials_made) <= 2
    trials_made.clear()
    monkeypatch.setattr(trials, "_MOST_ALONE", 5)
    assert together.to_dict() == sw.analyze(joined(step, join, 5)).lint().to_dict()
    assert len(trials_made) == 5


def test_pins_whose_doubts_are_all_kept_are_repaired_together(trials_made):
    result = sw.repair(joined("divided", "Concat<axis=0>", 6), keep="all")
    feeds = {f"x{n}": np.full((n + 1, 4), 14, np.float32) for n in range(6)}
    (y,) = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, feeds)
    assert y.tolist() == [[2] * 4] * 21
    assert len(trials_made) <= 2  # one trial, and the repair


def test_pins_that_hold_each_other_are_not_called_fixable():
    inputs = ", ".join(f"float[n{n},4] x{n}" for n in range(4))
    body = " ".join(f"r{n} = Reshape(x{n}, rows)" for n in range(4))
    lint = sw.analyze(model(f"({inputs}) => (y) {CONSTANTS} {{ {body} y = Sum(r0, r1, r2, r3) }}")).lint()
    assert lint.defects and not any(each.fixable for each in lint.defects)


def test_batches_that_meet_are_not_added_in_one_edit():
    proto = model("(float[1,4] a, float[1,4] b, float[1,4] c) => (y, z) { s = Add(a, b) y = Neg(s) z = Neg(c) }")
    batches = {name: Freed(1, [(name, 0)]) for name in "abc"}
    apart = batches_apart(sw.analyze(proto).inner.trace.graph.nodes, batches)
    assert {name: [node.outputs[0] for node in nodes] for name, nodes in apart.items()} == {"c": ["z"]}


def test_the_model_is_rewritten_twice_for_any_number_of_pins(trials_made):
    lint = sw.analyze(pinned(["baked", "width"] * 6)).lint()
    assert (len(trials_made), [each.fixable for each in lint.defects], len(lint.notes)) == (2, [True] * 6, 6)


@pytest.mark.parametrize("kind", ["baked", "batch"])
def test_pins_that_are_repaired_together_each_keep_their_own_size(kind):
    result = sw.repair(pinned([kind] * 5 + ["width"]), verify=True)
    feeds = {f"x{n}": np.ones((n + 1, 4), np.float32) for n in range(6)} | {"x5": np.ones((2, 5), np.float32)}
    outputs = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, feeds)
    assert [each.shape for each in outputs] == [(1, 4), (2, 4), (3, 4), (4, 4), (5, 4), (2, 1)]


def test_two_batches_are_not_multiplied_out():
    joined = model(
        """(float[a,4] x, float[b,4] z) => (float[?,?] y) <int64[2] row = {1, 4}> {
            left = Reshape(x, row)  right = Reshape(z, row)  y = Concat<axis = 1>(left, right) }"""
    )
    with pytest.raises(sw.ShapeError, match=r"a row for each pair from a and b.*--rename b=a"):
        sw.repair(joined)
    repaired = sw.repair(sw.reshape(joined, rename={"b": "a"}).model).model
    x, z = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    (y,) = onnxruntime.InferenceSession(repaired.SerializeToString()).run(None, {"x": x, "z": z})
    np.testing.assert_array_equal(y, np.hstack([x, z]))

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.io.source import load
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.runtime.comparison import compare
from shapewise.runtime.session import RunRefused, open_session

from support.cli import DECODER, run, saved
from support.models import model

NOISY = "(float[N,8] x, float k) => (y, z) { r = RandomNormalLike(x) n = Mul(r, k) y = Add(x, n) z = Exp(x) }"
CACHE = """(float[past] past_x, float[2] x) => (present_x, y)
{ present_x = Concat<axis = 0>(past_x, x) y = ReduceMax<keepdims = 0>(past_x) }"""


def wrong(op_type, rewrite=lambda edit, node: node.inputs[0]):
    return RewriteRule("Wrong", "", rewrite, (op_type,))


@pytest.mark.parametrize(
    ("text", "rule", "message"),
    [
        ("(float[N] x) => (y) { y = Abs(x) }", wrong("Abs"), "output 'y' differs"),
        ("(int64[N] i) => (y) { y = Mul(i, i) }", wrong("Mul"), "output 'y' differs"),
        ("(float[N] mask) => (y) { y = ReduceSum(mask) }", wrong("ReduceSum"), r"it puts float\[N\] for float\[1\]"),
        ("(int64[N,9] mask) => (y) { n = Not(b) b = Cast<to = 9>(mask) y = Or(b, n) }", wrong("Or"), "differs"),
        (NOISY, wrong("Exp"), "output 'z' differs"),
        (
            "(float[N] x) => (y) { y = Exp(x) }",
            wrong("Exp", lambda edit, node: edit.add("Exp", *node.inputs, mystery=1) if not node.attributes else None),
            "broken",
        ),
        (
            "(float[N] x, int64[N] i) => (y) { y = Neg(x) }",
            wrong("Neg", lambda edit, node: edit.add("Gather", node.inputs[0], edit.graph.inputs[1])),
            "only the original runs",
        ),
    ],
)
def test_a_wrong_rewrite_is_found(text, rule, message):
    with pytest.raises(sw.VerificationError, match=message):
        sw.optimize(model(text), rule, verify=True)


def test_the_runs_include_an_empty_cache_and_the_given_sizes():
    runs = sw.optimize(DECODER, at={"seq": 40}, verify=True).verification.runs
    assert len(runs) == 5 and runs[3]["past"] == 0 and runs[4]["seq"] == 40


def test_sizes_that_are_too_large_are_said_to_be():
    verification = sw.optimize(model(CACHE), at={"past": 2**40}, verify=True).verification
    assert verification.limits == (f"past={2**40} is too large to run",)


def test_random_outputs_are_neither_passed_nor_failed():
    extra_draw = wrong("RandomNormalLike", lambda e, n: None if n.attributes else e.add(n.op_type, *n.inputs, seed=1.0))
    (limit,) = sw.optimize(model(NOISY), extra_draw, verify=True).verification.limits
    assert limit.endswith("not compared: y")
    assert sw.optimize(model(NOISY), extra_draw, verify={"k": np.float32(0)}).verification.limits == ()
    with pytest.raises(sw.UsageError, match=r"cannot verify.*random"):
        sw.optimize(model(NOISY.replace("(y, z)", "(y)")), extra_draw, verify=True)


def test_nothing_but_nans_proves_nothing():
    with pytest.raises(sw.UsageError, match="no finite number"):
        sw.optimize(model("(float[N] x) => (y) { z = Sub(x, x) y = Div(z, z) }"), verify=True)


def test_missing_weights_are_made_up_alike(tmp_path):
    proto = onnx.load(DECODER)
    proto.graph.initializer.insert(0, onnx.numpy_helper.from_array(np.ones(999, "f"), "unused"))
    onnx.save(proto, path := tmp_path / "bare.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    result = sw.optimize(path, verify=True)
    assert result.applied["DeadCode"] == 1 and "made-up weights" in result.verification.limits[0]


def test_a_crash_of_onnxruntime_is_survived(tmp_path):
    text = "(float[N,2,L] x) => (y) <float[2] s = {1, 2}> { y = InstanceNormalization(x, s, s) }"
    result = run("check", saved(tmp_path, text), "--at", "L=0", "--runs", "1")
    assert "Passed" in result.out or "onnxruntime refuses" in result.out


def test_a_child_that_dies_is_a_refusal_and_is_replaced():
    proto, feeds = model('(float[2] x) => (y) { y = Einsum<equation = "i->">(x) }'), {"x": np.float32([1, 2])}
    with open_session(proto, load(proto)) as session:
        assert session.run(feeds)["y"] == 3
        session.child.kill()
        with pytest.raises(RunRefused, match="crashed"):
            session.run(feeds)
        assert session.types_and_shapes(feeds) == {"y": (onnx.TensorProto.FLOAT, ())}


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1.00001, np.nan, np.inf]), True),
        (np.float32([1, 2]), np.float32([1, np.nan]), False),
        (np.float32([1, np.nan]), np.float32([1, 2]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([1, -3e38]), np.float32([1.01, -3e38]), False),
        (np.float16([1]), np.float16([1.002]), True),
        (np.float32([1]), np.float32([1.002]), False),
        (np.float64([1]), np.float64([1.000001]), False),
        (np.int64([10**9]), np.int64([10**9 + 1]), False),
        (np.float32(1), np.float32(2), False),
        ([np.ones(1)], [np.ones(1)] * 2, False),
        ([{"a": 0.5}], [{"a": 0.5000001}], True),
        (None, np.ones(1), False),
    ],
)
def test_outputs_are_compared_by_type(old, new, same):
    assert (compare(old, new).difference is None) == same


@pytest.mark.parametrize(("scale", "is_noted"), [(1e7, True), (1, False)])
def test_a_model_that_amplifies_rounding_is_said_to(scale, is_noted):
    text = f"(float[N,64] x) => (y) <float k = {{{scale:.1f}}}> {{ big = Mul(x, k) s = Sin(big) y = Neg(s) }}"
    with pytest.raises(sw.VerificationError, match="differs") as caught:
        sw.optimize(model(text), wrong("Neg"), verify=True)
    assert ("may be rounding" in str(caught.value)) == is_noted

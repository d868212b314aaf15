from contextlib import nullcontext

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.io.source import load
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.runtime.comparison import compare
from shapewise.runtime.session import IsolatedSession, RunRefused, Session, open_session
from shapewise.runtime.terms import Terms
from shapewise.runtime.verification import Verifier

from support.cli import DECODER, run, saved
from support.models import model

pytestmark = pytest.mark.usefixtures("in_process")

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


@pytest.mark.parametrize(("scale", "is_same"), [(1.0, True), (1.01, False)])
def test_both_models_get_the_same_draws(scale, is_same):
    text = "(float[N,8] x) => (y) { i = NonZero(x) f = Cast<to = 1>(i) y = RandomNormalLike(f) }"
    rule = wrong("RandomNormalLike", lambda e, n: None if n.attributes else e.add(n.op_type, *n.inputs, scale=scale))
    with nullcontext() if is_same else pytest.raises(sw.VerificationError, match="output 'y' differs"):
        found = sw.optimize(model(text), rule, verify=True).verification
        assert (found.same_draws, found.error, found.limits) == (True, 0, ())


def test_draws_that_cannot_be_stored_are_neither_passed_nor_failed():
    text = """(float[N,64] x, float k) => (y, z) <bool on = {1}>
    { y = Dropout(x, k, on) n = Neg(x) z = Neg(n) }"""
    half, none = ({"k": np.float32(ratio)} for ratio in (0.5, 0))
    (limit,) = sw.optimize(model(text), verify=half).verification.limits
    assert limit.endswith("not compared: y")
    assert sw.optimize(model(text), verify=none).verification.limits == ()
    with pytest.raises(sw.UsageError, match=r"cannot verify.*random"):
        sw.optimize(model(text.replace("(y, z)", "(y)")), verify=half)


def test_a_random_output_is_left_out_of_a_new_batch():
    text = "(float[1,8] x) => (y, z) { r = RandomNormalLike(x) y = Add(x, r) z = Exp(x) }"
    found = sw.reshape(model(text), {"x": ("batch", 8)}, verify=True).verification
    assert found.limits == ("random outputs were compared only at the old batch: y",) and {"batch": 3} in found.runs


def test_nothing_but_nans_proves_nothing():
    with pytest.raises(sw.UsageError, match="no finite number"):
        sw.optimize(model("(float[N] x) => (y) { z = Sub(x, x) y = Div(z, z) }"), verify=True)


@pytest.mark.parametrize("nodes", ["y = Sqrt(far)", "y = Relu(far)", "y = Exp(far)", "y = Compress(x, none)"])
def test_an_output_that_shows_nothing_is_named(nodes):
    text = "(float[N] x) => (y, z) <float k = {50}> { far = Sub(x, k) none = Greater(x, k) z = Neg(x) "
    (limit,) = sw.optimize(model(text + nodes + "}"), verify=True).verification.limits
    assert limit.endswith("in every run: y")


def test_weights_in_float16_do_not_widen_the_tolerance():
    proto = model("(float[4,64] x) => (y) <float16 w = {15360}> { c = Cast<to = 1>(w) y = Add(x, c) }")
    with pytest.raises(sw.VerificationError):
        sw.optimize(proto, scaling("Add", 1.001), verify=True)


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


SCORES = np.linspace(0.1, 1, 16)


@pytest.mark.parametrize(
    ("beside", "scale", "dtype", "least"),
    [
        (np.full(16, -1e4), 1, "float32", 0),
        (SCORES * -1e9, 1, "float32", 0),
        (np.full(16, -65504), 1, "float16", 0),
        (SCORES * 640, 1, "float16", 0),
        (SCORES * 640, 1, "float32", 0),
        (SCORES, 1e-3, "float16", 0),
        (SCORES, 1e-4, "float32", 1e-2),
    ],
)
def test_small_values_are_not_hidden_by_masks_pixels_or_the_floor(beside, scale, dtype, least):
    tolerance = max(least, 1e-2 if dtype == "float16" else 1e-4)
    old, near, far = (np.array([beside, SCORES * (1 + x * tolerance)]) * scale for x in (0, 0.5, 10))
    assert not compare(old.astype(dtype), near.astype(dtype), least).difference
    assert compare(old.astype(dtype), far.astype(dtype), least).difference


def scaling(op_type, factor):
    """A rule that makes this operator's output so much larger."""

    def rewrite(edit, node):
        if node.outputs[0].is_graph_output():
            return edit.add("Mul", edit.add(op_type, *node.inputs), np.float32(factor))
        return None

    return wrong(op_type, rewrite)


@pytest.mark.parametrize(
    ("gain", "fault", "outcome"),
    [
        (1, 1e-5, "tolerance"),
        (1, 4e-4, "fails"),
        (3e3, 4e-4, "noise"),  # a last bit of the input moves the sine by about 1e-7 * gain
        (3e3, 2e-2, "fails"),
        (2e5, 4e-4, "in part"),
        (1e8, 4e-4, "cannot"),
        (1e8, 1.0, "cannot"),
    ],
)
def test_a_difference_is_judged_against_the_noise_of_the_original(gain, fault, outcome):
    """The sine is in a body, so that no comparison in stretches gets round it."""
    text = f"""(float[4,64] x) => (y) <float k = {{{gain:.1f}}}, bool on = {{1}}>
    {{ big = Mul(x, k)
    s = If<then_branch = a () => (p) {{ p = Sin(big) }}, else_branch = b () => (q) {{ q = Cos(big) }}>(on)
    y = Neg(s) }}"""
    errors = {"fails": (sw.VerificationError, "differs"), "cannot": (sw.UsageError, "cannot verify.*may be rounding")}
    error, message = errors.get(outcome, (None, None))
    with pytest.raises(error, match=message) if error else nullcontext():
        found = sw.optimize(model(text), scaling("Neg", 1 + fault), verify=True).verification
        assert (found.noise > 0, len(found.limits)) == (outcome != "tolerance", outcome == "in part")


@pytest.mark.parametrize(
    ("before", "after", "message"), [(2e-7, 0, None), (1e-3, 0, "input 0 of the Sin"), (2e-7, 1e-3, "output 'y'")]
)
def test_a_model_that_magnifies_rounding_is_compared_in_stretches(before, after, message):
    text = """(float[4,64] x) => (y) <float k = {{{:.1f}}}, float m = {{{:.7f}}}>
    {{ t = Tanh(x) phase = Mul(t, k) s = Sin(phase) y = Mul(s, m) }}"""
    judge = Verifier(sw.analyze(model(text.format(1e8, 1))).inner, {}, Terms())
    with pytest.raises(sw.VerificationError, match=f"in stretches.*{message}") if message else nullcontext():
        found = judge.verify(load(model(text.format(1e8 * (1 + before), 1 + after))))
        assert found.noise > 0.1 and found.pinned_error < 1e-6 and not found.limits


def test_the_users_tolerance_replaces_the_usual_one():
    proto = model("(float[4,64] x) => (y) { y = Neg(x) }")
    assert 1e-3 < sw.optimize(proto, scaling("Neg", 1.01), verify=True, tolerance=0.01).verification.error < 0.01
    with pytest.raises(sw.VerificationError):
        sw.optimize(proto, scaling("Neg", 1.00001), verify=True, tolerance=1e-6)
    for options in {"tolerance": 0.1}, *({"verify": True, "tolerance": x} for x in (-1, np.nan, np.inf, "1", True)):
        with pytest.raises(sw.UsageError, match="tolerance"):
            sw.optimize(proto, **options)


@pytest.mark.parametrize("command", [["optimize"], ["reshape", "--rename", "N=rows"], ["lint", "--fix"]])
def test_the_commands_take_the_users_inputs(tmp_path, command):
    words = command[0], saved(tmp_path, "(float[N,2] x) => (y) { y = Neg(x) }"), *command[1:]
    np.savez(arrays := tmp_path / "inputs.npz", x=np.ones((17, 2)))
    assert "N=17" in run(*words, "--verify", "--inputs", arrays, "--tolerance", "0").out
    assert "go with --verify" in run(*words, "--inputs", arrays).err


def test_the_users_inputs_may_be_text():
    proto = model("(string[N] s) => (y) { f = Cast<to = 1>(s) y = Neg(f) }")
    with pytest.raises(sw.VerificationError, match=r"2\.5 instead of -2\.5"):
        sw.optimize(proto, wrong("Neg"), verify={"s": np.array(["2.5", "1"])})


def test_a_fault_that_only_the_users_inputs_show():
    proto, rule = model("(float[N] x) => (y) <float top = {99}> { y = Min(x, top) }"), wrong("Min")
    sw.optimize(proto, rule, verify=True)
    with pytest.raises(sw.VerificationError, match=r"100\.0 instead of 99\.0"):
        sw.optimize(proto, rule, verify={"x": np.float32([1, 100])})


@pytest.mark.parametrize("original_too", [False, True])
def test_the_result_is_also_run_with_onnxruntimes_optimisations_on(monkeypatch, original_too):
    def faulty(run):
        def run_with_fault(self, feeds):
            is_hit = self._optimised and (original_too or b"Mul" in self._path.read_bytes())
            return {name: x + 1 if is_hit else x for name, x in run(self, feeds).items()}

        return run_with_fault

    for kind in Session, IsolatedSession:
        monkeypatch.setattr(kind, "run", faulty(kind.run))
    with nullcontext() if original_too else pytest.raises(sw.VerificationError, match=r"optimisations on.*Wrong"):
        sw.optimize(model("(float[8] x) => (y) { y = Relu(x) }"), scaling("Relu", 1), verify=True)


@pytest.mark.parametrize(
    ("inputs", "hidden", "roles"),
    [
        ("float[1,2] m", "zero = Constant<value_float = 0.0>()  hidden = Equal(m, zero)", "mask:0"),
        ("float[n,s,1] m", "zero = Constant<value_float = 0.0>()  hidden = Equal(m, zero)", "mask:0"),
        ("float[n,s] m", "low = Constant<value_float = -9000.0>()  hidden = Less(m, low)", "mask:-inf"),
        ("int64[n,s] m", "pad = Constant<value_int = 50256>()  hidden = Equal(m, pad)", "tokens"),
    ],
)
def test_a_fault_that_shows_only_at_padded_positions_is_found(inputs, hidden, roles):
    text = f"({inputs}) => (y) {{ {hidden}  flags = Cast<to = 1>(hidden)  e = Neg(flags)  y = Exp(e) }}"
    analysis = sw.analyze(model(text), roles={"m": roles})
    assert sw.optimize(analysis, "DeadCode", verify=True).verification.limits == ()
    with pytest.raises(sw.VerificationError, match="differs"):
        sw.optimize(analysis, wrong("Neg"), verify=True)  # -0 is 0


def test_a_mask_that_could_not_be_padded_is_a_limit():
    analysis = sw.analyze(model("(float[n,s] m) => (y) { y = Log(m) }"), roles={"m": "mask:0"})
    (limit,) = sw.optimize(analysis, verify=True).verification.limits
    assert "no run had padding in m" in limit


def test_a_mask_that_gives_a_kernel_its_lengths_is_padded_at_the_end():
    text = """(float[b,s,16] x, int32[b,"p+s"] m, float[b,1,p,16] pk, float[b,1,p,16] pv) => (y, k, v)
    <int64[1] axis = {1}, int32 one = {1}, int64 last = {1}> {
        count = ReduceSum<keepdims = 0>(m, axis)  lengths = Sub(count, one)
        shape = Shape(m)  length = Gather(shape, last)  total = Cast<to = 6>(length)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(x, x, x, pk, pv, lengths, total)
    }"""
    analysis = sw.analyze(model(text), roles={"m": "mask:0", "s": "sequence"}).inner
    verifier = Verifier(analysis, {}, Terms())
    assert not any("padding" in limit for limit in verifier.verify(analysis.source).limits)
    masks = [(case.feeds["m"], case.feeds["x"].shape[1]) for case in verifier.original.outputs]
    assert any(not mask.all() for mask, _ in masks)
    for mask, new in masks:
        assert (np.diff(mask) <= 0).all() and mask.sum(1).min() >= min(new, mask.shape[1])

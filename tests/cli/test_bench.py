"""`bench` from end to end. No test depends on how long anything takes."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.results.bench import result
from shapewise.runtime import resident, runner
from shapewise.runtime.measuring import in_fresh_process

from support.cli import DECODER, refusal, run, run_json, saved
from support.fused import DECODER as GROUPED_DECODER
from support.models import model

QUICK = ("--seconds", "0")
RELU = "(float[n,3] x) => (y) { y = Relu(x) }"
MASKED = "(float[b,s] x, int64[b,s] mask) => (y) { m = Cast<to = 1>(mask) y = Mul(x, m) }"
REAL_ONLY = """(float[b,s] x, int64[b,s] mask) => (y) {
    n = NonZero(mask) i = Transpose(n) r = GatherND(x, i) y = Relu(r) }"""


def test_two_models_with_their_figures():
    found = run_json("bench", DECODER, "--at", "batch=1,seq=4,past=2", DECODER, *QUICK)
    assert found["sizes"] == {"batch": 1, "seq": 4, "past": 2} and found["sessions"] == 5
    assert found["inputs"][0] == {
        "name": "input_ids",
        "dtype": "int64",
        "shape": [1, 4],
        "values": "random ids below 256",
        "is_guess": False,
    }
    assert found["speedup_interval"][0] <= found["speedup_interval"][1] and len(found["models"]) == 2
    for each in found["models"]:
        assert each["model"] == str(DECODER)  # their names alone are the same
        time = each["time"]
        assert 0 < time["fastest"] <= time["low"] <= time["median"] <= time["high"] and time["runs"] == 10
        assert each["memory"]["inputs"] == 4 * 8 + 4 * (4 * 2 * 8) * 4
        assert (each["bound"], each["shared_cache"], each["missing_files"]) == (None, False, [])


@pytest.mark.parametrize(
    ("second", "speedup", "verdict"),
    [
        ([0.001] * 5, 2, "B is 2.00 times as fast as A 2.00 to 2.00, with 99.9% confidence"),
        ([0.003] * 5, 2 / 3, "B takes 1.50 times as long as A 1.50 to 1.50, with 99.9% confidence"),
        ([0.001, 0.003, 0.001, 0.002, 0.001], None, "No difference in time beyond the noise"),
    ],
)
def test_a_ratio_is_shown_only_beyond_the_noise(tmp_path, monkeypatch, second, speedup, verdict):
    times = [[[0.002]] * 5, [[each] for each in second]]
    monkeypatch.setattr(result, "in_fresh_process", lambda call, *_: times if call is runner.time_sessions else None)
    words = "bench", saved(tmp_path, RELU), saved(tmp_path, RELU), "--at", "n=2"
    lines = run(*words).lines
    assert verdict in lines and "A 2.00 ms 2.00 ms to 2.00 ms 2.00 ms" in lines
    assert "Memory cannot be measured on this platform" in lines
    assert run_json(*words)["speedup"] == pytest.approx(speedup)


def test_each_model_has_its_own_memory():
    wide = "(float[n,1] x) => (y) { t = Transpose(x) w = Add(x, t) y = ReduceMax(w) }"
    narrow = "(float[m,1] x) => (y) { y = ReduceMax(x) }"
    first, second = sw.bench(model(wide), model(narrow), at={"m": 4096}, seconds=0).models
    assert first.memory.peak > 4 * 4096**2 > 2 * second.memory.peak


def test_memory_where_the_peak_cannot_be_reset(tmp_path, monkeypatch):
    peaks = iter([100, 150, 400])
    monkeypatch.setattr(runner, "reset_peak", lambda: None)
    monkeypatch.setattr(runner, "peak_bytes", lambda: next(peaks))
    found = runner.watch_memory(runner.Job(saved(tmp_path, RELU), {"x": np.ones((1, 3), np.float32)}))
    assert found == runner.ProcessMemory(loading=50, session=None, rise=None, peak=312, inputs=12)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_container_limits_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert resident.available_bytes() > 4096
    (tmp_path / "memory.max").write_text("4096\n")
    assert resident.available_bytes() == 4096


def test_an_optimized_model_and_an_analysis_with_sizes():
    sized = sw.analyze(DECODER).at(batch=2, past=0)
    found = sw.bench(sized, sw.optimize(DECODER), inputs={"input_ids": [2, 3]}, seconds=0)
    assert [each.model for each in found.models] == ["decoder.onnx", "decoder.onnx, optimised"]
    assert found.feeds["past.0.key"].shape == (2, 4, 0, 8) and repr(found).startswith("<Bench: 'decoder.onnx' ")


def test_a_fixed_size_holds_for_the_other_model():
    found = sw.bench(model(RELU), model(RELU.replace("[n,", "[5,")).SerializeToString(), seconds=0)
    assert found.sizes == {"n": 5}


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    call = f"sw.bench({str(saved(tmp_path, RELU))!r}, at={{'n': 1}}, seconds=0)"
    script.write_text(f"import shapewise as sw\nprint('once')\nprint({call}.sessions)")
    assert subprocess.run([sys.executable, script], capture_output=True, check=True).stdout.split() == [b"once", b"5"]


def test_inputs_from_files_settle_the_sizes(tmp_path):
    np.savez(tmp_path / "some.npz", mask=np.ones((2, 5), np.int32))
    np.save(tmp_path / "floats.npy", np.ones((2, 5)))
    files = "--inputs", tmp_path / "some.npz", "--inputs", f"x={tmp_path / 'floats.npy'}"
    found = run_json("bench", saved(tmp_path, MASKED), *files, *QUICK)
    assert found["sizes"] == {"b": 2, "s": 5}
    assert [(each["dtype"], each["values"]) for each in found["inputs"]] == [("float", "given"), ("int64", "given")]
    np.save(tmp_path / "any.npy", np.ones((7, 3)))
    assert run_json("bench", saved(tmp_path, RELU), "--inputs", tmp_path / "any.npy", *QUICK)["sizes"] == {"n": 7}


def test_bad_files_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, ones = saved(tmp_path, MASKED), np.ones((2, 5))
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    np.savez("other.npz", y=ones)
    np.savez("halves.npz", mask=ones / 2)
    np.save("ones.npy", ones)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(ones))
    (tmp_path / "short.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:60])
    for file, message in {
        **dict.fromkeys(["objects.npy", "objects.npz", "pickle.npy"], "pickles are never read"),
        **dict.fromkeys(["short.npz", "absent.npz", "."], "cannot read"),
        "other.npz": "unknown input 'y'",
        "halves.npz": "cannot hold",
        "x=other.npz": "names its own arrays",
        "ones.npy": "say which input",
    }.items():
        assert message in refusal("bench", path, "--inputs", file)
    assert "twice" in refusal("bench", path, "--inputs", "x=ones.npy", "--input", "x=2x5")
    assert "where b=3" in refusal("bench", path, "--inputs", "x=ones.npy", "--input", "mask=3x5", status=1)


def test_the_bound_is_at_the_number_of_real_tokens():
    masked = sw.analyze(model(MASKED), roles={"mask": "mask:0"})
    found = sw.bench(masked, model(REAL_ONLY), at={"b": 4, "s": 100}, padding=0.25, device="1e12,1e3", seconds=0)
    assert found.feeds["mask"].sum() == 300 and found.models[1].unknowns == {"nonzero1": 300}
    assert found.models[0].bound == pytest.approx(400 * ((8 + 4) + (4 + 4 + 4)) / 1e3)
    assert (
        found.models[1].bound == sw.analyze(model(REAL_ONLY)).at(b=4, s=100, nonzero1=300).latency("1e12,1e3").seconds
    )


def test_the_bound_leaves_out_what_cannot_be_seen(tmp_path):
    text = """(float[n] x) => (y) { m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) y = If(c) <
        then_branch = a () => (p) { i = NonZero(x) f = Cast<to = 1>(i) p = ReduceSum<keepdims = 0>(f) },
        else_branch = b () => (q) { q = Identity(m) }> }"""
    words = "bench", saved(tmp_path, text), "--device", "t4", "--at", "n=9", *QUICK
    assert "It leaves out 1 node whose cost is unknown." in run(*words).lines
    partial, whole = (run_json(*words, *more)["models"][0] for more in ([], ["--at", "nonzero1_if1a=9"]))
    assert partial["bound"] == pytest.approx(((36 + 4) + (4 + 1)) / 320e9)  # the ReduceMax and the Cast
    assert (partial["unknowns"], whole["left_out"]) == ({"nonzero1_if1a": None}, 0)
    assert whole["bound"] > partial["bound"]


@pytest.mark.parametrize(("value", "passes"), [(1, 2), (0, 1)])
def test_the_bound_is_for_the_branch_that_the_data_takes(value, passes):
    text = """(float[n] x) => (y) { m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) y = If(c) <
        then_branch = a () => (p) { e = Exp(x) p = Sin(e) }, else_branch = b () => (q) { q = Neg(x) }> }"""
    found = sw.bench(model(text), inputs={"x": np.full(10_000, value)}, device="1e12,1e3", seconds=0)
    assert found.models[0].bound == pytest.approx(40 * (1 + 2 * passes), 0.01)  # x is 40 kB


def test_a_shared_cache_is_written_into_the_buffer_of_its_past(monkeypatch):
    step = model("""(float[1,1,8] q, float[1,1,p,8] k, float[1,1,p,8] v) => (y, k2, v2)
        <int32[1] last = {3}, int32 total = {4}> {
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(q, q, q, k, v, last, total) }""")
    onnx.helper.set_model_props(step, {"shapewise.shared_cache": '{"pairs": {"k": "k2", "v": "v2"}}'})
    jobs = []
    monkeypatch.setattr(result, "in_fresh_process", lambda call, job, *rest: jobs.append(job) or call(job, *rest))
    found = sw.bench(step, at={"p": 3}, seconds=0)
    assert found.models[0].shared_cache
    assert np.array_equal(jobs[0].feeds["k"], np.concatenate([found.feeds["k"], found.feeds["q"][None]], 2))
    onnx.helper.set_model_props(step, {"shapewise.shared_cache": "yes"})
    with pytest.raises(sw.ModelError, match="does not name pairs"):
        sw.bench(step, at={"p": 3})


def test_a_result_of_shared_cache_runs_beside_its_original():
    original = sw.analyze(DECODER.with_name("masked_decoder.onnx"))
    shared = sw.optimize(original, target="onnxruntime", shared_cache=True)
    found = sw.bench(original, shared, at={"batch": 2, "seq": 1, "past": 15}, padding=0.25, seconds=0)
    assert [each.shared_cache for each in found.models] == [False, True]


def test_a_shared_cache_holds_the_tokens_that_its_mask_covers():
    proto = onnx.load(DECODER.with_name("masked_decoder.onnx"))
    proto.graph.input.append(
        onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, ["batch", "seq"])
    )
    next(node for node in proto.graph.node if node.output == ["positions"]).input[1] = "position_ids"
    shared = sw.optimize(proto, target="onnxruntime", shared_cache=True)
    step = sw.bench(shared, at={"batch": 2, "seq": 2, "past": 1024, "total": 20}, padding=0.25, seconds=0).feeds
    assert step["position_ids"].tolist() == [[18, 19]] * 2 and step["attention_mask"][1, [0, -1]].tolist() == [0, 1]
    prompt = sw.bench(shared, at={"batch": 2, "seq": 4, "past": 1024, "total": 4}, padding=0.25, seconds=0).feeds
    assert prompt["position_ids"][0].tolist() == [0, 1, 2, 3] and prompt["attention_mask"][1].tolist() == [1, 1, 0, 0]


def test_a_shared_cache_does_the_work_of_its_original(monkeypatch):
    original, jobs = GROUPED_DECODER.model(), []
    shared = sw.optimize(original, target="onnxruntime", shared_cache=True)
    monkeypatch.setattr(result, "in_fresh_process", lambda call, job, *rest: jobs.append(job) or call(job, *rest))
    sw.bench(original, shared, at={"batch": 1, "seq": 1, "past": 600}, seconds=0)
    # The buffer has a row for the new token, and a spare one for the second head that shares a key.
    assert [(job.feeds["past_k"].shape[2], job.feeds["mask"].shape[1]) for job in jobs[:2]] == [(600, 601), (602, 601)]
    original = onnx.load(DECODER.with_name("masked_decoder.onnx"))
    picking = next(node for node in original.graph.node if node.output == ["given"])
    picking.CopyFrom(onnx.helper.make_node("Identity", ["attention_mask"], ["given"]))
    shared = sw.optimize(original, target="onnxruntime", shared_cache=True)
    with pytest.raises(sw.UsageError, match="would not do the same work"):  # the original broadcasts this mask
        sw.bench(original, shared, at={"batch": 1, "seq": 1, "past": 9, "total": 1})


@pytest.mark.parametrize(
    ("dtype", "array", "message"),
    [
        ("float", np.zeros(2, [("a", "f4"), ("b", "f4")]), "needs an array of numbers, not of"),
        ("float", np.zeros(2, "V2"), "needs an array of numbers, not of"),
        ("float", np.array(["2020"], "M8[Y]"), "not of datetime64"),
        ("int64", np.array([1], "m8[s]"), "not of timedelta64"),
        ("float", np.array([1j]), "cannot hold complex numbers"),
        ("string", np.array([1]), "needs an array of strings, not of int64"),
        ("string", np.array([b"\xff"]), "not UTF-8"),
        ("bfloat16", np.ones(2), "input 'x' is bfloat16, which onnxruntime does not exchange"),
    ],
)
def test_arrays_that_cannot_be_fed(tmp_path, dtype, array, message):
    np.save(path := tmp_path / "x.npy", array)
    assert message in refusal("bench", saved(tmp_path, f"({dtype}[n] x) => (y) {{ y = Shape(x) }}"), "--inputs", path)


def test_padding_needs_a_mask_that_is_made_up(tmp_path):
    assert "no input is known to be one" in refusal("bench", saved(tmp_path, RELU), "--at", "n=2", "--padding", "0.5")
    words = "bench", saved(tmp_path, MASKED), "--at", "b=1,s=2", "--padding"
    assert "which value of 'mask' means padding" in refusal(*words, "0.5")
    assert "settles the padding" in refusal(*words, "0.5", "--role", "mask=mask:0", "--value", "mask=1,0")
    assert "not a share" in refusal(*words, "1")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("float[n,3] x, float[1] z", "only b.onnx (B) has 'z'"),
        ("double[n,3] x", "'x' is float in model.onnx (A), and double in b.onnx (B)"),
        ("float[n,4] x", "'x' is float[n,3] in model.onnx (A), and float[n,4] in b.onnx (B)"),
        ("float[n] x", "float[n] in b.onnx (B)"),
    ],
)
def test_inputs_that_differ(tmp_path, inputs, message):
    other = saved(tmp_path, f"({inputs}) => (y) {{ y = Relu(x) }}", "b.onnx")
    assert message in refusal("bench", saved(tmp_path, RELU), other, "--at", "n=2")


def test_sizes_that_cannot_be_measured(tmp_path):
    assert "give --at seq=...,past=..." in refusal("bench", DECODER, DECODER, "--at", "batch=1")
    assert "not for the range" in refusal("bench", DECODER, "--at", "batch=1,seq=1..4,past=0")
    assert "(A)" in refusal("bench", DECODER, DECODER, "--at", "batch=1,seq=600,past=0", status=1)
    assert "of memory is available" in refusal("bench", DECODER, "--at", "batch=100000000,seq=512,past=0")
    assert "seconds must be" in refusal("bench", DECODER, "--seconds", "nan")
    with pytest.raises(sw.UsageError, match="no what-if"):
        sw.bench(sw.analyze(DECODER).with_dtype("float16"))


def test_missing_weights_are_made_up(tmp_path):
    onnx.save(onnx.load(DECODER), path := tmp_path / "bare.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert "It ran with made-up weights" in run("bench", path, "--at", "batch=1,seq=2,past=0", *QUICK).out


def test_integers_are_0_where_1_is_refused():
    found = sw.bench(model("(float[1] x, int64[3] i) => (y) { y = Gather(x, i) }"), seconds=0)
    assert found.feeds["i"].tolist() == [0, 0, 0] and [each.is_guess for each in found.inputs] == [False, True]


def test_the_model_that_fails_is_named(tmp_path):
    good = saved(tmp_path, "(int64[1] x) => (y) { y = Neg(x) }")
    unknown = saved(tmp_path, "(int64[1] x) => (y) { y = local.Strange(x) }", "b.onnx")
    assert "b.onnx (B): onnxruntime cannot load" in refusal("bench", good, unknown)
    # A divisor of 0 crashes some releases, and the others refuse it.
    fatal = saved(tmp_path, "(int64[1] x) => (y) { z = Sub(x, x) y = Mod(x, z) }", "b.onnx")
    assert "onnxruntime does not run b.onnx (B)" in refusal("bench", good, fatal)


def test_a_crash_is_a_refusal():
    with pytest.raises(runner.RunRefused, match="its process crashed"):
        in_fresh_process(os._exit, 3)

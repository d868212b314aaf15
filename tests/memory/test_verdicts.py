"""Which runtime a verdict is for."""

import pytest

import shapewise as sw

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model

CHAIN = "(float[n,256] x) => (y) { a = Sin(x) b = Cos(a) y = Sin(b) }"  # a row of any tensor takes 1 KiB
MIB = 2**20


@pytest.fixture(scope="module")
def chain():
    return sw.analyze(model(CHAIN))


def test_the_default_is_what_onnxruntime_may_take(chain):
    largest = chain.largest("n", "256MiB")
    assert largest == chain.fit("256MiB").largest == chain.largest("n", "256MiB", runtime="onnxruntime")
    assert largest < chain.largest("n", "256MiB", runtime="arena") == 128 * 1024
    at_most = [chain.at(n=n).memory(runtime="onnxruntime").runtime.at_most for n in (largest, largest + 1)]
    assert at_most[0] == chain.fit("256MiB").needed <= 256 * MIB < at_most[1]


def test_the_screen_and_the_json_name_the_runtime():
    words = "fit", DECODER, "--memory=1GiB", "--at=batch=1,seq=8,past=0"
    assert run_json(*words)["runtime_name"] == "onnxruntime"
    assert "is for onnxruntime's process" in run(*words).out
    arena = run_json(*words, "--runtime=Arena")
    assert (arena["runtime_name"], arena["runtime"]) == ("arena", None)
    assert arena["needed"] == arena["weight_bytes"] + arena["peak_memory"]


@pytest.mark.parametrize(("what_if", "reason"), [("--dtype=float16", "casts"), ("--shared-cache", "shares no KV")])
def test_a_what_if_that_onnxruntime_cannot_follow_is_for_an_arena(what_if, reason):
    words = "fit", DECODER, "--memory=1MiB", "--at=batch=1,seq=8,past=8", what_if
    assert run_json(*words)["runtime_name"] == "arena"
    assert reason in " ".join(run(*words).lines)
    assert reason in refusal(*words, "--runtime=onnxruntime")


def test_a_what_if_that_changes_nothing_for_onnxruntime_keeps_its_verdict(chain):
    same = [chain, chain.with_dtype("float32"), chain.without_overwriting()]
    assert len({each.largest("n", "256MiB") for each in same}) == 1


def test_a_runtime_must_suit_the_model(chain):
    with pytest.raises(sw.UsageError, match="which is an ONNX model"):
        chain.fit("1GiB", runtime="torch")
    with pytest.raises(sw.UsageError, match="did you mean 'arena'"):
        chain.largest("n", "1GiB", runtime="arenas")
    assert "go with a memory budget" in refusal("optimize", DECODER, "--runtime=arena")


def test_a_microcontrollers_budget_points_to_the_arena(chain, tmp_path):
    shown = run("fit", saved(tmp_path, CHAIN), "--memory=256KiB", "--at=n=8")
    assert shown.status == 1 and "give --runtime arena" in " ".join(shown.lines)
    with pytest.raises(sw.ShapeError, match='runtime="arena"'):
        chain.largest("n", "256KiB")
    assert "microcontroller" not in run("fit", tmp_path / "model.onnx", "--memory=256MiB", "--at=n=9999999").out


def test_a_node_that_is_not_understood_is_named(tmp_path):
    path = saved(tmp_path, "(float[4] x) => (float[4] y) { y = Mystery(x) }")
    assert "while they run is not counted" in run("fit", path, "--memory=1GiB").out

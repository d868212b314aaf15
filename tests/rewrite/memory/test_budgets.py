"""A budget in onnxruntime's process, which is the default, and the search for the tiles that meet it."""

import sys

import onnx
import pytest

import shapewise as sw
from shapewise.rewrite.memory import search

from support.cli import refusal, run, run_json
from support.tiling import KIB, mlp, with_weights

MIB = 1024 * KIB
ROWS = {"b": 1, "n": 200_000}  # each takes 1 KiB inside, so 195 MiB in all
MERGED = """(float[n,4] x, bool flag) => (y) { y = If<
    then_branch = a () => (float[?,4] t) { t = Concat<axis = 0>(x, x) },
    else_branch = b () => (float[?,4] e) { h = MatMul(x, up) r = Relu(h) e = MatMul(r, down) }>(flag) }"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_real_process_stays_within_the_budget(tmp_path):
    def taken(path):
        found = run_json("check", path, "--at", "b=1,n=200000", "--memory")["measured"]
        return max(found["loading"], found["session"] + found["rise"])

    onnx.save(mlp(), original := tmp_path / "m.onnx")
    shown = run("optimize", original, "--at", "b=1,n=200000", "--memory", "100MiB", "-o", tmp_path / "tiled.onnx").out
    assert "onnxruntime takes at most" in " ".join(shown.split())
    assert taken(tmp_path / "tiled.onnx") <= 100 * MIB < taken(original)


def test_the_report_gives_what_fit_says_of_the_written_file(tmp_path):
    result = sw.optimize(mlp(), at=ROWS, memory="100MiB")
    result.save(tmp_path / "tiled.onnx")
    fit = sw.analyze(tmp_path / "tiled.onnx").at(ROWS).fit("100MiB")
    assert fit.fits and fit.to_dict()["needed"] == result.splitting.needed
    assert result.splitting.runtime == result.to_dict()["splitting"]["runtime"] == "onnxruntime"
    assert sw.analyze(mlp()).at(ROWS).fit("100MiB").in_pieces <= 100 * MIB


@pytest.mark.parametrize("options", [{}, {"headroom": "15%"}, {"weights": False}, {"runtime": "arena"}], ids=str)
def test_a_second_call_meets_the_least(options):
    with pytest.raises(sw.BudgetError) as refused:
        sw.optimize(mlp(), at=ROWS, memory=1, **options)
    least = refused.value.least
    assert f"--memory {least})" in str(refused.value) and least < 100 * MIB
    assert sw.optimize(mlp(), at=ROWS, memory=least, **options).after.at(ROWS).fit(least, **options).fits


def test_a_little_more_than_the_least_gives_tiles_of_many_rows():
    with pytest.raises(sw.BudgetError) as refused:
        sw.optimize(mlp(), at=ROWS, memory=1)
    (region,) = sw.optimize(mlp(), at=ROWS, memory=refused.value.least + 8 * MIB).splitting.regions
    assert region.longest >= 32


def test_the_error_says_what_the_runtime_takes(tmp_path):
    onnx.save(mlp(), path := tmp_path / "m.onnx")
    message = refusal("optimize", path, "--at", "b=1,n=200000", "--memory", "1MiB", status=1)
    assert all(each in message for each in ("in onnxruntime", "Its session takes", "'x' 3.05 MiB", "--runtime arena"))


def test_a_merged_decoder_needs_no_size_for_what_its_branches_differ_in():
    proto, sizes = with_weights(MERGED, up=(4, 256), down=(256, 4)), {"n": 200_000}
    assert not sw.analyze(proto).at(sizes).fit("100MiB").fits
    assert sw.analyze(proto).largest("n", "100MiB") < 100 * KIB
    assert sw.optimize(proto, at=sizes, memory="100MiB").after.at(sizes).fit("100MiB").fits


def test_tiles_help_the_runtime_where_an_output_sets_the_peak():
    """The hidden tensor takes 195 MiB and is dead before the output takes as much, so no tiling lowers the peak."""
    text = "(float[n,4] x) => (y) { h = MatMul(x, up) a = Relu(h) m = MatMul(a, down) y = MatMul(m, up) }"
    proto, sizes = with_weights(text, up=(4, 256), down=(256, 4)), {"n": 200_000}
    memory = sw.analyze(proto).at(sizes).fit(1).to_dict()["needed"] - 100 * MIB
    (region,) = sw.optimize(proto, at=sizes, memory=memory).splitting.regions
    assert region.tensor == "m" and region.longest >= 32


RUNTIMES = {
    "steep": lambda peak: 40 * MIB + 5 * peak,
    "in powers of two": lambda peak: 12 * MIB + 2 * 2 ** peak.bit_length(),
    "not monotone": lambda peak: 30 * MIB + 2 * peak + peak // MIB % 3 * 6 * MIB,
}


@pytest.mark.parametrize("memory", [120 * MIB, 300 * MIB])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_search_comes_near_the_longest_tiles_in_a_few_trials(monkeypatch, runtime, memory):
    needs, peaks = RUNTIMES[runtime], []

    def needed_by(model, budget):
        peaks.append(model.peak_memory)
        return needs(model.peak_memory)

    monkeypatch.setattr(search, "needed_by", needed_by)
    peak = sw.optimize(mlp(), at=ROWS, memory=memory).after.at(ROWS).peak_memory
    highest = max(each for each in range(0, 200 * MIB, 64 * KIB) if needs(each) <= memory)
    assert needs(peak) <= memory and peak > highest / 2 and len(peaks) <= 9


def test_an_arena_takes_one_trial(monkeypatch):
    trials, needed_by = [], search.needed_by
    monkeypatch.setattr(search, "needed_by", lambda *given: trials.append(given) or needed_by(*given))
    assert sw.optimize(mlp(), at=ROWS, memory="30MiB", runtime="arena").splitting.regions
    assert len(trials) == 2  # the first is of the model as it was

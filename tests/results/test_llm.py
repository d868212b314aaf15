"""Sizing the example decoder: 2 layers of width 32 with 2 heads, and 256 tokens, by hand arithmetic."""

import pytest

import shapewise as sw
from shapewise.cost.devices import read_device

from support.cli import refusal, run, run_json, saved
from support.shared import ROOT

DECODER = ROOT / "examples" / "decoder.onnx"
TOKEN, HEAD, PAIR, ROW = 2 * 8 * 32 * 32, 32 * 256, 2 * 2 * 32, 2 * 2 * 32 * 4


def test_the_cache_and_the_limit_come_from_the_graph():
    llm = sw.analyze(DECODER).llm(batch=3, context=100)
    assert (llm.cache_bytes_per_token, llm.cache_bytes, llm.context_limit) == (ROW, 300 * ROW, 512)
    assert llm.decode.flops == 2 * 3 * (TOKEN + HEAD + 100 * PAIR)
    assert llm.prefill.flops == 2 * 3 * (100 * (TOKEN + 50 * PAIR) + HEAD)


def test_the_largest_sizes_fit_and_the_next_do_not():
    analysis = sw.analyze(DECODER)
    llm = analysis.llm("4MiB", context=256)
    assert [analysis.llm("4MiB", context=llm.largest_context + more).fits for more in (0, 1)] == [True, False]
    assert [analysis.llm("4MiB", batch=llm.largest_batch + more, context=256).fits for more in (0, 1)] == [True, False]
    assert analysis.llm("1KiB").largest_context == 0


def test_as_written_is_what_fit_says():
    analysis = sw.analyze(DECODER)
    assert analysis.llm("2MiB", as_written=True).largest_context == analysis.at(batch=1, past=0).largest("seq", "2MiB")


def test_types_apart():
    analysis, matrices = sw.analyze(DECODER), TOKEN + HEAD + 512 * 32
    narrow = analysis.llm(weights="int4", cache="int8", context=10)
    assert analysis.weight_bytes - narrow.weight_bytes == 4 * matrices - matrices // 2 - narrow.scale_bytes
    assert narrow.scale_bytes == 2 * matrices // 128 and ROW // 4 < narrow.cache_bytes_per_token < ROW // 3
    assert analysis.llm(dtype="float16", context=10).cache_bytes == 10 * ROW // 2


def test_a_device_gives_memory_and_a_rate_for_each_type():
    plain, narrow = (
        run_json("llm", DECODER, "--device", "1MFLOPS,1TB/s,int8=2MOPS,memory=1GB", *more)
        for more in ((), ("--weights", "int8"))
    )
    assert plain["memory"] == 10**9 and plain["prefill"]["bound_by"] == "compute"
    assert (
        plain["decode"]["seconds"]
        == pytest.approx(2 * narrow["decode"]["seconds"])
        == pytest.approx(plain["decode"]["flops"] / 1e6)
    )
    assert read_device("L4").memory == 24 * 2**30 and read_device("l4, memory=20GB").memory == 20 * 10**9


def test_the_command(tmp_path):
    assert run("llm", DECODER, "--memory", "100KiB").status == 1
    assert "Counted as a serving engine works" in run("llm", DECODER, "--device", "l4").lines
    assert "no decoder with a cache" in refusal("llm", saved(tmp_path, "(float[b,n] x) => (y) { y = Relu(x) }"))
    assert "unknown type 'int3'" in refusal("llm", DECODER, "--weights", "int3")


def test_what_ifs_reach_cost_and_latency():
    words = DECODER, "--at", "batch=1,seq=1,past=500", "--device", "1e15,1e9"
    whole, half = (
        run_json("cost", *words, *more)["latency_lower_bound"]["seconds"] for more in ((), ("--dtype", "float16"))
    )
    assert half == pytest.approx(whole / 2, rel=0.05)
    assert run_json(*words, "--shared-cache")["peak_memory"] < run_json(*words)["peak_memory"]

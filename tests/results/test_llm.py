"""Sizing the example decoder: 2 layers of width 32 with 4 heads, and 256 tokens, by hand arithmetic."""

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.cost.devices import read_device

from support.cli import refusal, run, run_json, saved
from support.encoder import operators_in
from support.shared import ROOT, SHARED, corpus, needs_shared

DECODER = ROOT / "examples" / "decoder.onnx"
TOKEN, HEAD, PAIR, ROW = 2 * 8 * 32 * 32, 32 * 256, 2 * 2 * 32, 2 * 2 * 32 * 4


def test_the_cache_and_the_limit_come_from_the_graph():
    llm = sw.analyze(DECODER).llm(batch=3, context=100)
    assert (llm.cache_bytes_per_token, llm.cache_bytes, llm.context_limit) == (ROW, 300 * ROW, 512)
    assert llm.decode.flops == 2 * 3 * (TOKEN + HEAD + 100 * PAIR)
    assert llm.prefill.flops == 2 * 3 * (100 * (TOKEN + 50 * PAIR) + HEAD)


def test_a_head_of_two_products_runs_only_for_the_last_token():
    model = onnx.load(DECODER)
    (head,) = (node for node in model.graph.node if "logits" in node.output)
    head.output[0] = "main"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 256), np.float32), "second"))
    model.graph.node.append(onnx.helper.make_node("MatMul", [head.input[0], "second"], ["added"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["main", "added"], ["logits"]))
    assert sw.analyze(model).llm(context=100).prefill.flops == 2 * (100 * (TOKEN + 50 * PAIR) + 2 * HEAD)


def test_a_quantised_graph_may_use_the_rate_for_integers():
    quantised = sw.optimize(DECODER, quantize="int8").model
    prefill = sw.analyze(quantised).llm(context=100, device="1TFLOPS,1000TB/s,int8=4TOPS").prefill
    assert prefill.seconds == pytest.approx(prefill.flops / 4e12)


def test_the_largest_sizes_fit_and_the_next_do_not():
    analysis = sw.analyze(DECODER)
    llm = analysis.llm("500KiB", context=64)
    assert [analysis.llm("500KiB", context=llm.largest_context + more).fits for more in (0, 1)] == [True, False]
    assert [analysis.llm("500KiB", batch=llm.largest_batch + more, context=64).fits for more in (0, 1)] == [True, False]
    assert llm.largest_context == llm.context_by_memory < 512
    assert analysis.llm("1KiB").largest_context == 0


def test_nothing_fits_past_the_models_own_limit():
    analysis = sw.analyze(DECODER)
    llm = analysis.llm("1GiB", context=513)
    assert (llm.fits, llm.largest_context, llm.largest_batch, llm.devices_needed) == (False, 512, 0, None)
    assert llm.needed(1, llm.context_by_memory) <= 2**30 < llm.needed(1, llm.context_by_memory + 1)
    assert [analysis.llm(context=context).fits for context in (512, 513)] == [None, False]
    refused = run("llm", DECODER, "--memory", "1GiB", "--context", "513")
    assert refused.status == 1 and "It does not fit: the model's own limit is 512 tokens" in refused.lines


def test_a_tenth_of_a_device_is_left_for_the_engine():
    analysis = sw.analyze(DECODER)
    needed = analysis.llm().needed(1, 512)

    def fits(memory, **options):
        return analysis.llm(device=f"l4,memory={int(memory)}", **options).fits

    assert (fits(needed / 0.9 + 1), fits(needed / 0.9 - 1)) == (True, False)
    assert fits(needed, headroom=0) and analysis.llm(needed, device="l4").fits
    assert not analysis.llm(needed, headroom="1%").fits


def test_devices_divide_the_matrices_and_the_heads():
    analysis, matrices = sw.analyze(DECODER), 4 * (TOKEN + HEAD + 512 * 32)
    one, two = (analysis.llm("500KiB", batch=1, devices=devices) for devices in (1, 2))
    assert (two.weight_bytes, two.cache_bytes) == (one.weight_bytes, 512 * ROW)
    assert (two.per_device.weight_bytes, two.per_device.cache_bytes) == (one.weight_bytes - matrices // 2, 256 * ROW)
    assert "3 devices cannot share 4 heads and 4 key-value heads: give one of 1, 2, 4" in refusal(
        "llm", DECODER, "--devices", "3"
    )
    memory = sum(two.to_dict()["per_device"].values())
    assert [analysis.llm(memory + more).devices_needed for more in (-1, 0, 2**20)] == [4, 2, 1]
    assert analysis.llm("1KiB").devices_needed is None
    assert "with --devices 2" in run("llm", DECODER, "--memory", memory).out


def test_as_written_is_what_fit_says():
    analysis = sw.analyze(DECODER)
    assert analysis.llm("2MiB", as_written=True).largest_context == analysis.at(batch=1, past=0).largest(
        "seq", "2MiB", runtime="arena"
    )


def test_types_apart():
    analysis, matrices = sw.analyze(DECODER), TOKEN  # embeddings and the head stay as they are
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
    assert read_device("L4").memory == 23_034 * 2**20 and read_device("l4, memory=20GB").memory == 20 * 10**9


def test_the_command(tmp_path):
    assert run("llm", DECODER, "--memory", "100KiB").status == 1
    assert "Counted as a serving engine works" in run("llm", DECODER, "--device", "l4").lines
    assert "no decoder with a KV cache" in refusal("llm", saved(tmp_path, "(float[b,n] x) => (y) { y = Relu(x) }"))
    assert "unknown type 'int3'" in refusal("llm", DECODER, "--weights", "int3")


def test_what_ifs_reach_cost_and_latency():
    words = DECODER, "--at", "batch=1,seq=1,past=500", "--device", "1e15,1e9"
    whole, half = (
        run_json("cost", *words, *more)["latency_lower_bound"]["seconds"] for more in ((), ("--dtype", "float16"))
    )
    assert half == pytest.approx(whole / 2, rel=0.05)
    assert run_json(*words, "--shared-cache")["peak_memory"] < run_json(*words)["peak_memory"]


def test_sizes_that_llm_varies_must_be_free():
    for sizes in ("batch=4", "past=9", "seq=2"):
        assert "must be free" in refusal("llm", DECODER, "--at", sizes)
    assert run_json("llm", DECODER, "--at", "batch=1", "--batch", "3")["cache_bytes"] == 3 * 512 * ROW


def test_a_fused_kernel_has_its_query_heads():
    fused = sw.optimize(DECODER, target="onnxruntime:1.32").model
    assert any(name.endswith("Attention") for name in operators_in(fused))
    llm = sw.analyze(fused).llm()
    assert (llm.device_counts, llm.active_parameters) == ((1, 2, 4), llm.parameters)


def real(name):
    (path,) = SHARED.glob(f"*/{name}.onnx*")
    return sw.analyze(corpus().load(name, path.parent))


@needs_shared
def test_real_exports():
    experts = real("qwen3moe_optimum").llm()
    assert experts.parameters - experts.active_parameters == 2 * 3 * 32 * 24
    grouped = real("smollm_int4").llm()  # its kernels have 9 heads and 3 of keys, and read rotary tables
    assert (grouped.device_counts, grouped.active_parameters) == ((1, 3, 9), grouped.parameters)
    whisper = real("whisper_merged").at(encoder_sequence_length=1500).llm()
    assert (whisper.cache_bytes_per_token, whisper.state_bytes) == (2 * 2 * 32 * 4, 1500 * 2 * 2 * 32 * 4)

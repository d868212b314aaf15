import pytest

import shapewise as sw
from shapewise.cost.devices import PRESETS, read_device

from support.cli import refusal, run, run_json, saved
from support.shared import ROOT

# At N=100: the MatMul does 2,000,000 flops on 120,000 bytes, and the Relu 10,000 flops on 80,000 bytes.
TWO_NODES = "(float[N,N] x) => (y) <float[1] w = {1}> { t = Exp(w) m = MatMul(x, x) y = Relu(m) }"


@pytest.mark.parametrize(
    "text",
    ["100TFLOPS,2TB/s", "1e14,2e12", " 100 tflop/s  2000 GB/s ", "2TB/s, 100TFLOPS", "100T:2T", "0.1PFLOPS;2tbps"],
)
def test_two_rates_as_people_type_them(text):
    assert read_device(text)[1:3] == pytest.approx((1e14, 2e12))


@pytest.mark.parametrize("text", ["", "a1000", "100TFLOPS", "0,1", "-1,1", "1,2,3", "1TB/s,2TB/s", "1TFLOPS,2TFLOPS"])
def test_what_is_no_device_is_refused(text):
    with pytest.raises(sw.UsageError, match="a100"):
        read_device(text)


def test_each_node_takes_the_longer_of_its_two_times(tmp_path):
    words = "cost", saved(tmp_path, TWO_NODES), "--by", "node", "--at", "N=100", "--device", "1e6,1e6"
    bound = run_json(*words)["latency_lower_bound"]
    rows = [(row["name"], row["seconds"], row["bound_by"]) for row in bound["rows"]]
    assert rows == [("m", 2.0, "compute"), ("y", 0.08, "memory"), ("t", 0, None)]
    assert bound["seconds"] == pytest.approx(2.08)
    assert "Total 2.08 s compute, for 96% of it" in run(*words).lines


def test_the_summary_calls_it_a_lower_bound_and_needs_sizes(tmp_path):
    path = saved(tmp_path, TWO_NODES)
    assert "Lower bound on latency" in run(path, "--at", "N=100", "--device", "A100").out
    assert "still free: N" in refusal(path, "--device", "a100")


def test_the_local_device_is_measured():
    assert min(read_device("local")[1:3]) > 0


def test_every_preset_has_its_source_in_the_manual():
    page = (ROOT / "docs" / "cost.md").read_text(encoding="utf-8")
    for key, device in PRESETS.items():
        (row,) = (line for line in page.splitlines() if line.startswith(f"| `{key}` | {device.name} |"))
        assert f"| {device.bytes_per_second / 1e9:,g} | {device.flops_per_second / 1e12:,g} |" in row and "| [" in row


@pytest.mark.parametrize(
    ("text", "key"), [("NVIDIA T4", "t4"), ("a100-80gb", "a100"), ("A100 40GB", "a100-40gb"), ("H100 SXM", "h100")]
)
def test_presets_as_people_name_them(text, key):
    assert read_device(text) == PRESETS[key]


@pytest.mark.parametrize("text", ["1TFLOPS,200Gbps", "1TFLOPS,200 Gb/s", "9" * 400 + ",1", "0.001,1"])
def test_bits_and_senseless_rates_are_refused(text):
    with pytest.raises(sw.UsageError, match="B/s"):
        read_device(text)


@pytest.mark.parametrize("device", [["1e6,1e6"], ["1MFLOPS", "1MB/s"], ["1", "MFLOP/s,", "1", "MB/s"]])
@pytest.mark.parametrize("command", [[], ["cost"]])
def test_the_device_may_come_first_and_in_several_words(tmp_path, device, command):
    result = run_json("--device", *device, *command, saved(tmp_path, TWO_NODES), "--at", "N=100")
    assert result["latency_lower_bound"]["seconds"] == pytest.approx(2.08)

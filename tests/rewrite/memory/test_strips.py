"""Tiles with halos, through the public interface. test_random_strips.py covers each operator's options."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.memory.pattern import without_memory_pattern
from shapewise.rewrite.memory.strips import halos
from shapewise.runtime.measuring import measured

from support.cli import run, run_json
from support.convolutional import assert_agree, runner
from support.models import model
from support.shared import ROOT
from support.tiling import KIB, in_arena, with_weights

MIB = 1024 * KIB
UPSCALER = ROOT / "examples" / "upscaler.onnx"
SIZES = (1, 1), (2, 2), (1, 6), (6, 4), (97, 5), (4, 301), (350, 6), (512, 16), (1111, 4)
TALL = {"h": 512, "w": 16}
WIDE = "a = Conv<pads=[1,1,1,1]>(x, up)"
NARROW = "y = Conv<pads=[1,1,1,1]>(b, down)"
WEIGHTS = {"up": (32, 1, 3, 3), "down": (1, 32, 3, 3), "same": (32, 32, 3, 3), "mix": (32, 32, 1, 1), "gain": (32,)}
CONSTANTS = "float[4] twice = {1, 1, 2, 2}, int64[8] rim = {0, 0, 2, 1, 0, 0, 1, 2}"
LAYERS = {
    "a strided convolution": "b = Conv<strides=[2,2], dilations=[2,1], pads=[2,1,2,1]>(a, same)",
    "ConvTranspose": "b = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, same)",
    "a pool": "b = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(a)",
    **{f"Pad, {mode}": f'b = Pad<mode="{mode}">(a, rim)' for mode in ("constant", "reflect", "edge", "wrap")},
    **{f"Resize, {mode}": f'b = Resize<mode="{mode}">(a, "", twice)' for mode in ("nearest", "linear", "cubic")},
    "a residual sum": "c = Conv<pads=[1,1,1,1]>(a, same) b = Add(a, c)",
    "a pyramid, which needs even sizes": """low = Conv<strides=[2,2], pads=[1,1,1,1]>(a, same)
        c = Resize(low, "", twice) b = Add(a, c)""",
    "InstanceNormalization": "b = InstanceNormalization(a, gain, gain)",
    "GroupNormalization": "b = GroupNormalization<num_groups=4>(a, gain, gain)",
    "squeeze-and-excite": "p = GlobalAveragePool(a) q = Conv(p, mix) g = Sigmoid(q) b = Mul(a, g)",
}


def network(layer, last=NARROW):
    return with_weights(f"(float[1,1,h,w] x) => (y) <{CONSTANTS}> {{ {WIDE} {layer} {last} }}", **WEIGHTS)


def tiled_to(share, proto, sizes=TALL):
    before = sw.analyze(proto).at(sizes)
    return in_arena(proto, at=sizes, memory=before.weight_bytes * 3 + int(before.peak_memory * share))


def written(result, folder):
    result.save(folder / "tiled.onnx")
    onnx.checker.check_model(proto := onnx.load(folder / "tiled.onnx"), full_check=True)
    return proto


def assert_same_at_many_sizes(original, tiled, least=1):
    old, new = runner(original, optimised=True), runner(tiled, optimised=True)
    rng = np.random.default_rng(0)
    for size in (each for each in SIZES if min(each) >= least):
        x = rng.standard_normal((1, 1, *size), "f") + np.linspace(0, 3, size[0], dtype="f")[:, None]
        assert_agree(old(x), new(x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_tiled_and_keeps_its_outputs_and_its_errors(name, tmp_path):
    result = tiled_to(1 / 4, proto := network(LAYERS[name]))
    assert any(each.halo and each.pieces > 1 for each in result.splitting.regions)
    least = 3 if name in ("Pad, reflect", "Pad, wrap") else 1  # older releases read past the end of a shorter axis
    assert_same_at_many_sizes(proto, written(result, tmp_path), least)


def test_a_halo_that_is_one_row_short_shows(monkeypatch, tmp_path):
    monkeypatch.setattr(halos.Spoilage, "halo", property(lambda self: halos.Halo(1, 2, 3, 1, 0)))
    result = tiled_to(1 / 4, proto := network(LAYERS["a residual sum"]))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_same_at_many_sizes(proto, written(result, tmp_path))


def test_the_report_gives_the_halo_and_the_extra_work():
    splitting = tiled_to(1 / 4, network(LAYERS["a residual sum"])).splitting
    (region,) = splitting.regions
    assert (str(region.along), region.halo) == ("h", 6)  # three convolutions, each with one row on either side
    assert splitting.extra_work == pytest.approx(region.pieces * (region.longest + 6) / 512 - 1, abs=0.01)


def test_the_longer_axis_is_the_one_that_is_cut():
    (region,) = tiled_to(1 / 4, network(LAYERS["a residual sum"]), {"h": 8, "w": 1024}).splitting.regions
    assert str(region.along) == "w"


@pytest.mark.parametrize(("classes", "is_narrowed"), [(256, True), (257, False)])
def test_labels_are_stacked_as_bytes_where_they_fit(classes, is_narrowed, tmp_path):
    text = "(float[1,1,h,w] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, up) y = ArgMax<axis=1>(a) }"
    proto = with_weights(text, up=(classes, 1, 3, 3))
    last_wins = onnx.numpy_helper.to_array(proto.graph.initializer[0]).copy()
    last_wins[-1] = 1
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(last_wins, "up"))
    tiled = written(tiled_to(1 / 4, proto), tmp_path)
    _, body = graphs_in(tiled.graph)
    assert (body.output[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8) == is_narrowed
    assert_same_at_many_sizes(proto, tiled)


def test_a_flattened_result_is_tiled_up_to_its_reshape(tmp_path):
    last = "d = Conv<pads=[1,1,1,1]>(b, down) all = Constant<value_ints=[-1]>() y = Reshape(d, all)"
    proto = network(LAYERS["a residual sum"], last)
    assert_same_at_many_sizes(proto, written(tiled_to(1 / 4, proto), tmp_path))


def test_a_local_function_is_tiled_through(tmp_path):
    proto = network("b = Relu(a)")
    call = proto.graph.node[1]
    call.domain, call.op_type = "local", "Swish"
    text = '<domain: "local", opset_import: ["": 21]> Swish (u) => (v) { s = Sigmoid(u) v = Mul(u, s) }'
    proto.functions.append(onnx.parser.parse_function(text))
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert_same_at_many_sizes(proto, written(tiled_to(1 / 4, proto), tmp_path))


def test_a_nan_spreads_no_further_through_a_resize(tmp_path):
    layer = """s = Shape(a) k = Constant<value_ints=[1,1,3,3]>() t = Mul(s, k)
        b = Resize<mode="linear">(a, "", "", t)"""
    tiled = written(tiled_to(1 / 4, proto := network(layer)), tmp_path)
    x = np.ones((1, 1, 64, 8), "f")
    x[0, 0, 0, 0] = np.nan
    old, new = (np.isnan(runner(each)(x)[0]).any(3) for each in (proto, tiled))
    assert 0 < old.sum() < 20 and (old == new).all()


def test_an_empty_batch_of_signals_runs(tmp_path):
    text = "(float[b,1,n] x) => (y) { a = Conv<pads=[1,1]>(x, up) y = Conv<pads=[1,1]>(a, down) }"
    proto = with_weights(text, up=(32, 1, 3), down=(1, 32, 3))
    tiled = written(tiled_to(1 / 4, proto, {"b": 1, "n": 20_000}), tmp_path)
    assert runner(tiled, optimised=True)(np.ones((0, 1, 32), "f"))[0].shape == (0, 1, 32)


def test_a_reduction_over_the_axis_counts_its_partial_results():
    proto = network("k = Constant<value_ints=[2]>()", "y = ReduceMax(a, k)")
    sizes = {"h": 256, "w": 256}
    with pytest.raises(sw.BudgetError) as refused:
        in_arena(proto, at=sizes, memory=1)
    assert refused.value.least < sw.analyze(proto).at(sizes).peak_memory / 3


def test_a_float16_input_is_not_cast_whole_for_each_strip(tmp_path):
    text = f"(float16[1,1,h,w] x) => (y) {{ {WIDE} b = Relu(a) {NARROW} }}"
    proto = model(text, 21)
    for name in ("up", "down"):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(WEIGHTS[name], np.float16), name))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    tiled_to(1 / 4, proto).save(tmp_path / "tiled.onnx")
    onnxruntime.InferenceSession(tmp_path / "tiled.onnx", options)
    _, body = graphs_in(onnx.load(tmp_path / "as_run.onnx").graph)
    assert {node.op_type for node in body.node if "x" in node.input} <= {"Gather", "Shape"}


# In onnxruntime's process

HD = {"batch": 1, "height": 720, "width": 1280}


@pytest.mark.parametrize(("memory", "has_pattern"), [("600MiB", True), ("240MiB", False)])
def test_the_memory_pattern_goes_only_where_that_saves_work(memory, has_pattern, tmp_path):
    result = sw.optimize(UPSCALER, at=HD, memory=memory)
    tiled = written(result, tmp_path)
    assert result.splitting.memory_pattern == has_pattern == ("If" not in {each.op_type for each in tiled.graph.node})
    assert sw.analyze(tiled).shape("large") == sw.analyze(UPSCALER).shape("large")
    assert tiled.graph.output == onnx.load(UPSCALER).graph.output


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_without_the_pattern_takes_most_of_its_budget(tmp_path):
    written(sw.optimize(UPSCALER, at=HD, memory="240MiB"), tmp_path)
    session, _, rise = measured(sw.analyze(tmp_path / "tiled.onnx").at(HD).inner)
    assert 120 * MIB < session + rise <= 240 * MIB


@pytest.mark.parametrize("options", [{}, {"fix": HD}, {"at": HD, "memory": "240MiB"}], ids=["plain", "fixed", "budget"])
def test_a_result_still_fits_when_it_is_optimised_again(options, tmp_path):
    written(sw.optimize(UPSCALER, at=HD, memory="240MiB"), tmp_path)
    again = sw.optimize(tmp_path / "tiled.onnx", **options).after
    assert (again if "fix" in options else again.at(HD)).fit("240MiB").fits


def test_the_if_leaves_the_interface_as_it_was():
    """One output is read again, one is an input, and one weight may be fed."""
    text = f"(float[1,1,h,w] x) => (y, z, x) {{ {WIDE} {LAYERS['a residual sum']} {NARROW} z = Neg(y) }}"
    proto = with_weights(text, **WEIGHTS)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("down", onnx.TensorProto.FLOAT, WEIGHTS["down"]))
    tiled = without_memory_pattern(tiled_to(1 / 4, proto).after.inner).source.proto
    onnx.checker.check_model(tiled, full_check=True)
    assert tiled.graph.node[-1].op_type == "If" and tiled.graph.input == proto.graph.input
    assert_same_at_many_sizes(proto, tiled)


def test_the_command_verifies_and_reports(tmp_path):
    words = (
        "optimize",
        UPSCALER,
        "--memory",
        "96MiB",
        "--at",
        "batch=1,height=1..360,width=480",
        "-o",
        tmp_path / "o.onnx",
    )
    shown = run(*words, "--verify").out
    assert all(each in shown for each in ("Halo", "Extra work", "Verified"))
    assert [each["halo"] for each in run_json(*words)["splitting"]["regions"]] == [8]

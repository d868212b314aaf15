"""Grids, anchors, position tables and pooling pyramids, made again at new sizes and held against their sources."""

import runpy
from pathlib import Path

import onnxruntime
import pytest

import shapewise as sw

from support.rewrites import assert_same, outputs_of

torch = pytest.importorskip("torch")

from support.frozen_modules import Module, captured, traced  # noqa: E402

DYNAMIC = (1, 3, "height", "width")
FOLDED = {"unfolded": "refuse", "table": "follow"}
CASES = {}


def add(name, function, outcomes, **parts):
    for shape, outcome in zip([(1, 3, 64, 64), (1, 3, 64, 96)], outcomes.split()):
        if outcome != "-":
            CASES[f"{name}_{shape[-1]}"] = Module(function, parts).eval(), shape, outcome


with torch.random.fork_rng():
    torch.manual_seed(0)
    runpy.run_path(str(Path(__file__).with_name("grid_cases.py")), {"add": add})


def folded(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(folder / "folded.onnx"), 4
    onnxruntime.InferenceSession(model, options)
    return (folder / "folded.onnx").read_bytes()


def assert_equals_module(result, module, *sizes):
    run = outputs_of(result.model)
    for size in sizes or [(112, 80), (27, 141)]:
        x = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        assert_same([module(x).detach().numpy()], run({"x": x.numpy()}), 1e-3)


def assert_outcome(model, module, outcome):
    if outcome != "free":
        with pytest.raises(sw.ShapeError if outcome == "refuse" else sw.DoubtError):
            sw.reshape(model, {"x": DYNAMIC})
    if outcome != "refuse":
        named = {"free": {}, "keep": {"keep": "all"}, "follow": {"follow": "all"}}
        options = named.get(outcome, {"follow": f"all={outcome}"})
        assert_equals_module(sw.reshape(model, {"x": DYNAMIC}, **options), module)


@pytest.mark.parametrize("name", CASES)
def test_a_folded_export_is_freed_only_where_its_values_show_the_form(name, tmp_path):
    module, shape, outcome = CASES[name]
    assert_outcome(folded(traced(module, shape), tmp_path), module, FOLDED.get(outcome, outcome))


@pytest.mark.parametrize("name", ["yolov8_64", "assigned_64", "retinanet_96", "shrunk_64", "by_scale_96", "cropped_96"])
def test_what_the_graph_still_computes_is_judged_too(name):
    module, shape, outcome = CASES[name]
    assert_outcome(traced(module, shape), module, "free" if outcome in FOLDED else outcome)


def test_long_run_of_both_exporters(long_run_seeds):
    """It takes about two minutes of one core, most of that in the second exporter."""
    for name in list(CASES)[long_run_seeds.start % 2 :: 2]:
        module, shape, outcome = CASES[name]
        assert_outcome(traced(module, shape), module, "free" if outcome in FOLDED else outcome)
        is_lost = name.startswith("affine")  # this exporter folds it
        assert_outcome(captured(module, shape), module, "refuse" if is_lost else FOLDED.get(outcome, outcome))


@pytest.mark.parametrize("name", ["yolov8_64", "retinanet_64"])
def test_a_square_export_takes_another_fixed_size(name, tmp_path):
    module, shape, _ = CASES[name]
    result = sw.reshape(folded(traced(module, shape), tmp_path), {"x": (1, 3, 48, 80)}, verify=True)
    assert_equals_module(result, module, (48, 80))


@pytest.mark.parametrize(
    ("name", "wrong"), [("ssd_64", "keep"), ("over_a_constant_64", "follow"), ("psp_alone_64", "keep")]
)
def test_the_other_reading_of_a_doubt_gives_other_values(name, wrong):
    module, shape, _ = CASES[name]
    result = sw.reshape(traced(module, shape), {"x": DYNAMIC}, **{wrong: "all"})
    with pytest.raises(AssertionError):
        assert_equals_module(result, module)


@pytest.mark.parametrize(
    ("name", "agreed", "disputed"), [("retinanet_96", (48, 80), (50, 80)), ("coord_conv_64", (48, 48), (48, 80))]
)
def test_readings_that_agree_at_a_fixed_size_leave_no_doubt(name, agreed, disputed):
    module, shape, _ = CASES[name]
    model = traced(module, shape)
    assert_equals_module(sw.reshape(model, {"x": (1, 3, *agreed)}), module, agreed)
    with pytest.raises(sw.DoubtError):
        sw.reshape(model, {"x": (1, 3, *disputed)})


@pytest.mark.parametrize("name", ["yolov5_96", "yolov8_64"])
def test_a_note_says_that_the_strides_stay(name):
    module, shape, _ = CASES[name]
    (note,) = sw.reshape(traced(module, shape), {"x": DYNAMIC}).reshaping.notes
    assert "only at multiples of 16" in note

import shutil
import sys
from xml.etree import ElementTree

import onnx
import pytest

import shapewise as sw

from support.cli import DECODER, refusal, run, saved
from support.models import model

matplotlib = pytest.importorskip("matplotlib")

CHAIN = "(float[n, 16] x) => (y) { wide = Concat<axis = 0>(x, x)  y = ReduceSum(wide) }"
SCORES = """(float[batch,seq,d] q, float[batch,d,seq] k) => (y) <float a = {0.125}, float b = {0.5}> {
    left = Mul(q, a)  right = Mul(k, b)  y = MatMul(left, right) }"""
COMMANDS = [("cost",), ("memory",), ("optimize",), ("diff", DECODER)]


def texts(folder, *words):
    """The text of an SVG, which stands in comments beside its outlines."""
    result = run(*words, "--plot", folder / "plot.svg")
    assert result.status == 0, result.err
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    tree = ElementTree.parse(folder / "plot.svg", parser)
    return [" ".join(each.text.split()) for each in tree.iter(ElementTree.Comment)]


def test_cost_bars_name_their_sample_sizes(tmp_path):
    found = texts(tmp_path, "cost", saved(tmp_path, "(float[n] x) => (y) { y = Relu(x) }"))
    assert {"model.onnx: FLOPs by operator", "256 in all; at sample sizes n=256", "256 (100.0%)"} <= set(found)


def test_a_png_leaves_the_output_and_the_settings_alone(tmp_path):
    settings = dict(dict.items(matplotlib.rcParams))  # read raw, since asking for the backend chooses one
    assert run("cost", DECODER, "--plot", tmp_path / "plot.PNG") == run("cost", DECODER)
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
    assert dict(dict.items(matplotlib.rcParams)) == settings


def test_memory_and_the_arena_are_drawn_to_scale():

    analysis = sw.analyze(model(CHAIN)).at(n=4)
    plan = analysis.plan()
    over_the_run, arena = sw.plot(analysis.memory(plan=True)).axes
    assert list(over_the_run.patches[0].get_data().values) == [256 + 512, 256 + 512 + 4]
    assert over_the_run.lines[0].get_xydata().tolist() == [[2, 772]]
    blocks = {tuple(path.get_extents().bounds) for path in arena.collections[0].get_paths()}
    offsets = plan.offsets
    assert blocks == {(0.5, offsets["x"], 2, 256), (0.5, offsets["wide"], 2, 512), (1.5, offsets["y"], 1, 4)}


def test_before_and_after(tmp_path):
    words = ("optimize", saved(tmp_path, SCORES), "--rules", "MulMulMatMul", "--at", "batch=2,seq=64,d=64")
    found = texts(tmp_path, *words)
    assert {"at batch=2, seq=64, d=64", "16.4 k", "8.19 k (-50.0%)", "1.05 M (same)"} <= set(found)


def test_both_models_get_the_same_sample_sizes(tmp_path):
    free = saved(tmp_path, "(float[n] x) => (y) { y = Neg(x) }", "a.onnx")
    fixed = saved(tmp_path, "(float[m] x) => (y) <float[3] w = {1, 2, 3}> { y = MatMul(x, w) }", "b.onnx")
    assert "at sample sizes n=3" in texts(tmp_path, "diff", free, fixed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", [("cost", "--by", "node"), ("memory",)])
def test_names_stay_text(tmp_path, command):
    odd = model("(float[n] x) => (y) { y = Relu(x) }")
    odd.graph.node[0].name = "$\\bad{$ --><b>\x1b\u6a21"
    onnx.save(odd, tmp_path / "$\\bad{$.onnx")
    found = " ".join(texts(tmp_path, *command, tmp_path / "$\\bad{$.onnx"))
    assert found.count("$\\bad{$") == 2 and "\\x1b\\u6a21" in found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", [("cost",), ("memory", "--plan"), ("optimize",)])
def test_a_model_without_work_can_be_drawn(tmp_path, command):
    assert "model.onnx" in " ".join(texts(tmp_path, *command, saved(tmp_path, "(float[0] x) => (x) {}")))


def test_an_unknown_cost_is_not_drawn_as_nothing(tmp_path):
    found = texts(tmp_path, "cost", saved(tmp_path, "(float[2] x) => (y) { y = local.Mystery(x) }"))
    assert {"Mystery", "unknown"} <= set(found)


@pytest.mark.parametrize("command", COMMANDS)
def test_refusals_come_before_the_model_is_read(tmp_path, command, monkeypatch):
    words = (*command, tmp_path / "none.onnx", "--plot")
    assert ".png or .svg" in refusal(*words, tmp_path / "plot.jpg")
    assert "the folder" in refusal(*words, tmp_path / "nowhere" / "plot.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "[plot]" in refusal(*words, tmp_path / "plot.png")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_plot_never_replaces_the_model(tmp_path, command):
    shutil.copy(DECODER, tmp_path / "model.png")
    (tmp_path / "link.onnx").symlink_to(tmp_path / "model.png")
    assert "this command needs" in refusal(*command, tmp_path / "link.onnx", "--plot", tmp_path / "model.png")
    assert (tmp_path / "model.png").read_bytes() == DECODER.read_bytes()


def test_a_plot_never_replaces_the_weights(tmp_path):
    onnx.save_model(onnx.load(DECODER), tmp_path / "m.onnx", save_as_external_data=True, location="w.png")
    weights = (tmp_path / "w.png").read_bytes()
    assert "own data file" in refusal("cost", tmp_path / "m.onnx", "--plot", tmp_path / "w.png")
    assert (tmp_path / "w.png").read_bytes() == weights


def test_optimize_writes_both_files_or_neither(tmp_path):
    path = saved(tmp_path, SCORES)
    (tmp_path / "taken.svg").mkdir()
    for output, plot in [("o.svg", "o.svg"), ("nowhere/o.onnx", "p.svg"), ("o.onnx", "taken.svg")]:
        assert "cannot write" in refusal("optimize", path, "-o", tmp_path / output, "--plot", tmp_path / plot)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "taken.svg"]

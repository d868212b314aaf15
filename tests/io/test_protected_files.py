"""Nothing that writes replaces a data file of the model as it was read, even one that the result has dropped."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from onnx import numpy_helper

import shapewise as sw
from shapewise import compat

from support.cli import refusal, run
from support.files import BIG, with_external_data
from support.models import model

UNREAD = "(float[n] x) => (float[n] y) { y = Relu(x) }"
BRANCHING = """(float[n] x, bool f) => (float[n] y) {
    y = If(f) <then_branch = a () => (float[n] p) { s = ReduceSum(w) p = Add(x, s) },
               else_branch = b () => (float[n] q) { q = Relu(x) }> }"""


def exported(folder, text=UNREAD, location="m.data"):
    proto = model(text)
    proto.graph.initializer.append(numpy_helper.from_array(BIG, "w"))
    (folder / location).parent.mkdir(exist_ok=True)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location=location)
    return folder / "m.onnx"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        ("reshape", "--value", "f=false", "-o"),
        ("optimize", "-o"),
        ("lint", "--fix", "-o"),
        ("annotate", "-o"),
        ("report", "-o"),
        ("memory", "--at", "n=2", "--header"),
        ("memory", "--plot"),
        ("cost", "--plot"),
        ("optimize", "--plot"),
    ],
    ids=" ".join,
)
def test_commands(tmp_path, words):
    if "--plot" in words:
        pytest.importorskip("matplotlib")
    path = exported(tmp_path, BRANCHING if words[0] == "reshape" else UNREAD, "m.png")
    before = contents(tmp_path)
    assert "own data file" in refusal(words[0], path, *words[1:], tmp_path / "m.png")
    assert contents(tmp_path) == before


def dropped(path):
    """The analysis of a result that names no data file."""
    result = sw.optimize(path)
    assert not result.model.graph.initializer
    return result.after


def plotted(result, output):
    pytest.importorskip("matplotlib")
    sw.plot(result, output)


WRITERS = {
    "a second result": lambda path, output: sw.optimize(dropped(path)).save(output),
    "a reshaped result": lambda path, output: sw.reshape(dropped(path), {"x": (3,)}).save(output),
    "annotated": lambda path, output: dropped(path).save(output),
    "report": lambda path, output: dropped(path).report(output),
    "plan": lambda path, output: dropped(path).at(n=2).plan().save(output),
    "header": lambda path, output: dropped(path).at(n=2).plan().save_header(output),
    "cost plot": lambda path, output: plotted(dropped(path).breakdown(), output),
    "memory plot": lambda path, output: plotted(dropped(path).memory(), output),
    "diff plot": lambda path, output: plotted(sw.diff(model(UNREAD), path), output),
    "optimization plot": lambda path, output: plotted(sw.optimize(path), output),
    "yobx": lambda path, output: compat.GraphBuilder(compat.GraphBuilder(path).to_onnx()).to_onnx().save(output),
    "proto": lambda path, output: sw.optimize(onnx.load(path, load_external_data=False)).save(output),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_python_calls(tmp_path, write):
    path = exported(tmp_path, location="weights/m.png")
    before = contents(tmp_path)
    with pytest.raises(sw.UsageError, match="own data file"):
        write(path, tmp_path / "weights/m.png")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_another_name_for_the_data_file(tmp_path, link):
    path = exported(tmp_path)
    link(tmp_path / "m.data", tmp_path / "alias")
    assert "own data file" in refusal("optimize", path, "-o", tmp_path / "alias")


def test_a_data_file_behind_a_link_that_leaves_the_folder(tmp_path):
    (tmp_path / "model").mkdir()
    path = exported(tmp_path / "model")
    path.with_suffix(".data").symlink_to(path.with_suffix(".data").rename(tmp_path / "stored"))
    assert "own data file" in refusal("optimize", path, "-o", tmp_path / "stored")


def test_a_change_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = dropped(exported(tmp_path).name).at(n=2).plan()
    monkeypatch.chdir(tmp_path.parent)
    for name in ("m.onnx", "m.data"):
        with pytest.raises(sw.UsageError, match="name another file"):
            plan.save(tmp_path / name)


def test_each_result_of_a_chain_stands_alone(tmp_path):
    first = with_external_data(tmp_path, BIG)
    assert run("annotate", first, "-o", tmp_path / "b.onnx").status == 0
    compat.GraphBuilder(compat.GraphBuilder(tmp_path / "b.onnx").to_onnx()).to_onnx().save(tmp_path / "c.onnx")
    for name in ("w.bin", "b.onnx.data"):
        (tmp_path / name).unlink()
    (result,) = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(None, {"x": np.ones(1, np.float32)})
    np.testing.assert_array_equal(result, BIG + 1)


def stored_in(place):
    proto, weight = model(BRANCHING), numpy_helper.from_array(BIG, "w")
    if place == "attribute":
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        (proto.graph if place == "graph" else proto.graph.node[0].attribute[0].g).initializer.append(weight)
    return proto


@pytest.mark.parametrize("read", [str, onnx_ir.load])
@pytest.mark.parametrize("place", ["graph", "branch", "attribute"])
@pytest.mark.parametrize("change", [lambda file: file.write_bytes(bytes(BIG.nbytes + 1)), os.unlink])
def test_weights_that_change_or_go_after_reading(tmp_path, read, place, change):
    path = tmp_path / "m.onnx"
    onnx.save(stored_in(place), path, save_as_external_data=True, location="m.data", convert_attribute=True)
    analysis = sw.analyze(read(path))
    change(tmp_path / "m.data")
    before = contents(tmp_path)
    with pytest.raises(sw.ModelError, match="since it was read"):
        analysis.save(tmp_path / "copy.onnx")
    assert contents(tmp_path) == before


def assert_whole(path):
    assert not sw.analyze(path).inner.source.missing_files()
    (weight,) = onnx.load_model_from_string(path.read_bytes()).graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(weight, str(path.parent)), BIG)


@pytest.mark.parametrize("renames", [False, True])
def test_a_signal_during_the_rename_leaves_a_whole_model(tmp_path, monkeypatch, renames):
    path, replace = with_external_data(tmp_path, BIG), Path.replace

    def interrupted(temporary, target):
        if renames or target != path:
            replace(temporary, target)
        if target == path:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    assert run("annotate", path, "-o", path).status == 130
    assert len(contents(tmp_path)) == 2 + renames
    assert_whole(path)


def test_a_private_model_gets_a_private_data_file(tmp_path):
    (path := with_external_data(tmp_path, BIG)).chmod(0o600)
    sw.analyze(path).save(path)
    assert path.with_suffix(".onnx.data").stat().st_mode == path.stat().st_mode


@pytest.mark.parametrize("name", ["a:1.onnx", "\\a.onnx", "\udce9.onnx"], ids=ascii)
def test_a_name_that_no_location_can_hold(tmp_path, name):
    sw.analyze(with_external_data(tmp_path, BIG)).save(tmp_path / name)
    assert_whole(tmp_path / name)


def test_a_plot_does_not_replace_the_header(tmp_path):
    both = ("--header", tmp_path / "a.svg", "--plot", tmp_path / "a.svg")
    assert "name another file" in refusal("memory", exported(tmp_path), "--at", "n=2", *both)

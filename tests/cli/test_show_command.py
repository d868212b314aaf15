import io
import re
from contextlib import redirect_stdout

import shapewise as sw
from shapewise.cli import main

from support.cli import DECODER, refusal, run, run_json, saved

LAYERS = ("--shapes", "--tags", "--reuse", "--release", "--attributes")
SMALL = "(float[N,4] x) => (float[] y) { a = Abs(x) y = Softmax<axis = 1>(a) }"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(*words):
    with redirect_stdout(Terminal()) as out:
        assert main(list(map(str, words))) == 0
    return out.getvalue()


def test_the_text_is_that_of_pretty_onnx():
    assert run("show", DECODER) == (0, sw.pretty_onnx(DECODER) + "\n", "")
    written = sw.analyze(DECODER).annotated(tags=True, reuse=True)
    expected = sw.pretty_onnx(written, True, "mask", True, True, True, True)
    assert run("show", DECODER, *LAYERS, "--highlight", "mask").out == expected + "\n"


def test_each_flag_adds_only_its_own_layer(tmp_path):
    path = saved(tmp_path, SMALL)
    assert run("show", path, "--release").lines[-2:] == ["1: Softmax(a) -> y release: a", "output: float[] y"]
    assert run("show", path, "--reuse").lines[-2] == "1: Softmax(a) -> y inplace: out0=in0(equal)"
    assert run("show", path, "--at", "N=3").lines[-2] == "1: Softmax(a) -> y: float[3,4]"


def test_colour_is_for_terminals(tmp_path, monkeypatch):
    words = "show", saved(tmp_path, '(float x) => (y) { "[red]\x1b[2J" = Abs(x) y = Neg("[red]\x1b[2J") }'), *LAYERS
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain, coloured = run(*words).out, on_terminal(*words)
    assert r"Neg([red]\x1b[2J)" in plain and "\x1b" not in plain
    assert coloured != plain == re.sub(r"\x1b\[[0-9;]+m", "", coloured)
    monkeypatch.setenv("NO_COLOR", "1")
    assert on_terminal(*words) == plain


def test_json(tmp_path):
    document = run_json("show", saved(tmp_path, SMALL), *LAYERS)
    assert document["opsets"] == {"": 21}
    assert document["inputs"] == [{"name": "x", "type": "float[N,4]", "dtype": "float", "shape": ["N", 4]}]
    node = document["nodes"][1]
    assert (node["op_type"], node["tag"], node["release"]) == ("Softmax", "weight", ["a"])
    assert (node["attributes"], node["types"][0]["shape"]) == ({"axis": "1"}, ["N", 4])
    assert node["reuse"] == [{"output": 0, "input": 0, "kind": "equal"}]


def test_a_malformed_model_is_listed_and_tagged(tmp_path):
    path = saved(tmp_path, "(float x) => (y) { y = Shape(nowhere) }")
    assert "0: [shape] Shape(nowhere) -> y" in run("show", path, "--tags").lines
    assert "undefined" in refusal("show", path, "--shapes")


def test_refusals():
    assert "mask" in refusal("show", DECODER, "--highlight", "masq")
    assert "512" in refusal("show", DECODER, "--at", "seq=999", "--json", status=1)

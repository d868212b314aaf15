"""`shapewise report`, without a browser."""

import numpy as np
import onnx
import pytest

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model


def test_the_page_forbids_the_network(tmp_path):
    result = run("report", DECODER, "-o", tmp_path / "r.html")
    assert (result.status, result.out) == (0, "") and "wrote" in result.err
    assert 'Content-Security-Policy" content="default-src &#39;none&#39;;' in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ([], {"batch": 1, "seq": 256, "past": 256}),
        (["--at", "seq=500"], {"batch": 1, "seq": 500, "past": 12}),
        (["--input", "input_ids=2x16", "--at", "past=0"], {"batch": 2, "seq": 16, "past": 0}),
        (["--at", "past=2*seq,seq=10"], {"batch": 1, "seq": 10}),
        (["--value", "input_ids=[[1, 2, 3]]"], {"past": 256}),
    ],
)
def test_the_page_starts_at_sizes_that_run(tmp_path, options, start):
    document = run_json("report", DECODER, "-o", tmp_path / "r.html", *options)
    assert (document["start"], document["output"]) == (start, str(tmp_path / "r.html"))


def test_sizes_that_cannot_run_write_nothing(tmp_path):
    assert "512" in refusal("report", DECODER, "-o", tmp_path / "r.html", "--at", "seq=600", status=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["model.onnx", "weights.bin"])
def test_the_model_is_never_overwritten(tmp_path, target):
    proto = model("(float[n, 64] x) => (y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    before = (tmp_path / target).read_bytes()
    assert "name another file" in refusal("report", tmp_path / "model.onnx", "-o", tmp_path / target)
    assert (tmp_path / target).read_bytes() == before


@pytest.mark.parametrize("output", ["-", "missing/r.html", ".", "r.pdf", "r.PNG"])
def test_a_bad_output_is_one_error(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    refusal("report", saved(tmp_path, "(float[n] x) => (y) { y = Relu(x) }"), "-o", output)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]

"""A verdict on a model with an unknown operator says what it leaves out, on the screen and in JSON."""

import onnx
import onnx.parser
import pytest

from support.cli import refusal, run, run_json, saved


def with_gap(folder, nodes="a = Relu(x) [odd] y = custom.Mystery(a)"):
    text = f'<ir_version: 10, opset_import: ["": 21, "custom": 1]> g (float[n,64] x) => (float[n,64] y) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), path := folder / "gap.onnx")
    return path


@pytest.mark.parametrize("words", ["fit --memory 1GiB", "fit --memory 1GiB --at n=4", "lint", "memory", "cost"])
def test_the_screen_and_the_json_list_the_gap(tmp_path, words):
    command, *options = words.split()
    path = with_gap(tmp_path)
    assert "there is no rule for custom.Mystery" in run(command, path, *options).out
    assert [(gap["node"], gap["op_type"]) for gap in run_json(command, path, *options)["gaps"]] == [("odd", "Mystery")]


def test_a_listing_has_gaps_if_it_was_analysed(tmp_path):
    path = with_gap(tmp_path)
    assert run_json("show", path)["gaps"] is None
    assert '"op_type": "Mystery", "reason"' in " ".join(run("show", path, "--shapes", "--json").out.split())


def test_fit_qualifies_its_verdict(tmp_path):
    words = "fit", with_gap(tmp_path), "--memory", "1GiB", "--at", "n=4"
    (assumption,) = run_json(*words)["assumptions"]
    screen = " ".join(run(*words).out.split())
    assert "It fits in 1.00 GiB apart from 1 node not understood" in screen
    assert "declare" in assumption and assumption in screen


def test_fit_refuses_where_a_gap_hides_a_size(tmp_path):
    path = with_gap(tmp_path, "a = custom.Mystery(x) y = Relu(a)")
    assert "needs the size of every tensor" in refusal("fit", path, "--memory", "1GiB", "--at", "n=4")


def test_fit_without_a_gap(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y) <float[2] w = {1, 2}> { y = Mul(w, x) }")
    answer = run_json("fit", path, "--memory", "1GiB")
    assert (answer["largest"], answer["gaps"], answer["smaller_misfit"], len(answer["limited_by"])) == (2, [], None, 1)

import json

import onnx
import pytest

import shapewise as sw
from shapewise.opkit import registry

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model

PLUGIN = """
import shapewise as sw

@sw.operator("Double", domain="local", flops=1)
def double(op, x):
    return x.with_shape([2 * size for size in x.shape])
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_operators", dict(registry.registered()))


def test_the_example_passes_at_several_sizes():
    result = run_json("check", DECODER, "--at", "past=0")
    assert result["passed"]
    assert len({tuple(each["sizes"].items()) for each in result["runs"]}) == 3
    assert {(each["agreed"], each["sizes"]["past"]) for each in result["runs"]} == {
        (len(sw.analyze(DECODER).annotated().graph.value_info) + 5, 0)
    }


def test_sizes_meet_the_requirements_and_unknowns_are_compared(tmp_path):
    text = "(float[N] x) => (y) <int64[2] s = {-1, 7}> { r = Reshape(x, s) i = NonZero(r) y = Concat<axis = 1>(i, i) }"
    runs = run_json("check", saved(tmp_path, text))["runs"]
    assert all(each["sizes"]["N"] % 7 == 0 and each["agreed"] == 3 for each in runs)


def test_a_wrong_rule_is_found(tmp_path):
    sw.operator("Relu", since=14)(lambda op, x: x.with_shape([sw.Dim("min(N,2)")]))
    path = saved(tmp_path, "(float[N] x) => (y) { y = Relu(x) }")
    result = run("check", path, "--at", "N=3", "--json")
    assert result.status == 1
    assert json.loads(result.out)["runs"][0]["differences"][0]["actual"] == "float[3]"
    assert "Failed" in run("check", path).out


def test_a_missing_requirement_is_found(tmp_path):
    sw.operator("MatMul", since=13)(lambda op, a, b: a.blank())
    result = run("check", saved(tmp_path, "(float[N,M] x) => (y) { y = MatMul(x, x) }"), "--at", "N=2,M=3")
    assert (result.status, "onnxruntime refuses" in result.out) == (1, True)


def test_missing_weights_are_made_up(tmp_path):
    onnx.save(onnx.load(DECODER), path := tmp_path / "bare.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    result = run("check", path)
    assert (result.status, "made-up weights" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[N] x) => (y) { y = local.Mystery(x) }", "onnxruntime cannot load"),
        ("(float[] x) => (y) { y = Relu(x) }", "--input"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, text, message):
    assert message in refusal("check", saved(tmp_path, text))


def test_a_plugin_adds_a_rule(tmp_path):
    (plugin := tmp_path / "rules.py").write_text(PLUGIN)
    result = run_json(saved(tmp_path, "(float[N] x) => (y) { y = local.Double(x) }"), "--plugin", plugin)
    assert (result["flops"], result["gaps"]) == ("2*N", [])
    assert "absent.py" in refusal(DECODER, "--plugin", tmp_path / "absent.py")


def test_a_rule_may_state_a_requirement():
    @sw.operator("Pairs", domain="local", flops=1)
    def pairs(op, x):
        op.require_at_least(x.shape[0], 2)
        return x.with_shape([x.shape[0] - 1])

    analysis = sw.analyze(model("(float[N] x) => (y) { y = local.Pairs(x) }"))
    assert [str(each) for each in analysis.requirements] == ["N >= 2"]


def test_a_rule_that_states_no_cost_leaves_it_unknown():
    sw.operator("Same", domain="local")(lambda op, x: x.blank())
    analysis = sw.analyze(model("(float[2] x) => (y) { y = local.Same(x) }"))
    assert (analysis.shape("y"), type(analysis.flops)) == ((2,), sw.Dim)


@pytest.mark.parametrize("result", [(2, 3), sw.Tensor(1, ["N"])])
def test_a_rule_that_returns_no_tensor_is_refused(result):
    sw.operator("Odd", domain="local")(lambda op, x: result)
    with pytest.raises(sw.ShapewiseError, match="the rule for Odd"):
        sw.analyze(model("(float[2] x) => (y) { y = local.Odd(x) }"))


def test_an_optional_input_is_given_a_value(tmp_path):
    path = saved(tmp_path, "(optional(float[n]) x) => (float[n] y) { y = OptionalGetElement(x) }")
    assert [each["agreed"] for each in run_json("check", path)["runs"]] == [1, 1, 1]

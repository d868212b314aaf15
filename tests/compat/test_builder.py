import onnx
import pytest

import shapewise as sw
from shapewise.compat import GraphBuilder, OptimizationOptions, pattern_names

from support.attention import Spec
from support.files import WEIGHT, with_external_data
from support.models import model
from support.shared import ROOT

TEXT = "(float[N] x) => (float[N] y) { a = Identity(x) b = Cast<to = 1>(a) y = Relu(b) }"


@pytest.mark.parametrize(
    ("patterns", "optimize", "left"),
    [
        ("default", True, ["Relu"]),
        ("default-Cast", True, ["Cast", "Relu"]),
        (["CastPattern"], True, ["Identity", "Relu"]),
        (None, True, ["Cast", "Relu"]),
        ("default", False, ["Identity", "Cast", "Relu"]),
    ],
)
def test_patterns_select_the_rules(patterns, optimize, left):
    builder = GraphBuilder(proto := model(TEXT), optimization_options=OptimizationOptions(patterns=patterns))
    result = builder.to_onnx(optimize=optimize).proto
    assert [node.op_type for node in result.graph.node] == left
    assert result is not proto


def test_verbose_says_what_applied(capsys):
    GraphBuilder(model(TEXT), optimization_options=OptimizationOptions("Identity", verbose=1)).to_onnx()
    assert capsys.readouterr().err == "Identity: 1\n"


def test_an_artifact_is_saved_as_it_is_now_with_its_weights(tmp_path):
    artifact = GraphBuilder(with_external_data(tmp_path / "source")).to_onnx()
    artifact.proto.doc_string = "edited"
    artifact.save(tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx")
    assert (saved.doc_string, saved.graph.initializer[0].raw_data) == ("edited", WEIGHT.tobytes())


def optimised_by(patterns, proto):
    result = GraphBuilder(proto, optimization_options=OptimizationOptions(patterns=patterns)).to_onnx()
    return [node.op_type for node in result.graph.node]


def test_yobxs_names_select_our_rules():
    proto = model("(float[n,2] x) => (y) { a = Transpose(x) b = Transpose(a) y = Relu(b) }")
    assert optimised_by(["TransposeTransposePattern", "WhereAdd"], proto) == ["Relu"]
    assert optimised_by("WhereAdd", proto) == ["Transpose", "Transpose", "Relu"]
    assert "MultiHeadAttention" in optimised_by("default+onnxruntime", Spec().model())


def test_every_name_leads_to_a_rule_and_is_in_the_manual():
    page, ours = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8"), {rule.name for rule in sw.list_rules()}
    for table in (pattern_names.DEFAULT, pattern_names.FOR_RUNTIME, pattern_names.LEFT_OUT):
        for meaning, patterns in table.items():
            shown = meaning if table is pattern_names.LEFT_OUT else ", ".join(meaning.split())
            assert table is pattern_names.LEFT_OUT or set(meaning.split()) <= ours
            assert f"| {', '.join(patterns.split())} | {shown} |" in page and ours.isdisjoint(patterns.split())

import onnx
import pytest

from shapewise.compat import GraphBuilder, OptimizationOptions

from support.files import WEIGHT, with_external_data
from support.models import model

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

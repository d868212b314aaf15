import numpy as np
import pytest

import shapewise as sw
from shapewise.rewrite.engine import registry
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import DroppedChecks, Rejected

from support.models import model
from support.rewrites import operators, outputs_of

RELU = "(float[n,4] x) => (float[n,4] y) { r = Relu(x) y = Neg(r) }"
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def editing(text):
    """At the last node."""
    editor = Editor(general := sw.analyze(model(text)).inner)
    editor.go_to(general.program.graph.nodes[-1])
    return editor


def test_a_replacement_takes_the_name_and_the_old_model_stays():
    general = sw.analyze(model(RELU)).inner
    stored, editor = general.source.proto.SerializeToString(), Editor(general)
    editor.go_to(general.program.graph.nodes[-1])
    editor.replace("y", editor.add("Min", editor.add("Neg", "x"), np.float32(0)))
    result = editor.finish().source.proto
    assert [node.op_type for node in result.graph.node] == ["Neg", "Min"] and result.graph.output[0].name == "y"
    np.testing.assert_array_equal(outputs_of(result)({"x": X})[0], -np.maximum(X, 0))
    assert general.source.proto.SerializeToString() == stored


def first_two_columns():
    editor = editing(RELU)
    editor.replace("y", editor.add("Slice", "r", [0], [2], [1]))
    return editor


def test_a_shape_may_change_only_as_stated():
    with pytest.raises(sw.VerificationError, match="axis 1 of output 'y' should be 4, and is 2"):
        first_two_columns().finish()
    (editor := first_two_columns()).resize("y", 1, 3)
    with pytest.raises(sw.VerificationError, match="should be 3, and is 2"):
        editor.finish()
    (editor := first_two_columns()).resize("y", -1, 2)
    result = editor.finish().source.proto
    assert result.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 2
    assert outputs_of(result)({"x": X})[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "error", "message"),
    [
        ("Cast", ["r"], {"to": 10}, sw.VerificationError, r"was float\[n,4\], and is float16"),
        ("Unsqueeze", ["r", [0]], {}, sw.VerificationError, r"and is float\[1,n,4\]"),
        ("Reshape", ["r", [3, 4]], {}, Rejected, "would need"),
        ("my.Unknown", ["r"], {}, Rejected, "unproved"),
        ("Relu", ["r"], {"alpha": 1.0}, Rejected, "would fail onnx's checker"),
    ],
)
def test_a_wrong_or_unproved_result_is_not_given(op_type, inputs, attributes, error, message):
    editor = editing(RELU)
    editor.replace("y", editor.add(op_type, *inputs, **attributes))
    with pytest.raises(error, match=message):
        editor.finish()


def test_a_shape_check_may_not_be_dropped():
    editor = editing("(float[2,n] x, float[m,3] w) => (y) { y = MatMul(x, w) }")
    editor.replace("y", editor.store(np.zeros((2, 3), np.float32)))
    with pytest.raises(DroppedChecks) as refusal:
        editor.finish()
    assert [node.op_type for node in refusal.value.nodes] == ["MatMul"]


def test_a_freed_size_is_checked_at_its_old_value():
    def freed(columns):
        editor = editing("(float[2,4] x) => (y) <int64[2] s = {4, 2}> { y = Reshape(x, s) }")
        editor.resize("x", 0, "n")
        editor.rewire(editor.value("y").producer(), {1: [columns, -1]})
        return editor.finish()

    assert str(freed(4).shape("y")) == "(4, n)"
    with pytest.raises(sw.VerificationError, match="should be 4, and is 2"):
        freed(2)


def test_a_refused_rule_leaves_no_rewiring_behind(monkeypatch):
    registry.all_rules()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))

    @sw.rewrite_rule("Rewiring", "Neg")
    def rewiring(edit, node):
        edit.rewire(node, {0: edit.graph.inputs[0]})

    result = sw.optimize(model(RELU), [rewiring])
    assert operators(result) == ["Relu", "Neg"] and result.model.graph.node[1].input == ["r"]


@pytest.mark.parametrize(
    ("type_name", "dtype"), [("float", np.float32), ("double", np.float64), ("float16", np.float16)]
)
def test_a_node_goes_after_a_tensor_and_its_numbers_take_that_type(type_name, dtype):
    editor = editing(f"({type_name}[n,4] x) => ({type_name}[n,4] y) {{ r = Abs(x) y = Neg(r) }}")
    editor.replace("r", editor.add("Clip", "r", 1.0, 2.5))
    (y,) = outputs_of(editor.finish().source.proto)({"x": X.astype(dtype)})
    np.testing.assert_array_equal(y, -np.clip(abs(X), 1, 2.5).astype(dtype), strict=True)

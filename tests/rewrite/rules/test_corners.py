"""Models at the edge of what a rule may assume."""

import numpy as np
import onnx
import pytest
from onnx import external_data_helper

import shapewise as sw

from support.models import model
from support.rewrites import operators, outputs_of, rewritten

EXTREMES = {"x": np.array([np.inf, -np.inf, np.nan, 1], np.float32)}


def branching(then, result):
    return (
        f"If<then_branch = t () => (float[N] {result}) {{ {then} }},"
        " else_branch = e () => (float[N] v) { v = Abs(x) }>(c)"
    )


@pytest.mark.parametrize(
    "body",
    [
        f"a = Relu(x) z = {branching('y = Neg(a)', 'y')} y = Where(yes, a, z)",
        f"z = {branching('k = Neg(x) u = Exp(k)', 'u')} s = Shape(z) r = Shape(s) k = Cast<to = 1>(r) y = Add(z, k)",
    ],
)
@pytest.mark.parametrize("flag", [True, False])
def test_a_name_that_moves_forward_does_not_clash_with_a_branchs_own(body, flag):
    proto = model(f"(float[N] x, bool c) => (float[N] y, float[N] z) <bool yes = {{1}}> {{ {body} }}")
    assert len(operators(rewritten(proto, values={"c": np.array(flag)}))) == 2


@pytest.mark.parametrize(
    "head", ["(float[N] x, bool c) => (float[N] y)", "(float[N] x) => (float[N] y) <bool c = {1}>"]
)
def test_a_branch_may_give_an_outer_value(head):
    result = sw.optimize(model(f"{head} {{ a = Neg(x) b = Identity(a) y = {branching('', 'b')} }}")).model
    onnx.checker.check_model(result)
    inputs = {"x": np.array([1, -2], np.float32), "c": np.array(True)}
    (y,) = outputs_of(result)({each.name: inputs[each.name] for each in result.graph.input})
    assert y.tolist() == [-1, 2]


@pytest.mark.parametrize(("opset", "second"), [(13, "SequenceConstruct"), (16, "Identity")])
def test_a_sequence_is_copied_only_where_identity_takes_one(opset, second):
    text = "(float[N] x) => (seq(float[N]) y, seq(float[N]) z) { y = SequenceConstruct(x) z = SequenceConstruct(x) }"
    assert operators(rewritten(model(text, opset))) == ["SequenceConstruct", second]


@pytest.mark.parametrize(
    "text",
    [
        "(float[4] x) => (y) <float l = {-1}, float h = {inf}> { a = Relu(x) y = Clip(a, l, h) }",
        "(float[4] x) => (y) <float h = {inf}> { a = Relu(x) y = Clip(a, h, h) }",
        "(float[4] x) => (y) <float h = {1}> { a = Clip(x, , h) y = Relu(a) }",
        "(float[4] x) => (y) <float[2] k = {inf, -inf}, float l = {0}> { y = Clip(k, l) }",
    ],
)
def test_clip_treats_infinity_as_before(text):
    rewritten(text, values=EXTREMES)


@pytest.mark.parametrize(
    "text",
    [
        """(float[1,1] x, float[1,1] m) => (y) <int64[1] s = {1}>
        { a = Squeeze(x) b = Squeeze(m) c = Clip(a, b) y = Reshape(c, s) }""",
        """(float x) => (y) <int64[2] s = {1, 1}, float[1,2] w = {1, 2}, int64[1] u = {2}>
        { a = Reshape(x, s) g = Gemm(a, w) y = Reshape(g, u) }""",
        """(float[3] x) => (y) <float[1] o = {2}, float[3] k = {1, 2, 3}>
        { a = BatchNormalization(x, o, o, o, o) y = Mul(a, k) }""",
    ],
)
def test_low_ranks(text):
    rewritten(text)


def test_a_logarithm_is_folded_unless_its_last_digit_decides_a_step():
    text = """(float[1] x) => (y) <float[4] p = {7, 49, 343, 2401}, float b = {7}>
    { l = Log(p) k = Log(b) q = Div(l, k) y = %s(q) }"""
    assert "Log" in operators(rewritten(text % "Floor"))
    assert "Log" not in operators(rewritten(text % "Neg"))


def test_an_integer_zero_that_divides_nothing_stays_expanded():
    text = "(int32[N] x, int32 d) => (y) %s { s = Shape(x) e = Expand(%s, s) y = Div(x, e) }"
    rewritten(text % ("", "d"), values={"d": np.array(0, np.int32)}, sizes=[{"N": 0}])
    assert operators(rewritten(text % ("<int32 k = {2}>", "k"))) == ["Div"]


def test_steady_progress_is_not_taken_for_a_loop():
    splits = " ".join(f"a{i}, b{i} = Split(x{i})" for i in range(110))
    inputs, parts = (", ".join(each.format(i) for i in range(110)) for each in ("float[2] x{0}", "a{0}, b{0}"))
    text = f"({inputs}) => (y) {{ {splits} y = Concat<axis = 0>({parts}) }}"
    assert operators(rewritten(text, "SplitConcat", opset=13)) == ["Concat"]


def test_a_folded_constant_has_its_values():
    text = "(float[N] x) => (y) <float zero = {0}> { one = Cos(zero) y = Mul(x, one) }"
    assert operators(rewritten(text, "ConstantFolding,Neutral")) == ["Identity"]


def test_ir_version_3_stays_so_that_its_weights_stay_constant():
    proto = model(
        """(float[N,2] x, float[2] w) => (float[N,2] y) <float[2] w = {1, 2}>
        { k = Constant<value = float {3}>() m = Neg(k) a = Mul(x, m) y = Add(a, w) }""",
        opset=8,
    )
    proto.ir_version = 3
    result = sw.optimize(proto, verify=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.ir_version, operators(result)) == (3, ["Mul", "Add"])
    assert [value.name for value in result.model.graph.input] == ["x", "w", result.model.graph.node[0].input[1]]


@pytest.mark.parametrize("shape", ["s = Shape(x)", "s = Constant<value_ints = [1]>()"])
def test_a_filler_in_a_data_file_is_not_looked_for_in_the_working_directory(shape, tmp_path, monkeypatch):
    proto = model(f"(float[N] x) => (float[N] y) {{ {shape} f = ConstantOfShape(s) y = Add(x, f) }}")
    tensor = onnx.numpy_helper.from_array(np.array([3], np.float32))
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "data").write_bytes(tensor.raw_data)
    (tmp_path / "data").write_bytes(np.float32(5).tobytes())
    external_data_helper.set_external_data(tensor, "data")
    tensor.ClearField("raw_data")
    proto.graph.node[1].attribute.append(onnx.helper.make_attribute("value", tensor))
    (tmp_path / "real" / "in.onnx").write_bytes(proto.SerializeToString())
    monkeypatch.chdir(tmp_path)
    sw.optimize(tmp_path / "real" / "in.onnx").save(tmp_path / "real" / "out.onnx")
    (y,) = outputs_of(onnx.load(tmp_path / "real" / "out.onnx"))({"x": np.ones(1, np.float32)})
    assert y.tolist() == [4]


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_converted_softmax_takes_empty_inputs(op_type):
    proto = model(f"(float[a,b,c] x) => (float[a,b,c] y) {{ y = {op_type}<axis = 1>(x) }}", 11)
    (y,) = outputs_of(sw.optimize(proto, opset=14).model)({"x": np.zeros((2, 3, 0), np.float32)})
    assert y.shape == (2, 3, 0)

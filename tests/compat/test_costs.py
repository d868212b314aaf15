import numpy as np
import pytest
from onnx import TensorProto, defs, helper

import shapewise as sw
from shapewise import compat

from support.models import model


def costs(text):
    entries = compat.BasicShapeBuilder().run_model(model(text), inference=compat.InferenceMode.COST)
    return [flops for _, flops, _ in entries]


@pytest.mark.parametrize(
    ("node", "flops"),
    [
        ("y = Identity(x)", 0),
        ("y = Relu(x)", "6*N"),
        ("y = Sigmoid(x)", "18*N"),
        ("y = Cast<to = 7>(x)", "6*N"),
        ("y = Transpose(x)", "6*N"),
        ("y = Concat<axis = 0>(x, x)", "12*N"),
        ("y, z = Split<axis = 1, num_outputs = 2>(x)", "6*N"),
        ("y = Flatten(x)", 2),
        ("y = ReduceSum(x)", "6*N"),
        ("y = local.Mystery(x)", None),
    ],
)
def test_the_table_charges_for_moving_data(node, flops):
    assert costs(f"(float[N,2,3] x) => (y) {{ {node} }}") == [flops]


def test_conv_transpose_counts_by_its_output():
    text = "(float[N,4,5] x, float[4,3,2] w) => (y) { y = ConvTranspose<strides = [2], group = 2>(x, w) }"
    assert costs(text) == [f"{2 * 6 * (4 // 2) * 2 * 10}*N"]


def test_the_builder_answers_about_tensors():
    builder = compat.BasicShapeBuilder()
    with pytest.raises(sw.UsageError, match="run_model"):
        builder.get_type("x")
    assert builder.run_model(model("(float[N,2] x) => (y) { y = Concat<axis = 0>(x, x) z = local.F(y) }")) is None
    assert builder.get_shape("y") == ("2*N", 2)
    assert builder.get_type("y") == TensorProto.FLOAT
    assert [builder.has_shape(name) for name in ("y", "z", "absent")] == [True, False, False]


def test_true_inputs_may_be_empty():
    builder = compat.BasicShapeBuilder()
    cost = builder.run_model(model("(float[P] p, float[Q] q) => (y) { y = Add(p, q) }"), compat.InferenceMode.COST)
    assert cost == [("Add", "max(P,Q)", (("P",), ("Q",)))]
    feeds = {"p": np.zeros(0, np.float32), "q": np.zeros(1, np.float32)}
    assert builder.evaluate_cost_with_true_inputs(feeds, cost)[0][1] == 0
    assert builder.evaluate_cost_with_true_inputs(feeds, [("Mine", "3*Q+1", ())])[0][1] == 4


@pytest.mark.parametrize(
    ("op_type", "shapes", "literals", "flops"),
    [
        ("MatMul", {"a": ("B", 1, "M", "K"), "b": (3, "K", "2*N")}, {}, "12*B*K*M*N"),
        ("Gemm", {"a": (2, 3), "b": (3, 4)}, {}, 2 * 2 * 3 * 4 + 2 * 4),
        ("MatMul", {"a": (2, 3)}, {}, None),
        ("MatMul", {"a": (2, 3), "b": (4, 5)}, {}, None),
        ("Add", {"y": (2, "n")}, {}, "2*n"),
        ("Reshape", {"a": (4, 6)}, {"b": (2, 2, -1)}, 3),
        ("Expand", {"a": (1, 6), "b": (2,)}, {}, None),
        ("Expand", {"a": (1, 6), "b": (2,), "y": (5, 6)}, {}, 30),
        ("Mystery", {"a": (1,), "b": (1,)}, {}, None),
    ],
)
def test_one_node(op_type, shapes, literals, flops):
    node = helper.make_node(op_type, ["a", "b"], ["y"])
    assert compat.estimate_node_flops(node, shapes.get, literals.get) == flops


def test_the_formulas_follow_the_table():
    formulas = compat.list_op_cost_formulas()
    assert list(formulas) == sorted(formulas)
    assert formulas["MatMul"] == "2*DIM1*DIM2*DIM3*DIM4"
    assert formulas["Softmax"] == "3*DIM1*DIM2"
    assert formulas["LayerNormalization"] == "6*DIM1*DIM2*DIM3"
    assert sw.Dim(formulas["LSTM"]) == sw.Dim("2*DIM1*DIM2*(DIM3+DIM4)*4*DIM4")
    assert formulas["Identity"] == "0"
    assert all(map(defs.has, formulas))


def test_the_formulas_are_short_and_right():
    formulas = compat.list_op_cost_formulas()
    assert max(map(len, formulas.values())) <= 100
    assert [name for name, formula in formulas.items() if formula == "0"] == ["Identity"]
    sizes = {f"DIM{at}": size for at, size in enumerate((2, 1000, 5, 7, 11, 3, 13), 1)}
    expected = {
        **dict.fromkeys(("Max", "Min", "Sum"), 2 * 1000),
        "Mean": 2 * 2 * 1000,
        "DFT": 2 * 5 * 1000 * 10,
        "STFT": 2 * 1000 * 5 * 7 * 3,
        "Conv": 2 * (2 * 11 * 5 * 7) * (1000 * 3 * 13),
        "MaxPool": 2 * 1000 * 5 * 7 * 9,
        "Gather": 5 * 1000,
    }
    values = {name: compat.evaluate_expression(formula, sizes) for name, formula in formulas.items()}
    assert {name: values[name] for name in expected} == expected

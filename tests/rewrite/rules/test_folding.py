import numpy as np
import pytest
from onnx import numpy_helper

import shapewise as sw

from support.models import model
from support.rewrites import operators, rewritten

SMALL = """<float[2,3] w = {1, -2.5, 3, 4.5, 5, -6}, int64[3] k = {-7, 7, 5}, int64[3] d = {2, -2, 3}, int64[1] one = {1},
    int64[1] end = {9}, int64[2] tall = {3, 2}, int64[4] pads = {0, 1, 1, 0}, float nought = {0}, float tenth = {0.1},
    float two = {2}, float huge = {1e30}, int8[2] q = {1, 2}>"""


def small(nodes):
    return f"(float[N] x) => (y) {SMALL} {{ {nodes} f = Cast<to = 1>(c) s = ReduceSum(x) y = Mul(s, f) }}"


def large(nodes, outputs="y", opset=21):
    """A model with a 64x64 weight `w`."""
    sizes = "int64[2] big = {300, 300}, int64[1] zero = {0}, int64[1] half = {32}, int64[1] end = {64}"
    proto = model(f"(float[N,64] x) => ({outputs}) <{sizes}> {{ {nodes} }}", opset)
    proto.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).random((64, 64), "f"), "w"))
    return sw.analyze(proto).annotated()


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Transpose(w)",
        "c = Reshape(w, tall)",
        "c = Div(k, d)",
        "c = Mod(k, d)",
        "c = Mod<fmod = 1>(k, d)",
        "c = Cast<to = 6>(w)",
        "c = Round(w)",
        "c = Erf(w)",
        "c = Pow(w, two)",
        "c = Pad(w, pads)",
        "c = Slice(w, one, end, one)",
        "c = Gather<axis = 1>(w, one)",
        "c = NonZero(w)",
        "c = ReduceMean(w, one)",
        "a, b = Split<num_outputs = 2>(w) c = Concat<axis = 1>(b, a)",
    ],
)
def test_constants_fold_to_what_onnxruntime_computes(nodes):
    assert set(operators(rewritten(small(nodes), "ConstantFolding"))) <= {"Cast", "ReduceSum", "Mul"}


@pytest.mark.parametrize("opset", [7, 9, 11, 12])
def test_older_forms_of_an_operator_fold(opset):
    nodes = "a = ReduceSum<axes = [0], keepdims = 0>(w) b = Unsqueeze<axes = [0]>(a) y = Mul(x, b)"
    assert operators(rewritten(large(nodes, opset=opset), "ConstantFolding")) == ["Mul"]


@pytest.mark.parametrize(
    ("nodes", "kept"),
    [
        ("c = RandomUniformLike(w)", ["RandomUniformLike"]),
        ("c = DequantizeLinear(q, tenth)", ["DequantizeLinear"]),
        ("a = QuantizeLinear(w, tenth) c = DequantizeLinear(a, tenth)", ["QuantizeLinear", "DequantizeLinear"]),
        ("c = Cast<to = 6>(huge)", ["Cast"]),
        ("c = Range(nought, two, tenth)", ["Range"]),
        ("c = Sqrt(w)", ["Sqrt"]),
    ],
)
def test_what_is_random_quantised_or_up_to_the_runtime_stays(nodes, kept):
    assert operators(sw.optimize(model(small(nodes)), "ConstantFolding")) == [*kept, "Cast", "ReduceSum", "Mul"]


def test_a_default_is_no_constant():
    text = "(float[N] x, float[1] w = {2}) => (y) { c = Neg(w) y = Mul(x, c) }"
    assert rewritten(text, "ConstantFolding").applied == {}


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("t = Transpose(w) y = MatMul(x, t)", ["MatMul"]),
        ("t = Transpose(w) a = MatMul(x, w) y = MatMul(a, t)", ["Transpose", "MatMul", "MatMul"]),
        ("c = ConstantOfShape(big) s = ReduceSum(x) y = Add(s, c)", ["ConstantOfShape", "ReduceSum", "Add"]),
        ("c = ConstantOfShape(big) e = Exp(c) s = ReduceMax(e) y = Add(x, s)", ["Add"]),
        (
            "a = Slice(w, zero, half, one) b = Slice(w, half, end, one) p = MatMul(x, a) q = MatMul(x, b) y = Sub(p, q)",
            ["MatMul", "MatMul", "Sub"],
        ),
    ],
)
def test_the_file_does_not_grow(nodes, left):
    proto = large(f"one = Constant<value_ints = [1]>() {nodes}")
    result = rewritten(proto, "ConstantFolding,DeadCode")
    assert operators(result) == left
    assert result.model.ByteSize() < proto.ByteSize() + 200

import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

TRAINING = "ai.onnx.preview.training"


@pytest.mark.parametrize(
    "inputs, nodes, opset",
    [
        ("float[N,L] x", "y, mask = Dropout(x)", 7),
        ("float[N,L] x", "y, mask = Dropout(x)", 10),
        ("float[N,L] x, float r, bool t", "y, mask = Dropout(x, r, t)", 13),
        ("float[N,C,L] x, int64[N,L] t", "y = NegativeLogLikelihoodLoss(x, t)", 13),
        ("float[N,C] x, int64[N] t, float[C] w", 'y = NegativeLogLikelihoodLoss<reduction="none">(x, t, w)', 13),
        ("float[N,C,L] x, int64[N,L] t", 'y, p = SoftmaxCrossEntropyLoss<reduction="none">(x, t)', 13),
    ],
)
def test_shapes(inputs, nodes, opset):
    agrees(f"({inputs}) => (y) {{ {nodes} }}", opset=opset)


@pytest.mark.parametrize("training, flops", [(0, 0), (1, 12)])
def test_dropout_works_only_in_training(training, flops):
    text = f"(float[2,3] x) => (y) <bool t = {{{training}}}> {{ y = Dropout(x, , t) }}"
    assert sw.analyze(model(text)).flops == flops


def test_cross_entropy_costs_a_softmax_and_a_mean():
    text = "(float[4,10] x, int64[4] t) => (y) { y = SoftmaxCrossEntropyLoss(x, t) }"
    assert sw.analyze(model(text)).flops == 3 * 40 + 2 * 4


def test_a_gradient_has_its_variables_shape_and_an_unknown_cost():
    text = f"""(float[2] a, float[3,2] b) => (da) {{
        c = Mul(a, b) da, db = {TRAINING}.Gradient<xs=["a","b"], y="c">(a, b) }}"""
    analysis = sw.analyze(model(text, **{TRAINING: 1}))
    assert (analysis.shape("da"), analysis.shape("db")) == ((2,), (3, 2))
    assert isinstance(analysis.flops, sw.Dim)


def test_an_optimiser_updates_each_weight_and_state():
    text = f"""(float r, int64 t, float[N] a, float[2,3] b) => (a1) {{
        a1, b1, a2, b2, a3, b3 = {TRAINING}.Adam(r, t, a, b, a, b, a, b, a, b) }}"""
    analysis = sw.analyze(model(text, **{TRAINING: 1})).at(N=4)
    assert [analysis.shape(name) for name in ("a1", "b1", "a3", "b3")] == [(4,), (2, 3)] * 2
    assert analysis.flops == 15 * (4 + 6)

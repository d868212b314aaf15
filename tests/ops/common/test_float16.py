"""A size that is computed in float16 is known only where no runtime's rounding can change it."""

import numpy as np
import onnxruntime
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, session

LEVELS = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
AS_SIZE = "c = Cast<to=7>(r) y = ConstantOfShape(c)"


def computing(number, steps):
    return model(
        f"(float[n] x) => (float[?] y) <float given = {{{number}}}, float[1] one = {{1}}> "
        f"{{ s = Shape(x) h = Cast<to=10>(s) k = Cast<to=10>(given) {steps} }}"
    )


def runners(proto):
    yield session(proto)  # in which every tensor is an output, and so more of them are rounded
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        yield onnxruntime.InferenceSession(proto.SerializeToString(), options)


@pytest.mark.parametrize("number", [0.3333, 0.7, 3, 0.5])
@pytest.mark.parametrize(
    "steps",
    [
        f"q = Div(h, k) r = Ceil(q) {AS_SIZE}",
        f"r = Mul(h, k) {AS_SIZE}",
        f"q = Mul(h, k) f = Cast<to=1>(q) g = Div(f, given) r = Floor(g) {AS_SIZE}",
        f"q = Div(h, k) p = Mul(q, k) r = Less(p, h) {AS_SIZE}",
        f"r = Sum(h, k, k, k) {AS_SIZE}",
        "f = Cast<to=1>(k) g = Add(f, one) y = Resize(x, , g)",
    ],
)
def test_a_known_size_is_the_one_that_every_run_gives(number, steps):
    proto = computing(number, steps)
    analysis, sessions = sw.analyze(proto), list(runners(proto))
    (formula,) = analysis.shape("y")
    for n in (*range(1, 31), 683, 1023, 2049, 4099):
        real = {each.run(["y"], {"x": np.zeros(n, np.float32)})[0].size for each in sessions}
        (size,) = analysis.at(n=n).shape("y")
        assert not isinstance(size, int) or real == {size}, n
        if not analysis.unknowns and n <= 1024:
            assert real == {formula.at(n=n) if isinstance(formula, sw.Dim) else formula}, n


def test_exact_arithmetic_keeps_its_formula():
    analysis = agrees(computing(0.5, f"q = Mul(h, k) r = Floor(q) {AS_SIZE}"))
    assert analysis.shape("y") == (sw.Dim("n//2"),)


def test_rounding_that_cannot_matter_leaves_the_size_known():
    analysis = sw.analyze(computing(3, f"q = Div(h, k) r = Ceil(q) {AS_SIZE}"))
    assert [analysis.at(n=n).shape("y") for n in (3, 4, 100)] == [(1,), (2,), (34,)]

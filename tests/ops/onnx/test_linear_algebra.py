import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees


@pytest.mark.parametrize(
    ("text", "macs", "other"),
    [
        ("(float[A,B,C] x) => (y) { y = Det(x) }", 0, 2 * 18),
        ("(float[A,B,B] x, float[C] z) => (y) { y = com.microsoft.Inverse(x) }", 0, 2 * 54),
        ('(float[A,B] x, float[5,C] z) => (y) { y = com.microsoft.CDist<metric="euclidean">(x, z) }', 30, 42 + 30),
    ],
)
def test_shape_and_cost(text, macs, other):
    analysis = agrees(text).at(A=2, B=3, C=3)
    assert (analysis.macs, analysis.flops) == (macs, 2 * macs + other)


@pytest.mark.parametrize(("weights", "transposed"), [("[8,3,5]", 0), ("[8,5,3]", 1)])
def test_grouped_matmul(weights, transposed):
    inputs = f"float[M,K] x, float{weights} w, int64[M,2] i, float[8,5] b"
    analysis = sw.analyze(model(f"({inputs}) => (y) {{ y = GroupedMatMul<transB={transposed}>(x, w, i, b) }}", 29))
    assert list(map(str, analysis.requirements)) == ["K == 3"]
    one = analysis.at(M=1, K=3)
    assert (one.shape("y"), one.macs, one.flops) == ((1, 2, 5), 30, 70)
    assert one.traffic == 4 * (3 + 2 * 15 + 2 * 5 + 10) + 2 * 8

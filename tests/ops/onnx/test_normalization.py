import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

BATCH = "float[N,C,3] x, float[D] s"


@pytest.mark.parametrize(
    "inputs, nodes, opset",
    [
        ("float[N,L] x", "y = Softmax(x) z = LogSoftmax<axis=0>(x) h = Hardmax(x)", 11),
        ("float[L] x", "y = Softmax(x)", 13),
        ("float[N,L] x", "y = LpNormalization(x)", 21),
        ("float[N,C,2,2] x", "y = MeanVarianceNormalization(x) z = LRN<size=3>(x)", 13),
        (BATCH, "y = BatchNormalization(x, s, s, s, s)", 15),
        (BATCH, "y, m, v = BatchNormalization<training_mode=1>(x, s, s, s, s)", 15),
        (BATCH, "y, m, v, a, b = BatchNormalization(x, s, s, s, s)", 9),
        ("float[N,C,3] x, float[D,3] s", "y = BatchNormalization<spatial=0>(x, s, s, s, s)", 7),
        (BATCH, "y = InstanceNormalization(x, s, s)", 21),
        ("float[N,C,3] x, float[C] s", "y = GroupNormalization<num_groups=2>(x, s, s)", 21),
        ("float[N,L,C] x, float[D] s", "y, m, v = LayerNormalization(x, s, s)", 17),
        ("float16[N,L,C] x, float16[L,C] s", "y, m, v = LayerNormalization<axis=1>(x, s)", 17),
        ("float[N,L,C] x, float[D] s", "y = RMSNormalization(x, s)", 23),
    ],
)
def test_shapes(inputs, nodes, opset):
    agrees(f"({inputs}) => (y) {{ {nodes} }}", opset=opset)


@pytest.mark.parametrize(
    "call, each",
    [
        ("Softmax(x)", 3),
        ("BatchNormalization(x, s, s, s, s)", 2),
        ("BatchNormalization<training_mode=1>(x, s, s, s, s)", 6),
        ("InstanceNormalization(x, s, s)", 6),
        ("GroupNormalization<num_groups=2>(x, s, s)", 6),
        ("LayerNormalization(x, s)", 6),
        ("RMSNormalization(x, s)", 4),
        ("com.microsoft.GroupNorm<groups=2, activation=1>(x, s, s)", 10),
        ("com.microsoft.SkipGroupNorm<groups=2, activation=0>(x, s, s, x, s)", 8),
    ],
)
def test_cost(call, each):
    analysis = sw.analyze(model(f"(float[2,4,3,4] x, float[4] s) => (y) {{ y = {call} }}", 23))
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == ((2, 4, 3, 4), 0, 96 * each)


@pytest.mark.parametrize("call", ["Softmax<axis=2>(x)", "LpNormalization<axis=-3>(x)", "LayerNormalization(x, s)"])
def test_refusals(call):
    with pytest.raises(sw.ShapeError):
        sw.analyze(model(f"(float[N,3] x, float[4] s) => (y) {{ y = {call} }}"))

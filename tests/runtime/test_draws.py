import numpy as np
import onnx
import pytest

from shapewise.io.source import load
from shapewise.runtime.draws import Draws
from shapewise.runtime.session import open_session

from support.models import model

pytestmark = pytest.mark.usefixtures("in_process")

X = {"x": np.full((4000, 2), [0.2, 0.8], np.float32)}


def outputs(original, proto=None, feeds=X):
    """Of two runs, which must be the same."""
    fixed = Draws(original).fixed(proto or original)
    with open_session(fixed, load(fixed)) as session:
        first, second = session.run(feeds), session.run(feeds)
    np.testing.assert_equal(first, second)
    return first


@pytest.mark.parametrize(
    ("nodes", "opset", "dtype", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 2.0, scale = 3.0>(x)", 18, "float32", 2, 3),
        ("d = Cast<to = 11>(x) y = RandomNormalLike(d)", 11, "float64", 0, 1),
        ("y = RandomUniform<shape = [50, 80], low = 1.0, high = 4.0>()", 13, "float32", 2.5, 0.75**0.5),
        ("p = ReduceMin<axes = [1]>(x) y = Bernoulli<dtype = 7>(p)", 15, "int64", 0.2, 0.4),
        ("l = Log(x) y = Multinomial<sample_size = 3>(l)", 18, "int32", 0.8, 0.4),
    ],
)
def test_stored_draws_keep_their_type_and_distribution(nodes, opset, dtype, mean, deviation):
    y = outputs(model(f"(float[N,2] x) => (y) {{ {nodes} }}", opset=opset))["y"]
    assert y.dtype == dtype
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)


def test_draws_are_paired_by_name_and_then_in_order():
    text = "(float[N,2] x) => (a, b) {{ {} }}".format
    original = model(text("a = RandomNormalLike(x) b = RandomNormalLike(x)"))
    expected = outputs(original)
    assert not np.array_equal(expected["a"], expected["b"])
    for nodes in (
        "b = RandomNormalLike(x) a = RandomNormalLike(x)",
        "p = RandomNormalLike(x) q = RandomNormalLike(x) a = Identity(p) b = Identity(q)",
    ):
        np.testing.assert_equal(outputs(original, model(text(nodes))), expected)


def test_each_iteration_and_each_call_draws_anew():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "my": 1]>
    g (float[N,2] x) => (y, a, b) <int64 n = {3}> {
        y = Loop<body = b (int64 i, bool c) => (bool d, float[1] r) {
            d = Identity(c) r = RandomUniform<shape = [1]>() }>(n, "")
        a = my.Draw(x)
        b = my.Draw(x)
    }
    <domain: "my", opset_import: ["": 18]> Draw (x) => (y) { y = RandomNormalLike(x) }""")
    found = outputs(proto)
    assert len(np.unique(found["y"])) == 3 and not np.array_equal(found["a"], found["b"])


def test_another_seed_gives_other_draws():
    one, two, none = (
        model(f"(float[N,2] x) => (y) {{ y = RandomNormalLike{x}(x) }}") for x in ("<seed = 1.0>", "<seed = 2.0>", "")
    )
    assert len({outputs(one, each)["y"].tobytes() for each in (one, one, two, none)}) == 3


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_nothing_may_be_drawn(shape):
    proto = model("(float[N,M] x) => (y) { y = RandomNormalLike(x) }", opset=11)
    assert outputs(proto, feeds={"x": np.zeros(shape, np.float32)})["y"].shape == shape

"""Quantised models, whose rounding of activations magnifies a last bit."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import shapewise as sw
from shapewise.io.source import load
from shapewise.runtime.session import open_session
from shapewise.runtime.terms import Terms
from shapewise.runtime.unrounded import unrounded
from shapewise.runtime.verification import Verifier

pytestmark = pytest.mark.usefixtures("in_process")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((64, 32), np.float32)
CODES = RNG.integers(0, 16, (32, 32), np.uint8)
WEIGHT = (CODES - 8.0) * 0.04
STORED = {
    "w": CODES,
    "filters": CODES.T.reshape(32, 32, 1),
    "packed": (CODES.T[:, ::2] | CODES.T[:, 1::2] << 4).reshape(32, 1, 16),
    "eight": np.uint8(8),
    "scale": np.float32(0.04),
    "scales": np.full(32, 0.04, np.float32),
    "middle": np.uint8(128),
    "last": np.int64([2]),
}
DYNAMIC = "q, s, z = DynamicQuantizeLinear(IN)"
SCALED = "f = Cast<to = 1>(i) k = Mul(s, scale) OUT = Mul(f, k)"
LAYERS = {
    "dynamic": f"{DYNAMIC} i = MatMulInteger(q, w, z, eight) {SCALED}",
    "conv": f"{DYNAMIC} u = Unsqueeze(q, last) c = ConvInteger(u, filters, z, eight) i = Squeeze(c, last) {SCALED}",
    "to_float": f"{DYNAMIC} OUT = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, z, eight)",
    "fused": "OUT = com.microsoft.DynamicQuantizeMatMul(IN, w, scale, eight)",
    "int4": "OUT = com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 32, accuracy_level = 4>"
    "(IN, packed, scales)",
    "static": """q = QuantizeLinear(IN, scale, middle) d = DequantizeLinear(q, scale, middle)
        f = DequantizeLinear(w, scale, eight) OUT = MatMul(d, f)""",
}
IN_INTEGERS = """q = QuantizeLinear(IN, scale, middle)
    i = QLinearMatMul(q, scale, middle, w, scale, eight, scale, middle) OUT = DequantizeLinear(i, scale, middle)"""


def stack(layer, depth=1, shift=0.0):
    """So many layers on the tanh of x plus `shift`, or one layer on x itself."""
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[64,32] x) => (float[64,32] y) { t = Tanh(x) h0 = Add(t, shift) }""")
    for at in range(depth):
        for node in onnx.parser.parse_graph(f"g (IN) => (OUT) {{ {layer} }}").node:
            ends = {"IN": f"h{at}" if depth > 1 else "x", "OUT": f"h{at + 1}" if at + 1 < depth else "y"}
            for names in node.input, node.output:
                names[:] = [name if name in STORED else ends.get(name, f"{name}{at}") for name in names]
            proto.graph.node.append(node)
    stored = STORED | {"shift": np.float32(shift)}
    proto.graph.initializer.extend(numpy_helper.from_array(np.array(x), name) for name, x in stored.items())
    return proto


def output_of(proto, x=X):
    with open_session(proto, load(proto)) as session:
        return session.run({"x": x})["y"]


@pytest.mark.parametrize("kind", LAYERS)
def test_without_rounding_a_layer_is_the_float_product(kind):
    np.testing.assert_allclose(output_of(unrounded(stack(LAYERS[kind]))), X @ WEIGHT, atol=1e-5)


def test_a_static_range_still_saturates():
    expected = np.clip(X * 9, -128 * 0.04, 127 * 0.04) @ WEIGHT
    np.testing.assert_allclose(output_of(unrounded(stack(LAYERS["static"])), X * 9), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_fault_far_below_the_rounding_is_told_from_a_harmless_change(kind):
    judge = Verifier(sw.analyze(stack(LAYERS[kind], 6)).inner, {}, Terms())
    found = judge.verify(load(stack(LAYERS[kind], 6, 1e-5)))
    assert found.error > 1e-3 and found.unrounded_error < 1e-4 and not found.limits
    with pytest.raises(sw.VerificationError, match="activations kept in float"):
        judge.verify(load(stack(LAYERS[kind], 6, 5e-4)))


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Identity(IN)",
        "k = Constant<value = float {0.2}>() q = QuantizeLinear(IN, k, middle) d = DequantizeLinear(q, k, middle)",
        f"{DYNAMIC} d = DequantizeLinear(q, s, z)",
    ],
)
def test_another_rounding_is_no_noise(nodes):
    judge = Verifier(sw.analyze(stack(LAYERS["static"])).inner, {}, Terms())
    with pytest.raises(sw.VerificationError, match="differs"):
        judge.verify(load(stack(f"{nodes} f = DequantizeLinear(w, scale, eight) OUT = MatMul(d, f)")))


def test_arithmetic_in_integers_keeps_the_coarse_tolerance():
    original = stack(IN_INTEGERS, 2)
    assert unrounded(original) is None
    judge = Verifier(sw.analyze(original).inner, {}, Terms())
    assert judge.verify(load(original)).unrounded_error is None
    with pytest.raises(sw.VerificationError, match="differs"):
        judge.verify(load(stack(IN_INTEGERS, 2, 0.2)))

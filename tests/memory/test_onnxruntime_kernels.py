"""What single kernels allocate. The figures are by hand, and agree with a trace of onnxruntime's allocator."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model

KIB = 2**10


def analysis_of(text, opset=21, **weights):
    proto = model(text, opset)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return sw.analyze(proto)


def footprint(text, opset=21, **weights):
    return analysis_of(text, opset, **weights).memory(runtime="onnxruntime").runtime


def test_an_empty_tensor_is_not_an_absent_input():
    analysis = analysis_of(
        """(float[n,4,8,8] x) => (y) { a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
            v = DequantizeLinear(w, s, z) c = Conv(b, v) d = QuantizeLinear(c, s, z) y = DequantizeLinear(d, s, z) }""",
        w=np.ones((16, 4, 3, 3), "int8"),
        s=np.float32(0.1),
        z=np.int8(0),
    )
    assert analysis.at(n=0).fit("1GiB").fits


def test_equal_bounds_in_float16_are_one_constant_which_is_cast_in_each_run():
    """So Clip stays out of the convolution, whose result has to leave the blocked layout for it."""
    text = """(float16[1,16,16,16] x) => (y) {{
        a = Conv(x, w) b = Clip(a, low, high) c = Conv(b, v) y = Clip(c, {}) }}"""
    weights = {"w": np.ones((256, 16, 1, 1), "float16"), "v": np.ones((16, 256, 1, 1), "float16")}
    bounds = dict(zip(("low", "high", "zero", "six", "one", "five"), np.array([0, 6, 0, 6, 1, 5], "float16")))
    shared, equal, other = (
        footprint(text.format(second), **weights, **bounds).rise_low // KIB
        for second in ("low, high", "zero, six", "one, five")
    )
    assert other < 2 * 256 < equal == shared


# In KiB: the inputs and the output, and the kernel's own. One head's scores take 256 in float.
ATTENTION = {
    "plain": ("float[2,4,256,8] x", "Attention(x, x, x)", 128, 2048),
    "one causal mask serves all": ("float[2,4,256,8] x", "Attention<is_causal=1>(x, x, x)", 128, 2048 + 256),
    "a boolean mask": ("float[2,4,256,8] x, bool[4,256,256] m", "Attention(x, x, x, m)", 384, 2048 + 1024),
    "a float mask": ("float[2,4,256,8] x, float[4,256,256] m", "Attention(x, x, x, m)", 1152, 2048),
    "float16 has its softmax in float": ("float16[2,4,256,8] x", "Attention(x, x, x)", 64, 1024 + 2048),
    "float16 without a kernel": (
        "float16[2,256,32] x",
        "com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>(x, x, x)",
        32 + 2 * 64,
        4 * 64 + 2 * 256 + 2048,
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_what_attention_allocates(name):
    inputs, node, operands, own = ATTENTION[name]
    assert footprint(f"({inputs}) => (y) {{ y = {node} }}", 23).rise_low // KIB == operands + own


def test_products_in_float16_take_the_scores_in_float_from_the_heap():
    found = footprint("(float16[2,4,256,8] x) => (y) { y = Attention(x, x, x) }", 23)
    assert found.rise >= found.rise_low + 2048 * KIB

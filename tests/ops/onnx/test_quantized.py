import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

MS = "com.microsoft"


def graph(inputs, nodes):
    return f"({inputs}) => (y) <float s = {{0.5}}, uint8 z = {{1}}, int8 signed = {{1}}> {{ {nodes} }}"


MATRICES = "uint8[N,K] a, uint8[J,3] b"
PAIR = "uint8[N,L] a, uint8[M] b"
IMAGE = "uint8[1,C,H,4] x"


@pytest.mark.parametrize(
    "inputs, nodes",
    [
        ("float[N,L] x", "q = QuantizeLinear(x, s) r = QuantizeLinear(x, s, signed) y = DequantizeLinear(r, s)"),
        ("float[N,L] x", "y = QuantizeLinear<output_dtype=3>(x, s)"),
        ("int8[N,L] x, float[C] t", "y = DequantizeLinear(x, t)"),
        ("int8[N,L] x, float16[N,B] t", "y = DequantizeLinear<block_size=2>(x, t)"),
        ("float[N,L] x", "y, scale, zero = DynamicQuantizeLinear(x)"),
        ("float[N,L] x", f"q = {MS}.QuantizeLinear(x, s, z) y = {MS}.DequantizeLinear(q, s, z)"),
        (MATRICES, "y = MatMulInteger(a, b, z, z)"),
        (MATRICES, "y = QLinearMatMul(a, s, z, b, s, z, s, z)"),
        (MATRICES, f"y = {MS}.QGemm(a, s, z, b, s, z) q = {MS}.QGemm(a, s, z, b, s, z, , s, z)"),
        (MATRICES + ", float[3] c", f"y = {MS}.MatMulIntegerToFloat(a, b, s, s, z, z, c)"),
        ("float[2,N,K] a, uint8[J,3] b", f"y = {MS}.DynamicQuantizeMatMul(a, b, s)"),
        ("int16[N,K] a, int16[J,3] b", f"y = {MS}.MatMulInteger16(a, b)"),
        (IMAGE + ", uint8[4,2,3,3] w", "y = ConvInteger<strides=[2,2]>(x, w)"),
        (IMAGE + ", uint8[4,2,3,3] w, int32[4] b", "y = QLinearConv(x, s, z, w, s, z, s, z, b)"),
        ("uint8[1,H,4,C] x, uint8[4,2,3,3] w", f"y = {MS}.QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)"),
        (PAIR, f"y = {MS}.QLinearAdd(a, s, z, b, s, z, s, z) p = {MS}.QLinearMul(a, s, z, b, s, z, s, z)"),
        (PAIR + ", bool[N,1] c", f"y = {MS}.QLinearWhere(c, a, s, z, b, s, z, s, z)"),
        (MATRICES, f"y = {MS}.QLinearConcat<axis=0>(s, z, a, s, z, b, s, z)"),
        (IMAGE, f"y = {MS}.QLinearSigmoid(x, s, z, s, z) r = {MS}.QLinearLeakyRelu(x, s, z, s, z)"),
        (IMAGE, f"y = {MS}.QLinearSoftmax<opset=13>(x, s, z, s, z)"),
        (IMAGE, f"y = {MS}.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2]>(x, s, z, s, z)"),
        (IMAGE, f"y = {MS}.QLinearAveragePool<kernel_shape=[1,2], strides=[2,2], channels_last=1>(x, s, z, s, z)"),
        (IMAGE, f"y = {MS}.QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)"),
    ],
)
def test_shapes(inputs, nodes):
    agrees(graph(inputs, nodes))


@pytest.mark.parametrize(
    "inputs, call, shape, macs, other",
    [
        ("uint8[2,5] a, uint8[5,3] b", "MatMulInteger(a, b)", (2, 3), 30, 0),
        ("uint8[5,2] a, uint8[5,3] b", f"{MS}.QGemm<transA=1>(a, s, z, b, s, z)", (2, 3), 30, 6),
        ("float[2,5] a, uint8[5,3] b", f"{MS}.DynamicQuantizeMatMul(a, b, s)", (2, 3), 30, 4 * 10 + 6),
        ("uint8[1,2,5] x, uint8[4,2,3] w", "QLinearConv(x, s, z, w, s, z, s, z)", (1, 4, 3), 12 * 6, 0),
        ("uint8[2,5] x", f"{MS}.QLinearReduceMean<axes=[1], keepdims=0>(x, s, z, s, z)", (2,), 0, 10),
        ("float[2,5] x", "QuantizeLinear(x, s)", (2, 5), 0, 20),
        ("uint8[2,8] x", "Pack<bits=3>(x)", (2, 3), 0, 0),
        ("uint8[41] x", "Pack<radix=3, group_size=5, output_type=12>(x)", (3,), 0, 0),
    ],
)
def test_cost(inputs, call, shape, macs, other):
    analysis = sw.analyze(model(graph(inputs, f"y = {call}"), 29))
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == (shape, macs, 2 * macs + other)


@pytest.mark.parametrize(
    "stored, call, codes",
    [
        (18, 'DequantizePacked<format="gguf:q4_0", shape=[1,32]>(w)', 32),
        (3, "Unpack<bits=3>(w, count)", 8),
    ],
)
def test_packed_weights_count_their_codes(stored, call, codes):
    def packed(length):
        weights = f"uint8[{length}] w = {{{','.join('0' * length)}}}, int64 count = {{8}}"
        return sw.analyze(model(f"() => (y) <{weights}> {{ y = {call} }}", 29))

    assert (packed(stored).parameters, packed(stored).weight_bytes) == (codes, stored + 8)
    with pytest.raises(sw.ShapeError):
        packed(stored + 1)

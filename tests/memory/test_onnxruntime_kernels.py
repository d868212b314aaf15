"""What single kernels take, as they load and as they run, against hand arithmetic."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model

KIB, MIB = 2**10, 2**20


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


# In KiB: the inputs, and the most that is allocated at once.
LIVE = {
    "Einsum multiplies from left to right": (
        '(float[256,8] q, float[256,8] k, float[256,8] v) => (y) { y = Einsum<equation="ia,ja,jb->ib">(q, k, v) }',
        3 * 8,
        2 * 256 + 7 * 8,  # the first product and its transpose; k twice, q and v once, and the result thrice
    ),
    "an ellipsis is kept in each product": (
        '(float[4,64] a, float[4,64] b, float[4,64,64] c) => (y) { y = Einsum<equation="...i,...j,...ij">(a, b, c) }',
        2 + 64,
        2 * 64 + 2 + 64,
    ),
    "Dropout of an input stays": (
        "(float[256,256] x, float rate, bool on) => (y) { a, mask = Dropout(x, rate, on) y = ReduceMax(a) }",
        256,
        256 + 64,
    ),
    "DeformConv has columns, and a plan for each sample": (
        """(float[1,16,16,16] x, float[16,16,3,3] w, float[1,18,16,16] o) => (y) {
            y = DeformConv<pads=[1,1,1,1]>(x, w, o) }""",
        16 + 9 + 18,
        9 * 16 + 9 * 8 + 2 * 16,
    ),
    "antialiasing widens before it shortens": (
        """(float[1,1,1024,4] x) => (y) <float[4] s = {1, 1, 0.25, 8}> {
            y = Resize<mode="linear", antialias=1>(x, "", s) }""",
        16,
        32 + 128 + 20,  # and the filters
    ),
    "Softmax in double does not overwrite": (
        "(double[256,128] x) => (y) { a = Neg(x) b = Softmax(a) y = ReduceMax(b) }",
        256,
        2 * 256,
    ),
    "cross entropy runs as its definition": (
        "(float[256,256] x, int64[256] labels) => (y) { y = SoftmaxCrossEntropyLoss(x, labels) }",
        256 + 2,
        2 * 256,
    ),
    "each tensor of a sequence takes 256 bytes": (
        "(float[1024,4] x) => (y) { s = SplitToSequence(x) y = SequenceLength(s) }",
        16,
        256 + 2 * 16,  # it has no rule, so a copy of what it reads and writes
    ),
}


@pytest.mark.parametrize("name", LIVE)
def test_what_a_kernel_allocates(name):
    text, inputs, peak = LIVE[name]
    assert footprint(text).rise_low // KIB == inputs + peak


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence(x) y = SequenceLength(s)",
        """y = Loop<body = b (int64 i, bool go) => (bool on, float[4] row) {
            on = Identity(go) row = Gather(x, i) }>(times, "")""",
    ],
)
def test_many_small_tensors_take_a_chunk_and_a_record_each(nodes):
    found = footprint(f"(float[65536,4] x) => (y) <int64 times = {{65536}}> {{ {nodes} }}")
    assert found.rise >= 65536 * (256 + 512)


def test_the_offsets_of_a_scatter_are_outside_the_arena():
    found = footprint("(float[512,512] x, int32[512,512] i) => (y) { y = ScatterElements(x, i, x) }")
    assert (found.rise_low // MIB, found.rise // MIB) == (3, 3 + 2 * 2)


@pytest.mark.parametrize(
    ("node", "shape", "dtype", "packed"),
    [
        ("MatMul(x, w)", (16384, 2), "float32", 16384 * 16 * 4),
        ("Gemm<transB=1>(x, w)", (2, 16384), "float32", 16384 * 16 * 4),
        ("MatMulInteger(x, w)", (16384, 2), "uint8", (16384 + 4) * 16),
    ],
)
def test_a_thin_weight_is_packed_in_sixteen_columns(node, shape, dtype, packed):
    weight, signature = np.ones(shape, dtype), f"({dtype.removesuffix('32')}[1,16384] x) => (y)"
    unpacked = footprint(f"{signature} {{ y = Identity(x) }}", w=weight)
    assert footprint(f"{signature} {{ y = {node} }}", w=weight).session - unpacked.session == packed


def test_folding_copies_the_inputs_of_each_node():
    text = "(float[512,512] x) => (y) {{ a = Sin(w) {} y = Add(x, b) }}"
    weight = np.ones((512, 512), "f")
    short, long = (footprint(text.format(node), w=weight).session for node in ("b = Identity(a)", "b = Mul(a, a)"))
    assert long - short == 3 * MIB


@pytest.mark.parametrize("is_saved", [False, True])
def test_int8_in_a_field_of_int32_is_parsed_at_four_bytes(tmp_path, is_saved):
    def loading(data, raw):
        proto = model("(int64[1] x) => (y) { y = Gather(w, x) }", 21)
        proto.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT8, [2 * MIB], data, raw))
        onnx.save(proto, path := tmp_path / f"{raw}.onnx")
        return sw.analyze(path if is_saved else proto).memory(runtime="onnxruntime").runtime.loading

    assert loading(np.zeros(2 * MIB, "int8"), raw=False) - loading(bytes(2 * MIB), raw=True) >= 8 * MIB


def test_a_table_in_attributes_is_copied_and_hashed():
    def session(keys):
        node = f"ai.onnx.ml.LabelEncoder<keys_int64s={keys}, values_int64s={keys}>(x)"
        header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
        proto = onnx.parser.parse_model(f"{header} g (int64[1] x) => (int64[1] y) {{ y = {node} }}")
        return sw.analyze(proto).memory(runtime="onnxruntime").runtime.session

    assert session(list(range(1024))) - session([0]) == 1024 * (5 * 2 * 8 + 128)

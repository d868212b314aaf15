"""onnxruntime's quantisers, run on a result, do what they do to the original."""

import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import shapewise as sw
from shapewise.rewrite.engine.names import graphs_in

from support.encoder import encoder, operators_in, operators_when_loaded, with_weights
from support.models import model
from support.padded import Encoder
from support.rewrites import operators, outputs_of, rewritten

TOKENS = {"ids": np.array([[5, 9, 60, 1]]), "places": np.array([[7, 3, 11, 2]])}
FORMS = {"default": {}, "onnxruntime": {"target": "onnxruntime"}, "opset 23": {"opset": 23}}
ADVISED = {"op_types_to_quantize": ["MatMul", "Gather", "Conv", "LSTM"]}


def in_int8(proto, folder, **options):
    onnx.save(proto, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **options)
    return onnx.load(folder / "int8.onnx")


def in_int4(proto):
    quantizer = MatMulNBitsQuantizer(onnx.load_from_string(proto.SerializeToString()), block_size=16)
    quantizer.process()
    return quantizer.model.model


def bytes_of_integer_weights(proto):
    weights = (each for graph in graphs_in(proto.graph) for each in graph.initializer if len(each.dims) > 1)
    return sum(math.prod(each.dims) for each in weights if each.data_type in (each.INT8, each.UINT8))


def assert_quantised_alike(original, result, inputs):
    assert bytes_of_integer_weights(result) == bytes_of_integer_weights(original) > 0
    (expected,), (found,) = outputs_of(original)(inputs), outputs_of(result)(inputs)
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.parametrize("form", FORMS)
def test_an_encoder_is_quantised_as_its_original_is(form, tmp_path):
    result = sw.optimize(proto := encoder(), **FORMS[form])
    assert result.attention.fused == (form != "default")
    advised = ADVISED if "quantizer_advice" in result.to_dict() else {}
    assert bool(advised) == (form == "opset 23")
    assert_quantised_alike(in_int8(proto, tmp_path), in_int8(result.model, tmp_path, **advised), TOKENS)
    assert_quantised_alike(in_int4(proto), in_int4(result.model), TOKENS)


@pytest.mark.parametrize("form", FORMS)
def test_an_encoder_may_be_quantised_first(form, tmp_path):
    quantised = in_int8(encoder(), tmp_path)
    result = sw.optimize(quantised, **FORMS[form])
    assert_quantised_alike(quantised, result.model, TOKENS)
    assert "quantizer_advice" not in result.to_dict()


def test_a_wrong_qattention_is_explained(tmp_path):
    proto = model(
        "(float[b,n,8] q, float[b,n,8] k) => (y) { y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, k) }", 23
    )
    broken = in_int8(sw.analyze(proto).annotated(), tmp_path)
    if not operators_in(broken)["QAttention"]:
        pytest.skip("this release of the quantiser knows standard Attention")
    with pytest.raises(sw.ShapeError, match=r"quantize_dynamic made it .* op_types_to_quantize"):
        sw.analyze(broken)


PRODUCTS = {
    "MatMulAdd": ("float[n,32] x", "p = MatMul(x, w)  y = Add(p, b)"),
    "TransposeMatMul": ("float[32,n] x", "t = Transpose(x)  y = MatMul(t, w)"),
    "FusedMatMul": ("float[2,32,n] x", "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, w)"),
}


@pytest.mark.parametrize("rule", PRODUCTS)
def test_a_product_with_a_weight_stays_a_matmul_unless_the_rule_is_named(rule):
    inputs, nodes = PRODUCTS[rule]
    proto = sw.analyze(with_weights(model(f"({inputs}) => (y) {{ {nodes} }}"), w=(32, 16), b=16)).annotated()
    assert operators_in(in_int4(rewritten(proto, target="onnxruntime").model))["MatMulNBits"] == 1
    assert "MatMul" not in operators(rewritten(proto, rule))


@pytest.mark.parametrize(("shape", "folds"), [("n,32", True), ("n,16,32", False)])
def test_a_batch_norm_is_folded_into_a_matmul_and_its_bias(shape, folds):
    text = f"""(float[{shape}] x) => (y) {{ p = MatMul(x, w)  s = Add(b, p)  v = Abs(spread)
        y = BatchNormalization(s, gain, shift, mean, v) }}"""
    proto = with_weights(model(text), w=(32, 16), **dict.fromkeys(["b", "gain", "shift", "mean", "spread"], 16))
    assert (operators(rewritten(sw.analyze(proto).annotated())) == ["MatMul", "Add"]) == folds


def test_types_are_declared_in_the_body_that_a_later_pass_writes(tmp_path):
    text = """(float[1,n,32] x) => (float[1,n,32] y) {
        up = MatMul(x, wu)  gate = Sigmoid(up)  active = Mul(up, gate)  y = MatMul(active, wd) }"""
    proto = with_weights(model(text), wu=(32, 512), wd=(512, 32))
    result = sw.optimize(proto, target="onnxruntime", at={"n": 4096}, memory="4MiB", runtime="arena").model
    assert "QuickGelu" not in [node.op_type for node in result.graph.node] and operators_in(result)["QuickGelu"]
    quantised = in_int8(result, tmp_path, extra_options={"EnableSubgraph": True})
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 3, 32), np.float32)}
    assert_quantised_alike(in_int8(proto, tmp_path), quantised, inputs)


def test_the_bias_before_a_gelu_is_left_to_the_quantised_product(tmp_path):
    text = "(float[b,n,32] x) => (float[b,n,16] y) { p = MatMul(x, w)  s = Add(p, b)  y = Gelu(s) }"
    proto = with_weights(model(text), w=(32, 16), b=16)
    result = rewritten(proto, target="onnxruntime").model
    assert operators_when_loaded(result, tmp_path) == {"MatMul": 1, "BiasGelu": 1}
    assert operators_when_loaded(in_int8(result, tmp_path), tmp_path) == {"DynamicQuantizeMatMul": 1, "Gelu": 1}


def test_the_names_that_the_quantiser_makes_up_bring_no_slow_norm_about(tmp_path):
    """The Slice has a length without a name. Only the quantiser's copy tells onnxruntime that both terms have it."""
    text = """(float[b,n,32] x) => (float[b,m,32] y) <int64[1] one = {1}, int64[1] far = {99}> {
        rest = Slice(x, one, far, one)  p = MatMul(rest, w)  sizes = Shape(p)  same = Abs(sizes)
        hidden = Reshape(p, same)  total = Add(hidden, rest)  y = LayerNormalization(total, g, g) }"""
    proto = with_weights(model(text), w=(32, 32), g=32)
    forms = proto, sw.optimize(proto, "default-NormApart").model, sw.optimize(proto).model
    fused = [operators_when_loaded(in_int8(each, tmp_path), tmp_path)["SkipLayerNormalization"] for each in forms]
    assert fused == [0, 1, 0]


class Calibration(CalibrationDataReader):
    def __init__(self, feeds):
        self._left = iter([feeds])

    def get_next(self):
        return next(self._left, None)


def run_with_default_options(proto, feeds, folder):
    """In a process of its own, since a fault here is an abort."""
    onnx.save(proto, folder / "result.onnx")
    np.savez(folder / "feeds.npz", **feeds)
    code = "import numpy, onnxruntime as o; o.InferenceSession('result.onnx').run(None, dict(numpy.load('feeds.npz')))"
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize("order", ["quantised first", "optimised first"])
def test_static_quantisation_of_a_padded_classifier_loads(order, opset, tmp_path):
    padded = Encoder(pooling="first", opset=opset)
    proto, feeds = padded.build(), padded.feeds(np.array([[1, 1, 1, 1], [1, 1, 0, 0]]))
    if order == "optimised first":
        proto = sw.optimize(proto, target="onnxruntime").model
    weighted = {each.name for each in proto.graph.initializer}
    others = [node for node in proto.graph.node if weighted.isdisjoint(node.input)]
    for at, node in enumerate(proto.graph.node):
        node.name = node.name or f"node{at}"
    options = {"op_types_to_quantize": ["MatMul"], "nodes_to_exclude": [node.name for node in others]}
    onnx.save(proto, tmp_path / "float.onnx")
    quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Calibration(feeds), **options)
    quantised = onnx.load(tmp_path / "int8.onnx")
    result = (
        sw.optimize(quantised, target="onnxruntime", verify=True).model if order == "quantised first" else quantised
    )
    run_with_default_options(result, feeds, tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Transpose(d) y = Exp(t)",
        "e = Exp(x) t = Transpose(e) q = QuantizeLinear(t, s, z) d = DequantizeLinear(q, s, z) y = Exp(d)",
    ],
)
def test_a_move_beside_a_pair_in_int8_gets_its_own(nodes, tmp_path):
    proto = model(f"(float[n,4] x) => (float[4,n] y) <float s = {{0.05}}, int8 z = {{3}}> {{ {nodes} }}", 19)
    assert "QuantizedPair" not in sw.optimize(proto).applied
    result, feeds = sw.optimize(proto, opset=21), {"x": np.linspace(-9, 9, 12, dtype=np.float32).reshape(3, 4)}
    assert result.applied["QuantizedPair"] == 1
    np.testing.assert_array_equal(outputs_of(result.model)(feeds), outputs_of(proto)(feeds))
    run_with_default_options(result.model, feeds, tmp_path)

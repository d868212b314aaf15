"""`--quantize`: results are held against the float model in onnxruntime, with its optimisations off and on."""

import gc
import runpy
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import shapewise as sw
from shapewise.analysis import model_of
from shapewise.io import spill
from shapewise.io.source import load
from shapewise.rewrite.quantizing import choosing, quantizer
from shapewise.rewrite.quantizing.forms import Form, Quantized, quantized
from shapewise.runtime.deviation import sample_run

from support.cli import refusal, run, run_json
from support.encoder import encoder, operators_in, operators_when_loaded, with_weights
from support.models import model
from support.padded import Encoder
from support.rewrites import outputs_of
from support.shared import ROOT

pytestmark = pytest.mark.usefixtures("in_process")

RUNTIME = {"target": "onnxruntime"}
# Rounding a normal weight to 15 levels costs about 9%. A weight that is read wrongly costs about 140%.
BOUNDS = {"int8": 0.04, "int4": 0.16}
DECODER = ROOT / "examples" / "masked_decoder.onnx"
DENSE = "(float[n,64] x) => (float[n,48] y) { y = MatMul(x, w) }"
TOKENS = {"ids": np.array([[5, 9, 60, 1]]), "places": np.array([[7, 3, 11, 2]])}
both_types = pytest.mark.parametrize("kind", BOUNDS)


def built(text=DENSE, opset=18, **shapes):
    return with_weights(model(text, opset), **(shapes or {"w": (64, 48)}))


def with_array(proto, name, change):
    tensor = next(each for each in proto.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))
    return proto


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def error_of(original, result, feeds):
    """The greater of the errors as written and as onnxruntime rewrites it."""
    expected = outputs_of(original)(feeds)[0]
    found = outputs_of(result)(feeds)[0], onnxruntime.InferenceSession(result.SerializeToString()).run(None, feeds)[0]
    assert all((each.dtype, each.shape) == (expected.dtype, expected.shape) for each in found)
    return max(np.linalg.norm(each - expected.astype(float)) / np.linalg.norm(expected.astype(float)) for each in found)


def quantised(proto, kind, feeds, layers=1, rules="DeadCode", **options):
    result = sw.optimize(proto, rules, quantize=kind, **options)
    onnx.checker.check_model(result.model)
    assert 0 < error_of(proto, result.model, feeds) < BOUNDS[kind] * layers
    return result


def forms_of(result):
    return {form: count for form, count in result.to_dict()["quantization"]["products"].items() if count}


def reasons_of(result):
    return {each.tensor: each.reason for each in result.quantization.in_float}


@pytest.mark.parametrize(("kind", "after"), [("int8", 64 * 48 + 4 * 48), ("int4", 64 * 48 // 2 + 4 * 2 * 48)])
def test_the_report_has_the_bytes_and_the_error_on_the_given_inputs(kind, after):
    feeds = {"x": normal(9, 64)}
    result = quantised(proto := built(), kind, feeds, verify=feeds)
    report = result.to_dict()["quantization"]
    assert (report["type"], report["bytes_before"], report["bytes_after"]) == (kind, 4 * 64 * 48, after)
    assert report["error"] == pytest.approx(error_of(proto, result.model, feeds), rel=1e-3)
    assert report["deviation"]["given"] == ["x"]
    assert {each.key: each.value for each in result.model.metadata_props} == {"shapewise.quantized": kind}


@both_types
@pytest.mark.parametrize(
    ("inputs", "nodes", "shapes", "sizes"),
    [
        ("float[n,64]", "y = Gemm<transB = 1>(x, w, b)", {"w": (64, 64), "b": 64}, (5, 64)),
        ("float[64,n]", "y = Gemm<transA = 1, alpha = 2.0, beta = -9.0>(x, w, b)", {"w": (64, 20), "b": 20}, (64, 5)),
        ("float[n,64]", "t = Transpose(w)  y = MatMul(x, t)", {"w": (64, 64)}, (5, 64)),
        ("float[b,n,h,50]", "y = MatMul(x, w)", {"w": (50, 17)}, (2, 3, 4, 50)),
        ("float[b,n,64]", "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, w)", {"w": (64, 64)}, (2, 5, 64)),
        ("float[n,64]", "y = Gemm(x, w, x)", {"w": (64, 64)}, (5, 64)),
        ("float[64]", "y = MatMul(x, w)", {"w": (64, 64)}, (64,)),
        (
            "float[n,64]",
            "t = Transpose(w)  a = MatMul(x, t)  b = MatMul(x, w)  y = Add(a, b)",
            {"w": (64, 64)},
            (5, 64),
        ),
    ],
)
def test_forms_of_product(kind, inputs, nodes, shapes, sizes):
    proto = sw.analyze(built(f"({inputs} x) => (y) {{ {nodes} }}", **shapes)).annotated()
    result = quantised(proto, kind, {"x": normal(*sizes)})
    assert not result.quantization.in_float
    assert "w" not in {each.name for each in result.model.graph.initializer}


@both_types
def test_an_empty_batch_still_runs(kind):
    result = sw.optimize(built(), quantize=kind).model.SerializeToString()
    assert onnxruntime.InferenceSession(result).run(None, {"x": normal(0, 64)})[0].shape == (0, 48)


@pytest.mark.parametrize(("kind", "options"), [("int8", {}), ("int8", RUNTIME), ("int4", {})])
@pytest.mark.parametrize("width", [64, 40])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_tied_embedding_is_stored_once(kind, options, width, dtype):
    """A budget rules out one range, so int8 gets each of its other forms."""
    text = f"(int64[b,n] ids) => ({dtype}[b,n,100] y) {{ x = Gather(table, ids)  y = MatMul(x, head) }}"
    proto = built(text, table=(100, width), head=1)
    table = numpy_helper.to_array(proto.graph.initializer[0]).astype("f" if dtype == "float" else "e")
    with_array(with_array(proto, "table", lambda _: table), "head", lambda _: table.T)
    budget = {"memory": "1GiB", "at": {"b": 1, "n": 4}} if width == 40 else {}
    result = quantised(proto, kind, {"ids": np.array([[0, 99, -3, 7]])}, **options, **budget)
    assert result.quantization.tied == 1
    assert len([each for each in result.model.graph.initializer if each.data_type in (each.INT8, each.UINT8)]) == 1


@both_types
def test_a_head_that_only_has_the_shape_of_the_table_is_not_tied(kind):
    text = "(int64[b,n] ids) => (float[b,n,100] y) { x = Gather(table, ids)  y = MatMul(x, head) }"
    assert not quantised(built(text, table=(100, 64), head=(64, 100)), kind, {"ids": TOKENS["ids"]}).quantization.tied


@both_types
def test_an_id_beyond_the_table_still_fails(kind):
    result = sw.optimize(built("(int64[n] ids) => (float[n,64] y) { y = Gather(w, ids) }", w=(100, 64)), quantize=kind)
    with pytest.raises(Exception, match="out of data bounds"):
        outputs_of(result.model)({"ids": np.array([100])})


@pytest.mark.parametrize(("kind", "options"), [("int8", {}), ("int8", RUNTIME), ("int4", {})])
def test_products_in_bodies_share_an_outer_weight(kind, options):
    text = """(float[n,64] x, bool flag) => (float[n,64] y) <int64 twice = {2}> {
        first = If(flag) <then_branch = a () => (float[n,64] p) { p = MatMul(x, w) },
                          else_branch = b () => (float[n,64] q) { m = Neg(x)  q = MatMul(m, w) }>
        y = Loop(twice, "", first) <body = c (int64 i, bool go, float[n,64] s) => (bool on, float[n,64] r) {
            on = Identity(go)  r = MatMul(s, v) }> }"""
    proto = built(text, w=(64, 64), v=(64, 64))
    result = quantised(proto, kind, {"x": normal(5, 64), "flag": np.array(True)}, layers=1.5, **options)
    assert error_of(proto, result.model, {"x": normal(1, 64), "flag": np.array(False)}) < 1.5 * BOUNDS[kind]
    assert sum(forms_of(result).values()) == 3
    assert result.quantization.bytes_after < result.quantization.bytes_before / 3


def test_int8_is_standard_and_becomes_one_kernel(tmp_path):
    result = quantised(built(), "int8", {"x": normal(5, 64)})
    assert {node.domain for node in result.model.graph.node} == {""}
    assert operators_when_loaded(result.model, tmp_path) == {"DynamicQuantizeMatMul": 1}


@pytest.mark.parametrize("form", [Form.DYNAMIC, Form.SMOOTHED, Form.ROWS])
def test_pairs_of_products_fit_the_16_bits_of_x86_without_vnni(form):
    numbers, scales = quantized(matrix := normal(65, 1100), form)
    assert np.all(np.abs(numbers.T * scales - matrix) <= 0.501 * scales) and np.abs(numbers).max() > 64
    assert 255 * np.abs(numbers[:, :-1:2].astype(int) + numbers[:, 1::2]).max() < 2**15


@pytest.mark.parametrize(("options", "form"), [({}, "columns"), (RUNTIME, "blocks_8")])
def test_a_product_with_outliers_gets_no_single_range(options, form):
    text = "(float[n,1024] x) => (float[n,64] y) { scaled = Mul(x, gain)  a = MatMul(scaled, w)  y = MatMul(a, v) }"
    proto = built(text, gain=1024, w=(1024, 64), v=(64, 64))
    with_array(proto, "gain", lambda gain: np.float32([45, *[1] * 1023]))
    with_array(proto, "w", lambda w: w * np.float32([[0], *[[1]] * 1023]))
    result = quantised(proto, "int8", feeds := {"x": normal(64, 1024)}, layers=2, verify=feeds, **options)
    assert forms_of(result) == {"dynamic": 1, form: 1}


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_an_outlier_channel_moves_into_the_weights(dtype, tmp_path):
    """With one range for them all, the quiet channels would be 30% off."""
    text = f"""({dtype}[n,64] x) => ({dtype}[n,64] y) {{
        scaled = Mul(x, gain)  a = MatMul(scaled, w)  b = MatMul(scaled, v)  y = Sub(a, b) }}"""
    proto, gain = built(text, gain=64, w=(64, 64), v=(64, 64)), np.float32([100, *[1] * 63])
    kind = "f" if dtype == "float" else "e"
    with_array(proto, "gain", lambda _: gain.astype(kind))
    for name in "wv":
        with_array(proto, name, lambda w: (w / gain[:, None]).astype(kind))
    result = quantised(proto, "int8", {"x": normal(5, 64, dtype=kind)})
    assert forms_of(result) == {"smoothed": 2}
    assert operators_when_loaded(result.model, tmp_path)["MatMulIntegerToFloat"] == 2
    assert operators_in(result.model)["DynamicQuantizeLinear"] == 1


@pytest.mark.parametrize("opset", [11, 18])
def test_a_narrowing_product_bears_outlier_rows_that_no_trial_saw(opset, tmp_path):
    proto = built("(float[n,128] x) => (float[n,32] y) { y = MatMul(x, w) }", opset, w=(128, 32))
    result = sw.optimize(proto, quantize="int8")
    feeds = {"x": -np.abs(normal(4, 128)) * np.float32([[1e6], [1], [1e-6], [0]])}
    expected, found = (outputs_of(each)(feeds)[0] for each in (proto, result.model))
    assert np.all(np.linalg.norm(found - expected, axis=1) <= BOUNDS["int8"] * np.linalg.norm(expected, axis=1))
    assert outputs_of(result.model)({"x": normal(0, 128)})[0].shape == (0, 32)
    assert operators_when_loaded(result.model, tmp_path)["DynamicQuantizeMatMul"] == 1


def test_a_widening_product_is_smoothed_unless_its_weight_is_shared():
    text = "(float[n,32] x) => (float[n,128] y) { s = Sin(x)  a = MatMul(x, w)  b = MatMul(s, v)  y = Add(a, b) }"
    own, shared = built(text, w=(32, 128), v=(32, 128)), built(text.replace("v)", "w)"), w=(32, 128))
    forms = [forms_of(quantised(each, "int8", {"x": normal(5, 32)})) for each in (own, shared)]
    assert forms == [{"smoothed": 2}, {"dynamic": 2}]


@pytest.mark.parametrize(("x", "bias"), [((6, 64), (1, 1, 64)), ((64,), (1, 64))])
def test_a_bias_still_adds_its_axes(x, bias):
    text = f"(float{list(x)} x) => (y) {{ t = MatMul(x, w)  y = Add(t, b) }}"
    quantised(sw.analyze(built(text, w=(64, 64), b=bias)).annotated(), "int8", {"x": normal(*x)})


def with_outlier_channels(count):
    """As in GPT-2's tied output layer: they add the same to every score, and multiply each rounding error."""
    text = "(int64[b,n] ids) => (float[b,n,100] logits) { x = Gather(w, ids)  h = Add(x, offsets)"
    proto = built(text + " t = Transpose(w)  logits = MatMul(h, t) }", offsets=128, w=(100, 128))
    with_array(proto, "offsets", lambda _: np.float32(np.arange(128) < count) * 500)
    return with_array(proto, "w", lambda w: np.where(np.arange(128) < count, np.float32(0.1), w))


@pytest.mark.parametrize(
    ("kind", "options"), [("int8", {}), ("int8", {"memory": "1GiB", "at": {"b": 1, "n": 4}}), ("int4", {})]
)
def test_a_few_outlier_channels_stay_in_float(kind, options):
    result = sw.optimize(proto := with_outlier_channels(2), "DeadCode", quantize=kind, **options)
    assert (result.quantization.partly_in_float, result.quantization.tied, reasons_of(result)) == (1, 1, {})
    expected, found = (outputs_of(each)({"ids": TOKENS["ids"]})[0] for each in (proto, result.model))
    assert np.sqrt(np.mean((found - expected) ** 2)) < 1.5 * BOUNDS[kind] * expected.std()


def test_a_product_with_many_outlier_channels_stays_in_float():
    assert "outliers" in reasons_of(sw.optimize(with_outlier_channels(9), "DeadCode", quantize="int4"))["w"]


def test_int4_falls_back_to_8_bits(monkeypatch):
    monkeypatch.setitem(choosing._MOST_ERROR, Form.BLOCKS_4, 0.01)  # noqa: SLF001
    result = sw.optimize(proto := built(), quantize="int4")
    assert forms_of(result) == {"blocks_8": 1} and error_of(proto, result.model, {"x": normal(5, 64)}) < BOUNDS["int8"]


def test_a_batch_of_single_rows_is_tried_on_many():
    assert sw.optimize(built(), quantize="int8").quantization.deviation.sizes == {"n": 128}


def test_outliers_in_the_given_inputs_count():
    feeds = {"x": normal(8, 64) * np.float32([[1000], *[[1]] * 7])}
    assert forms_of(sw.optimize(built(), quantize="int8", verify=feeds)) == {"rows": 1}


@pytest.mark.parametrize(
    ("text", "shapes", "reason"),
    [
        ("(float[1,8,9,9] x) => (y) { y = Conv(x, w) }", (8, 8, 3, 3), "convolution"),
        ("(float[64,n] x) => (y) { y = MatMul(w, x) }", (64, 64), "right operand"),
        ("(float[n,512] x) => (y) { y = MatMul(x, w) }", (512, 2), "under 16"),
        ("(float[2,n,64] x) => (y) { y = MatMul(x, w) }", (2, 64, 64), "more axes"),
        ("(float[n,64] x, float[64,64] w) => (y) { y = MatMul(x, w) }", (64, 64), "also an input"),
        ("(float[n,64] x, float[m,64] c) => (y) { y = Gemm(x, w, c) }", (64, 64), "checks the shape"),
        ("(float[64,64] x) => (y) { y = Add(x, w) }", (64, 64), "Add reads it"),
    ],
)
def test_what_stays_in_float_has_its_reason(text, shapes, reason):
    result = sw.optimize(built(text, w=shapes), quantize="int4")
    assert reason in reasons_of(result)["w"]
    assert not result.model.metadata_props and result.quantization.error is None


def test_weights_of_functions_and_of_old_files():
    function = '<domain: "local", opset_import: ["": 18]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    old = built(DENSE.replace(" x)", " x, float[64,48] w)"), 11)
    old.ir_version = 3
    for proto in built(DENSE.replace("MatMul", "local.Dense") + function), old:
        quantised(proto, "int8", {"x": normal(5, 64)})


def test_weights_that_the_kernels_cannot_take():
    doubles = with_array(built(DENSE.replace("float", "double")), "w", np.float64)
    infinite = with_array(built(), "w", lambda w: np.where(w > 0.7, np.float32("inf"), w))
    for proto, reason in (doubles, "double"), (infinite, "infinity"), (built(opset=9), "--opset 11"):
        assert reason in reasons_of(sw.optimize(proto, quantize="int8"))["w"]


@both_types
def test_columns_of_zeros_stay_zero(kind):
    proto = with_array(built(), "w", lambda w: w * np.float32([0, *[1] * 47]))
    assert not outputs_of(quantised(proto, kind, {"x": normal(3, 64)}).model)({"x": normal(3, 64)})[0][:, 0].any()


@both_types
def test_quantising_twice_changes_nothing(kind):
    once = sw.optimize(encoder(), quantize=kind).model
    again = sw.optimize(once, quantize="int4", verify=True)
    assert not again.quantization.has_changed and again.model.metadata_props == once.metadata_props


@both_types
@pytest.mark.parametrize("options", [{}, RUNTIME, {"opset": 23}], ids=str)
def test_an_encoder(kind, options):
    result = quantised(encoder(), kind, TOKENS, layers=2, rules="default", verify=True, **options)
    assert (sum(forms_of(result).values()), result.quantization.tied, reasons_of(result)) == (7, 1, {})
    assert result.verification.error < 1e-4 < result.quantization.error
    assert bool(result.quantization.outside_standard) == (kind == "int4" and options != RUNTIME)
    assert "quantizer_advice" not in result.to_dict()


@both_types
def test_padding_is_still_skipped_and_roles_are_kept(kind):
    proto = Encoder(pooling="none").build()
    result = sw.optimize(proto, quantize=kind, skip_padding=True, verify=True, **RUNTIME)
    assert result.to_dict()["padding"]["nodes"] and 0 < result.quantization.error < 4 * BOUNDS[kind]
    assert result.after.roles.tokens == sw.analyze(proto).roles.tokens == ("ids",)


@both_types
def test_a_budget_holds_for_the_quantised_model(kind):
    text = "(float[n,32] x) => (float[n,32] y) { h = MatMul(x, up)  a = Sin(h)  y = MatMul(a, down) }"
    proto, at = built(text, up=(32, 1024), down=(1024, 32)), {"n": 256}
    budget = {"memory": 256 * 1024, "runtime": "arena", "at": at}  # which the float weights alone fill
    with pytest.raises(sw.BudgetError):
        sw.optimize(proto, **budget)
    result = quantised(proto, kind, {"x": normal(256, 32)}, layers=2, verify=True, **budget)
    assert result.splitting.regions and sw.analyze(result.model).at(at).fit(256 * 1024, runtime="arena").fits


@pytest.mark.parametrize("opset", [12, 18])
def test_a_decoders_products_of_one_tensor_are_joined(opset):
    text = """(float[1,seq,64] x, float[1,past,16] past_key) => (float[1,seq,64] y, float[1,total,16] present_key) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  y = Sub(q, v)
        present_key = Concat<axis = 1>(past_key, k) }"""
    proto = built(text, opset, wq=(64, 64), wk=(64, 16), wv=(64, 64))
    result = quantised(proto, "int4", {"x": normal(1, 3, 64), "past_key": normal(1, 2, 16)})
    assert operators_in(result.model) == {"MatMulNBits": 1, "Split": 1, "Sub": 1, "Concat": 1}


def test_a_decoder_with_a_shared_cache_and_the_last_token_generates(tmp_path):
    result = sw.optimize(DECODER, quantize="int4", shared_cache=True, last_token=True, verify=True, **RUNTIME)
    assert [each.name for each in result.quantization.deviation.outputs] == ["logits"]
    assert 0 < result.quantization.error < 2 * BOUNDS["int4"]
    assert list(reasons_of(result).values()) == ["it is a table that no token id looks up, as of positions"]
    assert (result.after.roles.logits, result.after.roles.tokens) == ("logits", ("input_ids",))
    result.save(tmp_path / "out.onnx")
    generate = runpy.run_path(ROOT / "examples" / "generate.py")["generate"]
    assert len(list(generate(tmp_path / "out.onnx", b"Once", 3))) == 3


@pytest.mark.parametrize(
    "fault",
    [lambda q, s: (q[::-1], s[::-1]), lambda q, s: (q, s * 0), lambda q, s: (q, s * np.nan)],
    ids=["rows", "0", "NaN"],
)
def test_verify_fails_a_model_that_quantising_destroyed(fault, monkeypatch, tmp_path):
    def faulty(matrix, form, sound=quantizer.quantized):
        numbers, scales = sound(matrix, form)
        return Quantized(*fault(numbers, scales))

    monkeypatch.setattr(quantizer, "quantized", faulty)
    onnx.save(built(), path := tmp_path / "in.onnx")
    words = "optimize", path, "--quantize", "int4", "-o", tmp_path / "out.onnx"
    assert "quantis" in refusal(*words, "--verify", status=1) and not (tmp_path / "out.onnx").exists()
    assert "Quantising destroyed output 'y'" in run(*words).out


def test_a_decoder_is_measured_on_tokens_that_it_predicts():
    """This one always predicts the next id."""
    decoder, fed = model_of(load(DECODER)), []

    def successors(feeds):
        fed.append(ids := feeds["input_ids"])
        return {"logits": 100 * np.eye(256)[(ids + 1) % 256]}

    ids = sample_run(decoder, {}, successors).feeds["input_ids"]
    assert np.array_equal(ids[:, 1:], (fed[-2][:, :-1] + 1) % 256) and np.array_equal(ids, fed[-1])
    given = {"input_ids": np.array([[7, 7, 7]])}
    assert np.array_equal(sample_run(decoder, given, successors).feeds["input_ids"], given["input_ids"])


def test_an_offset_does_not_hide_the_error_of_logits():
    text = "(int64[b,n] ids) => (float[b,n,100] logits) <float far = {-1000}> {"
    text += " x = Gather(table, ids)  scores = MatMul(x, head)  logits = Add(scores, far) }"
    proto = built(text, table=(100, 64), head=(64, 100))
    assert sw.optimize(proto, quantize="int4").quantization.error > 0.05


def test_a_model_that_does_not_run_here_is_quantised_and_says_so():
    text = "(float[n,64] x) => (float[n,48] y) { t = MatMul(x, w)  y = local.Mystery(t) }"
    report = sw.optimize(built(text), quantize="int8").quantization
    assert (dict(report.products), report.error) == ({"columns": 1}, None) and "Mystery" in report.unmeasured


def test_random_draws_are_no_error():
    text = "(float[n,64] x) => (float[n,48] y) { t = MatMul(x, w)  r = RandomNormalLike(t)  y = Mul(t, r) }"
    assert sw.optimize(built(text), quantize="int8").quantization.error < BOUNDS["int8"]


def test_large_weights_wait_in_a_file_that_goes_with_the_result(monkeypatch, tmp_path):
    monkeypatch.setattr(quantizer, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(spill, "INLINE_BYTES", 500)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    result = sw.optimize(encoder(), quantize="int8", verify=True)
    whole = result.model
    result.save(tmp_path / "out.onnx")
    assert list(scratch.iterdir())
    del result
    gc.collect()
    assert not list(scratch.iterdir())
    assert not (tmp_path / "out.onnx.data").exists()
    assert max(error_of(encoder(), each, TOKENS) for each in (whole, onnx.load(tmp_path / "out.onnx"))) < 0.08


def test_the_command(tmp_path):
    onnx.save(encoder(), path := tmp_path / "in.onnx")
    lines = run("optimize", path, "--quantize", "int4", columns=120).lines
    assert {"7 products MatMulNBits, in 4 bits", "1 embedding stored once, with the output layer"} <= set(lines)
    assert "The result is no longer standard ONNX: it needs onnxruntime's MatMulNBits." in lines
    assert run_json("optimize", path, "--quantize", "INT8")["quantization"]["tables"] == 2
    assert "int4" in refusal("optimize", path, "--quantize", "int3")


def test_the_users_inputs_need_no_verify(tmp_path):
    onnx.save(built(), path := tmp_path / "in.onnx")
    np.save(tmp_path / "x.npy", normal(3, 64, dtype=float))
    found = run_json("optimize", path, "--quantize", "int8", "--inputs", tmp_path / "x.npy")["quantization"][
        "deviation"
    ]
    assert (found["given"], found["sizes"]) == (["x"], {"n": 3})


def test_refusals(tmp_path):
    for kind in "fp8", True, "", ["int8"]:
        with pytest.raises(sw.UsageError, match="int8"):
            sw.optimize(built(), quantize=kind)
    onnx.save(built(), tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert "the weights' file is missing (weights)" in refusal("optimize", tmp_path / "in.onnx", "--quantize", "int8")


def test_onnxruntime_is_asked_for_and_leaves_logging_alone():
    script = f"""
import logging, sys, shapewise as sw
sys.modules["onnxruntime"] = None
try:
    sw.optimize({str(DECODER)!r}, quantize="int4")
except sw.ShapewiseError as error:
    print(error)
del sys.modules["onnxruntime"]
sw.optimize({str(DECODER)!r}, quantize="int4")
print(logging.root.handlers, logging.root.level)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.stderr and done.stdout.endswith("[] 30\n") and '".[check]"' in done.stdout

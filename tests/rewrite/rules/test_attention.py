"""Attention by meaning, against onnxruntime: with holes, left padding, rows that are masked whole and empty caches."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import shapewise as sw

from support.attention import HALF_LOWEST, SPOILS, Spec
from support.cli import run, run_json
from support.fused import DECODER, EITHER, INSTALLED, RUNTIME, STANDARD, assert_agree, fused, kernel_of
from support.models import model
from support.rewrites import operators, outputs_of, rewritten
from support.runtime import is_refusal


@EITHER
@pytest.mark.parametrize(
    "changes",
    [
        *({"product": each} for each in ("matmul", "bmm", "einsum", "turned")),
        *({"scale": each} for each in ("q", "both", "head", "none")),
        *({"mask": each} for each in ("none", "padding", "causal", "window")),
        *({"fill": fill, "masking": "where", "guard": guard} for fill in (-np.inf, -1e9) for guard in (False, True)),
        *({"masking": "int"}, {"packed": True}, {"relative": True}, {"repeat": "tile"}),
        *(
            {"width": 6, "value_width": 4},
            {"kv_heads": 1},
            {"kv_heads": 1, "relative": True},
            {"heads": 1, "kv_heads": 1},
            {"kind": "self"},
        ),
        {"kv_heads": 4, "value_width": 4},
        {"kind": "cross", "mask": "padding", "rotary": False},
    ],
    ids=str,
)
def test_each_spelling_is_fused(changes, options):
    result = fused(replace(DECODER, **changes), **options)
    assert result.attention.fused == 1 and "Softmax" not in operators(result)


@EITHER
@pytest.mark.parametrize("spoil", SPOILS)
def test_a_near_miss_is_left_with_its_reason(spoil, options):
    (left,) = fused(replace(DECODER, spoil=spoil), **options).attention.left
    words = {"axis": "does not sum", "fill": "to -1", "relu": "not a product", "by_key": "key to key"}
    assert words.get(spoil, "needed elsewhere") in left.reason


@pytest.mark.parametrize(
    ("changes", "op_type", "inputs"),
    [
        ({}, "GroupQueryAttention", {"past_k", "past_v"}),
        ({"kv_heads": 4, "mask": "padding"}, "MultiHeadAttention", {"past_k", "past_v"}),
        ({"kind": "self", "mask": "padding", "kv_heads": 4}, "MultiHeadAttention", set()),
    ],
)
def test_the_kernel_takes_the_cache_and_the_repeats(changes, op_type, inputs):
    result = fused(replace(DECODER, **changes), **RUNTIME)
    assert kernel_of(result).op_type == op_type and inputs <= set(kernel_of(result).input)
    assert Counter(operators(result))["RotaryEmbedding"] == 2 and "Transpose" not in operators(result)
    assert not result.after.unknowns and not result.after.gaps
    assert list(map(result.after.shape, result.after.outputs)) == list(map(result.before.shape, result.before.outputs))


def test_a_padding_mask_leaves_no_tensor_of_scores():
    result = fused(Spec(mask="padding"), **RUNTIME)
    assert (
        result.after.at(batch=1, seq=4096).peak_memory < 4096 * 4096 < result.before.at(batch=1, seq=4096).peak_memory
    )


@EITHER
@pytest.mark.parametrize(
    "changes",
    [
        {"upcast": "biases"},  # the lowest float, which float16 cannot hold
        {"upcast": "biases", "slope": 0.7, "mask": "none"},
        *({"fill": HALF_LOWEST, "masking": each, "upcast": up} for each in ("add", "where") for up in ("", "softmax")),
        {"mask": "causal", "fill": HALF_LOWEST},
        {"mask": "none", "detour": ("scores", TensorProto.DOUBLE)},
    ],
    ids=str,
)
def test_a_block_in_float16_is_fused(changes, options):
    assert fused(replace(DECODER, half=True, **changes), **options).attention.fused == 1


def test_a_causal_kernel_takes_a_cache_in_float16():
    result = fused(replace(DECODER, half=True, mask="causal", fill=HALF_LOWEST), **RUNTIME)
    assert {"past_k", "past_v"} <= set(kernel_of(result).input)


@EITHER
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"detour": ("scores", TensorProto.FLOAT16)}, "scores are rounded to float16"),
        ({"detour": ("scores", TensorProto.FLOAT8E4M3FN)}, "scores are rounded to float8e4m3fn"),
        ({"detour": ("weights", TensorProto.FLOAT8E4M3FN)}, "weights are rounded to float8e4m3fn"),
        ({"half": True, "upcast": "around"}, "scores are rounded to float16"),
    ],
    ids=str,
)
def test_a_cast_that_rounds_is_not_dropped(changes, reason, options):
    (left,) = fused(replace(DECODER, opset=20, **changes), **options).attention.left
    assert reason in left.reason


@EITHER
@pytest.mark.parametrize("changes", [{}, {"mask": "padding"}, {"mask": "padding", "fill": -np.inf}, {"kv_heads": 2}], ids=str)  # fmt: skip
def test_attention_over_no_keys_gives_zeros(changes, options):
    spec = Spec(kind="cross", **changes)
    result = fused(spec, **options)
    (y,) = outputs_of(result.model)(spec.feeds_without_keys())
    assert result.attention.fused == 1 and y.shape == (2, 3, 8) and not y.any()
    assert set(result.attention.nonempty) <= {"batch", "seq"}


@EITHER
def test_a_cache_that_may_get_no_new_key_stays_outside_the_kernel(options):
    text = """(float[1,1,s,8] q, float[1,1,n,8] k, float[1,1,n,8] v, float[1,1,p,8] pk, float[1,1,p,8] pv) => (y, ks, vs) {
        ks = Concat<axis = 2>(pk, k) vs = Concat<axis = 2>(pv, v) t = Transpose<perm = [0, 1, 3, 2]>(ks)
        z = MatMul(q, t) w = Softmax(z) y = MatMul(w, vs) }"""
    sizes = [{"s": 2, "n": n, "p": p} for n in (0, 2) for p in (0, 3)]
    assert rewritten(text, sizes=sizes, opset=options.get("opset", 21), target=options.get("target", "onnx")).attention.fused == 1  # fmt: skip


def test_queries_that_the_data_may_leave_empty_are_not_fused():
    text = """(float[b,n,8] x, bool[n] keep) => (y) {
        q = Compress<axis = 1>(x, keep) t = Transpose<perm = [0, 2, 1]>(x) z = MatMul(q, t) w = Softmax(z) y = MatMul(w, x) }"""
    (left,) = sw.optimize(model(text), **RUNTIME).attention.left
    assert "may be 0 where no input is empty" in left.reason


RUN_EMPTY = """
import numpy, onnxruntime as ort
for name in ('batch.npz', 'seq.npz'):
    try:
        outputs = ort.InferenceSession('m.onnx').run(None, dict(numpy.load(name)))
    except Exception as error:
        assert 'ONNXRuntimeError' in str(error)
    else:
        assert not outputs[0].size
"""


@pytest.mark.parametrize(
    "spec", [DECODER, Spec(), Spec(kind="cross", mask="padding")], ids=["decoder", "self", "cross"]
)
def test_an_empty_batch_or_sequence_is_at_worst_an_error_and_no_crash(spec, tmp_path):
    result = sw.optimize(spec.model(), **RUNTIME)
    result.save(tmp_path / "m.onnx")
    for name, feeds in zip(("batch", "seq"), spec.empty_feeds()):
        np.savez(tmp_path / f"{name}.npz", **feeds)
    assert (
        subprocess.run([sys.executable, "-c", RUN_EMPTY], cwd=tmp_path, capture_output=True, check=False).returncode
        == 0
    )


BLOCK = "t = Transpose<perm = [0, 2, 1]>({x}) s = MatMul({x}, t) p = Softmax(s) {y} = MatMul(p, {x})"
IN_IF = f"""(float[b,n,8] x, bool c) => (float[b,n,8] y) {{ y = If(c) <
    then_branch = one () => (float[b,n,8] a) {{ {BLOCK.format(x="x", y="a")} }},
    else_branch = other () => (float[b,n,8] e) {{ e = Neg(x) }}> }}"""
IN_LOOP = f"""(float[b,n,8] x, bool c) => (float[b,n,8] y) <int64 times = {{3}}> {{ y = Loop(times, , x) <
    body = step (int64 i, bool go, float[b,n,8] h) => (bool on, float[b,n,8] a) {{
        on = Identity(go) {BLOCK.format(x="h", y="a")} }}> }}"""
IN_FUNCTION = f"""(float[b,n,8] x, bool c) => (float[b,n,8] y) {{ h = local.Layer(x) y = local.Twice(h) }}
    <domain: "local", opset_import: ["": 21, "local": 1]> Layer (x) => (y) {{ y = local.Attend(x) }}
    <domain: "local", opset_import: ["": 21]> Attend (x) => (y) {{ {BLOCK.format(x="x", y="y")} }}
    <domain: "local", opset_import: ["": 21]> Twice (x) => (y) {{ y = Add(x, x) }}"""


@EITHER
@pytest.mark.parametrize("text", [IN_IF, IN_LOOP, IN_FUNCTION], ids=["If", "Loop", "function"])
def test_a_block_in_a_body_is_fused(text, options):
    result = sw.optimize(model(text), verify=True, **options)
    assert result.attention.fused == 1 and "= Softmax" not in onnx.printer.to_text(result.model)
    assert [each.name for each in result.model.functions] == ["Twice"] * (text is IN_FUNCTION)


def test_a_classifiers_softmax_is_no_block():
    text = "(float[n,2] x) => (y) <float[2,2] w = {1, 2, 3, 4}> { s = MatMul(x, w) p = Softmax(s) y = MatMul(p, w) }"
    result = sw.optimize(model(text), **RUNTIME)
    assert (result.attention.fused, result.attention.left) == (0, ())


def test_the_report_counts_blocks_and_says_why(tmp_path):
    onnx.save(DECODER.model(), path := tmp_path / "m.onnx")
    assert "Attention 1 of 1 block fused" in run("optimize", path, "--target", "onnxruntime").lines
    (left,) = run_json("optimize", path)["attention"]["left"]
    assert left["reason"] == "it needs --target onnxruntime, or --opset 23"


def check_random(seed):
    """Every third graph is in float16."""
    rng = random.Random(seed)
    spec = Spec.random(rng).with_random_types(rng, half=seed % 3 == 0)
    options = rng.choice((RUNTIME, RUNTIME, INSTALLED, STANDARD, STANDARD))
    promise = {"no_padding": True, "masks": ["ones"]} if rng.random() < 0.2 else {}
    try:
        result = fused(spec, **options, **promise)
        if spec.kind == "cross" and spec.product != "einsum":  # an empty Einsum kills onnxruntime 1.23
            assert_agree_where_it_runs(spec, result, spec.feeds_without_keys())
        sets_mildly = (
            spec.masking == "where" and spec.fill > -1e30 and (spec.relative or spec.slope or spec.fill == -1e4)
        )
        may_stay = spec.spoil or spec.softcap or spec.detour or spec.upcast == "around" or sets_mildly
        may_stay = may_stay or (spec.kind == "cross" and spec.opset < 14)  # whose Reshape cannot give a size of 0
        assert result.attention.fused or may_stay, result.attention.left
    except Exception as error:
        error.add_note(f"seed {seed}: {spec} with {options | promise}")
        raise


def assert_agree_where_it_runs(spec, result, feeds):
    try:
        expected = outputs_of(spec.model())(feeds)
    except Exception as error:
        assert is_refusal(error)
    else:
        assert_agree(spec, expected, outputs_of(result.model)(feeds))


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_blocks(first):
    for seed in range(first, first + 40):
        check_random(seed)


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check_random(seed)

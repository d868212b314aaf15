"""Attention by meaning, against onnxruntime: with holes, left padding, rows that are masked whole and empty caches."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.attention import SPOILS, Spec
from support.cli import run, run_json
from support.models import model
from support.rewrites import assert_same, operators, outputs_of

RUNTIME, STANDARD = {"target": "onnxruntime"}, {"opset": 23}
EITHER = pytest.mark.parametrize("options", [RUNTIME, STANDARD], ids=["onnxruntime", "standard"])
DECODER = Spec(kind="cache", kv_heads=2, mask="both", rotary=True)


def fused(spec, masks=("ones", "holes", "left", "none"), **options):
    proto = spec.model()
    result = sw.optimize(proto, **options)
    onnx.checker.check_model(result.model, full_check=True)
    before, after = outputs_of(proto), outputs_of(result.model)
    for feeds in spec.every_feed(masks):
        assert_same(before(feeds), after(feeds), tolerance=1e-3)
    assert result.attention.fused + len(result.attention.left) == 1
    return result


def kernel_of(result):
    (node,) = (node for node in result.model.graph.node if "Attention" in node.op_type)
    return node


@EITHER
@pytest.mark.parametrize(
    "changes",
    [
        *({"product": each} for each in ("matmul", "bmm", "einsum", "turned")),
        *({"scale": each} for each in ("q", "both", "head", "none")),
        *({"mask": each} for each in ("none", "padding", "causal", "window")),
        *({"fill": fill, "masking": "where", "guard": guard} for fill in (-np.inf, -1e9) for guard in (False, True)),
        *({"masking": "int"}, {"packed": True}, {"softcap": True}, {"relative": True}, {"repeat": "tile"}),
        *({"width": 6, "value_width": 4}, {"kv_heads": 1}, {"heads": 1, "kv_heads": 1}, {"kind": "self"}),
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
def test_the_mask_goes_only_where_the_user_promises_no_padding(options):
    place = 10 if options is RUNTIME else 3
    assert kernel_of(fused(DECODER, **options)).input[place]
    result = fused(DECODER, masks=["ones"], no_padding=True, verify=True, **options)
    assert not any(kernel_of(result).input[place : place + 1])
    with pytest.raises(AssertionError, match="Not equal"):  # so the comparison does see a mask
        fused(DECODER, masks=["holes"], no_padding=True, **options)
    assert kernel_of(fused(replace(DECODER, mask="window"), masks=["ones"], no_padding=True, **options)).input[place]


def test_an_empty_batch_is_an_error_and_no_crash(tmp_path):
    sw.optimize(DECODER.model(), **RUNTIME).save(tmp_path / "m.onnx")
    np.savez(tmp_path / "feeds.npz", **{name: x[:0] for name, x in DECODER.feeds(1, 2, 1, "ones").items()})
    code = "import numpy, onnxruntime as ort; ort.InferenceSession('m.onnx').run(None, dict(numpy.load('feeds.npz')))"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=False).returncode == 1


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
    spec = Spec.random(random.Random(seed))
    options = (RUNTIME, RUNTIME, STANDARD, RUNTIME | {"no_padding": True})[seed % 4]
    try:
        result = fused(spec, **options, **({"masks": ["ones"]} if "no_padding" in options else {}))
        may_stay = spec.spoil or (spec.softcap and "target" in options) or (spec.fill == -1e9 and spec.relative)
        assert result.attention.fused or may_stay, result.attention.left
    except Exception as error:
        error.add_note(f"seed {seed}: {spec} with {options}")
        raise


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_blocks(first):
    for seed in range(first, first + 40):
        check_random(seed)


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check_random(seed)

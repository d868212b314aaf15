"""What each target may write. The values are checked in whichever onnxruntime is installed: CI has both ends."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw

from support.attention import Spec
from support.cli import run_json
from support.fused import DECODER, INSTALLED, RUNTIME, STANDARD, fused, kernel_of, nodes_in
from support.models import model
from support.rewrites import assert_same, operators, outputs_of, rewritten

# GroupQueryAttention's schema in 1.23.
OLD_INPUTS, OLD_ATTRIBUTES = 12, {"num_heads", "kv_num_heads", "scale", "softcap"}
NOT_CAUSAL = Spec(kv_heads=2, mask="padding")


def attributes_of(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize(
    "spec",
    [DECODER, NOT_CAUSAL, *(replace(DECODER, **each) for each in ({"softcap": True}, {"mask": "causal"}, {"opset": 13}, {"fill": -1e9}))],
)  # fmt: skip
def test_the_plain_target_writes_what_every_release_has(spec):
    result = fused(spec, **RUNTIME)
    assert result.attention.fused == 1
    for node in (each for each in nodes_in(result.model.graph) if each.op_type == "GroupQueryAttention"):
        assert len(node.input) <= OLD_INPUTS and attributes_of(node).keys() <= OLD_ATTRIBUTES


def test_the_choice_for_old_releases_changes_no_shape_and_adds_no_requirement():
    old, new = (sw.optimize(DECODER.model(), target=each).after for each in ("onnxruntime", "onnxruntime:1.32"))
    assert list(map(old.shape, old.outputs)) == list(map(new.shape, new.outputs))
    assert list(map(str, old.requirements)) == list(map(str, new.requirements))
    for batch, seq, past in (1, 3, 2), (2, 3, 0), (2, 1, 2), (2, 3, 2):
        sizes = {"batch": batch, "seq": seq, "past": past, "total": past + seq}
        assert old.at(sizes).macs == new.at(sizes).macs


def test_a_batch_of_one_needs_no_choice():
    assert "If" not in {
        node.op_type for node in sw.optimize(DECODER.model(), fix={"batch": 1}, **RUNTIME).model.graph.node
    }


def test_a_named_release_allows_what_it_added():
    def kernel(spec, release):
        return kernel_of(sw.optimize(spec.model(), target=f"onnxruntime:{release}"))

    assert len(kernel(DECODER, "1.31").input) <= OLD_INPUTS < len(kernel(DECODER, "1.32").input)
    assert kernel(DECODER, "2.0.1") == kernel(DECODER, "1.32")
    assert kernel(NOT_CAUSAL, "1.29").op_type == "MultiHeadAttention"
    assert attributes_of(kernel(NOT_CAUSAL, "1.30"))["causal"] == 0
    for spec in DECODER, NOT_CAUSAL:
        assert fused(spec, **INSTALLED).attention.fused == 1


def test_a_soft_cap_is_fused_only_where_every_release_is_right():
    assert fused(Spec(softcap=True), **STANDARD).attention.fused == 1
    for options, spec, reason in [
        (STANDARD, replace(DECODER, softcap=True), "before 1.27 is wrong"),
        (STANDARD, Spec(softcap=True, mask="causal"), "before 1.27 is wrong"),
        (RUNTIME, Spec(softcap=True), "needs --target onnxruntime:1.30"),
    ]:
        assert reason in fused(spec, **options).attention.left[0].reason


@pytest.mark.parametrize("spec", [DECODER, NOT_CAUSAL])
def test_standard_attention_shares_heads_only_at_an_opset_that_1_23_does_not_load(spec):
    at_23 = attributes_of(kernel_of(fused(spec, opset=23)))
    at_24 = attributes_of(kernel_of(sw.optimize(spec.model(), opset=24)))
    assert at_23["q_num_heads"] == at_23["kv_num_heads"]
    assert (at_24["q_num_heads"], at_24["kv_num_heads"]) == (4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "onnxruntime:1.22"}, "1.23 and later"),
        ({"target": "onnxruntime:new"}, "written as in onnxruntime:1.32"),
        ({"target": "onnx:1.32"}, "written as in onnxruntime:1.32"),
        ({"target": "onxruntime:1.32"}, "unknown target"),
        ({"target": "onnxruntime", "opset": 24}, "1.23 cannot load opset 24: .* onnxruntime:1.24"),
    ],
    ids=str,
)
def test_a_target_that_cannot_be_met_is_an_error(options, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.optimize(DECODER.model(), **options)


def test_a_result_for_a_later_release_is_not_called_broken(monkeypatch):
    def refuse(*_):
        raise sw.VerificationError("the optimised model is broken")

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32):  # an older one refuses it by itself
        monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
        monkeypatch.setattr("shapewise.runtime.verification.Verifier.verify", refuse)
    with pytest.raises(sw.UsageError, match=r"cannot verify: the result is for onnxruntime 1\.32 and later"):
        sw.optimize(DECODER.model(), target="onnxruntime:1.32", verify=True)


def test_the_command_takes_a_release(tmp_path):
    onnx.save(Spec().model(), path := tmp_path / "m.onnx")
    report = run_json("optimize", path, "--target", "onnxruntime:1.32")
    assert (report["target"], report["attention"]["fused"]) == ("onnxruntime:1.32", 1)
    assert sw.list_rules("default", target="onnxruntime:1.32") == sw.list_rules("default", target="onnxruntime")


@pytest.mark.parametrize(
    ("node", "last"),
    [
        *((f"{name}(x)", 21) for name in ("RandomNormalLike", "Bernoulli", "GlobalLpPool", "LpNormalization")),
        ("QuantizeLinear(x, scale)", 22),
    ],
)
def test_the_opset_stops_where_a_kernel_would_be_missing(node, last):
    result = sw.optimize(model(f"(float[n,2,3] x, float scale) => (y) {{ y = {node} }}", 18), opset=23)
    onnxruntime.InferenceSession(result.model.SerializeToString())
    assert result.model.opset_import[0].version == last
    assert f"not 23: onnxruntime 1.23 cannot run its {node.partition('(')[0]}" in result.skipped["opset"]


@pytest.mark.parametrize(
    ("padding", "opset"),
    [
        ("pads = [1, 1]", 23),
        ("pads = [2, 1]", 18),
        ('auto_pad = "SAME_UPPER"', 18),
        ("ceil_mode = 1, strides = [3]", 18),
    ],
)
def test_an_average_over_uneven_padding_keeps_its_opset(padding, opset):
    pool = f"(float[1,1,8] x) => (y) {{ y = AveragePool<kernel_shape = [4], count_include_pad = 1, {padding}>(x) }}"
    proto = model(pool, 18)
    result, feeds = sw.optimize(proto, opset=23).model, {"x": np.arange(8, dtype=np.float32).reshape(1, 1, 8)}
    assert result.opset_import[0].version == opset
    assert_same(outputs_of(proto)(feeds), outputs_of(result)(feeds))


@pytest.mark.parametrize(("opset", "left"), [(18, ["AveragePool"]), (19, ["Pad", "AveragePool"])])
def test_an_uneven_pad_joins_an_average_only_where_every_release_counts_it(opset, left):
    text = """(float[1,1,8] x) => (y) <int64[6] pads = {0, 0, 2, 0, 0, 1}> {
        p = Pad(x, pads) y = AveragePool<kernel_shape = [4]>(p) }"""
    assert operators(rewritten(text, opset=opset)) == left

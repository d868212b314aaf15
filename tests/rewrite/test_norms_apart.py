"""onnxruntime's own optimised graph shows whether it fuses a sum into its layer norm."""

import pytest

import shapewise as sw

from support.encoder import encoder, operators_in, operators_when_loaded, with_weights
from support.models import model
from support.rewrites import operators, rewritten

FUSED = "SkipLayerNormalization"
SIZES = [{"b": 1, "n": 1}, {"b": 2, "n": 5}]


def graph(nodes, inputs="float[b,n,4] x, float[b,n,4] z", outputs="float[b,n,4] y"):
    return with_weights(model(f"({inputs}) => ({outputs}) {{ {nodes} }}"), w=4)


@pytest.mark.parametrize("opset", [11, 17])
def test_no_norm_is_fused_for_onnxruntime(opset, tmp_path):
    proto = encoder(opset)
    assert operators_when_loaded(sw.optimize(proto, "default-NormApart", target="onnxruntime").model, tmp_path)[FUSED]
    result = rewritten(proto, target="onnxruntime", sizes=SIZES)
    loaded = operators_when_loaded(result.model, tmp_path)
    assert (result.applied["NormApart"], loaded[FUSED], loaded["LayerNormalization"]) == (3, 0, 3)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_second_run_leaves_the_reshapes(opset, target):
    first = sw.optimize(encoder(opset), target="onnxruntime").model
    assert sw.optimize(first, target=target).applied == {}


def test_the_default_target_adds_nothing_where_the_original_is_fused_too():
    assert "NormApart" not in sw.optimize(encoder()).applied
    assert sw.optimize(encoder(), "NormApart").applied == {"NormApart": 3}


def test_the_default_target_does_not_bring_the_fusion_about(tmp_path):
    """The computed target hides the shape from onnxruntime, until it is tidied away."""
    proto = graph(
        """sizes = Shape(x)  same = Abs(sizes)  hidden = Reshape(x, same)
        total = Add(hidden, z)  y = LayerNormalization(total, w, w)"""
    )
    tidied = sw.optimize(proto, "default-NormApart").model
    fused = [operators_when_loaded(each, tmp_path)[FUSED] for each in (proto, tidied, rewritten(proto).model)]
    assert fused == [0, 1, 0]


@pytest.mark.parametrize(
    "proto",
    [
        graph("total = Add(x, z)  normal = LayerNormalization(total, w, w)  y = Mul(total, normal)"),
        graph("total = Add(x, w)  y = LayerNormalization(total, w, w)"),
        graph("total = Add(x, z)  y = LayerNormalization(total, w, w)", "float[n,4] x, float[n,4] z", "float[n,4] y"),
    ],
    ids=["read elsewhere", "broadcast", "rank 2"],
)
def test_a_sum_that_onnxruntime_leaves_gets_no_reshape(proto, tmp_path):
    result = rewritten(proto, target="onnxruntime")
    assert "Reshape" not in operators(result) and not operators_when_loaded(result.model, tmp_path)[FUSED]


def test_a_sum_in_a_branch_gets_one(tmp_path):
    proto = graph(
        """y = If(flag) <then_branch = a () => (float[b,n,4] p) { total = Add(x, z)  p = LayerNormalization(total, w, w) },
        else_branch = b () => (float[b,n,4] q) { q = Neg(x) }>""",
        "float[b,n,4] x, float[b,n,4] z, bool flag",
    )
    result = rewritten(proto, target="onnxruntime", values={"flag": True})
    assert [operators_when_loaded(each, tmp_path)[FUSED] for each in (proto, result.model)] == [1, 0]


def test_the_fused_kernel_can_still_be_named():
    first = sw.optimize(encoder(), "default+SkipLayerNormalization", target="onnxruntime")
    assert operators_in(first.model)[FUSED] == 3 and "NormApart" not in first.applied

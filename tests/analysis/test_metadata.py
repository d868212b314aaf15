import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model

ALL = {"tags": True, "reuse": True, "cost": True}
CHAIN = (
    "(float[N,4] x) => (float[N,2] y) <float[4,2] w = {1,2,3,4,5,6,7,8}> { a = Abs(x) b = Relu(a) y = MatMul(b, w) }"
)
BRANCHES = """(float[N] x, bool c) => (float[N] y) {
    y = If(c) <then_branch = yes () => (float[N] p) { a = Abs(x) p = Neg(a) },
               else_branch = no () => (float[N] q) { b = Neg(x) q = Abs(b) }> }"""


def entries(holder):
    return {entry.key: entry.value for entry in holder.metadata_props}


def test_each_family_of_keys():
    graph = sw.analyze(model(CHAIN)).annotated(**ALL).graph
    assert entries(graph.node[2]) == {
        "onnx_light.node_tag": "weight",
        "onnx_light.release_after": "b",
        "shapewise.macs": "8*N",
        "shapewise.flops": "16*N",
        "shapewise.traffic": "24*N+32",
    }
    assert entries(graph.node[1])["onnx_light.inplace_reuse"] == "0:0:equal"
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        assert entries(value) == {"onnx_light.value_tag": "weight"}
    assert entries(sw.analyze(model(CHAIN)).at(N=3).annotated(cost=True).graph.node[2])["shapewise.macs"] == "24"


def test_a_narrower_output_reuses_a_greater_input():
    proto = model("(float[N] x) => (y) { a = Abs(x) y = Cast<to = 10>(a) }")
    assert entries(sw.analyze(proto).annotated(reuse=True).graph.node[1])["onnx_light.inplace_reuse"] == "0:0:greater"


def test_nodes_out_of_order_get_their_own_entries():
    proto = model("(float[N] x) => (y) { y = Relu(a) a = Abs(x) }")
    nodes = sw.analyze(proto).annotated(reuse=True).graph.node
    assert [entries(node).get("onnx_light.release_after") for node in nodes] == ["a", None]


@pytest.mark.parametrize("text", [CHAIN, BRANCHES])
def test_writing_twice_changes_nothing(text):
    once = sw.analyze(model(text)).annotated(**ALL)
    once.graph.node[0].metadata_props.add(key="theirs", value="last")
    assert sw.analyze(once).annotated(**ALL) == once


def test_stale_keys_go_and_others_stay():
    proto = model(CHAIN)
    for key in ("onnx_light.inplace_reuse", "theirs", "shapewise.macs", "shapewise.macs", "onnx_light.release_after"):
        proto.graph.node[0].metadata_props.add(key=key, value="old")
    node = sw.analyze(proto).annotated(reuse=True, cost=True).graph.node[0]
    assert [(entry.key, entry.value) for entry in node.metadata_props][:2] == [
        ("theirs", "old"),
        ("shapewise.macs", "0"),
    ]
    assert len(node.metadata_props) == 4


def test_branches_are_written_and_one_that_cannot_run_is_cleared():
    both = sw.analyze(model(BRANCHES)).annotated(**ALL)
    for branch in both.graph.node[0].attribute:
        assert entries(branch.g.node[1])["shapewise.traffic"] == "8*N"
        assert entries(branch.g.node[1])["onnx_light.release_after"] == branch.g.node[0].output[0]
    taken, dead = sw.analyze(both).with_inputs({"c": np.array(True)}).annotated(**ALL).graph.node[0].attribute
    assert entries(taken.g.node[1])["onnx_light.release_after"] == "a"
    assert entries(dead.g.node[1]) == {"onnx_light.node_tag": "weight"}


def test_a_name_with_a_semicolon_is_never_split():
    proto = model('(float[N] x) => (y) { "x;y" = Abs(x) "b:0" = Neg(x) y = Add("x;y", "b:0") }')
    written = sw.analyze(proto).annotated(reuse=True)
    assert entries(written.graph.node[2])["onnx_light.release_after"] == "b:0"
    assert "release: x;y, b:0\n" in sw.pretty_onnx(written, include_release=True)


def test_an_unknown_cost_is_no_zero():
    node = sw.analyze(model("(float[N] x) => (y) { y = local.Odd(x) }")).annotated(cost=True).graph.node[0]
    assert entries(node)["shapewise.flops"] == "unknown_flops_0"


@pytest.mark.parametrize("version", [3, 8, 10])
def test_the_ir_version_stays_and_the_model_runs(version):
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = model("(float[N] x) => (float[N] y) { a = Abs(x) y = Neg(a) }", opset=8)
    proto.ir_version = version
    written = sw.analyze(proto).annotated(**ALL)
    assert written.ir_version == version and entries(written.graph.node[1])
    onnx.checker.check_model(written, full_check=True)
    session = onnxruntime.InferenceSession(written.SerializeToString(), providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.float32([-1, 2])})[0].tolist() == [-1, -2]

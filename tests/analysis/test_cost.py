import pytest
from onnx import helper

import shapewise as sw

from support.models import model

TIED = """(int64[N] ids) => (y) <float[3,2] table = {1, 2, 3, 4, 5, 6}, int64[2] shape = {-1, 2}> {
    rows = Gather(table, ids) flat = Reshape(rows, shape)
    gain = Constant<value = float[2] {1, 2}>() half = Constant<value_float = 0.5>() scale = Mul(gain, half)
    scaled = Mul(flat, scale) turned = Transpose(table) y = MatMul(scaled, turned) }"""


def test_each_figure_by_hand():
    analysis = sw.analyze(model(TIED))
    n = sw.Dim("N")
    assert analysis.macs == 6 * n
    assert analysis.flops == 2 * 6 * n + 2 * n + 2
    gather, mul, matmul = 8 * n + 8 * n + 8 * n, 8 * n + 8 + 8 * n, 8 * n + 24 + 12 * n
    assert analysis.traffic == gather + mul + matmul
    assert analysis.parameters == 6 + 2
    assert analysis.weight_bytes == 24 + 16 + 8 + 4
    assert (analysis.load_macs, analysis.load_flops, analysis.load_bytes) == (0, 2, 8 + 24)


def test_the_nodes_add_up_and_a_weight_belongs_to_its_first_user():
    analysis = sw.analyze(model(TIED)).at(N=5)
    for figure in ("macs", "flops", "traffic", "parameters", "weight_bytes"):
        assert sum(getattr(node, figure) for node in analysis.nodes) == getattr(analysis, figure)
    assert {node.name: node.parameters for node in analysis.nodes if node.parameters} == {"rows": 6, "scaled": 2}
    assert [node.name for node in analysis.nodes if node.load_time] == ["gain", "half", "scale", "turned"]


def test_a_function_costs_at_each_call_and_stores_its_weights_once():
    text = """(float[N,2] x) => (y) { h = local.F(x) y = local.F(h) }
        <domain: "local", opset_import: ["": 21]> F (a) => (b) {
            w = Constant<value = float[2,2] {1, 2, 3, 4}>() t = Transpose(w) b = MatMul(a, t) }"""
    analysis = sw.analyze(model(text)).at(N=3)
    assert (analysis.macs, analysis.parameters, analysis.traffic) == (2 * 12, 4, 2 * (24 + 16 + 24))


def test_random_numbers_are_made_in_every_run():
    analysis = sw.analyze(model("(float[2] x) => (y) { r = RandomNormal<shape = [2]>() e = Exp(r) y = Add(x, e) }"))
    assert not any(node.load_time for node in analysis.nodes)


@pytest.mark.parametrize(
    ("name", "scopes", "module"),
    [
        ("/encoder/layer.0/attention/MatMul", None, "encoder.layer.0.attention"),
        ("/layer1/layer1.0/conv1/Conv", None, "layer1.0.conv1"),
        ("Relu_3", None, ""),
        ("node_relu", "['', 'model', 'model.mlp', 'relu']", "model.mlp"),
        ("node_relu", "[[[", ""),
    ],
)
def test_modules_come_from_names_or_metadata(name, scopes, module):
    proto = model("(float[2] x) => (y) { y = Relu(x) }")
    proto.graph.node[0].name = name
    if scopes:
        helper.set_metadata_props(proto.graph.node[0], {"pkg.torch.onnx.name_scopes": scopes})
    assert sw.analyze(proto).nodes[0].module == module

import pytest

import shapewise as sw
from shapewise.cost.placeholders import known_part
from shapewise.opkit import registry

from support.models import model


def test_an_unknown_operator_stops_only_what_depends_on_it():
    analysis = sw.analyze(model("(float[N,2] x) => (y, z) { m = local.Mystery(x) y = Transpose(m) z = Relu(x) }"))
    assert [(gap.node, gap.op_type) for gap in analysis.gaps] == [("m", "Mystery")]
    assert (analysis.shape("y"), analysis.shape("z")) == (None, (sw.Dim("N"), 2))
    assert isinstance(analysis.at(N=3).flops, sw.Dim)
    assert known_part(analysis.at(N=3).flops) == 6


def test_declared_shapes_carry_on_behind_an_unknown_operator():
    text = """(float[N,2] x) => (y) <float["2*N",5,other] m> { m = local.Mystery(x) y = Transpose(m) }"""
    analysis = sw.analyze(model(text))
    (unknown,) = analysis.unknowns
    assert list(map(str, analysis.shape("y"))) == [unknown.name, "5", "2*N"]
    assert analysis.at(N=4).shape("y")[1:] == (5, 8)
    assert "'m'" in analysis.assumptions[0]


@pytest.mark.parametrize(
    ("op_type", "node", "has_body"), [("HardSwish", "HardSwish(x)", True), ("Tan", "Tan(x)", False)]
)
def test_onnx_fills_in_for_a_missing_rule(monkeypatch, op_type, node, has_body):
    monkeypatch.delitem(registry.registered(), ("", op_type))
    analysis = sw.analyze(model(f"(float[N,2] x) => (y) {{ h = {node} y = Flatten<axis = 0>(h) }}"))
    assert analysis.shape("y") == (1, sw.Dim("2*N"))
    assert bool(analysis.gaps) != has_body


@pytest.mark.parametrize("node", ["MatMul(x)", "Cast(x)", 'Concat<axis = "first">(x, x)', "Reshape(x)"])
@pytest.mark.malformed
def test_a_malformed_node_is_a_gap(node):
    assert [gap.node for gap in sw.analyze(model(f"(float[N,2] x) => (y) {{ y = {node} }}")).gaps] == ["y"]


def test_declared_shapes_count_only_downstream_of_an_unknown_operator():
    text = "(float[N,M] x) => (m, float[3] y, float[7] z) { m = local.Mystery(x) y = Squeeze(x) z = Relu(m) }"
    analysis = sw.analyze(model(text))
    assert (analysis.shape("y"), analysis.shape("z")) == (None, (7,))


def test_a_stale_declared_shape_does_not_limit_the_inputs():
    text = "(float[N,4] x) => (y, z) <float[1,4] m> { m = local.Mystery(x) y = Concat<axis=1>(x, m) z = Add(x, x) }"
    analysis = sw.analyze(model(text))
    assert list(map(str, analysis.requirements)) == ["N == 1 (in the shapes that the file declares)"]
    assert analysis.at(N=2).shape("z") == (2, 4)
    assert "declares" in analysis.at(N=2).gaps[-1].reason


@pytest.mark.parametrize(("name", "unknowns"), [("None", 2), ("unk", 2), ("*", 2), ("unk__7", 1)])
def test_placeholders_tie_nothing(name, unknowns):
    analysis = sw.analyze(model(f'(float[N] x) => (float["{name}","{name}"] y) {{ y = local.Mystery(x) }}'))
    assert len(set(analysis.shape("y"))) == unknowns

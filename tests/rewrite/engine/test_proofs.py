"""Only a proof lets a rewrite in."""

import numpy as np
import pytest

import shapewise as sw
from shapewise.analysis.proofs import Status, implies_by_cases, judge
from shapewise.dims import eq, ge, le, maximum, minimum, symbol
from shapewise.rewrite.engine import registry
from shapewise.rewrite.engine.registry import RewriteRule

from support.cli import run, saved
from support.models import model
from support.rewrites import assert_same, operators, outputs_of, rewritten
from support.shared import corpus, needs_shared

N, KEPT = symbol("n", 0), symbol("kept", 0)


@pytest.mark.parametrize(
    ("premises", "claim", "status"),
    [
        ([eq(N % 8, 0)], eq(N // 4 * 4, N), Status.PROVED),
        ([eq(N % 4, 0)], eq(N // 8 * 8, N), Status.REFUTED),
        ([eq(KEPT + 1, N + 1)], eq(KEPT, N), Status.PROVED),
        ([le(KEPT, N)], eq(KEPT, N), Status.UNKNOWN),  # the data may always keep everything
        ([eq(N % 8, 0), *(ge(N + minimum(N, k), k) for k in range(2, 90))], eq(N // 4 * 4, N), Status.PROVED),
    ],
)
def test_a_claim_is_proved_refuted_or_unknown(premises, claim, status):
    assert judge([(each,) for each in premises], (claim,), {"n"}).status is status


def mine(op_type, function=lambda edit, node: node.inputs[0]):
    return RewriteRule("Mine", "", function, (op_type,))


def with_custom_domain(text):
    proto = model(text)
    proto.opset_import.add(domain="my", version=1)
    return proto


COMPRESS = "(float[n] x, bool[n] keep) => (float[?] y) { some = Compress<axis = 0>(x, keep) y = Neg(some) }"


@pytest.mark.parametrize(
    ("op_type", "text"),
    [
        ("Compress", COMPRESS),
        ("Unique", "(float[n] x) => (float[?] y) { some = Unique(x) y = Neg(some) }"),
        ("Slice", "(float[n] x, int64[1] a, int64[1] b) => (float[?] y) { some = Slice(x, a, b) y = Neg(some) }"),
        ("Squeeze", "(float[n,m] x) => (y) { some = Squeeze(x) y = Neg(some) }"),
        ("Transpose", "(float[n,m] x) => (y) { some = Squeeze(x) turned = Transpose(some) y = Neg(turned) }"),
        ("Add", "(float[n,m] x, float[m] b) => (y) { some = Squeeze(x) sum = Add(some, b) y = Neg(sum) }"),
        ("my.Op", "(float[n] x) => (y) { some = my.Op(x) y = Neg(some) }"),
        ("Cast", "(float[n] x) => (y) { some = my.Op(x) cast = Cast<to = 1>(some) y = Neg(cast) }"),
    ],
)
def test_a_node_stays_unless_its_input_is_proved_to_have_its_type_and_shape(op_type, text):
    result = sw.optimize(with_custom_domain(text), mine(op_type))
    assert not result.applied and result.skipped["Mine"].startswith("it is unproved that")


def test_the_report_says_what_is_unproved(tmp_path, monkeypatch):
    registry.all_rules()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    plugin = tmp_path / "plugin.py"
    plugin.write_text("import shapewise\nshapewise.rewrite_rule('NoCompress', 'Compress')(lambda e, n: n.inputs[0])")
    lines = run("optimize", saved(tmp_path, COMPRESS), "--plugin", str(plugin), "--rules", "NoCompress").lines
    assert any("NoCompress it is unproved that float[n] is the same as float[" in line for line in lines)


def test_a_difference_beyond_the_search_is_no_proof():
    text = "(float[n] x) => (y) <int64[1] a = {0}, int64[1] b = {1000000}> { some = Slice(x, a, b) y = Neg(some) }"
    with pytest.raises(sw.VerificationError, match="n=1000001"):
        sw.optimize(model(text), mine("Slice"))


def test_a_new_operator_needs_a_rule_for_its_shapes():
    proto = with_custom_domain("(float[n] x) => (float[n] y) { y = Relu(x) }")
    fused = mine("Relu", lambda edit, node: edit.add("my.FastRelu", node.inputs[0]))
    assert "the new one is unknown" in sw.optimize(proto, fused).skipped["Mine"]


def test_a_new_node_whose_requirements_are_unknown_stays_out():
    def by_way_of_a_reshape(edit, node):
        pair = edit.add("Reshape", edit.add("Squeeze", node.inputs[0]), edit.store([2]))
        return edit.add("Add", node.inputs[0], edit.add("Cast", edit.add("Size", pair), to=1))

    result = sw.optimize(model("(float[n] x) => (float[n] y) { y = Relu(x) }"), mine("Relu", by_way_of_a_reshape))
    assert operators(result) == ["Relu"] and "unproved" in result.skipped["Mine"]


def assert_both_refuse(proto, result, feeds):
    for each in (proto, result.model):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            outputs_of(each)(feeds)


def test_a_node_whose_requirements_are_unknown_stays():
    proto = model("""(float[n,m] x) => (int64[2] y) <int64[2] target = {2, 3}> {
        some = Squeeze(x) six = Reshape(some, target) y = Shape(six) }""")
    assert_both_refuse(proto, sw.optimize(proto), {"x": np.ones((2, 2), np.float32)})


def test_a_requirement_in_a_loop_that_changes_its_shapes_stays():
    proto = model("""(float[n] x) => (y) <int64 twice = {2}, int64[1] three = {3}, float[1] first = {1}> {
        y = Loop(twice, "", first) <body = body (int64 i, bool go, float[?] state) => (bool on, float[?] longer) {
            on = Identity(go) fixed = Reshape(x, three) size = Shape(fixed) sizes = Cast<to = 1>(size)
            squared = Mul(state, state) twice_as_long = Concat<axis = 0>(state, squared) longer = Add(twice_as_long, sizes)
        }> }""")
    result = sw.optimize(proto)
    assert_both_refuse(proto, result, {"x": np.ones(4, np.float32)})
    feeds = {"x": np.ones(3, np.float32)}
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


@pytest.mark.parametrize("source", ["Squeeze", "my.Op"])
@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Identity(u) b = Dropout(a) y = Relu(b)", ["Relu"]),
        ("a = Neg(u) b = Neg(a) y = Relu(b)", ["Relu"]),
        ("a = Softmax(u) b = Softmax(u) y = Add(a, b)", ["Softmax", "Add"]),
        ("a = Sin(u) b = Add(a, u) c = Add(u, a) y = Sub(b, c)", ["Sin", "Add", "Sub"]),
        ("c = IsNaN(u) d = Not(c) y = Where(d, u, two)", ["IsNaN", "Where"]),
        ("y = If(yes) <then_branch = a () => (p) { p = Sin(u) }, else_branch = b () => (q) { q = Cos(u) }>", ["Sin"]),
    ],
)
def test_the_graphs_structure_proves_what_no_shape_shows(source, nodes, left):
    text = f"(float[n,m] x) => (y) <float two = {{2}}, bool yes = {{1}}> {{ u = {source}(x) {nodes} }}"
    result = rewritten(model(text)) if source == "Squeeze" else sw.optimize(with_custom_domain(text))
    assert operators(result)[1:] == left


def test_an_unknown_operator_may_magnify_a_last_bit():
    text = "(float[n] x) => (y) <float a = {0.1}, float b = {7}> { p = Mul(x, a) q = Mul(p, b) y = my.Op(q) }"
    result = sw.optimize(with_custom_domain(text))
    assert operators(result) == ["Mul", "Mul", "Op"] and "later Op may magnify" in result.skipped["MulMul"]


@needs_shared
def test_a_proof_that_outgrows_the_longest_formula_stops_nothing():
    once = sw.optimize(corpus().load("gpt2_script")).model
    assert len(sw.optimize(once).model.graph.node) <= len(once.graph.node)


@pytest.mark.parametrize("op_type", ["Clip", "Dropout"])
@pytest.mark.parametrize(("x", "scalar"), [("x", "x"), ("x", "some"), ("some", "x"), ("some", "some")])
def test_a_new_node_may_not_need_a_tensor_to_have_one_element(op_type, x, scalar):
    def with_scalar(edit, node):
        values = {"x": edit.graph.inputs[0], "some": edit.graph[0].outputs[0]}
        return edit.add(op_type, values[x], values[scalar])

    text = f"(float[n] x, int64[r] s) => (y) {{ some = Reshape(x, s) a = Relu({x}) y = Add(a, some) }}"
    result = sw.optimize(model(text), mine("Relu", with_scalar))
    assert not result.applied and "Mine" in result.skipped


@pytest.mark.parametrize(("window", "follows"), [(3, True), (1, False)])
def test_a_check_on_a_window_implies_the_check_on_the_whole(window, follows):
    """Two lengths must be equal, or one be 1. A window of one row would be broadcast at any odd length."""
    half = (N + 1) // 2
    left_out = 2 * maximum(0, half - window)
    on_window = eq(2 * half - left_out, N - left_out), eq(N - left_out, 1)
    assert implies_by_cases(on_window, (eq(2 * half, N), eq(N, 1))) == follows

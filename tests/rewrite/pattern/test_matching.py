"""Patterns as users write them."""

import pytest

import shapewise as sw
from shapewise.patterns import Mismatch, const, op, optional, var, variables
from shapewise.rewrite.engine import registry

from support.cli import run, run_json, saved
from support.models import model
from support.rewrites import operators, rewritten

x, y, z = variables("x y z")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    registry.all_rules()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))


def misses(pattern, text, function=None):
    def whole(edit):
        raise Mismatch("matched")

    rule = sw.rewrite_rule("Probe", pattern)(function or whole)
    return [miss.reason for miss in sw.optimize(model(text), rule, explain="Probe").misses["Probe"]]


def body(nodes, constants=""):
    return f"(float[n,4] a, float[n,4] b, float[m,4] c) => (out) <float two = {{2}}{constants}> {{ {nodes} }}"


@pytest.mark.parametrize(
    ("pattern", "nodes", "reason"),
    [
        (op.Concat(x, y), "out = Concat<axis = 0>(a, b)", "matched"),
        (op.Concat(x, y), "out = Concat<axis = 0>(a, b, c)", "the Concat that makes 'out' has more than 2 inputs"),
        (op.Concat(x, y, ...), "out = Concat<axis = 0>(a, b, c)", "matched"),
        (op.Concat(x, y, z), "out = Concat<axis = 0>(a, b)", "the Concat that makes 'out' lacks input 2"),
        (op.Concat(x, y, optional(z)), "out = Concat<axis = 0>(a, b)", "matched"),
        (op.Concat(x, x), "out = Concat<axis = 0>(a, b)", "x would be both 'a' and 'b'"),
        (op.Concat(x, y, axis=1), "out = Concat<axis = 0>(a, b)", "the Concat that makes 'out' has axis=0, not 1"),
        (op.Softmax(x, axis=-1), "out = Softmax(a)", "matched"),
        (op.Clip(x, None, 2), "out = Clip(a, , two)", "matched"),
        (op.Clip(x, None, 2), "out = Clip(a, two, two)", "the Clip that makes 'out' has input 1"),
        (x / y, "out = Div(a, b)", "matched"),
        (x / 2, "out = Div(a, two)", "matched"),
        (x * 0.5, "out = Div(a, two)", "matched"),
        (x * 3, "out = Mul(two, a)", "'two' is 2, not 3"),
        (2 - x, "out = Sub(a, two)", "'a' is not the constant 2"),
        (-x, "out = Neg(a)", "matched"),
        (x + const("k"), "out = Add(two, a)", "matched"),
        (x + const("k"), "out = Add(a, b)", "'b' is not a constant"),
        (op.Relu(op.Abs(x) | op.Neg(x)), "t = Exp(a) out = Relu(t)", "'t' comes from Exp, not from Abs or Neg"),
        (op.Abs(x) + y, "t = Abs(a) u = Exp(t) out = Add(t, u)", "'t' is needed outside the pattern too"),
        (op.Abs(x).shared() + y, "t = Abs(a) u = Exp(t) out = Add(t, u)", "matched"),
        (op.Concat(var("p", ["N", 4]), var("q", ["N", ...])), "out = Concat<axis = 0>(a, b)", "matched"),
        (op.Concat(var("p", ["N", 4]), var("q", ["N", 4])), "out = Concat<axis = 0>(a, c)", "'c' is float[m,4], whose m is not proved to be n"),
        (op.Relu(var("p", ["N"])), "out = Relu(a)", "'a' is float[n,4], which has another rank than ['N']"),
        (op.Relu(x).where(lambda edit, x: edit.fact(x).rank == 3, "it is flat"), "out = Relu(a)", "it is flat"),
    ],
)  # fmt: skip
def test_what_matches_and_why_not(pattern, nodes, reason):
    assert misses(pattern, body(nodes))[0] == reason


@pytest.mark.parametrize(("order", "reason"), [("p, q", "matched"), ("q, p", "'q' is output 1 of its Split, not output 0")])  # fmt: skip
def test_outputs_are_told_apart(order, reason):
    halves = op.Split(x)
    text = body(f"p, q = Split<axis = 1, num_outputs = 2>(a) out = Sub({order})")
    assert misses(halves[0] - halves[1], text) == [reason]


def test_attributes_and_sizes_are_captured():
    seen = []
    pattern = op.Softmax(var("x", ["rows", "columns"]), axis=var("axis"))
    misses(pattern, body("out = Softmax(a)"), lambda edit, rows, columns, axis: seen.append((rows, columns, axis)))
    assert [tuple(map(str, each)) for each in seen] == [("n", "4", "-1")]


def both_products():
    @sw.rewrite_rule("Both", op.MatMul(x, y), op.MatMul(x, z))
    def both(edit, x, y, z):
        product = edit.add("MatMul", x, edit.add("Concat", y, z, axis=1))
        return edit.add_node("Split", [product], {"axis": 1, "num_outputs": 2}, 2).outputs

    return both


def test_several_roots_are_replaced_together_and_stay_in_order():
    text = """(float[n,4] a, float[4,4] v, float[4,4] w) => (p, q) {
        first = MatMul(a, v) p = Relu(first) late = Neg(w) q = MatMul(a, late) }"""
    assert operators(rewritten(text, both_products())) == ["Neg", "Concat", "MatMul", "Split", "Relu"]


def test_roots_that_depend_on_each_other_are_left():
    text = "(float[4,4] a, float[4,4] v) => (q) { first = MatMul(a, v) late = Neg(first) q = MatMul(a, late) }"
    assert rewritten(text, both_products()).applied == {}


def test_a_pass_sees_the_whole_graph():
    @sw.rewrite_pass("NoAbs")
    def no_abs(edit):
        nodes = [node for node in edit.graph if node.op_type == "Abs"]
        return {node.outputs[0]: edit.add("Max", *node.inputs, edit.add("Neg", *node.inputs)) for node in nodes}

    assert operators(rewritten(body("t = Sin(a) out = Abs(t)"), no_abs)) == ["Sin", "Neg", "Max"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: op.Rellu(x), "did you mean 'Relu'"),
        (lambda: op.Relu(x, y), "no Relu takes 2 inputs"),
        (lambda: op.Softmax(x, axes=1), "unknown attribute 'axes'"),
        (lambda: op.Relu("x"), "an input of a pattern"),
        (lambda: var("x", [..., ...]), "at most one"),
        (lambda: sw.rewrite_rule("Probe", x), "ends in an operator"),
        (lambda: sw.rewrite_rule("Probe", -x)(lambda edit, y: None), "unknown capture 'y'"),
    ],
)
def test_a_pattern_is_checked_when_it_is_built(build, message):
    with pytest.raises(sw.UsageError, match=message):
        build()


GELU = """(float[n,4] a) => (out) <float root = {%s}, float one = {1}, float half = {0.5}, float[4,1] w = {1, 2, 3, 4}> {
    scaled = Div(a, root) erf = Erf(scaled) sum = Add(erf, one) product = Mul(a, sum) gelu = Mul(product, half)
    out = MatMul(gelu, w) }"""


def test_explain_shows_the_nearest_miss_first(tmp_path):
    path = saved(tmp_path, GELU % 1.5)
    nearest = run_json("optimize", path, "--rules=Gelu", "--explain", "gelu")["misses"]["Gelu"][0]
    assert nearest == {"tensor": "gelu", "matched": 5, "reason": "'root' is 1.5, not 1.414214"}
    assert "gelu 5 'root' is 1.5, not 1.414214" in run("optimize", path, "--rules=Gelu", "--explain=Gelu").lines


def test_a_region_that_the_runtime_fuses_is_protected():
    result = sw.optimize(model(GELU % 1.4142135, 17), explain=["Gelu", "MulIntoWeight"])
    assert result.misses["Gelu"][0].reason == "it needs opset 20, and the model has 17"
    assert result.misses["MulIntoWeight"][0].reason == "it would break up the Gelu that ends at 'gelu'"
    assert sw.optimize(model(GELU % 1.5, 17)).applied == {"MulIntoWeight": 1}

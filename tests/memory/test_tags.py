import pytest
from onnx import helper

from shapewise.memory.tags import find_tags

from support.models import model


def tags_of(text, names):
    tags = find_tags(model(text).graph)
    return [tags.of_value(name) for name in names.split()]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Reshape(x, a)", "shape"),
        ("Expand(x, a)", "shape"),
        ("ConstantOfShape(a)", "shape"),
        ("Tile(x, a)", "shape"),
        ("Split(x, a)", "shape"),
        ("TopK(x, a)", "shape"),
        ("Slice(x, a, b, c, d)", "shape shape axes shape"),
        ("Resize(x, a, b, c)", "weight weight shape"),
        ("Pad(x, a, b, c)", "shape weight axes"),
        ("Squeeze(x, a)", "axes"),
        ("Unsqueeze(x, a)", "axes"),
        ("ReduceMean(x, a)", "axes"),
        ("CumSum(x, a)", "axes"),
        ("com.microsoft.ExpandDims(x, a)", "axes"),
        ("Attention(x, a, b)", "weight weight"),
        ("Gather(x, a)", "weight"),
        ("local.Reshape(x, a)", "weight"),
        ("local.Shape(x, a)", "weight"),
    ],
)
def test_operands(call, expected):
    found = tags_of(f"(x, a, b, c, d) => (y) {{ y = {call} }}", "x y a b c d")
    assert found == ["weight", "weight", *expected.split(), *["weight"] * (4 - len(expected.split()))]


def test_a_role_passes_back_but_not_to_operands_with_their_own():
    text = "(x, n, zero, rest) => (y) { m = Unsqueeze(n, zero) s = Concat<axis = 0>(m, rest) y = Reshape(x, s) }"
    assert tags_of(text, "s m n rest zero x") == ["shape"] * 4 + ["axes", "weight"]


def test_a_tensor_in_both_roles_is_ambiguous():
    text = "(x, c) => (y) { a = Identity(c) s = Abs(c) h = Reshape(x, s) y = Squeeze(h, a) more = Neg(c) }"
    assert tags_of(text, "c a s more y") == ["ambiguous", "axes", "shape", "ambiguous", "weight"]


def test_what_is_measured_stays_data():
    text = """(x) => (y) { h = Relu(x) n = Size(h) k = ReduceSum(h) s = Concat<axis = 0>(n, k) y = Expand(x, s)
                           twice = Add(n, n) places = Range(n, twice, n) }"""
    assert tags_of(text, "x h n k twice places") == ["weight", "weight", "shape", "shape", "shape", "weight"]


def test_tags_cross_into_and_out_of_branches():
    text = """(x, c, a, p) => (y) {
        s = Shape(x)
        t, u = If(c) <then_branch = yes () => (i, j) { i = Abs(s) j = Identity(p) },
                      else_branch = no () => (k, l) { h = Squeeze(x, a) k = Shape(h) l = Neg(p) }>
        y = Reshape(x, u) }"""
    assert tags_of(text, "t p a c") == ["shape", "shape", "axes", "weight"]
    alone = model(text).graph.node[1].attribute[1].g
    assert [find_tags(alone).of_value(name) for name in "ahkl"] == ["axes", "weight", "shape", "weight"]


def test_a_role_passes_round_a_loop():
    text = """(x, n, go, first, step) => (last, ys) {
        last, ys = Loop(n, go, first) <body = b (i, on, s) => (on, next, y) { y = Expand(x, s) next = Abs(step) }> }"""
    assert tags_of(text, "first step last ys n") == ["shape", "shape", "shape", "weight", "weight"]


def test_unsorted_nodes_and_cycles():
    assert tags_of("(x) => (y) { y = Neg(s) s = Shape(x) p = Neg(q) q = Neg(p) }", "y p") == ["shape", "weight"]


def test_a_long_chain():
    nodes = [helper.make_node("Neg", [str(at)], [str(at + 1)]) for at in range(20_000)]
    nodes.append(helper.make_node("Squeeze", ["x", "10000"], ["y"]))
    tags = find_tags(helper.make_graph(nodes, "chain", [], []))
    assert tags.of_value("0") == tags.of_node(19_999) == "axes"

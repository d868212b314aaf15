import pickle

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.cli import DECODER
from support.models import model

ATTENTION = """(float[batch,seq,4] new, float[batch,past,4] cache, float[batch,1,total] mask) => (float[] y) {
    keys = Concat<axis = 1>(cache, new) turned = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(new, turned) y = Add(scores, mask) }"""


@pytest.fixture(scope="module")
def attention():
    return sw.analyze(model(ATTENTION))


def test_shapes_are_formulas_in_the_inputs(attention):
    assert attention.symbols == ("batch", "seq", "past", "total")
    assert attention.shape("scores") == (sw.Dim("batch"), sw.Dim("seq"), sw.Dim("past+seq"))
    assert attention.dtype("y") == onnx.TensorProto.FLOAT
    assert pickle.loads(pickle.dumps(attention.macs)) is sw.Dim("4*batch*seq*(past+seq)")


def test_the_model_is_never_changed():
    proto = model(ATTENTION)
    before = proto.SerializeToString()
    sw.analyze(proto).at(batch=1).annotated()
    assert proto.SerializeToString() == before


def test_sizes_come_in_any_order_and_any_subset(attention):
    partly = attention.at(seq=np.int64(3))
    assert partly.symbols == ("batch", "past", "total")
    assert partly.at({"batch": 2}, past=5, total="8").macs == 4 * 2 * 3 * 8
    assert attention.at(total="past+seq", past=0, seq=3).shape("mask") == (sw.Dim("batch"), 1, 3)


def test_tying_symbols_settles_a_requirement(attention):
    assert [(str(r), r.node) for r in attention.requirements] == [("past+seq == total or total == 1", "y")]
    tied = attention.at(total="past+seq")
    assert tied.requirements == ()
    assert tied.at(past=0).shape("y") == tuple(map(sw.Dim, ["batch", "seq", "seq"]))


def test_a_size_of_zero_is_derived_again():
    analysis = sw.analyze(model("(float[P] a, float[Q] b) => (y) { y = Add(a, b) }"))
    assert analysis.at(P=0, Q=1).shape("y") == (0,)
    assert analysis.at(Q=1).at(P=0).flops == 0


def test_a_refusal_names_the_node_the_shapes_and_the_nearest_sizes(attention):
    with pytest.raises(sw.ShapeError, match=r"'y' \(Add\).*float\[1,3,8\], float\[1,1,9\].*total=8"):
        attention.at(batch=1, seq=3, past=5, total=9)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"sequence": 1}, "batch, seq, past, total"),
        ({"seq": -1}, "negative"),
        ({"seq": 1.5}, "whole number"),
        ({"seq": True}, "whole number"),
        ({"seq": "long"}, "whole number"),
        ({"seq": 2**63}, "largest"),
        ({"seq": "past", "past": "seq+1"}, "itself"),
        ({"seq": "past-5", "past": 2}, "negative"),
    ],
)
def test_senseless_sizes_are_refused(attention, sizes, message):
    with pytest.raises(sw.UsageError, match=message):
        attention.at(sizes)


def test_input_shapes_give_sizes(attention):
    sized = attention.with_inputs({"new": (2, 3, 4), "cache": np.zeros((2, 0, 4))})
    assert (sized.symbols, sized.shape("scores")) == (("total",), (2, 3, 3))
    for shapes in ({"new": (2, 3, 5)}, {"new": (2, 3)}, {"new": (2, 3, 4), "cache": (1, 3, 4)}):
        with pytest.raises(sw.ShapeError, match="input"):
            attention.with_inputs(shapes)
    with pytest.raises(sw.UsageError, match="new, cache, mask"):
        attention.with_inputs({"x": (1,)})


def test_an_input_of_unknown_rank_takes_any_shape():
    analysis = sw.analyze(model("(float[] x) => (y) { y = Transpose(x) }"))
    assert analysis.shape("y") is None
    assert analysis.with_inputs({"x": (2, 3)}).shape("y") == (3, 2)


def test_a_formula_among_the_input_dimensions_is_solved():
    analysis = sw.analyze(model('(float[a] x, float[b] z, float["a + b"] m) => (y) { y = Relu(m) }'))
    assert analysis.symbols == ("a", "b")
    assert analysis.with_inputs({"m": (7,), "x": (3,)}).shape("z") == (4,)
    assert analysis.annotated().graph.input[2].type.tensor_type.shape.dim[0].dim_param == "a + b"


def test_a_default_is_an_assumption_and_can_be_replaced():
    analysis = sw.analyze(model("(float[6] x, int64[2] s = {2, 3}) => (y) { y = Reshape(x, s) }"))
    assert (analysis.inputs, analysis.shape("y")) == (("x",), (2, 3))
    assert "'s'" in analysis.assumptions[0]
    replaced = analysis.with_inputs({"s": np.array([3, 2])})
    assert (replaced.shape("y"), replaced.assumptions) == ((3, 2), ())


def test_an_unknown_takes_a_value_within_its_bound():
    analysis = sw.analyze(model("(float[N] x) => (y) { i = NonZero(x) y = Concat<axis = 1>(i, i) }"))
    (unknown,) = analysis.unknowns
    assert (unknown.node, str(unknown.bound)) == ("i", "N")
    assert analysis.at({unknown.name: 3}).at(N=5).shape("y") == (1, 6)
    assert analysis.at(N=5).unknowns[0].bound == 5
    with pytest.raises(sw.ShapeError, match="NonZero"):
        analysis.at({unknown.name: 6, "N": 5})


def test_the_same_work_on_the_same_data_gives_the_same_unknown():
    text = "(float[N] x) => (y) { a = Relu(x) b = Relu(x) i = NonZero(a) j = NonZero(b) y = NonZero(x) }"
    analysis = sw.analyze(model(text))
    assert analysis.shape("i") == analysis.shape("j") != analysis.shape("y")


def test_a_model_that_runs_at_no_size_says_where():
    text = """(float[2,K] x, float[3,4] a, float[5,4] b) => (y) { first = MatMul(x, a) y = MatMul(x, b) }"""
    with pytest.raises(sw.ShapeError, match=r"'y' \(MatMul\)"):
        sw.analyze(model(text))


def test_declared_shapes_are_hints():
    text = "(float[N,6] x) => (float[N,other] y) <float[1,6] h, int64[N,6] g> { h = Relu(x) g = Neg(h) y = Abs(g) }"
    analysis = sw.analyze(model(text))
    assert [str(conflict) for conflict in analysis.conflicts] == [
        "h is declared as float[1,6], but is float[N,6]",
        "g is declared as int64[N,6], but is float[N,6]",
    ]
    assert sw.analyze(analysis.annotated()).conflicts == ()


def test_annotating_twice_changes_nothing_and_keeps_notes():
    proto = model("(float[-1,2] x) => (float[] y) <float[] h> { h = Relu(x) g = Neg(h) y = Abs(g) }")
    proto.graph.value_info[0].doc_string = "a note"
    once = sw.analyze(proto).annotated()
    onnx.checker.check_model(once, full_check=True)
    assert once.graph.value_info[0].doc_string == "a note"
    assert sw.analyze(once).annotated() == once


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Relu(x) b = Add(a, c) c = Relu(b) y = Relu(c)", "cycle: node '[bc]'"),
        ("y = Add(x, z)", "'z' is undefined"),
        ("z = Relu(x)", "'y' is undefined"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
    ],
)
def test_what_is_no_graph_is_refused(nodes, message):
    with pytest.raises(sw.ModelError, match=message):
        sw.analyze(model(f"(float[N] x) => (y) {{ {nodes} }}"))


def test_a_function_that_calls_itself_is_refused():
    text = """(float[N] x) => (y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }"""
    with pytest.raises(sw.ModelError, match="nest more than"):
        sw.analyze(model(text))


def test_a_formula_that_explodes_is_refused():
    squarings = " ".join(f"v{at + 1} = Mul(v{at}, v{at})" for at in range(40))
    with pytest.raises(sw.ModelError, match="formula"):
        sw.analyze(model(f"(float[N] x) => (v40) {{ v0 = Shape(x) {squarings} }}"))


def test_the_order_in_which_sizes_are_given_changes_nothing():
    text = "(float[p] a, float[q] b, float[past] x) => (y) { r = Relu(a) s = Add(r, b) y = ReduceSum(s) }"
    analysis = sw.analyze(model(text))
    both_ways = analysis.at(past=0, p=50, q=50), analysis.at(past=0).at(p=50, q=50), analysis.at(p=50, q=50).at(past=0)
    assert [each.peak_memory for each in both_ways] == [4 * 4 * 50] * 3


@pytest.mark.parametrize("depth", [70, 600])
def test_subgraphs_that_nest_too_deep_are_refused_in_memory_too(depth):
    proto = model("(bool x) => (y) { y = Identity(x) }")
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.SetInParent()
    with pytest.raises(sw.ModelError, match="nest more than"):
        sw.analyze(proto)


def test_a_refusal_says_where_an_empty_cache_would_run():
    decoder = sw.analyze(DECODER)
    with pytest.raises(sw.ShapeError, match="give past=0"):
        decoder.at(seq=512)
    with pytest.raises(sw.ShapeError, match=r"seq=511$"):
        decoder.at(seq=513)

"""The calls that the other projects' own tests make."""

import onnx
import pytest

import shapewise as sw
from shapewise.compat import BasicShapeBuilder, GraphBuilder, OptimizationOptions, ShapesContext, SymTensor

from support.models import model

TEXT = """(float[n,4] x) => (float[?,?] y) <float a = {2}, float b = {3}> {
    size = Shape(x) unused = Neg(x) same = Identity(x) c = Add(a, b)
    both = Concat<axis = 0>(same, x) y = Mul(both, c) }"""


@pytest.mark.parametrize("part", [lambda proto: proto, lambda proto: proto.graph])
def test_a_shape_builder_answers_for_a_model_or_a_graph(part):
    builder, proto = BasicShapeBuilder(verbose=0), model(TEXT)
    builder.run_model(part(proto), exc=True)
    assert (builder.get_rank("y"), builder.has_type("y"), builder.has_rank("absent")) == (2, True, False)
    assert builder.evaluate_shape("y", {"n": 5}) == (10, 4)
    assert builder.value_as_shape("size") == ("n", 4)
    builder.update_shapes(proto)
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "2*n"


def test_exc_raises_for_a_node_that_is_not_understood():
    with pytest.raises(sw.UndecidedError, match="Mystery"):
        BasicShapeBuilder().run_model(model("(float[n] x) => (y) { y = local.Mystery(x) }"), exc=True)


def test_a_context_works_out_one_node_from_what_was_set():
    context = ShapesContext()
    context.set("x", SymTensor(1, ["n", 4]))
    context.compute_shape_node(onnx.helper.make_node("Transpose", ["x"], ["y"]))
    assert context.get("y").shape == (4, "n")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"patterns": None}, ["Add", "Concat", "Mul"]),
        ({"patterns": None, "constant_folding": True}, ["Concat", "Mul"]),
        ({"patterns": "default", "constant_folding": False, "verbose": 0}, ["Add", "Concat", "Mul"]),
    ],
)
def test_the_clean_up_follows_its_options(options, expected):
    builder = GraphBuilder(model(TEXT), optimization_options=OptimizationOptions(**options), verbose=0)
    result = builder.to_onnx(large_model=False)
    assert [node.op_type for node in result.graph.node] == expected
    assert onnx.load_from_string(result.SerializeToString()).graph == result.graph

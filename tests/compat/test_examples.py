import pytest

import shapewise as sw
from shapewise import compat

from support.examples import not_shown, run_example
from support.models import model
from support.shared import SHARED, needs_shared


@needs_shared
def test_evaluate_shapes():
    printed, variables = run_example("evaluate_shapes")
    assert variables["defs"] is compat.defs
    assert "['batch', 'seq', '2*d_model']" in printed
    assert not_shown("evaluate_shapes", printed) == []


@needs_shared
def test_cost_formulas():
    printed, variables = run_example("cost_formulas")
    assert "MatMul        2*K*M*N*batch" in printed
    assert variables["total"] == 2 * 4 * 32 * 64 * 16 + 4 * 32 * 16


def test_defs_stands_for_onnxs_own():
    compat.defs.register_onnx_operator_set_schema()
    assert compat.defs.get_schema("Relu").name == "Relu"


def test_shapes_are_written_into_the_model_itself():
    proto = model("(float[N] x) => (float[] y) { h = Concat<axis = 0>(x, x) y = Relu(h) }")
    compat.infer_shapes_model(proto)
    for value in (proto.graph.value_info[0], proto.graph.output[0]):
        assert value.type.tensor_type.shape.dim[0].dim_param == "2*N"


def test_an_expression_needs_all_its_sizes():
    assert compat.evaluate_expression("CeilToInt(n,2)+(a^b)", {"n": 5, "a": 0, "b": 4}) == 7
    with pytest.raises(sw.UsageError, match="seq"):
        compat.evaluate_expression("2*seq", {"batch": 1})


@needs_shared
@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_symbolic_cost():
    pytest.importorskip("matplotlib").use("Agg")
    printed, variables = run_example("symbolic_cost")
    assert (variables["total_before"], variables["total_after"]) == (2_146_304, 2_138_112)
    assert [node.op_type for node in variables["opt_model"].graph.node][:3] == ["Transpose", "MatMul", "Mul"]
    assert not_shown("symbolic_cost", printed) == []


@needs_shared
def test_pretty_listing():
    printed, _ = run_example("pretty_listing")
    page = (SHARED / "spec" / "pretty_listing.txt").read_text(encoding="utf-8")
    plain, inferred, *others = printed.strip().split("\n\n")
    assert len(others) == 4 and all(f"\n{listing}\n\n" in page for listing in (plain, *others))
    assert inferred.splitlines()[4:] == [
        "0: Shape(X) -> S: int64[2]",
        "1: Abs(X) -> A: float[N,4]",
        "2: Relu(A) -> B: float[N,4]",
        "3: Reshape(B, S) -> Z: float[N,4]",
        "output: float[N,4] Z",
    ]


def test_a_context_serves_only_the_graph_that_it_was_computed_for():
    proto, ctx = model("(float[N] x) => (y) { a = Abs(x) y = Neg(a) }"), compat.ShapesContext()
    with pytest.raises(sw.UsageError, match="empty"):
        compat.apply_inferred_shapes_to_model(ctx, proto)
    compat.compute_shape_model(ctx, proto)
    with pytest.raises(sw.UsageError, match="expected a GraphProto, not ModelProto"):
        compat.write_inplace_reuse_to_metadata(ctx, proto)
    proto.graph.node[1].input[0] = "x"
    with pytest.raises(sw.UsageError, match="another graph"):
        compat.write_inplace_reuse_to_metadata(ctx, proto.graph)

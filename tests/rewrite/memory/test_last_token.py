"""`--last-token` cuts the axis of the tokens, or refuses."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.attention import Spec
from support.cli import refusal, run, run_json, saved
from support.models import model
from support.rewrites import assert_same, operators, outputs_of


@pytest.mark.parametrize("options", [{}, {"target": "onnxruntime"}, {"opset": 23}], ids=str)
@pytest.mark.parametrize("product", ["matmul", "bmm", "einsum"])
def test_the_last_token_is_the_last_of_all_tokens(product, options):
    spec = Spec(kind="cache", kv_heads=2, mask="both", rotary=True, product=product)
    result = sw.optimize(spec.model(), last_token=True, verify=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    before, after = outputs_of(spec.model()), outputs_of(result.model)
    for feeds in spec.every_feed():
        *caches, logits = before(feeds)
        assert_same([*caches, logits[:, -1:]], after(feeds), tolerance=1e-3)
    assert result.after.shape(result.last_token)[1:] == (1, 8)
    if not options:  # one query meets 1,000 keys, in 4 heads of width 8, twice
        sized = result.after.at(batch=1, seq=1000, past=0, total=1000)
        assert sized.macs == 1000 * 2 * 8 * 16 + 2 * 1000 * 4 * 8 + 2 * 32 * 8


def test_the_slice_stops_at_a_node_that_mixes_positions(tmp_path):
    text = (
        "(float[b,n,2] x) => (float[b,n,2] logits) <int64 one = {1}> { a = Exp(x) c = CumSum(a, one) logits = Neg(c) }"
    )
    assert operators(sw.optimize(model(text), last_token=True, verify=True))[-2:] == ["Slice", "Neg"]
    assert (
        "Last token logits is now float[b,1,2], with the last position alone"
        in run("optimize", saved(tmp_path, text), "--last-token").lines
    )


def test_the_last_token_needs_logits():
    with pytest.raises(sw.UsageError, match="this model has none"):
        sw.optimize(model("(float[n] x) => (y) { y = Relu(x) }"), last_token=True)


SHAPES = {"w": (4, 5), "kernel": (5, 4, 2), "pointwise": (5, 4, 1), "gates": (1, 4, 4), "queries": (2, 3, 4)}
ATTEND = """k = Transpose<perm = [0, 2, 1]>({0}) scores = MatMul({0}, k) p = Softmax(scores) mixed = MatMul(p, {0})
    h = Add({0}, mixed) """
BATCH_FIRST = ATTEND.format("x")
TIME_FIRST = "t = Transpose<perm = [1, 0, 2]>(x) " + ATTEND.format("t")


def decoder(dims, nodes, outputs="logits"):
    stored = "int64[2] rows = {-1, 4}, int64[1] one = {1}, int64[1] zero = {0}, int64[1] two = {2}"
    proto, rng = model(f"(float[{dims}] x) => ({outputs}) <{stored}> {{ {nodes} }}"), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f") / 2, name))
    return sw.analyze(proto).annotated()


def assert_cut(proto, result, axis, name="logits"):
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    shape = [dim.dim_value or 2 + at for at, dim in enumerate(dims)]
    feeds = {"x": np.random.default_rng(1).standard_normal(shape, "f")}
    wholes = zip(proto.graph.output, outputs_of(proto)(feeds))
    assert_same([x.take([-1], axis) if out.name == name else x for out, x in wholes], outputs_of(result.model)(feeds))
    assert (result.last_token, result.token_axis) == (name, axis)
    assert {entry.key: entry.value for entry in result.model.metadata_props} == {
        "shapewise.last_token": f"{name}={axis}"
    }


@pytest.mark.parametrize("sizes", ["i,j", "3,3", "4,4", "batch,6"])
@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        (BATCH_FIRST + "logits = MatMul(h, w)", 1),
        (BATCH_FIRST + "y = MatMul(h, w) logits = Transpose<perm = [0, 2, 1]>(y)", 2),
        (BATCH_FIRST + "y = MatMul(h, w) logits = Transpose<perm = [1, 0, 2]>(y)", 0),
        (BATCH_FIRST + "y = MatMul(h, w) logits = Unsqueeze(y, one)", 2),
        (TIME_FIRST + "y = MatMul(h, w) logits = Transpose<perm = [1, 0, 2]>(y)", 0),
        ("all = RNN<hidden_size = 4>(x, gates, gates) h = Squeeze(all, one) logits = MatMul(h, w)", 0),
        ("t = Transpose<perm = [0, 2, 1]>(x) logits = Conv<pads = [1, 0]>(t, kernel)", 2),
    ],
)
def test_the_graph_shows_the_axis_whatever_the_sizes_are_called(sizes, nodes, axis):
    proto = decoder(f"{sizes},4", nodes)
    assert_cut(proto, sw.optimize(proto, last_token=True, verify=True), axis)


@pytest.mark.parametrize(
    ("dims", "nodes", "axis"),
    [
        ("batch,seq,4", "logits = MatMul(x, w)", 1),
        ("seq_len,batch,4", "logits = MatMul(x, w)", 0),
        ("B,T,4", "y = MatMul(x, w) logits = Transpose<perm = [0, 2, 1]>(y)", 2),
        ("1,n,4", BATCH_FIRST + "flat = Reshape(h, rows) logits = MatMul(flat, w)", 0),
    ],
)
def test_names_count_only_where_the_graph_leaves_a_choice(dims, nodes, axis):
    proto = decoder(dims, nodes)
    assert_cut(proto, sw.optimize(proto, last_token=True), axis)


@pytest.mark.parametrize(
    ("dims", "nodes"),
    [
        ("i,j,4", "logits = MatMul(x, w)"),
        ("2,3,4", "logits = MatMul(x, w)"),
        ("batch,seq,4", BATCH_FIRST + "flat = Reshape(h, rows) logits = MatMul(flat, w)"),
        ("2,3,4", BATCH_FIRST + "flat = Reshape(h, rows) logits = MatMul(flat, w)"),
        ("batch,seq,4", BATCH_FIRST + "mean = ReduceMean(h, one) logits = MatMul(mean, w)"),
        ("batch,seq,4", BATCH_FIRST + "mean = ReduceMean<keepdims = 0>(h, one) logits = MatMul(mean, w)"),
        ("2,seq,4", "k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(queries, k) p = Softmax(s) logits = MatMul(p, x)"),
        ("batch,seq,4", "k = Transpose<perm = [0, 2, 1]>(x) logits = MatMul(x, k)"),
    ],
    ids=["no sign", "fixed", "flattened", "fixed and flattened", "pooled", "pooled to rank 2", "learnt queries", "two"],
)
def test_it_refuses_where_no_one_axis_is_shown_to_hold_the_tokens(dims, nodes):
    with pytest.raises(
        sw.UsageError, match=r"cannot tell where the tokens of 'logits' are.*--last-token-of logits=AXIS"
    ):
        sw.optimize(decoder(dims, nodes), last_token=True)


@pytest.mark.parametrize(
    "nodes", ["first = Squeeze(zero) h = CumSum(x, first)", TIME_FIRST, "h = RNN<hidden_size = 4>(x, gates, gates)"]
)
def test_it_refuses_where_the_graph_runs_along_one_axis_and_another_is_named_as_the_sequence(nodes):
    with pytest.raises(sw.UsageError, match="both look like a sequence"):
        sw.optimize(decoder("batch,seq,4", f"{nodes} logits = MatMul(h, w)"), last_token=True)


def test_the_user_can_give_the_axis(tmp_path):
    proto = decoder("i,j,4", "logits = MatMul(x, w)")
    assert_cut(proto, sw.optimize(proto, last_token=("logits", -3)), 0)
    onnx.save(proto, path := tmp_path / "model.onnx")
    report = run_json("optimize", path, "--last-token-of", "logits=1", "-o", tmp_path / "cut.onnx")
    assert (report["last_token"], report["token_axis"]) == ("logits", 1)
    assert [entry.value for entry in onnx.load(tmp_path / "cut.onnx").metadata_props] == ["logits=1"]
    assert "has no axis 3" in refusal("optimize", path, "--last-token-of", "logits=3")
    assert "did you mean 'logits'" in refusal("optimize", path, "--last-token-of", "logit=1")


def test_among_several_outputs():
    nodes = BATCH_FIRST + "y = MatMul(h, w) pooled = ReduceMean(h, one) logits = ReduceMean<keepdims = 0>(y, one)"
    proto = decoder("i,j,4", nodes, "pooled, y")
    assert_cut(proto, sw.optimize(proto, last_token=True), 1, "y")
    with pytest.raises(sw.UsageError, match="tokens of 'logits'"):
        sw.optimize(decoder("i,j,4", nodes, "h, logits"), last_token=True)
    proto = decoder("i,j,4", nodes, "h, y")
    with pytest.raises(sw.UsageError, match="h, y each have tokens"):
        sw.optimize(proto, last_token=True)
    assert_cut(proto, sw.optimize(proto, last_token="y"), 1, "y")


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"opset": 23}], ids=str)
def test_a_fused_model_shows_its_axis_too(options):
    spec = Spec(kind="cache", kv_heads=2, mask="both", rotary=True)
    fused = sw.optimize(spec.model(), fix={"batch": 2, "seq": 2}, **options)
    assert fused.attention.fused and sw.optimize(fused.model, last_token=True, verify=True).token_axis == 1

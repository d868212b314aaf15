"""Models at the edges of what the Editor checks: gaps, stale declarations, containers and one-way broadcasts."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model
from support.rewrites import assert_same, outputs_of

RNG = np.random.default_rng(0)
KERNEL = "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1"


def random(*shape):
    return RNG.standard_normal(shape).astype("f")


def with_weights(text, **shapes):
    proto = model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(random(*x), name) for name, x in shapes.items())
    return proto


def assert_rows_are_kept(proto, feeds):
    result = sw.reshape(proto, {name: ("batch", *x.shape[1:]) for name, x in feeds.items()})
    count = len(next(iter(feeds.values())))
    rows = [outputs_of(proto)({name: x[at : at + 1] for name, x in feeds.items()})[0] for at in range(count)]
    assert_same([np.concatenate(rows)], outputs_of(result.model)(feeds))


@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ("b,s,4", lambda proto: sw.optimize(proto, fix={"b": 2})),
        ("b,s,4", lambda proto: sw.reshape(proto, rename={"s": "seq"})),
        ("1,s,4", lambda proto: sw.reshape(proto, {"x": ("batch", "s", 4)})),
        ("b,12,4", lambda proto: sw.reshape(proto, {"x": ("b", "seq", 4)})),
    ],
)
def test_an_operator_without_a_rule_does_not_stop_a_pass(shape, change):
    """onnxruntime's SampleOp is an identity."""
    proto = model(f"(float[{shape}] x) => (float[{shape}] y) {{ u = com.microsoft.SampleOp(x) y = Sin(u) }}")
    x = random(2, 6, 4)
    assert_same([np.sin(x)], outputs_of(change(proto).model)({"x": x}))


@pytest.mark.parametrize("end", ["minus_one", "n"])
def test_the_last_token_of_a_sequence_that_may_be_empty(end):
    text = f"""(float[b,s,4] x, int64[1] n) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] minus_one = {{-1}}>
        {{ u = Slice(x, zero, {end}, one) y = MatMul(u, w) }}"""
    proto, feeds = with_weights(text, w=(4, 5)), {"x": random(2, 9, 4), "n": np.array([5])}
    result = sw.optimize(proto, last_token=("y", 1))
    assert_same([outputs_of(proto)(feeds)[0][:, -1:]], outputs_of(result.model)(feeds))


def test_a_value_may_outdate_a_declared_shape():
    result = sw.reshape(model("(float[b,9] x, int64[1] k) => (float[b,3] y) { y, i = TopK(x, k) }"), values={"k": [5]})
    x = random(2, 9)
    assert_same([-np.sort(-x)[:, :5]], outputs_of(result.model)({"x": x}))


@pytest.mark.parametrize(("kind", "getter"), [("optional", "OptionalGetElement(p)"), ("seq", "SequenceAt(p, i)")])
def test_a_symbol_is_renamed_inside_a_container(kind, getter):
    text = f"(float[b,s] x, {kind}(float[b,s]) p) => (float[b,s] y) <int64 i = {{0}}> {{ u = {getter} y = Add(u, x) }}"
    result = sw.reshape(model(text), rename={"s": "length"})
    assert onnx.printer.to_text(result.model).count("float[b,length]) p") == 1


@pytest.mark.parametrize(
    ("node", "row", "weights"),
    [
        ("Gemm(a, b, x)", (4,), {"a": (1, 3), "b": (3, 4)}),
        ("com.microsoft.SkipLayerNormalization(a, x, g, g)", (3, 4), {"a": (1, 3, 4), "g": (4,)}),
        ("LayerNormalization(a, x)", (1, 4), {"a": (1, 3, 4)}),
    ],
)
def test_a_stored_first_operand_is_repeated_where_only_the_others_broadcast(node, row, weights):
    proto = with_weights(f"(float[1,{','.join(map(str, row))}] x) => (y) {{ y = {node} }}", **weights)
    assert_rows_are_kept(proto, {"x": random(3, *row)})


def test_each_row_of_a_prompt_keeps_its_own_positions():
    text = f"""(float[1,3,32] q, float[1,3,16] k, int64[1,3] p) => (y) <int32[1] n = {{2}}, int32 t = {{3}}>
        {{ y, a, b = {KERNEL}, do_rotary = 1>(q, k, k, "", "", n, t, cos, sin, p) }}"""
    feeds = {"q": random(2, 3, 32), "k": random(2, 3, 16), "p": np.array([[0, 1, 2], [7, 8, 9]])}
    assert_rows_are_kept(with_weights(text, cos=(30, 8), sin=(30, 8)), feeds)


def test_a_kernel_that_refuses_a_batch_runs_row_by_row():
    text = f"""(float[1,2,32] q, float[1,2,16] k, float[1,1,3,16] p) => (y) <int32[1] n = {{4}}, int32 t = {{5}}>
        {{ y, a, b = {KERNEL}>(q, k, k, p, p, n, t) }}"""
    assert_rows_are_kept(model(text), {"q": random(2, 2, 32), "k": random(2, 2, 16), "p": random(2, 1, 3, 16)})


def test_a_pad_that_crops_is_a_doubt():
    with pytest.raises(sw.DoubtError, match="padding -1"):
        sw.reshape(model("(float[2,13] x) => (y) <int64[4] p = {0, 0, 0, -1}> { y = Pad(x, p) }"), {"x": (2, "seq")})

"""Only the rows that are read are computed, and the outputs stay the same."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.cli import run
from support.models import model
from support.rewrites import assert_same, operators, outputs_of, rewritten

D, HIDDEN, END = 64, 128, 2**63 - 1
WEIGHTS = {
    **dict.fromkeys(("w", "wq", "wk", "wv"), (D, D)),
    **dict.fromkeys(("gain", "bias"), (D,)),
    "up": (D, HIDDEN),
    "down": (HIDDEN, D),
    "wqkv": (D, 3 * D),
    "bqkv": (3 * D,),
    "table": (10, D),
    "kernel": (32, 8, 3, 3),
    "filter_bias": (32,),
    "pointwise": (32, 8, 1, 1),
}
X = "float[b,n,64] x"


def built(nodes, inputs=X, outputs="y", opset=18, dtype="f", **integers):
    """The weights that the nodes name are random, and `integers` are constants."""
    proto, rng = model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset), np.random.default_rng(0)
    arrays = {name: (rng.standard_normal(shape) / 8).astype(dtype) for name, shape in WEIGHTS.items()}
    arrays |= {name: np.array(x, np.int64) for name, x in {"first": 0, "second": 1, "last": -1, **integers}.items()}
    read = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name in read)
    return sw.analyze(proto).annotated()


def kept(result):
    return [(each["axis"], each["start"], each["count"]) for each in result.to_dict().get("unread", [])]


def stored_shapes(result):
    return sorted(tuple(each.dims) for each in result.model.graph.initializer if each.data_type == 1)


HEADS = "{0}4 = Reshape({0}3, heads) {0} = Transpose<perm = [0, 2, 1, 3]>({0}4) "
EACH = "".join(map(HEADS.format, "qkv"))
MERGED = "product = MatMul(x, wqkv) all = Add(product, bqkv) "
PROJECTIONS = {
    "apart": "q3 = MatMul(x, wq) k3 = MatMul(x, wk) v3 = MatMul(x, wv) " + EACH,
    "split": MERGED + "q3, k3, v3 = Split<axis = 2, num_outputs = 3>(all) " + EACH,
    "queries in the middle": MERGED + "k3, q3, v3 = Split<axis = 2, num_outputs = 3>(all) " + EACH,
    "gemm": """flat = Reshape(x, matrix) product = Gemm(flat, wqkv, bqkv) size = Shape<end = 2>(x)
        target = Concat<axis = 0>(size, wide) all = Reshape(product, target)
        q3, k3, v3 = Split<axis = 2, num_outputs = 3>(all) """
    + EACH,
    "stacked": MERGED
    + """five = Reshape(all, stacked) parts = Transpose<perm = [2, 0, 3, 1, 4]>(five)
        q = Gather(parts, first) k = Gather(parts, second) v = Gather(parts, last) """,
    "by head": MERGED
    + """four = Reshape(all, by_head) parts = Transpose<perm = [0, 2, 1, 3]>(four)
        q, k, v = Split<axis = 3, num_outputs = 3>(parts) """,
}
LAYER = """keys = Transpose<perm = [0, 1, 3, 2]>(k) scores = MatMul(q, keys) masked = Add(scores, mask)
    p = Softmax(masked) mixed = MatMul(p, v) back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, join)
    out = MatMul(joined, w) sum = Add(out, x) normed = LayerNormalization(sum, gain, bias)
    wider = MatMul(normed, up) active = Relu(wider) narrow = MatMul(active, down) sum2 = Add(narrow, normed)
    h = LayerNormalization(sum2, gain, bias) """
TARGETS = {"heads": [0, 0, 4, 16], "join": [0, 0, D], "matrix": [-1, D], "wide": [3 * D]}
TARGETS |= {"stacked": [0, 0, 3, 4, 16], "by_head": [0, 0, 4, 48]}


@pytest.mark.parametrize("options", [{}, {"opset": 23}, {"target": "onnxruntime"}], ids=str)
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_a_class_token_needs_one_row_of_queries_and_of_the_mlp(projection, options):
    nodes = PROJECTIONS[projection] + LAYER + "y = Gather<axis = 1>(h, first)"
    proto = built(nodes, f"{X}, float[b,1,n,n] mask", **TARGETS)
    sizes = [{"b": 2, "n": 5}, {"b": 1, "n": 1}, {"b": 3, "n": 2}] + [{"b": 0, "n": 3}] * (not options)
    result = rewritten(proto, sizes=sizes, **options)
    keys_and_values, attention = 2 * 100 * D * D, 2 * 100 * D
    assert result.after.at(b=1, n=100).macs == keys_and_values + attention + 2 * D * D + 2 * D * HIDDEN
    assert result.after.weight_bytes < result.before.weight_bytes + 500


@pytest.mark.parametrize("mask", ["b", "b,n", "b,n,n"])
def test_a_padding_mask_of_multi_head_attention(mask):
    nodes = """q = MatMul(x, wq) h = com.microsoft.MultiHeadAttention<num_heads = 4>(q, x, x, bqkv, mask)
        y = Gather<axis = 1>(h, last)"""
    proto = built(nodes, f"{X}, int32[{mask}] mask")
    result, rng = sw.optimize(proto), np.random.default_rng(0)
    values = rng.integers(0, 2, (2, 5, 5)[: len(mask.split(","))]) if mask != "b" else [3, 5]
    feeds = {"x": rng.standard_normal((2, 5, D), "f"), "mask": np.array(values, np.int32)}
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))
    assert result.after.at(b=1, n=100).macs == D * D + 2 * 100 * D


DENSE = "a = MatMul(x, w) h = Tanh(a) "
TWO = "p = Gather<axis = 1>(h, i) q = Gather<axis = 1>(h, j) y = Add(p, q)"
SLICE = "y = Slice(h, start, end, axes, steps)"


def bounds(start, end, axes=1, steps=1):
    return {name: np.atleast_1d(x) for name, x in {"start": start, "end": end, "axes": axes, "steps": steps}.items()}


@pytest.mark.parametrize(
    ("length", "reader", "integers", "expected"),
    [
        ("n", "y = Gather<axis = 1>(h, last)", {}, [(1, -1, 1)]),
        ("n", "y = Gather<axis = -2>(h, i)", {"i": [[2, 0]]}, [(1, 0, 3)]),
        ("n", "y = Gather<axis = 1>(h, i)", {"i": [0, -1]}, []),
        ("40", "y = Gather<axis = 1>(h, i)", {"i": [-3, 35]}, [(1, 35, 3)]),
        ("n", TWO, {"i": 0, "j": 1}, [(1, 0, 2)]),
        ("n", TWO, {"i": -3, "j": -1}, [(1, -3, 3)]),
        ("n", TWO, {"i": 0, "j": -1}, []),
        ("40", TWO, {"i": 0, "j": 38}, []),
        ("n", "g = Exp(h) " + TWO.replace("(h, j)", "(g, j)"), {"i": 0, "j": 1}, [(1, 0, 2)]),
        ("n", SLICE, bounds(2, 4), [(1, 0, 4)]),
        ("n", SLICE, bounds(-4, -1, steps=2), [(1, -4, 4)]),
        ("n", SLICE, bounds(1, END), []),
        ("n", SLICE, bounds(-2, 3), []),
        ("n", SLICE, bounds(3, 0, steps=-1), []),
        ("40", SLICE, bounds(5, 12, steps=3), [(1, 5, 7)]),
        ("n", "n = Shape<start = 1, end = 2>(h) i = Sub(n, one) y = Slice(h, i, n, one)", {"one": [1]}, [(1, -1, 1)]),
        ("n", "p = Gather<axis = 1>(h, first) m = ReduceMax<keepdims = 0>(h, one) y = Add(p, m)", {"one": [1]}, []),
    ],
)
def test_which_rows_are_kept(length, reader, integers, expected):
    assert kept(rewritten(built(DENSE + reader, f"float[b,{length},64] x", **integers))) == expected


def test_rows_and_columns_at_once():
    result = rewritten(built(DENSE + SLICE, **bounds([0, 8], [32, 24], [1, 2], [1, 1])))
    assert result.after.at(b=1, n=100).macs == 32 * D * 16


def test_a_tensor_that_is_read_whole_is_computed_once():
    result = rewritten(built(DENSE + "g = MatMul(h, up) y = Gather<axis = 1>(g, first)", outputs="y, h"))
    assert result.after.at(b=1, n=100).macs == 100 * D * D + D * HIDDEN


def test_a_shape_needs_no_rows():
    nodes = DENSE + "size = Shape(h) y = Gather<axis = 1>(h, first)"
    assert rewritten(built(nodes, outputs="y, size"), "UnreadElements").after.at(b=1, n=9).macs == D * D


def test_a_weight_is_stored_cut_unless_it_is_shared():
    nodes, columns = "a = MatMul(x, w) h = Add(a, bias) " + SLICE, bounds(8, 24, 2)
    assert stored_shapes(rewritten(built(nodes, **columns))) == [(16,), (D, 16)]
    shared = rewritten(built(nodes + " e = Exp(x) z = MatMul(e, w)", outputs="y, z", **columns))
    assert stored_shapes(shared) == [(16,), (D, D)] and shared.after.at(b=1, n=1).macs == D * (D + 16)


def test_some_channels_of_a_convolution():
    nodes, image = "c = Conv(x, kernel, filter_bias) h = Relu(c) " + SLICE, "float[b,8,16,16] x"
    assert stored_shapes(rewritten(built(nodes, image, **bounds(8, 24)))) == [(16,), (16, 8, 3, 3)]
    grouped = nodes.replace("Conv", "Conv<group = 2>")
    assert not kept(rewritten(built(grouped, "float[b,16,16,16] x", **bounds(8, 24))))


def test_no_product_is_computed_twice():
    nodes = """e = MatMul(x, wq) flat = Reshape(e, matrix) z = Gemm(flat, wk) g = Gemm(flat, w) size = Shape(x)
        back = Reshape(g, size) h = Add(back, x) y = Gather<axis = 1>(h, first)"""
    result = rewritten(built(nodes, outputs="y, z", **TARGETS), "UnreadElements")
    assert result.after.at(b=1, n=100).macs == 201 * D * D


def test_a_crop_passes_a_pointwise_convolution_and_stops_at_a_window():
    crop, image = bounds([4, 4], [12, 12], [2, 3], [1, 1]), "float[b,8,64,64] x"
    assert rewritten(built("h = Conv(x, pointwise) " + SLICE, image, **crop)).after.at(b=1).macs == 8 * 8 * 8 * 32
    # A runtime runs the Relu inside the convolution, where it costs nothing.
    assert not kept(rewritten(built("c = Conv(x, kernel) h = Relu(c) " + SLICE, image, **crop)))


@pytest.mark.parametrize(
    "before",
    [
        "h = RandomUniformLike<seed = 1.0>(x)",
        "u, s, z = DynamicQuantizeLinear(x) h = DequantizeLinear(u, s, z)",
        "h = CumSum(x, second)",
    ],
)
def test_what_needs_every_row_still_gets_them(before):
    proto = built(before + " e = Exp(h) a = MatMul(e, w) y = Gather<axis = 1>(a, first)")
    result = rewritten(proto, sizes=[{"b": 2, "n": 5}])
    assert kept(result) == [(1, 0, 1)] and result.model.graph.node[0].input[0] == "x"


def test_a_bad_index_in_an_unread_row_still_fails():
    proto = built("x = Gather(table, ids) " + DENSE + "y = Gather<axis = 1>(h, first)", "int64[b,n] ids")
    result = rewritten(proto)
    assert kept(result) == [(1, 0, 1)]
    with pytest.raises(Exception, match="out of data bounds"):
        outputs_of(result.model)({"ids": np.array([[1, 10]])})


def test_integers_are_still_divided_in_every_row():
    nodes = "q = Div(i, j) x = Cast<to = 1>(q) " + DENSE + "y = Gather<axis = 1>(h, first)"
    assert operators(sw.optimize(built(nodes, "int64[b,n,64] i, int64[b,n,64] j")))[:2] == ["Div", "Slice"]


def test_lengths_that_must_agree_are_still_compared():
    nodes = "x = Concat<axis = 2>(left, right) " + DENSE + "y = Gather<axis = 1>(h, first)"
    result = rewritten(built(nodes, "float[b,n,32] left, float[b,m,32] right"), sizes=[{"b": 2, "n": 3, "m": 3}])
    assert kept(result) == [(1, 0, 1)]
    with pytest.raises(Exception, match="Concat"):
        outputs_of(result.model)({"left": np.ones((1, 2, 32), "f"), "right": np.ones((1, 3, 32), "f")})


def test_last_bits_that_matter_are_left_alone():
    assert not kept(rewritten(built(DENSE + "g = Gather<axis = 1>(h, first) y = Floor(g)")))
    assert kept(rewritten(built(DENSE + "g = Gather<axis = 1>(h, first) z = MatMul(g, up) y = ArgMax<axis = 1>(z)")))


def test_float16():
    proto = built(DENSE + "y = Gather<axis = 1>(h, first)", "float16[b,n,64] x", dtype="e")
    assert kept(rewritten(proto, tolerance=5e-3)) == [(1, 0, 1)]


def test_choosing_it():
    proto = built(DENSE + "y = Gather<axis = 1>(h, first)")
    assert sw.optimize(proto).applied == {"UnreadElements": 1}
    assert not sw.optimize(proto, "exact").applied and not sw.optimize(proto, "default-UnreadElements").applied
    assert not sw.optimize(proto, at={"b": 8, "n": 1}).applied
    small = built("h = Tanh(x) y = Gather(h, first)", "float[4,4] x")
    assert not sw.optimize(small).applied and kept(rewritten(small, "UnreadElements")) == [(0, 0, 1)]


def test_the_last_token_is_cut_whatever_the_rules():
    result = sw.optimize(built(DENSE + "y = MatMul(h, up)"), "exact", last_token=("y", 1), verify=True)
    assert result.after.at(b=1, n=9).macs == D * D + D * HIDDEN


def test_the_report(tmp_path):
    onnx.save(built(DENSE + "y = Gather<axis = 1>(h, last)"), tmp_path / "model.onnx")
    assert "h 1 the last 1 of n 2" in run("optimize", tmp_path / "model.onnx").lines

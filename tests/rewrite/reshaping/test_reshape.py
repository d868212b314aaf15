"""Each model is written for any size, frozen at one, given its sizes back, and held against what it was."""

import random
import warnings

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.rewrite.reshaping import batching

from support.attention import Spec
from support.cli import refusal, run, run_json, saved
from support.graphs import graph_to_rewrite
from support.models import model
from support.rewrites import assert_same, operators, outputs_of
from support.runtime import feeds, is_refusal


def frozen_at(proto, sizes):
    """With every size that it computes folded to a number, and without a 0 or -1 that would still fit."""
    return sw.optimize(proto, "Constant,KnownValue,ConstantFolding,DeadCode", fix=sizes).model


def shapes_of(proto):
    analysis = sw.analyze(proto)
    return {
        name: tuple(size if isinstance(size, int) else str(size) for size in analysis.shape(name))
        for name in analysis.inputs
    }


def round_trip(text, old, *new, opset=21):
    proto = sw.analyze(model(text, opset)).annotated()
    result = sw.reshape(frozen_at(proto, old), shapes_of(proto), verify=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert [result.after.shape(name) for name in result.after.outputs] == [
        sw.analyze(proto).shape(name) for name in result.after.outputs
    ]
    for sizes in new:
        inputs = feeds(sw.analyze(proto), sizes)
        assert_same(outputs_of(proto)(inputs), outputs_of(result.model)(inputs))
    return result


SIZES = "b_ = Shape<end = 1>(x) n_ = Shape<start = 1, end = 2>(x) b = Squeeze(b_) n = Squeeze(n_)"
NUMBERS = "<int64 i0 = {0}, int64 i1 = {1}, int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] v2 = {2}, int64[1] v4 = {4}, int64[1] m1 = {-1}, float[1,1,4] token = {1, 2, 3, 4}, float[8] table = {3, 1, 4, 1, 5, 9, 2, 6}, float nine = {9}>"


def graph(body):
    return f"(float[batch,seq,4] x) => (y) {NUMBERS} {{ {SIZES} {body} }}"


FORMS = {
    "heads": "s = Concat<axis = 0>(b_, n_, v2, v2) h = Reshape(x, s) y = Softmax<axis = 1>(h)",
    "rows": "r = Mul(b_, n_) s = Concat<axis = 0>(r, v4) f = Reshape(x, s) e = Softmax(f) t = Shape(x) y = Reshape(e, t)",
    "length first": """t = Transpose<perm = [1, 0, 2]>(x) k = Mul(b_, v2) s = Concat<axis = 0>(n_, k, v2) h = Reshape(t, s)
        p = Softmax<axis = 0>(h) back = Shape(t) u = Reshape(p, back) y = Transpose<perm = [1, 0, 2]>(u)""",
    "left over": "s = Concat<axis = 0>(b_, m1, v2, v2) h = Reshape(x, s) y = Softmax<axis = 1>(h)",
    "class token": "s = Concat<axis = 0>(b_, v1, v4) c = Expand(token, s) y = Concat<axis = 1>(c, x)",
    "positions": "r = Range(i0, n, i1) f = Cast<to = 1>(r) c = Unsqueeze(f, v1) y = Mul(x, c)",
    "ones": "s = Concat<axis = 0>(b_, n_, v1) o = Expand(nine, s) y = Concat<axis = 2>(x, o)",
    "to the end": "tail = Slice(x, v1, n_, v1) head = Slice(x, v0, m1, v1) y = Sub(tail, head)",
    "causal": """t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) q = Concat<axis = 0>(n_, n_) all = Expand(nine, q)
        m = Trilu(all, i1) d = Sub(s, m) y = Softmax(d)""",
    "distances": """t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) r = Range(i0, n, i1) c = Unsqueeze(r, v1)
        d = Sub(r, c) f = Cast<to = 1>(d) y = Add(s, f)""",
}


@pytest.mark.parametrize("old", [{"batch": 1}, {"seq": 5}, {"batch": 1, "seq": 5}, {"batch": 3, "seq": 4}], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_frozen_model_gets_its_sizes_back(form, old):
    round_trip(graph(FORMS[form]), old, {"batch": 2, "seq": 7}, {"batch": 4, "seq": 2})


def test_indices_into_a_flattened_batch_count_within_each_row():
    body = """flat = Reshape(x, m1) rows = Range(i0, b, i1) c = Unsqueeze(rows, v1) width = Mul(n_, v4) starts = Mul(c, width)
        places = Range(i0, n, i1) all = Add(starts, places) y = Gather(flat, all)"""
    round_trip(graph(body), {"batch": 1}, {"batch": 3, "seq": 5})


def test_a_recurrent_state_and_a_branch_take_the_batch():
    text = """(float[seq,batch,1] x, bool c) => (y) <float[1,1,1] w = {2}, float[1,1,1] r = {0.5}, int64[1] v1 = {1}> {
        b = Shape<start = 1, end = 2>(x) s = Concat<axis = 0>(v1, b, v1) h = ConstantOfShape<value = float[1] {1}>(s)
        all, last = RNN<hidden_size = 1>(x, w, r, , , h) to = Concat<axis = 0>(b, v1)
        y = If(c) <then_branch = one () => (float[?,?] p) { p = Reshape(last, to) },
                   else_branch = two () => (float[?,?] q) { n = Neg(last) q = Reshape(n, to) }> }"""
    assert "Loop" not in operators(round_trip(text, {"batch": 1}, {"batch": 3, "seq": 2}))


def test_a_resize_follows_the_tensor_that_it_matched():
    text = """(float[1,1,h,w] x) => (y) { p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) s = Shape(x)
        up = Resize(p, , , s) y = Add(x, up) }"""
    round_trip(text, {"h": 8, "w": 8}, {"h": 7, "w": 10})


def test_a_node_without_a_rule_runs_row_by_row():
    text = """(float[1,2,2] x) => (float[1,1] y) <int64[2] s = {1, 1}> {
        all = SequenceConstruct(x) back = ConcatFromSequence<axis = 0>(all) d = Det(back) y = Reshape(d, s) }"""
    result = sw.reshape(model(text), {"x": ("batch", 2, 2)}, verify=True)
    x = np.arange(12, dtype="f").reshape(3, 2, 2) ** 2
    assert_same([np.linalg.det(x)[:, None].astype("f")], outputs_of(result.model)({"x": x}), 1e-3)
    assert "one by one" in result.reshaping.notes[0]


def test_a_scatter_that_names_row_0_runs_row_by_row():
    text = """(float[1,3,2] x, float[1,2] u) => (float[1,3,2] y) <int64[1,2] i = {0, 1}> { y = ScatterND(x, i, u) }"""
    result = sw.reshape(model(text), {"x": ("batch", 3, 2), "u": ("batch", 2)})
    x, u = np.zeros((2, 3, 2), "f"), np.array([[1, 2], [3, 4]], "f")
    assert_same([np.stack([x[:, 0], u, x[:, 2]], 1)], outputs_of(result.model)({"x": x, "u": u}))


def test_an_output_that_is_made_from_the_shape_gets_the_batch():
    text = "(float[1,4] x) => (y, z) <float[1] k = {2}> { s = Shape(x) y = ConstantOfShape(s) z = Neg(k) }"
    result = sw.reshape(model(text), {"x": ("batch", 4)}, verify=True)
    assert [each.shape for each in outputs_of(result.model)({"x": np.ones((3, 4), "f")})] == [(3, 4), (1,)]
    assert result.reshaping.notes == ("batch is no axis of 'z', which is the same for every row",)


def test_a_body_does_not_keep_its_declared_sizes():
    text = """(float[4] start, float[5,4] x) => (y) { y = Scan(start, x) <num_scan_inputs = 1,
        body = step (float[4] sum, float[4] row) => (float[4] next) { next = Add(sum, row) }> }"""
    result = sw.reshape(model(text), {"start": ("n",), "x": (5, "n")}, verify=True)
    assert outputs_of(result.model)({"start": np.ones(7, "f"), "x": np.ones((5, 7), "f")})[0].tolist() == [6] * 7


def test_a_default_that_a_caller_may_replace_is_not_rewritten():
    text = "(float[6] x, int64[2] s) => (y) <int64[2] s = {6, 1}> { y = Reshape(x, s) }"
    with pytest.raises(sw.ShapeError, match="in 's', from an input's default"):
        sw.reshape(model(text), {"x": ("n",)})


def test_verification_makes_up_indices_that_fit_the_new_size():
    text = "(float[2] x, int64[3] i) => (y) { y = Gather(x, i) }"
    assert "n=1 and" in sw.reshape(model(text), {"x": ("n",)}, verify=True).verification.limits[0]


def test_rows_are_quantised_apart():
    text = "(float[1,4] x) => (y) { q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }"
    x, alone = np.array([[0.1, 0.2, 0.3, 0.4], [1, 2, 3, 900]], "f"), outputs_of(model(text))
    result = sw.reshape(model(text), {"x": ("batch", 4)}, verify=True)
    assert_same([np.concatenate([alone({"x": row[None]})[0] for row in x])], outputs_of(result.model)({"x": x}))
    assert not result.verification.limits
    with pytest.raises(sw.DoubtError, match="quantises all rows by one range"):
        sw.reshape(model(text.replace("[1,4]", "[2,4]")), {"x": ("batch", 4)})


@pytest.mark.parametrize("shapes", [{"state": (2, "batch", 4)}, {"x": ("batch", 4), "state": (2, "batch", 4)}])
def test_a_state_takes_the_batch_that_another_input_has(shapes):
    text = """(float[batch,4] x, float[2,1,4] state) => (y) <int64[2] s = {2, 4}, int64[1] zero = {0}> {
        h = Reshape(state, s) m = ReduceMax(h, zero) y = Mul(m, x) }"""
    result = sw.reshape(model(text), shapes, verify=True)
    x, state = np.arange(12, dtype="f").reshape(3, 4), np.arange(24, dtype="f").reshape(2, 3, 4)
    assert_same([state.max(0) * x], outputs_of(result.model)({"x": x, "state": state}))
    assert result.after.symbols == ("batch",)


def test_verification_runs_the_new_sizes():
    text = "(float[1,8,4] x) => (y) <int64[4] s = {1, 8, 2, 2}> { y = Reshape(x, s) }"
    (limit,) = sw.reshape(model(text), {"x": (1, "seq", 4)}, verify=True).verification.limits
    assert "seq=5 and at seq=11" in limit and "no values were compared" in limit
    assert "=20" in sw.reshape(model(text), {"x": (1, 20, 4)}, verify=True).verification.limits[0]
    text = """(float[8] x) => (y) <int64 zero = {0}, float[8] table = {3, 1, 4, 1, 5, 9, 2, 6}> {
        s = Abs(x) c = CumSum(s, zero) last = ArgMax(c) y = Gather(table, last) }"""
    with pytest.raises(sw.VerificationError, match="seq=11, the result fails"):
        sw.reshape(model(text), {"x": ("seq",)}, keep="all", verify=True)


@pytest.mark.parametrize(
    ("body", "shape", "reason"),
    [
        ("y = ReduceSum(x, v0)", ("batch", 6, 4), "along the batch axis"),
        ("y = Gather(x, i0)", ("batch", 6, 4), "along the batch axis"),
        ("y = Slice(x, m1, first, v0, m1)", ("batch", 6, 4), "along the batch axis"),
        ("d, e, f = DynamicQuantizeLinear(x) y = ReduceSum(x, v0)", ("batch", 6, 4), "along the batch axis"),
        ("y = Squeeze(x)", ("batch", 6, 4), "batch axis too"),
        ("y = Reshape(x, windows)", (1, "seq", 4), "which part should vary"),
        ("y = Add(x, learnt)", (1, "seq", 4), "has the weight 'learnt'"),
        ("y = Add(x, down)", (1, "seq", 4), "has the weight 'down'"),
    ],
)
def test_what_is_not_sure_is_refused(body, shape, reason):
    constants = """int64 i0 = {0}, int64[1] v0 = {0}, int64[1] m1 = {-1}, int64[1] first = {-9}, int64[4] windows = {1, 2, 3, 4},
        float[6,1] learnt = {3, 1, 4, 1, 5, 9}, float[6,1] down = {5, 4, 3, 2, 1, 0}"""
    with pytest.raises(sw.ShapeError, match=reason) as error:
        sw.reshape(model(f"(float[1,6,4] x) => (y) <{constants}> {{ {body} }}"), {"x": shape})
    assert error.value.node == "y"


CUT_TO_THE_CACHE = """(float[6] x, float[past] cache) => (y) <int64[1] v0 = {0}, int64[1] six = {6}, float[6] table = {3, 1, 4, 1, 5, 9}> {
    all = Concat<axis = 0>(cache, x) total = Shape(all) new = Shape(x) old = Shape(cache) baked = Add(old, six)
    mask = ConstantOfShape(baked) %s }"""


def test_a_slice_does_not_hide_a_mask_that_keeps_the_old_length():
    feeds = {"x": np.ones(9, "f"), "cache": np.ones(2, "f")}
    shown = model(CUT_TO_THE_CACHE % "cut = Slice(mask, v0, total, v0) y = Add(all, cut)")
    assert outputs_of(sw.reshape(shown, {"x": ("seq",)}).model)(feeds)[0].tolist() == [1] * 11
    hidden = model(CUT_TO_THE_CACHE % "y = Slice(mask, v0, total, v0)")
    with pytest.raises(sw.DoubtError, match=r"cuts 'mask' to past\+seq.*keeps the size past\+6"):
        sw.reshape(hidden, {"x": ("seq",)})
    assert outputs_of(sw.reshape(hidden, {"x": ("seq",)}, follow="baked").model)(feeds)[0].shape == (11,)


def test_a_table_may_be_cut_to_the_new_length():
    text = CUT_TO_THE_CACHE % "cut = Slice(table, v0, new, v0) y = Add(x, cut)"
    result = sw.reshape(model(text), {"x": ("seq",)})
    (y,) = outputs_of(result.model)({"x": np.ones(3, "f"), "cache": np.ones(2, "f")})
    assert y.tolist() == [4, 2, 5]


def test_a_mask_of_the_lowest_float_is_made_again_without_a_warning():
    mask = ", ".join("-3.4e38" if column > row else "0" for row in range(4) for column in range(4))
    text = f"(float[4,4] x) => (y) <float[4,4] mask = {{{mask}}}> {{ y = Add(x, mask) }}"
    with warnings.catch_warnings(action="error"):
        result = sw.reshape(model(text), {"x": ("seq", "seq")})
    (y,) = outputs_of(result.model)({"x": np.zeros((5, 5), "f")})
    assert np.array_equal(y, np.triu(np.full((5, 5), -3.4e38, "f"), 1))


def test_a_length_of_1_is_no_batch():
    text = "(float[2,1,4] x) => (y) <int64[4] s = {2, 1, 2, 2}> { y = Reshape(x, s) }"
    with pytest.raises(sw.ShapeError, match="not clear"):
        sw.reshape(model(text), {"x": (2, "seq", 4)})


def test_verification_sees_rows_that_are_mixed(monkeypatch):
    monkeypatch.setattr(batching.Batcher, "_best_place", lambda *_: batching.Slot(1))
    text = "(float[1,4] x) => (y) <int64[3] s = {4, 1, 1}> { y = Reshape(x, s) }"
    with pytest.raises(sw.VerificationError, match="batch=3"):
        sw.reshape(model(text), {"x": ("batch", 4)}, verify=True)


def test_sizes_are_changed_fixed_and_renamed_and_values_frozen(tmp_path):
    text = """(float[1,6,"p2o.Dynamic.1"] x, float[n] z, bool flag) => (y, w) <int64[2] s = {6, -1}> { y = Reshape(x, s)
        w = If(flag) <then_branch = one () => (float[?] p) { p = Neg(z) }, else_branch = two () => (float[?] q) { q = Abs(z) }> }"""
    words = "--input", "x=1,9,p2o.Dynamic.1", "--rename", "p2o.Dynamic.1=width", "--at", "n=2", "--value", "flag=true"
    found = run_json("reshape", saved(tmp_path, text), *words, "--verify", "-o", tmp_path / "out.onnx")
    assert [each["shape"] for each in (*found["inputs"], *found["outputs"])] == [
        [1, 9, "width"],
        [2],
        [9, "width"],
        [2],
    ]
    written = onnx.load(tmp_path / "out.onnx")
    assert [dim.dim_value or dim.dim_param for dim in written.graph.output[0].type.tensor_type.shape.dim] == [
        9,
        "width",
    ]
    assert outputs_of(written)({"x": np.zeros((1, 9, 5), "f"), "z": np.ones(2, "f")})[1].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "nothing to change"),
        (("--input", "x=batch"), "needs 2 dimensions"),
        (("--input", "x=-1,4"), "a whole number or a name"),
        (("--input", "x=n,n"), "cannot stand for both 1 and 4"),
        (("--input", "z=1,4"), "unknown input"),
        (("--rename", "a=b"), "unknown symbol"),
    ],
)
def test_bad_requests_get_one_message(tmp_path, words, message):
    assert message in refusal("reshape", saved(tmp_path, "(float[1,4] x) => (y) { y = Relu(x) }"), *words)


def test_the_report_shows_the_new_interface(tmp_path):
    path = saved(tmp_path, "(float[1,4] x) => (y) <int64[3] s = {1, 2, 2}> { y = Reshape(x, s) }")
    assert "y float[batch,2,2]" in run("reshape", path, "--input", "x=batch,4").lines


@pytest.mark.parametrize("seed", range(10))
def test_attention_of_any_spelling_gets_its_batch_back(seed):
    spec = Spec.random(random.Random(seed))
    result = sw.reshape(frozen_at(spec.model(), {"batch": 1}), shapes_of(spec.model()))
    before, after = outputs_of(spec.model()), outputs_of(result.model)
    for inputs in spec.every_feed(["holes"]):
        assert_same(before(inputs), after(inputs), 1e-3)


def check(seed):
    """A random graph with one symbol frozen at 1 is refused, or gives its rows. Returns whether it got a batch."""
    graph = graph_to_rewrite(random.Random(seed))
    shapes = shapes_of(graph.model)
    name = next(iter(shapes.values()))[:1]
    if not name or isinstance(name[0], int) or any(shape.count(name[0]) > 1 for shape in shapes.values()):
        return False
    try:
        frozen = sw.optimize(graph.model, "exact", fix={**graph.sizes, name[0]: 1}).model
        outputs_of(frozen)(graph.feeds({**graph.sizes, name[0]: 1}))
    except Exception as error:
        if isinstance(error, sw.ShapewiseError) or is_refusal(error):
            return False
        raise
    wanted = {
        key: tuple("batch" if dim == name[0] else graph.sizes.get(dim, dim) for dim in shape)
        for key, shape in shapes.items()
    }
    try:
        sw.reshape(frozen, wanted, verify=True)
    except (sw.ShapeError, sw.UsageError):
        return False
    except Exception as error:
        error.add_note(f"seed {seed}:\n{onnx.printer.to_text(frozen)}")
        raise
    return True


def test_random_graphs_give_their_rows():
    assert sum(map(check, range(150))) > 10


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check(seed)

"""Defects against limits, their repair, and the reasons for a size."""

import warnings

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.cli import refusal, run, run_json, saved
from support.models import model
from support.rewrites import assert_same, outputs_of
from support.shared import ROOT

EXPORTS = ROOT / "tests" / "exports"


@pytest.mark.parametrize(
    ("name", "kind", "node"),
    [
        ("length_baked", "pinned", "/2/Reshape"),
        ("length_baked_but_runs", "mixes", "/2/Reshape"),
        ("mask_baked", "pinned", "/2/Add"),
    ],
)
def test_a_baked_export_is_found_and_repaired(tmp_path, name, kind, node):
    path = EXPORTS / f"{name}.onnx"
    assert [(each.kind, each.node, each.fixable) for each in sw.analyze(path).lint().defects] == [(kind, node, True)]
    assert (
        run("lint", path).status == 1
        and run(path).lines[2].startswith("Defects")
        and "Defects" in run("check", path).out
    )
    assert run("lint", "--fix", path, "--verify", "-o", tmp_path / "fixed.onnx").status == 0
    assert run_json("lint", tmp_path / "fixed.onnx")["passed"] and not sw.analyze(tmp_path / "fixed.onnx").requirements


@pytest.mark.parametrize("name", ["healthy", "static"])
def test_a_sound_export_passes(name):
    assert run("lint", EXPORTS / f"{name}.onnx").status == 0


def kinds(text):
    lint = sw.analyze(model(text)).lint()
    return [(each.kind, each.node) for each in lint.defects], [each.kind for each in lint.notes]


def test_every_culprit_is_listed():
    text = """(float[b,n,4] x) => (y) <int64[4] s = {0, 6, 2, 2}, int64[3] t = {0, 6, 4}> {
        first = Reshape(x, s) e = Exp(first) y = Reshape(e, t) }"""
    assert kinds(text) == ([("pinned", "first"), ("pinned", "y")], [])


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("(float[n,c] x) => (y) <float[2,2] w = {1, 1, 1, 1}> { y = MatMul(x, w) }", ["limit"]),
        ("(float[b,n] x) => (y) <float[3] table = {3, 1, 4}> { y = Add(x, table) }", ["limit"]),
        ("(float[b,n] x) => (y) <int64[3] s = {0, -1, 4}> { y = Reshape(x, s) }", ["limit"]),
        ("(float[b,n,2] x) => (y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }", []),
        ("(float[b,n,2] x) => (y) <int64[3] s = {1, -1, 2}> { f = Reshape(x, s) y = Softmax(f) }", []),
        ("(float[n,2] x) => (float[n,3] y) { y = Relu(x) }", ["stale"]),
        ("(int64[n] position_ids) => (y) <float[3] table = {3, 1, 4}> { y = Gather(table, position_ids) }", ["values"]),
        (
            """(float[n] x) => (y) <bool c = {1}> { y = If(c) <then_branch = one () => (float[?] p) { p = Neg(x) },
            else_branch = two () => (float[?] q) { q = Abs(x) }> }""",
            ["branch"],
        ),
    ],
)
def test_a_real_limit_is_a_note(text, notes):
    assert kinds(text) == ([], notes)


def test_a_batch_that_is_laid_end_to_end_before_a_softmax():
    text = "(float[batch,n,2] x) => (y) <int64[3] s = {1, -1, 2}> { f = Reshape(x, s) y = Softmax<axis = 1>(f) }"
    assert kinds(text)[0] == [("mixes", "f")]
    x = np.random.default_rng(0).random((3, 5, 2), "f")
    assert_same([np.exp(x) / np.exp(x).sum(1, keepdims=True)], outputs_of(sw.repair(model(text)).model)({"x": x}))


@pytest.mark.parametrize(("stored", "fixable"), [("1,6,1", True), ("6,1", False)])
def test_a_stored_tensor_that_is_dealt_out_among_the_batch(stored, fixable):
    text = f"""(float[batch,1,2] x) => (y) <float[{stored}] queries = {{3, 1, 4, 1, 5, 9}}, int64[2] rest = {{-1, 1}}> {{
        b = Shape<end = 1>(x) s = Concat<axis = 0>(b, rest) dealt = Reshape(queries, s) y = Mul(dealt, x) }}"""
    x = np.arange(4, dtype="f").reshape(2, 1, 2)
    assert outputs_of(model(text))({"x": x})[0].shape == (2, 3, 2)
    assert {(each.kind, each.fixable) for each in sw.analyze(model(text)).lint().defects} == {("mixes", fixable)}
    if fixable:
        expected = np.array([3, 1, 4, 1, 5, 9], "f")[:, None] * x
        assert_same([expected], outputs_of(sw.repair(model(text)).model)({"x": x}))


TABLE = "(float[b,n,2] x) => (y) <float[3,1] table = {3, 1, 4}, int64[4] s = {0, 3, 2, 1}> { %s }"


def test_a_baked_length_beside_a_table_is_a_defect_that_cannot_be_repaired():
    text = TABLE % "a = Add(x, table) y = Reshape(a, s)"
    assert not sw.analyze(model(TABLE % "y = Reshape(x, s) z = Add(x, table)")).lint().passed
    with pytest.raises(sw.ShapeError, match="has the weight 'table'"):
        sw.repair(model(text))


def test_a_repair_that_leaves_a_length_pinned_needs_the_users_word():
    text = TABLE % "y = Add(x, table)"
    with pytest.raises(sw.DoubtError, match="has the weight 'table'"):
        sw.repair(model(text))
    assert [(each.node, each.choice) for each in sw.repair(model(text), keep="y").reshaping.settled] == [("y", "keep")]
    channels = "(float[n,c] x) => (y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    assert "c == 2" in sw.repair(model(channels)).reshaping.notes[0]


def test_a_window_is_not_taken_for_a_baked_length():
    text = """(float[batch,n,2] x) => (y) <int64[3] s = {-1, 4, 2}> {
        windows = Reshape(x, s) p = Softmax<axis = 1>(windows) back = Shape(x) y = Reshape(p, back) }"""
    with pytest.raises(sw.DoubtError, match="has the size 4 beside a -1"):
        sw.repair(model(text))
    feeds = {"x": np.random.default_rng(0).random((2, 12, 2), "f")}
    assert_same(outputs_of(model(text))(feeds), outputs_of(sw.repair(model(text), keep="windows").model)(feeds))


def test_a_target_spells_out_the_sizes_of_the_export():
    text = """(float[batch,n,4] x) => (y) <int64[4] s = {1, 16, 2, 2}, int64[1] one = {1}> {
        r = Reshape(x, s) y = ReduceSum(r, one) }"""
    x = np.random.default_rng(0).random((3, 5, 4), "f")
    assert_same([x.reshape(3, 5, 2, 2).sum(1, keepdims=True)], outputs_of(sw.repair(model(text)).model)({"x": x}))


def test_behind_a_stride_the_user_gives_the_size_of_the_export(tmp_path):
    text = """(float[1,1,n] x) => (y) <int64[2] s = {25, 1}, float count = {101}> {
        p = MaxPool<kernel_shape = [3], strides = [4], pads = [1, 1]>(x) r = Reshape(p, s) y = Div(r, count) }"""
    assert "--at n=100" in refusal("lint", saved(tmp_path, text), "--fix", status=1)
    assert "becomes n+1" in run("lint", tmp_path / "model.onnx", "--fix", "--at", "n=100").err
    result = sw.repair(model(text.replace("101", "98")), at={"n": 98}, follow="y")
    assert_same([np.full((2, 1), 1 / 8, "f")], outputs_of(result.model)({"x": np.ones((1, 1, 8), "f")}))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_batch_that_is_baked_beside_a_minus_one(rows):
    text = f"""(float[batch,6] x) => (y) <int64[2] s = {{{rows}, -1}}, int64[1] one = {{1}}> {{
        f = Reshape(x, s) y = ReduceMean(f, one) }}"""
    assert kinds(text)[0] == [("mixes", "f")]
    x = np.random.default_rng(0).random((3, 6), "f")
    assert_same([x.mean(1, keepdims=True)], outputs_of(sw.repair(model(text), follow="all").model)({"x": x}))


@pytest.mark.parametrize(("target", "notes"), [("1, -1, 1", ["merged"]), ("1, -1, 6", []), ("-1, 6, 1", [])])
def test_an_output_that_merges_the_batch_into_one_row_is_noted(target, notes):
    assert kinds(f"(float[batch,6] x) => (y) <int64[3] s = {{{target}}}> {{ y = Reshape(x, s) }}") == ([], notes)


def test_a_flattened_image_that_is_cut_into_rows_cannot_be_repaired(tmp_path):
    text = "(float[batch,2,h,w] x) => (y) <int64[2] s = {-1, 18}> { y = Reshape(x, s) }"
    assert kinds(text)[0] == [("mixes", "y")]
    assert "At node 'y'" in refusal("lint", saved(tmp_path, text), "--fix", status=1)


def test_a_name_that_the_graph_contradicts():
    text = """(float[past] cache, float[seq] x, float["past + 1"] mask) => (float[seq] y) {
        all = Concat<axis = 0>(cache, x) both = Unsqueeze(all, zero) row = Unsqueeze(mask, zero) s = Concat<axis = 0>(both, row)
        y = ReduceSum<keepdims = 0>(s, zero) }""".replace(") {", ") <int64[1] zero = {0}> {", 1)
    assert "name" in {kind for kind, _ in kinds(text)[0]}
    assert sw.repair(model(text)).after.lint().passed
    doubled = "(float[n] x) => (float[n] y) { y = Concat<axis = 0>(x, x) }"
    assert kinds(doubled)[0] == [("name", "y")] and sw.repair(model(doubled)).after.lint().passed


def test_fit_mentions_a_limit_on_positions(tmp_path):
    text = "(int64[n] position_ids) => (y) <float[3] table = {3, 1, 4}> { y = Gather(table, position_ids) }"
    assert "must be below 3" in run("fit", saved(tmp_path, text), "--memory", "1GiB").out


def modules(torch):
    class Baked(torch.nn.Module):
        def __init__(self, way):
            super().__init__()
            self.way, self.q = way, torch.nn.Linear(32, 32)

        def forward(self, x):
            b, n = x.shape[0], x.shape[1] if self.way == "mask" else int(x.shape[1])
            q = self.q(x).view(-1 if self.way == "runs" else b, n, 4, 8).transpose(1, 2)
            scores = q @ q.transpose(2, 3)
            if self.way == "mask":
                scores = scores + torch.from_numpy(np.triu(np.full((int(n), int(n)), -np.inf, "f"), 1))
            return (scores.softmax(-1) @ q).transpose(1, 2).reshape(b, -1, 32)

    layers = {
        f"layer {first}": torch.nn.Sequential(torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=first))
        for first in (True, False)
    }
    return {**{way: Baked(way) for way in ("length", "runs", "mask")}, **layers}


@pytest.mark.parametrize("example", [(2, 16), (1, 8)], ids=str)
@pytest.mark.parametrize("name", ["length", "runs", "mask", "layer True", "layer False"])
def test_a_repaired_export_equals_its_module(tmp_path, name, example):
    torch = pytest.importorskip("torch")
    module, order = modules(torch)[name].eval(), slice(None, None, -1 if name == "layer False" else 1)
    axes = {"x": dict(enumerate(("batch", "seq")[order]))}
    with warnings.catch_warnings(action="ignore"):
        x = torch.randn(*example[order], 32)
        torch.onnx.export(module, (x,), tmp_path / "m.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False)
    assert not sw.analyze(tmp_path / "m.onnx").lint().passed
    repaired = outputs_of(sw.repair(tmp_path / "m.onnx", verify=True).model)
    for sizes in ((3, 5), (1, 32), (4, 4)):
        x = torch.randn(*sizes[order], 32)
        assert_same([module(x).detach().numpy()], repaired({"x": x.numpy()}), 1e-3)


# Why

CHAIN = """(float[b,1,h,w] x, float[n] z) => (y, found) <int64[1] m1 = {-1}> {
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) r = Relu(p) e = Exp(r)
    rows = Shape<start = 2, end = 3>(e) to = Concat<axis = 0>(rows, m1) y = Reshape(e, to) found = NonZero(z) }"""


def test_why_leaves_out_the_nodes_that_only_hand_a_size_on():
    why = sw.analyze(model(CHAIN)).why("y", 0)
    assert [(each.tensor, each.op_type, str(each.size)) for each in why.steps] == [
        ("x", "input", "h"),
        ("p", "MaxPool", "max(1,h//2)" if "max" in str(why.steps[1].size) else "h//2"),
        ("rows", "Shape", str(why.steps[1].size)),
        ("y", "Reshape", str(why.steps[1].size)),
    ]


def test_why_serves_an_unknown_and_a_requirement(tmp_path):
    assert [each.op_type for each in sw.analyze(model(CHAIN)).why("nonzero1").steps] == ["input", "NonZero"]
    steps = run_json("why", EXPORTS / "length_baked.onnx", "seq==16")["steps"]
    assert [each["node"] for each in steps] == [None, "/2/Constant_1", "/2/Reshape"]
    assert run("why", saved(tmp_path, CHAIN), "y:-2").lines[0].startswith("Axis 0 of y is")
    assert "has no axis 2" in refusal("why", tmp_path / "model.onnx", "y:2")


def test_a_refusal_shows_values_and_blames_the_constant():
    message = refusal(EXPORTS / "length_baked.onnx", "--at", "seq=5", status=1)
    assert "[batch,16,4,8]" in message and "The 16 comes from node '/2/Constant_1'" in message


def test_show_lists_the_graph_up_to_the_failure():
    result = run("show", EXPORTS / "length_baked.onnx", "--at", "seq=5")
    assert result.status == 1 and "Concat(" in result.lines[-1] and "'/2/Reshape'" in result.err
    assert "float[batch,5,32]" in result.out


# Models that are one If

MERGED = """(float[n,m] x, {kind} flag) => (y) <int64 rate = {{16000}}, float[2,2] w = {{1, 2, 3, 4}}> {{ {condition}
    y = If(c) <then_branch = one () => (float[?,?] p) {{ a = MatMul(x, w) b = Relu(a) p = Neg(b) }},
               else_branch = two () => (float[?,?] q) {{ d = Abs(x) q = Neg(d) }}> }}"""


@pytest.mark.parametrize(
    ("kind", "condition", "options"),
    [
        ("bool", "c = Identity(flag)", ["flag=true", "flag=false"]),
        ("int64", "c = Equal(flag, rate)", ["flag=16000", "flag=(not 16000)"]),
    ],
)
def test_each_branch_has_its_figures_and_is_checked(tmp_path, kind, condition, options):
    path = saved(tmp_path, MERGED.format(kind=kind, condition=condition))
    found = run_json(path, "--at", "n=3")["branches"]
    assert [(x["option"], x["macs"], [y["condition"] for y in x["requirements"]]) for x in found] == [
        (options[0], 12, ["m == 2"]),
        (options[1], 0, []),
    ]
    assert run("cost", path).out.count("branch alone") == run(path).out.count("branch alone") == 2
    runs = run_json("check", path, "--runs", "1")["runs"]
    assert [(each["branch"], each["agreed"]) for each in runs] == list(zip(options, (5, 4)))


def test_check_tells_a_bad_made_up_index_from_a_wrong_formula(tmp_path):
    text = "(int64[n] i) => (y) <float[2] t = {1, 2}, int64 k = {5}> { j = Add(i, k) y = Gather(t, j) }"
    assert run("check", saved(tmp_path, text)).lines[-1].startswith("Not checked")


def test_a_size_that_float_rounding_can_move_has_a_name():
    """41 * (1/41) is below 1 in float32."""
    text = """(float[n] x) => (y) <float k = {64}> { s = Shape(x) f = Cast<to = 1>(s) r = Reciprocal(f) scale = Mul(r, k)
        size = Mul(f, scale) whole = Floor(size) i = Cast<to = 7>(whole) y = ConstantOfShape(i) }"""
    analysis, runner = sw.analyze(model(text)), outputs_of(model(text))
    assert [each.about for each in analysis.unknowns] == [64]
    assert (
        [analysis.at(n=n).shape("y") for n in (40, 41)]
        == [runner({"x": np.zeros(n, "f")})[0].shape for n in (40, 41)]
        == [(64,), (63,)]
    )


def test_an_inputs_elements_keep_their_identity():
    text = """(int64[2] grid) => (y, half, both) <int64 i0 = {0}, int64 i1 = {1}, int64 two = {2}> {
        h = Gather(grid, i0) y = Range(i0, h, i1) d = Div(h, two) half = Range(i0, d, i1) e = Add(h, h) both = Range(i0, e, i1) }"""
    analysis = sw.analyze(model(text))
    assert [str(analysis.shape(name)[0]) for name in analysis.outputs] == ["grid_0", "grid_0//2", "2*grid_0"]
    assert analysis.check().passed and onnx.checker.check_model(analysis.annotated()) is None


@pytest.mark.parametrize("experts", [3, 2])
def test_the_counts_of_all_experts_add_up(experts):
    each = """c{0} = Constant<value_int = {0}>() m{0} = Gather<axis = 2>(hot, c{0}) n{0} = NonZero(m{0})
        r{0} = Gather(n{0}, zero) t{0} = Gather(x, r{0}) y{0} = MatMul(t{0}, w)"""
    text = f"""(float[n,3] x) => ({", ".join(f"y{at}" for at in range(experts))})
        <int64[1] k = {{2}}, int64 zero = {{0}}, int64 depth = {{3}}, int64[2] pair = {{0, 1}}, float[3,1] w = {{1, 2, 3}}> {{
        top, chosen = TopK(x, k) hot = OneHot(chosen, depth, pair) {" ".join(map(each.format, range(experts)))} }}"""
    assert str(sw.analyze(model(text)).macs) == ("6*n" if experts == 3 else "3*nonzero1+3*nonzero2")

"""A memory budget, with onnxruntime as the judge of the outputs and hand arithmetic as that of the bytes."""

import onnx
import pytest

import shapewise as sw
from shapewise.rewrite.engine.editor import Editor

from support.attention import Spec
from support.cli import refusal, run, run_json
from support.rewrites import assert_same, operators, outputs_of, rewritten
from support.tiling import KIB, in_arena, mlp, with_weights


def tiled(proto, at, memory, sizes=None, **options):
    result = rewritten(proto, at=at, memory=memory, weights=False, runtime="arena", sizes=sizes, **options)
    assert result.after.at(at).peak_memory == result.splitting.needed <= memory
    assert not result.after.unknowns and not result.after.gaps
    assert list(map(result.after.shape, result.after.outputs)) == list(map(result.before.shape, result.before.outputs))
    assert list(map(str, result.before.requirements)) == list(map(str, result.after.requirements))
    return result


@pytest.mark.parametrize("opset", [11, 12, 13, 21])
def test_tokens_are_split_and_stay_right_at_every_size(opset):
    sizes = [{"b": b, "n": n} for b in (0, 1, 3) for n in (0, 1, 49, 50, 51, 101, 250)]
    (region,) = tiled(mlp(opset), {"b": 1, "n": 200}, 64 * KIB, sizes).splitting.regions
    assert (region.tensor, str(region.along), region.nodes) == ("y", "n", 3)


@pytest.mark.parametrize(("kib", "tiles"), [(300, 0), (150, 2), (100, 3), (64, 4), (32, 8)])
def test_the_tiles_are_the_fewest_that_fit(kib, tiles):
    """A row takes 1 KiB inside, and the input and the output take 6.25 KiB together."""
    regions = in_arena(mlp(), at={"b": 1, "n": 200}, memory=kib * KIB, weights=False).splitting.regions
    assert sum(region.pieces for region in regions) == tiles


def test_weights_and_headroom_count():
    def tiles(**options):
        return in_arena(mlp(), at={"b": 1, "n": 200}, memory="112KiB", **options).splitting.regions[0].pieces

    assert [tiles(weights=False), tiles(), tiles(weights=False, headroom="50%")] == [2, 3, 5]


SCORES = "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) {mask} m = Add(s, bias) p = Softmax(m) y = MatMul(p, x)"
SQUARE = "n = Shape<start = 1, end = 2>(x) size = Concat<axis = 0>(n, n)"
MASKS = {
    "Trilu": f"{SQUARE} low = ConstantOfShape<value = float[1] {{-99}}>(size) bias = Trilu(low, one)",
    "lower": f"{SQUARE} all = Expand(nine, size) bias = Trilu<upper = 0>(all)",
    "Range": """n = Shape<start = 1, end = 2>(x) end = Squeeze(n) r = Range(zero, end, one) c = Unsqueeze(r, last)
        ahead = Less(c, r) f = Cast<to = 1>(ahead) bias = Mul(f, nine)""",
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_made_tile_by_tile(mask):
    constants = "<int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}, float nine = {9}>"
    proto = with_weights(f"(float[1,n,2] x) => (y) {constants} {{ {SCORES.format(mask=MASKS[mask])} }}")
    tiled(proto, {"n": 256}, 256 * 256 // 2, [{"n": n} for n in (1, 2, 100, 257)])  # less than a mask of bools


def test_rows_that_are_flattened_with_the_batch():
    text = """(float[b,n,4] x) => (y) <int64[2] rows = {-1, 4}, int64[1] wide = {256}, int64[1] last = {2}> {
        flat = Reshape(x, rows) g = Gemm(flat, up) front = Shape<end = 2>(x) shape = Concat<axis = 0>(front, wide)
        h = Reshape(g, shape) a = Tanh(h) y = ReduceSum(a, last) }"""
    sizes = [{"b": b, "n": n} for b in (1, 3) for n in (1, 70, 201)]
    tiled(with_weights(text, up=(4, 256)), {"b": 2, "n": 100}, 64 * KIB, sizes, rules="exact")


@pytest.mark.parametrize(("kernel", "along"), [(1, "h"), (3, "b")])
def test_convolutions_split_by_position_only_where_they_see_no_neighbour(kernel, along):
    pads = f"<pads = {[kernel // 2] * 4}>"
    text = f"(float[b,2,h,w] x) => (y) {{ u = Conv{pads}(x, up) a = Relu(u) y = Conv{pads}(a, down) }}"
    proto = with_weights(text, up=(64, 2, kernel, kernel), down=(2, 64, kernel, kernel))
    result = tiled(proto, {"b": 4, "h": 16, "w": 8}, 48 * KIB, [{"b": 5, "h": 17, "w": 3}, {"b": 1, "h": 1, "w": 1}])
    assert [str(region.along) for region in result.splitting.regions] == [along]


def test_lengths_that_must_agree_still_fail_loudly():
    text = """(float[n,4] x, float[m,256] z) => (y) {
        h = MatMul(x, up) both = Concat<axis = 1>(h, z) a = Relu(both) y = MatMul(a, down) }"""
    result = tiled(with_weights(text, up=(4, 256), down=(512, 4)), {"n": 64, "m": 64}, 300 * KIB, [{"n": 3, "m": 3}])
    with pytest.raises(sw.BudgetError):
        in_arena(result.model, at={"n": 64, "m": 64}, memory="100KiB", weights=False)


def test_a_table_of_relative_positions_is_looked_up_once_for_each_distance():
    proto = Spec(relative=True).model()
    result = sw.optimize(proto, "default+TabulateDifferences")
    assert result.applied["TabulateDifferences"] == 1
    assert [len(result.after.shape(node.output[0])) for node in result.model.graph.node if node.op_type == "Abs"] == [1]
    for feeds in Spec(relative=True).every_feed(["ones"]):
        assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"opset": 23}], ids=str)
@pytest.mark.parametrize(
    "spec", [Spec(mask="window", relative=True), Spec(kind="cache", mask="both")], ids=["self", "cache"]
)
def test_it_combines_with_fusion_and_verification(spec, options):
    sizes = {"batch": 1, "seq": 128} | ({"past": 0, "total": 128} if spec.kind == "cache" else {})
    result = in_arena(spec.model(), at=sizes, memory="150KiB", weights=False, verify=True, **options)
    assert result.after.at(sizes).peak_memory <= 150 * KIB < result.before.at(sizes).peak_memory
    assert sizes in result.verification.runs


def test_verification_sees_a_fault_between_tiles(monkeypatch):
    add = Editor.add

    def forgetting_the_start(editor, op_type, *inputs, **attributes):
        return add(editor, op_type, *((0, 0) if op_type == "Mul" else inputs), **attributes)

    monkeypatch.setattr(Editor, "add", forgetting_the_start)
    with pytest.raises(sw.VerificationError, match="at fault is tile_to_budget"):  # at sizes too large to run
        in_arena(mlp(), at={"b": 1, "n": 10**8}, memory="20GiB", verify=True)


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    onnx.save(mlp(), path := tmp_path / "m.onnx")
    words = "optimize", path, "--at", "b=1,n=1024", "-o", tmp_path / "out.onnx", "--runtime=arena", "--memory"
    assert (
        "the least that can be reached in an arena is 7" in (message := refusal(*words, "20KiB", status=1))
        and "'x' 16.0 KiB" in message
    )
    assert "The weights alone take 8.02 KiB" in refusal(*words, "1KiB", status=1)
    assert not (tmp_path / "out.onnx").exists()
    assert "still free: b, n" in refusal("optimize", path, "--memory", "1MiB")
    assert "go with a memory budget" in refusal("optimize", path, "--headroom", "5%")
    assert any(line.startswith("It fits in 128 KiB with 1 region tiled") for line in run(*words, "128KiB").lines)
    assert run_json("fit", tmp_path / "out.onnx", "--at", "b=1,n=1024", "--memory", "128KiB", "--runtime=arena")["fits"]


@pytest.mark.parametrize(
    ("memory", "advice"), [("128KiB", "would help"), ("20KiB", "would not be enough"), ("1KiB", "would not help")]
)
def test_fit_says_whether_tiling_would_help(tmp_path, memory, advice):
    onnx.save(mlp(9), path := tmp_path / "m.onnx")
    result = run("fit", path, "--at", "b=1,n=1024", "--memory", memory, "--runtime=arena")
    assert result.status == 1 and f"Tiling {advice}" in result.out


def test_an_old_opset_must_be_raised():
    with pytest.raises(sw.UsageError, match="--opset 11"):
        in_arena(mlp(9), at={"b": 1, "n": 200}, memory="64KiB")


# Order

WIDE = """(float[n,1] x) => (y) <int64[2] k = {1, 64}, int64[1] last = {1}> {
    a = Tile(x, k) e = Exp(x) b = Tile(e, k) g = Neg(x) c = Tile(g, k)
    p = ReduceSum(a, last) q = ReduceMax(b, last) r = ReduceMin(c, last) y = Sum(p, q, r) }"""


def test_branches_that_are_written_breadth_first_run_in_turn():
    result = rewritten(WIDE, "Reorder")
    assert result.before.at(n=1).peak_memory == 4 * (3 * 64 + 2)
    assert result.after.at(n=1).peak_memory == 4 * (64 + 4)
    assert "Reorder" in rewritten(WIDE).applied and "Reorder" not in rewritten(WIDE, "default-Reorder").applied


def test_a_shape_is_taken_before_it_keeps_a_tensor_alive():
    text = """(float[n,64] x) => (y, s) <int64[2] k = {1, 2}, int64[1] last = {1}> {
        a = Tile(x, k) small = ReduceSum(a, last) b = Expand(small, wide) y = ReduceMax(b, last) s = Shape(a) }"""
    result = rewritten(text.replace("}>", "}, int64[2] wide = {1, 128}>"), "Reorder")
    assert operators(result).index("Shape") < operators(result).index("Expand")


def test_an_order_that_is_better_only_at_some_sizes_stays():
    """Finishing the first branch early keeps its result, which is the larger for a large m, through the second."""
    text = """(float[n,1] x, float[m] z) => (y, w) <int64[2] k = {1, 512}, int64[1] last = {1}, int64[1] two = {2}> {
        u = Tile(z, two) v = ReduceSum(u) a = Tile(x, k) b = Concat<axis = 1>(a, a) y = ReduceSum(b, last) w = Mul(z, v) }"""
    result = rewritten(text, "Reorder")
    for sizes in ({"n": 1, "m": 10**6}, {"n": 10**6, "m": 1}, {"n": 256, "m": 256}):
        assert result.after.at(sizes).peak_memory <= result.before.at(sizes).peak_memory

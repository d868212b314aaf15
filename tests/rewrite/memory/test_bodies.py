"""Tiling inside If, Loop and Scan, with onnxruntime as the judge of the outputs and of the sizes that are refused."""

import numpy as np
import pytest

import shapewise as sw

from support.rewrites import outputs_of, rewritten
from support.tiling import KIB, in_arena, with_weights

WEIGHTS = {"up": (4, 256), "down": (256, 4)}
SIZES = [{"n": n} for n in (0, 1, 2, 49, 51, 101, 250)]
THREE = "int64 three = {3}"


def mlp(x, y, activation="Relu"):
    """A row takes 1 KiB inside."""
    return f"{y}_h = MatMul({x}, up) {y}_a = {activation}({y}_h) {y} = MatMul({y}_a, down)"


def choice(flag, then, otherwise, y="y"):
    """The branches give `t` and `e`."""
    branches = (
        f"then_branch = a () => (float[?,4] t) {{ {then} }}, else_branch = b () => (float[?,4] e) {{ {otherwise} }}"
    )
    return f"{y} = If<{branches}>({flag})"


def loop(trips, nodes):
    """From `x` to `y`. The nodes make `next` of `state`."""
    body = f"g (int64 i, bool on, float[?,4] state) => (bool more, float[?,4] next) {{ more = Identity(on) {nodes} }}"
    return f'y = Loop<body = {body}>({trips}, "", x)'


def growing(trips, nodes, inputs=""):
    """A model whose state gains the rows of `x` in each iteration. `many` is k. The nodes make `next` of `longer`."""
    repeated = loop(trips, f"longer = Concat<axis = 0>(state, x) {nodes}")
    head = f"(float[n,4] x, float[k] steps{inputs}) => (y) <{THREE}>"
    return f"{head} {{ all = Shape(steps) many = Squeeze(all) {repeated} }}"


def tiled(text, at, memory, sizes=SIZES, values=(None,), **weights):
    proto = with_weights(text, **WEIGHTS, **weights)
    for each in values:
        result = rewritten(proto, at=at, memory=memory, weights=False, runtime="arena", sizes=sizes, values=each)
    assert result.splitting.needed <= memory
    return result


def tiles(result):
    return sorted((region.tensor, region.pieces) for region in result.splitting.regions)


BOTH = [{"flag": np.array(True)}, {"flag": np.array(False)}]
TWO_MLPS = choice("flag", mlp("x", "t"), mlp("x", "e", "Tanh"))


def test_both_branches_meet_the_budget():
    result = tiled(f"(float[n,4] x, bool flag) => (y) {{ {TWO_MLPS} }}", {"n": 200}, 64 * KIB, values=BOTH)
    assert tiles(result) == [("e", 4), ("t", 4)]
    assert {str(region.along) for region in result.splitting.regions} == {"n"}


def test_what_is_live_outside_leaves_less_for_the_tiles():
    """The second input takes 37.5 KiB, and x and y 6.25 KiB: 20 rows fit in the rest, but not with their slices."""
    text = f"(float[n,4] x, float[n,48] kept, bool flag) => (y, z) {{ {TWO_MLPS} z = ReduceSum(kept) }}"
    assert tiles(tiled(text, {"n": 200}, 64 * KIB, values=BOTH)) == [("e", 11), ("t", 11)]


def test_a_branch_that_the_sizes_rule_out_stays_whole():
    flag = "rows = Shape<end = 1>(x) flag = Greater(rows, hundred)"
    text = f"(float[n,4] x) => (y) <int64[1] hundred = {{100}}> {{ {flag} {TWO_MLPS} }}"
    assert tiles(tiled(text, {"n": 200}, 64 * KIB)) == [("t", 4)]
    assert tiles(tiled(text, {"n": 100}, 64 * KIB)) == [("e", 2)]


def test_a_branch_that_only_an_empty_cache_takes():
    flag = "rows = Shape<end = 1>(past) flag = Equal(rows, zero)"
    text = f"(float[n,4] x, float[p] past) => (y) <int64[1] zero = {{0}}> {{ {flag} {TWO_MLPS} }}"
    sizes = [each | {"p": p} for each in SIZES for p in (0, 1)]
    assert tiles(tiled(text, {"n": 200, "p": 0}, 64 * KIB, sizes)) == [("t", 4)]


def test_outputs_whose_sizes_differ_by_branch_count_as_the_larger():
    """As in a merged decoder. The 2n rows are in the branch that takes less."""
    branches = choice("flag", "t = Concat<axis = 0>(x, x)", mlp("x", "e"), "c")
    text = f"(float[n,4] x, bool flag) => (y) <int64[2] k = {{1, 8}}> {{ {branches} y = Tile(c, k) }}"
    assert tiles(tiled(text, {"n": 200}, 64 * KIB, values=BOTH)) == [("e", 4)]
    with pytest.raises(sw.BudgetError) as refusal:
        in_arena(with_weights(text, **WEIGHTS), at={"n": 200}, memory=1, weights=False)
    assert refusal.value.least == 1 + 200 * 16 * (1 + 2 + 16)


@pytest.mark.parametrize("trips", ["three", "count"])
def test_a_loop(trips):
    text = f"(float[n,4] x, int64 count) => (y) <{THREE}> {{ {loop(trips, mlp('state', 'next', 'Tanh'))} }}"
    result = tiled(text, {"n": 200}, 72 * KIB, values=[{"count": np.array(count)} for count in (0, 3)])
    assert tiles(result) == [("next", 4)]


@pytest.mark.parametrize("trips", ["three", "many"])
def test_in_a_loop_whose_state_grows_the_last_iteration_counts(trips):
    """Three iterations are walked one by one, and k of them as one. Only the last has 200 rows."""
    text = growing(trips, mlp("longer", "next", "Tanh"))
    sizes = [{"n": n, "k": k} for n in (0, 1, 17, 51) for k in (1, 4)]
    result = tiled(text, {"n": 50, "k": 3} if trips == "three" else {"n": 5, "k": 39}, 72 * KIB, sizes)
    assert tiles(result) == [("next", 4)]
    assert str(result.splitting.regions[0].along) == ("4*n" if trips == "three" else "k*n+n")


def test_a_branch_in_a_loop_whose_state_grows():
    text = growing("many", choice("flag", mlp("longer", "t", "Tanh"), "e = Neg(longer)", "next"), ", bool flag")
    sizes = [{"n": n, "k": 4} for n in (1, 17)]
    assert tiles(tiled(text, {"n": 5, "k": 39}, 72 * KIB, sizes, BOTH)) == [("t", 4)]


def test_a_scan():
    body = f"g (float[n,4] row) => (float[n,4] item) {{ {mlp('row', 'item')} }}"
    text = f"(float[2,n,4] x) => (y) {{ y = Scan<num_scan_inputs = 1, body = {body}>(x) }}"
    assert tiles(tiled(text, {"n": 200}, 80 * KIB, SIZES[1:])) == [("item", 4)]


@pytest.mark.parametrize("trips", ["three", "count"])
def test_a_branch_in_a_loop_after_a_region_of_the_main_graph(trips):
    inner = choice("flag", mlp("state", "t", "Tanh"), mlp("x", "e", "Tanh"), "next")
    text = f"(float[n,4] z, bool flag, int64 count) => (y) <{THREE}> {{ {mlp('z', 'x')} {loop(trips, inner)} }}"
    result = tiled(text, {"n": 200}, 72 * KIB, values=[each | {"count": np.array(2)} for each in BOTH])
    assert [name for name, _ in tiles(result)] == ["e", "t", "x"]


JOINED = "h = MatMul({x}, up) both = Concat<axis = 1>(h, z) a = Relu(both) {y} = MatMul(a, wide)"


@pytest.mark.parametrize(
    "nodes",
    [
        choice("flag", JOINED.format(x="x", y="t"), "e = Neg(x)"),
        *(loop(trips, JOINED.format(x="state", y="next")) for trips in ("three", "count")),
    ],
    ids=["If", "unrolled", "Loop"],
)
def test_lengths_that_must_agree_in_a_body_still_fail_loudly(nodes):
    text = f"(float[n,4] x, float[m,256] z, bool flag, int64 count) => (y) <{THREE}> {{ {nodes} }}"
    proto, options = with_weights(text, **WEIGHTS, wide=(512, 4)), {"at": {"n": 64, "m": 64}, "weights": False}
    with pytest.raises(sw.BudgetError) as refusal:
        in_arena(proto, memory=1, **options)
    run = outputs_of(in_arena(proto, memory=refusal.value.least, **options).model)
    inputs = {"x": np.ones((3, 4), "f"), "flag": np.array(True), "count": np.array(2)}
    run(inputs | {"z": np.ones((3, 256), "f")})
    with pytest.raises(Exception, match="concat"):
        run(inputs | {"z": np.ones((5, 256), "f")})


def test_a_requirement_of_the_body_that_is_outside_the_region_does_not_hinder_it():
    text = growing(
        "many", f"{mlp('longer', 'm', 'Tanh')} row = Gather(table, i) next = Add(m, row)", ", float[t,4] table"
    )
    sizes = [{"n": n, "k": 4, "t": 5} for n in (1, 17)]
    assert [count for _, count in tiles(tiled(text, {"n": 5, "k": 39, "t": 40}, 72 * KIB, sizes))] == [4]


def test_the_error_names_the_tensors_in_the_body():
    branches = choice("flag", "h = MatMul(x, up) sums = CumSum(h, zero) t = MatMul(sums, down)", "e = Neg(x)")
    text = f"(float[n,4] x, bool flag) => (y) <int64 zero = {{0}}> {{ {branches} }}"
    with pytest.raises(sw.BudgetError) as refusal:
        in_arena(with_weights(text, **WEIGHTS), at={"n": 200}, memory=1, weights=False)
    assert "sums" in refusal.value.tensors and "x" in refusal.value.tensors

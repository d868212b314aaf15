import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 last = {-1}, int64[1] first = {0},
    bool go = {1}, int64 forever = {9223372036854775807}>"""
SIZES = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one)"


def graph(nodes, inputs=""):
    return f"(float[N,M] x {inputs}) => (y) {CONSTANTS} {{ {SIZES} {nodes} }}"


def branch(condition, then, otherwise):
    return f"y = If({condition}) <then_branch = a () => (float[] t) {{ {then} }}, else_branch = b () => (float[] e) {{ {otherwise} }}>"


def test_a_known_condition_picks_its_branch():
    analysis = agrees(graph("c = Greater(n, zero) " + branch("c", "t = Transpose(x)", "e = MatMul(x, x)")))
    assert (analysis.macs, analysis.requirements) == (0, ())


def test_a_condition_on_sizes_gives_a_formula_and_guards_requirements():
    analysis = agrees(graph("c = Greater(n, three) " + branch("c", "t = MatMul(x, x)", "e = Concat<axis = 1>(x, x)")))
    assert [str(r) for r in analysis.requirements] == ["M == N or N <= 3"]
    assert analysis.at(N=2, M=5).macs == 0
    assert analysis.at(N=4, M=4).macs == 64


def test_a_condition_on_the_data_merges_the_branches_and_costs_the_costlier():
    text = graph(branch("flag", "t = MatMul(x, x)", "e = Concat<axis = 1>(x, x)"), ", bool flag")
    analysis = agrees(text, values={"flag": False}, unknowns=1)
    assert analysis.macs.at(N=3, M=3) == 27
    assert [r.branch for r in analysis.requirements] == ["the then branch of y"]
    assert analysis.with_inputs({"flag": np.array(False), "x": (2, 3)}).shape("y") == (2, 6)
    with pytest.raises(sw.ShapeError, match="MatMul"):
        analysis.with_inputs({"flag": np.array(True), "x": (2, 3)})


def test_what_both_branches_need_is_enforced():
    agrees(graph(branch("flag", "t = MatMul(x, x)", "u = MatMul(x, x) e = Relu(u)"), ", bool flag"))


def test_a_branch_that_cannot_run_is_ruled_out():
    agrees(
        graph(
            "c = Less(n, three) " + branch("c", "t = Relu(x)", "u = Concat<axis = 1>(x, x) e = Concat<axis = 0>(x, u)")
        )
    )


def loop(header, body, carried="float[] v", results="float[] w", outputs="y"):
    return f"{outputs} = Loop({header}) <body = b (int64 i, bool c, {carried}) => (bool d, {results}) {{ {body} }}>"


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        (loop("n, go, x", "d = Identity(c) w = Relu(v)"), "(N, M)"),
        (loop('n, "", x', "d = Identity(c) w = Concat<axis = 1>(v, x)"), "(N, M+M*N)"),
        (loop("three, go, x", "d = Identity(c) w = Concat<axis = 0>(v, v)"), "(8*N, M)"),
        (loop("forever, go, x", "j = Add(i, one) d = Less(j, m) w = Concat<axis = 0>(v, x)"), "(M*N+N, M)"),
        (
            loop(
                "n, go, x",
                "d = Identity(c) w = Relu(v) r = Gather(x, i)",
                results="float[] w, float[] r",
                outputs="z, y",
            ),
            "(N, M)",
        ),
        (
            loop(
                "forever, go, zero, x",
                "k = Add(j, three) d = Less(k, n) w = Concat<axis = 1>(v, x)",
                carried="int64 j, float[] v",
                results="int64 k, float[] w",
                outputs="z, y",
            ),
            "(N, M+M*((N+2)//3))",
        ),
        (
            "e = SequenceEmpty() "
            + loop("m, go, e", "d = Identity(c) w = SequenceInsert(v, x)", "seq(float[]) v", "seq(float[]) w", "q")
            + " y = ConcatFromSequence<axis = 0, new_axis = 1>(q)",
            "(M, N, M)",
        ),
    ],
)
def test_loops_with_symbolic_iterations(nodes, shape):
    assert str(agrees(graph(nodes)).shape("y")) == shape


def test_a_loop_needs_what_its_last_iteration_does():
    agrees(graph(loop("m, go, x", "d = Identity(c) r = Gather(x, i) w = Add(v, r)")))


def test_the_cost_of_a_growing_loop_is_summed_over_its_iterations():
    analysis = agrees(graph(loop("n, go, x", "d = Identity(c) u = Concat<axis = 0>(v, x) w = Relu(u)")))
    assert analysis.flops.at(N=4, M=5) == 4 * 5 * (2 + 3 + 4 + 5)


def test_growth_in_no_known_pattern_is_an_unknown():
    analysis = agrees(graph(loop("n, go, x", "d = Identity(c) w = Concat<axis = 1>(v, v)")), unknowns=1)
    assert analysis.at(N=3, M=5).shape("y") == (3, 40)


def test_a_loop_that_stops_on_the_data_has_an_unknown_number_of_iterations():
    body = "w = Add(v, v) t = ReduceSum<keepdims = 0>(w) k = Cast<to = 7>(t) d = Less(k, three) r = Identity(w)"
    analysis = agrees(graph(loop("m, go, x", body, results="float[] w, float[] r", outputs="z, y")), unknowns=1)
    assert str(analysis.unknowns[0].bound) == "M"


def test_a_size_that_each_iteration_invents_is_not_taken_for_steady_growth():
    body = "d = Identity(c) u = NonZero(v) f = Cast<to = 1>(u) w = Concat<axis = 1>(v, f)"
    analysis = sw.analyze(model(f"(float[2,M] x) => (y) {CONSTANTS} {{ {SIZES} {loop('m, go, x', body)} }}"))
    assert str(analysis.shape("y")[1]) in [unknown.name for unknown in analysis.unknowns]


def test_scan():
    text = """(float[M] h, float[M,N] x) => (y) { z, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_output_axes = [-1], body = b (float[] v, float[] r) => (float[] w, float[] o) {
            w = Add(v, r) o = Concat<axis = 0>(w, w) }> }"""
    analysis = agrees(text)
    assert (str(analysis.shape("y")), str(analysis.flops)) == ("(2*M, N)", "M*N")


@pytest.mark.parametrize(
    "nodes",
    [
        "q = SplitToSequence(x, three) y = SequenceAt(q, zero) z = SequenceAt(q, last) k = SequenceLength(q)",
        "q = SplitToSequence(x, three) y = SequenceAt(q, one)",
        "q = SplitToSequence<keepdims = 0>(x, one) y = SequenceAt(q, zero)",
        "q = SplitToSequence<keepdims = 0>(x, three) y = SequenceAt(q, last)",
        "q = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(q)",
        "q = SplitToSequence(x, m) r = SequenceErase(q) y = ConcatFromSequence<axis = 0>(r)",
        "t = Transpose(x) q = SequenceConstruct(x, t) r = SequenceInsert(q, t, one) e = SequenceErase(r, zero) y = SequenceAt(e, zero)",
        "q = SplitToSequence(x, three) r = SequenceMap(q) <body = b (float[] v) => (float[] w) { w = Concat<axis = 1>(v, v) }> y = ConcatFromSequence<axis = 0>(r)",
        "o = Optional(x) h = OptionalHasElement(o) y = OptionalGetElement(o)",
    ],
)
def test_sequences_and_optionals(nodes):
    agrees(graph(nodes), grid("NM", (1, 2, 3, 4, 7)))

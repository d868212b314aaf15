"""Loops whose sizes follow no fixed step."""

import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

CONSTANTS = """zero = Constant<value_ints=[0]>() end = Constant<value_ints=[9223372036854775807]>()
    step = Constant<value_ints=[2]>() two = Constant<value_int=2>()"""


def test_many_certain_iterations_are_walked_one_by_one():
    text = f"""(float[N] x) => (y) {{ {CONSTANTS} trips = Constant<value_int=17>()
        y = Loop(trips, , x) <body = iteration(int64 i, bool c, float[] v) => (bool go, float[] w) {{
            w = Slice(v, zero, end, zero, step) go = Identity(c)
        }}>
    }}"""
    agrees(text, [{"N": 1}, {"N": 2**17}, {"N": 2**17 + 1}])


def while_loop(shrink):
    return f"""(float[N] x) => (y) {{ {CONSTANTS} trips = Constant<value_int=9223372036854775807>()
        size = Size(x) starts = Greater(size, two)
        y = Loop(trips, starts, x) <body = iteration(int64 i, bool c, float[] v) => (bool go, float[] w) {{
            w = {shrink} left = Size(w) go = Greater(left, two)
        }}>
    }}"""


@pytest.mark.parametrize(("size", "left"), [(2, 2), (3, 2), (100, 2), (1025, 2)])
def test_a_while_loop_is_followed_at_given_sizes(size, left):
    analysis = sw.analyze(model(while_loop("Slice(v, zero, end, zero, step)"))).at(N=size)
    assert (analysis.shape("y"), analysis.unknowns) == ((left,), ())


def test_a_loop_that_never_ends_leaves_an_unknown():
    assert sw.analyze(model(while_loop("Relu(v)"))).at(N=3).unknowns


@pytest.mark.parametrize(
    "piece",
    [
        "upto = Unsqueeze(i, zero) piece = Slice(x, zero, upto)",
        "row = Gather(m, i) piece = Compress<axis=0>(x, row)",
    ],
)
def test_collected_pieces_keep_their_steady_axes(piece):
    text = f"""(float[N,4] x, bool[T,N] m) => (y, first, count) {{ {CONSTANTS}
        shape = Shape<end=1>(m) trips = Squeeze(shape) none = SequenceEmpty()
        all = Loop(trips, , none) <body = iteration(int64 i, bool c, seq(float[]) s) => (bool go, seq(float[]) more) {{
            {piece} more = SequenceInsert(s, piece) go = Identity(c)
        }}>
        y = ConcatFromSequence<axis=0>(all) count = SequenceLength(all)
        place = Constant<value_int=0>() first = SequenceAt(all, place)
    }}"""
    analysis = sw.analyze(model(text))
    names = {unknown.name for unknown in analysis.unknowns}
    (rows, width), (first_rows, first_width) = analysis.shape("y"), analysis.shape("first")
    assert (analysis.gaps, width, first_width) == ((), 4, 4)
    assert rows != first_rows
    assert {str(rows), str(first_rows)} <= names
    assert analysis.inner.fact("count").values == (sw.Dim("T"),)

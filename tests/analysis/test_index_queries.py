"""The questions that an index map answers, against numpy."""

from itertools import combinations, product
from math import prod

import numpy as np
import pytest

import shapewise as sw
from shapewise.dims import symbol
from shapewise.opkit.indexing import IndexMap, Link, Part, Slide, Window, overlaps, places_in_view
from shapewise.opkit.node_map import NodeMap

from support.models import model

VIEW = IndexMap(is_view=True)
SHAPES = [shape for rank in range(4) for shape in product((0, 1, 2, 3, 4, 6), repeat=rank) if prod(shape) <= 12]
VIEWS = [(source, view) for source, view in product(SHAPES, SHAPES) if prod(source) == prod(view) > 0]


def cut(array, box):
    return array[tuple(slice(*box.get(axis, (None,))) for axis in range(array.ndim))]


def boxes_of(shape):
    return (dict(enumerate(spans)) for spans in product(*(combinations(range(size + 1), 2) for size in shape)))


def test_a_region_of_a_view_lies_in_the_region_that_it_needs():
    for source, view in VIEWS:
        numbers = np.arange(prod(source)).reshape(source)
        for box in boxes_of(view):
            read, named = cut(numbers.reshape(view), box), cut(numbers, NodeMap(VIEW, [source], [view]).needed(box)[0])
            assert set(read.flat) <= set(named.flat), (source, view, box)
            if read.size == 1 or 1 in (len(source), len(view)):  # then no smaller region would do
                hull = prod(np.ptp(each) + 1 for each in np.unravel_index(read.ravel(), source or (1,)))
                assert named.size == hull, (source, view, box)


def test_a_view_of_no_elements_needs_no_region():
    assert NodeMap(VIEW, [(0, 3)], [(3, 0)]).needed({0: (0, 1)}) == [{}]


def test_a_region_of_a_view_may_be_formulas():
    batch, seq = symbol("batch"), symbol("seq")
    assert NodeMap(VIEW, [(batch, seq, 32)], [(batch, seq, 4, 8)]).needed({1: (seq - 1, seq), 2: (1, 3)}) == [
        {1: (seq - 1, seq), 2: (8, 24)}
    ]


def test_an_input_that_may_broadcast_is_needed_whole():
    rows = IndexMap((Link({0: 0, 1: 0, 2: 0}, {0: 0}, broadcasts=True),))
    assert NodeMap(rows, [(5,), (1,), (symbol("n"),), None], [(5,)]).needed({0: (2, 4)}) == [{0: (2, 4)}, {}, {}, {}]


@pytest.mark.parametrize("stride", [-2, -1, 1, 2, 3])
def test_a_window_is_clipped_to_its_input(stride):
    for kernel, dilation, before, (start, stop) in product((1, 3), (1, 2), range(-9, 9), combinations(range(5), 2)):
        slide = Slide(0, 0, 0, 0, Window(kernel, stride, dilation, before, 0, False))
        read = [at * stride - before + step * dilation for at in range(start, stop) for step in range(kernel)]
        (box,) = NodeMap(IndexMap(slides=(slide,)), [(7,)], [(4,)]).needed({0: (start, stop)})
        assert list(range(*box[0])) == [at for at in range(7) if min(read) <= at <= max(read)]


def parts_of(shape):
    for axis, size in enumerate(shape):
        for outer, length in product(range(1, size + 1), repeat=2):
            if size % (outer * length) == 0:
                yield Part(axis, length, outer, size // (outer * length))


def steps_of(part, shape):
    """For each element in order, how many runs of the part come before it, and its position within the part."""
    split = (prod(shape[: part.axis]) * part.outer, part.length, part.inner * prod(shape[part.axis + 1 :]))
    return np.indices(split)[:2].ravel().tolist()


def test_a_part_has_every_place_in_a_view_that_holds_the_same_elements():
    for source, view in [*VIEWS, ((2, 3, 5, 2, 3), (3, 2, 5, 3, 2)), ((2, 3, 5), (3, 10)), ((4, 6), (6, 4))]:
        places = [(each, steps_of(each, view)) for each in parts_of(view)]
        for part in parts_of(source):
            steps = steps_of(part, source)
            expected = [each for each, its_steps in places if its_steps == steps]
            assert list(places_in_view(part, source, view)) == expected, (source, view, part)


def test_no_part_has_a_place_among_no_elements():
    empty = [shape for shape in SHAPES if 0 in shape and len(shape) < 3]
    for source, view in product(empty, empty):
        assert not any(list(places_in_view(Part(axis, size), source, view)) for axis, size in enumerate(source))


def test_a_view_that_cuts_across_two_axes_leaves_the_others_apart():
    assert overlaps((5, 2, 3), (5, 3, 2)) == [(range(1), 0, 5), (range(1, 3), 1, 3), (range(1, 3), 2, 2)]


def test_a_split_into_formulas_keeps_the_axes_before_it():
    batch, n = symbol("batch"), symbol("n")
    assert list(places_in_view(Part(0, batch), (batch, n), (batch, n // 4, 4))) == [Part(0, batch)]
    assert not list(places_in_view(Part(1, n), (batch, n), (batch, n // 4, 4)))


def map_of(inputs, nodes):
    """Of the last node."""
    return NodeMap.of(sw.analyze(model(f"({inputs}) => (y) {{ {nodes} }}")).inner.trace.steps[-1])


AXES = "a = Constant<value_ints = [1]>()"


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("float[2,3,4] x", "y = Transpose<perm = [1, 2, 0]>(x)", [("SAME", 2), ("SAME", 0), ("SAME", 1)]),
        ("float[2,3] x, float[3,4] w", "y = MatMul(x, w)", [("SAME", 0), ("REDUCED", None)]),
        ("float[1,3] x, float[2,3] w", "y = Add(x, w)", [("BROADCAST", None), ("SAME", 1)]),
        ("float[2,3,9] x, float[4,3,3] w", "y = Conv(x, w)", [("SAME", 0), ("REDUCED", None), ("WINDOW", None)]),
        ("float[2,3,4] x", "y = Flatten(x)", [("SAME", 0), ("REGROUPED", 1), ("REGROUPED", 1)]),
        ("float[1,1,1] x", "y = Flatten<axis = 2>(x)", [("SAME", 0), ("SAME", 0), ("SAME", 1)]),
        ("float[1,1] x", f"{AXES} y = Unsqueeze(x, a)", [("SAME", 0), ("SAME", 2)]),
        ("float[1,1,1] x", f"{AXES} y = Squeeze(x, a)", [("SAME", 0), ("REGROUPED", None), ("SAME", 1)]),
        ("float[2] x", "y = NoSuchOperator(x)", [("OPAQUE", None)]),
    ],
)
def test_where_each_axis_goes_and_what_acts_along_it(inputs, nodes, expected):
    known = map_of(inputs, nodes)
    routes = [known.forward(Part(axis, size)) for axis, size in enumerate(known.inputs[0])]
    assert [(each.action.name, each.outputs[0].axis if each.outputs else None) for each in routes] == expected
    for route in (each for each in routes if each.outputs and each.inputs[0].length > 1):
        assert known.backward(route.outputs[0]) == route


def test_an_axis_that_a_view_adds_comes_from_nowhere():
    known = map_of("float[1,1] x", f"{AXES} y = Unsqueeze(x, a)")
    assert [known.source_axis(axis) for axis in range(3)] == [0, None, 1]


@pytest.mark.parametrize(
    ("inputs", "nodes", "axis", "origins"),
    [
        ("float[1,8,8] x", "y = Squeeze(x)", 1, [("x", 2)]),
        ("float[2,3,4] x", "y = Flatten(x)", 1, [("x", 1), ("x", 2)]),
        ("float[1,6,8] x, float[4,6,3] w", "y = Conv(x, w)", 2, [("x", 2)]),
        ("float[7,3] x, float[7,4] w", "y = Concat<axis = 1>(x, w)", 1, [("w", 1), ("x", 1)]),
    ],
)
def test_why_is_not_misled_by_another_axis_of_the_same_size(inputs, nodes, axis, origins):
    steps = sw.analyze(model(f"({inputs}) => (y) {{ {nodes} }}")).why("y", axis).steps
    assert sorted((each.tensor, each.axis) for each in steps if each.op_type == "input") == origins

"""The questions that an index map answers, against numpy."""

from itertools import combinations, product
from math import prod

import numpy as np
import pytest

from shapewise.dims import symbol
from shapewise.opkit.indexing import IndexMap, Link, Part, Slide, Window, overlaps, places_in_view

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
            read, named = cut(numbers.reshape(view), box), cut(numbers, VIEW.needed(box, [source], [view])[0])
            assert set(read.flat) <= set(named.flat), (source, view, box)
            if read.size == 1 or 1 in (len(source), len(view)):  # then no smaller region would do
                hull = prod(np.ptp(each) + 1 for each in np.unravel_index(read.ravel(), source or (1,)))
                assert named.size == hull, (source, view, box)


def test_a_view_of_no_elements_needs_no_region():
    assert VIEW.needed({0: (0, 1)}, [(0, 3)], [(3, 0)]) == [{}]


def test_a_region_of_a_view_may_be_formulas():
    batch, seq = symbol("batch"), symbol("seq")
    assert VIEW.needed({1: (seq - 1, seq), 2: (1, 3)}, [(batch, seq, 32)], [(batch, seq, 4, 8)]) == [
        {1: (seq - 1, seq), 2: (8, 24)}
    ]


def test_an_input_that_may_broadcast_is_needed_whole():
    rows = IndexMap((Link({0: 0, 1: 0, 2: 0}, {0: 0}, broadcasts=True),))
    assert rows.needed({0: (2, 4)}, [(5,), (1,), (symbol("n"),), None], [(5,)]) == [{0: (2, 4)}, {}, {}, {}]


@pytest.mark.parametrize("stride", [-2, -1, 1, 2, 3])
def test_a_window_is_clipped_to_its_input(stride):
    for kernel, dilation, before, (start, stop) in product((1, 3), (1, 2), range(-9, 9), combinations(range(5), 2)):
        slide = Slide(0, 0, 0, 0, Window(kernel, stride, dilation, before, 0, False))
        read = [at * stride - before + step * dilation for at in range(start, stop) for step in range(kernel)]
        (box,) = IndexMap(slides=(slide,)).needed({0: (start, stop)}, [(7,)], [(4,)])
        assert list(range(*box[0])) == [at for at in range(7) if min(read) <= at <= max(read)]


def test_same_padding_may_have_its_larger_half_at_either_end():
    slide = Slide(0, 0, 0, 0, Window(4, 1, 1, 0, 0, True))
    assert IndexMap(slides=(slide,)).needed({0: (5, 6)}, [(10,)], [(10,)]) == [{0: (3, 8)}]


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

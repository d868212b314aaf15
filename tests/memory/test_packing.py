"""Packings are checked pair by pair, and against optima that are known by construction."""

import random
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapewise.errors import UsageError
from shapewise.memory.packing import Span, lower_bound, pack

SIZES = st.integers(0, 12) | st.integers(0, 10**8) | st.integers(2**63, 2**70)
SPANS = st.lists(
    st.builds(
        lambda start, length, size: Span(start, start + length, size), st.integers(-3, 12), st.integers(0, 8), SIZES
    ),
    max_size=16,
)


def checked_size(spans, alignment=1):
    """Pack, see that the result is valid, and give the size of the arena."""
    offsets = pack(spans, alignment)
    assert len(offsets) == len(spans)
    assert all(type(offset) is int and offset >= 0 and offset % alignment == 0 for offset in offsets)
    for (a, at_a), (b, at_b) in combinations(zip(spans, offsets), 2):
        if max(a.start, b.start) < min(a.stop, b.stop):
            assert max(at_a, at_b) >= min(at_a + a.size, at_b + b.size), (a, b)
    return max((offset + span.size for span, offset in zip(spans, offsets) if span.start < span.stop), default=0)


def jigsaw(seed, pieces, size):
    """A full arena cut into pieces, so that its size is the optimum."""
    rng = random.Random(seed)
    spans = [Span(0, 1000, size)]
    while len(spans) < pieces:
        start, stop, size = piece = rng.choice(spans)
        if stop - start > 1 and size > 1:
            time, part = rng.randrange(start + 1, stop), rng.randrange(1, size)
            spans.remove(piece)
            spans += rng.choice(
                [
                    [Span(start, time, size), Span(time, stop, size)],
                    [Span(start, stop, part), Span(start, stop, size - part)],
                ]
            )
    return spans


def crowd(count):
    rng = random.Random(0)
    return [Span(start, start + rng.randint(1, count // 3), rng.randint(1, 1000)) for start in range(count)]


@settings(deadline=None)
@given(SPANS, st.sampled_from([1, 3, 64]))
def test_buffers_that_are_live_together_never_overlap(spans, alignment):
    assert checked_size(spans, alignment) >= lower_bound(spans)


@given(SPANS)
def test_the_lower_bound_is_the_fullest_moment(spans):
    live = [sum(span.size for span in spans if span.start <= time < span.stop) for time in range(-3, 21)]
    assert lower_bound(spans) == max(live)


@pytest.mark.parametrize(
    ("spans", "alignment", "optimum"),
    [
        ([], 1, 0),
        ([(0, 5, 0), (3, 3, 9)], 1, 0),
        ([(0, 1, 7), (1, 2, 7)], 1, 7),
        ([(0, 2, 1), (1, 3, 1), (0, 3, 1)], 64, 129),
        ([(0, 1, 5), (0, 2, 3), (1, 3, 3), (2, 4, 5)], 1, 8),  # greedy by size needs 11
        ([(0, 2, 2**64), (1, 3, 2**64 + 1), (2, 4, 2**64)], 1, 2**65 + 1),
    ],
)
def test_small_optima(spans, alignment, optimum):
    assert checked_size([Span(*span) for span in spans], alignment) == optimum


@pytest.mark.parametrize("size", [256, 2**80])
@pytest.mark.parametrize("seed", range(8))
def test_a_jigsaw_is_put_together_again(seed, size):
    assert size <= checked_size(jigsaw(seed, 30, size)) <= size + size // 100


def test_a_decoder_with_a_cache_packs_tightly():
    rng = random.Random(0)
    chain = [Span(at, at + rng.choice([2, 2, 3, 9]), rng.choice([8, 10**6, 10**7, 10**8])) for at in range(600)]
    cache = [Span(start, 610, 10**6) for at in range(0, 600, 20) for start in (0, at)]
    assert checked_size(chain + cache, 64) <= 1.05 * lower_bound(chain + cache)


def test_a_crowd_too_large_to_search_still_packs_well():
    assert checked_size(crowd(1500)) <= 1.15 * lower_bound(crowd(1500))


def test_the_result_repeats_and_leaves_the_global_generator_alone():
    state = random.getstate()
    assert pack(crowd(40)) == pack(crowd(40))
    assert random.getstate() == state


@pytest.mark.parametrize(("size", "alignment", "message"), [(1, 0, "alignment"), (-1, 1, "negative")])
def test_nonsense_is_refused(size, alignment, message):
    with pytest.raises(UsageError, match=message):
        pack([Span(0, 1, size)], alignment)

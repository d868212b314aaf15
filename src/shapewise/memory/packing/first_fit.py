"""Greedy placement: each span in turn takes the lowest gap that is free for all its life."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shapewise.memory.packing.spans import Span

# Skipping gaps that are too small takes quadratic time in a fragmented arena, so the skips have a budget. An order that
# uses it up is abandoned. A few hundred spans never do.
_FIRST_PASSES = 20_000
_PASSES_PER_SPAN = 6

# Addresses in use, as the sorted edges of merged ranges: [low, high, low, high, ...].
_Ranges = list[int]


def first_fit(spans: Sequence[Span], order: Iterable[int], capacity: int, fixed: Mapping[int, int]) -> list[int] | None:
    """Place spans in this order of their indices, around those with fixed offsets; None if they do not fit.

    The spans' times are sections.
    """
    arena = _Arena(max(span.stop for span in spans))
    offsets = [0] * len(spans)
    for index in order:
        span = spans[index]
        tiles = arena.tiles(span)
        low = fixed[index] if index in fixed else arena.lowest_gap(tiles, span.size)
        if low is None or low + span.size > capacity:
            return None
        arena.occupy(tiles, low, low + span.size)
        offsets[index] = low
    return offsets


class _Arena:
    """A segment tree over time: node 1 is all of it, and the halves of node n are 2n and 2n+1.

    A span meets a logarithmic number of lists of ranges, however many others are live with it.
    """

    def __init__(self, sections: int) -> None:
        self._first_leaf = 1 << (sections - 1).bit_length()
        self._throughout: defaultdict[int, _Ranges] = defaultdict(list)  # of spans that `tiles` assigns to this node
        self._within: defaultdict[int, _Ranges] = defaultdict(list)  # of spans assigned to it or below it
        self._passes = _FIRST_PASSES

    def occupy(self, tiles: list[int], low: int, high: int) -> None:
        for node in tiles:
            _merge(self._throughout[node], low, high)
            while node and _merge(self._within[node], low, high):
                node >>= 1

    def lowest_gap(self, tiles: list[int], size: int) -> int | None:
        met = [*map(self._within.get, tiles), *map(self._throughout.get, _above(tiles))]
        taken = [ranges for ranges in met if ranges]
        self._passes += _PASSES_PER_SPAN
        low = 0
        while self._passes:
            self._passes -= 1
            tried = low
            for edges in taken:
                at = bisect_right(edges, low)
                if at & 1 or (at < len(edges) and edges[at] < low + size):
                    low = edges[at | 1]
            if low == tried:
                return low
        return None

    def tiles(self, span: Span) -> list[int]:
        """The fewest nodes that make up the span's life."""
        left, right = span.start + self._first_leaf, span.stop + self._first_leaf
        tiles = []
        while left < right:
            if left & 1:
                tiles.append(left)
            if right & 1:
                tiles.append(right - 1)
            left, right = (left + 1) >> 1, right >> 1
        return tiles


def _above(nodes: list[int]) -> set[int]:
    ancestors = set()
    for node in nodes:
        while (node := node >> 1) and node not in ancestors:
            ancestors.add(node)
    return ancestors


def _merge(edges: _Ranges, low: int, high: int) -> bool:
    """Merge a range in, and say whether any of it is new."""
    at = bisect_right(edges, low)
    if at & 1 and high <= edges[at]:
        return False
    first, last = bisect_left(edges, low), bisect_right(edges, high)
    # An odd position lies inside a range, whose own edge then serves.
    edges[first:last] = (low, high)[first & 1 : 2 - (last & 1)]
    return True

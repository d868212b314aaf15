"""The greatest value of a figure in one piece of a range, by branch and bound."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import count, zip_longest
from math import gcd

from shapewise.analysis.records import Worst
from shapewise.analysis.replayed import samples_below
from shapewise.cost.placeholders import excess_in_range
from shapewise.dims import Size, Substitution, at_least, ceil_divide, maximum, symbol, symbols_of
from shapewise.dims.expr.atoms import Quotient
from shapewise.dims.expr.core import all_atoms, from_terms, terms_of
from shapewise.dims.solver.boxes import Box, Point, as_symbols, count_of, halves, interval, length_of, points_in, top_of

_TERMS_BOUNDED, _FEWEST_STEPS = 50_000, 24  # in one search
_LONGEST_STRIDE = 64


def greatest(formula: Size, box: Box, value_at: Callable[[Point], Size], walks: int, is_tried: bool = False) -> Worst:
    """`formula` is at least the figure throughout the box. `value_at` is exact, and is asked at most `walks` times.

    With `is_tried`, it may be asked at every size. The top of the box wins a tie. Where only a walk gives an unknown
    its size, and nothing bounds it, the value is the greatest that was found plus a placeholder.
    """
    top = top_of(box)
    at_top = value_at(top)
    loose = symbols_of(formula) - symbols_of(at_top) - box.keys()  # unknowns that a walk at one size settles
    high = interval(formula, box, loose).high
    if high == at_top or count_of(box) == 1:
        return Worst(at_top, top)
    moving = {*box, *loose}
    steady = from_terms({m: n for m, n in terms_of(formula).items() if all(moving.isdisjoint(x.names) for x in m)})
    if isinstance(high - steady, int) and isinstance(best := at_top - steady, int):
        found = _searched(formula - steady, box, loose, lambda point: value_at(point) - steady, best, walks)
        worst = found._replace(value=found.value + steady)
    else:
        worst = Worst(high, top, is_exact=False)
    if worst.is_exact:
        return worst
    if not loose and at_least(value_at(worst.sizes), as_symbols(box)(formula)):
        return Worst(value_at(worst.sizes), worst.sizes)
    if is_tried or count_of(box) <= walks:
        return worst_of([Worst(value_at(point), point) for point in points_in(box)])
    if loose.isdisjoint(symbols_of(worst.value)):
        return worst
    found = worst_of([Worst(value_at(point), point) for point in _at_and_below([top], box, walks)])
    return Worst(found.value + excess_in_range(), found.sizes, is_exact=False)


def greatest_replayed(
    highest: Worst, box: Box, guide_at: Callable[[Point], Size], value_at: Callable[[Point], Size], walks: int
) -> Worst:
    """For a figure that mostly grows with a guide: the most where that is `highest`, at the top, and below."""
    if count_of(box) <= walks:
        return worst_of([Worst(value_at(point), point) for point in points_in(box)])
    points = _at_and_below([top_of(box), highest.sizes], box, walks)
    worst = worst_of([Worst(value_at(point), point) for point in points])
    if highest.is_exact:
        return worst
    # The guide has only a bound, and the figure grows in proportion up to that.
    return Worst(in_proportion(worst.value, highest.value, guide_at(highest.sizes)), worst.sizes, is_exact=False)


def in_proportion(value: Size, bound: Size, reached: Size) -> Size:
    """`value`, times as much as `bound` is above `reached`."""
    if str(excess_in_range()) in symbols_of(bound):
        return value + excess_in_range()
    return ceil_divide(value * bound, maximum(reached, 1))


def _at_and_below(peaks: list[Point], box: Box, walks: int) -> list[Point]:
    lines = [[peak | {name: size} for size in samples_below(box[name], peak[name])] for peak in peaks for name in box]
    nearest_first = [point for points in zip_longest(*lines) for point in points if point]
    below = list(dict.fromkeys(tuple(point[name] for name in box) for point in nearest_first))[:walks]
    points = sorted({*below, *(tuple(peak[name] for name in box) for peak in peaks)})
    return [dict(zip(box, each)) for each in points]


def worst_of(cases: list[Worst]) -> Worst:
    """The last wins a tie. While symbols are free, the value may be greater than any one case's."""
    value = maximum(*(each.value for each in cases))
    winners = [each for each in cases if each.value == value]
    if exact := [each for each in winners if each.is_exact]:
        return exact[-1]
    return Worst(value, (winners or cases)[-1].sizes, all(each.is_exact for each in cases))


def _searched(
    formula: Size, box: Box, loose: frozenset[str], value_at: Callable[[Point], Size], best: int, walks: int
) -> Worst:
    """Halve the part with the highest bound, until no bound is above the best size so far."""
    where, names = top_of(box), box.keys() if loose else symbols_of(formula)
    terms = len(terms_of(formula)) + sum(len(terms_of(x)) for atom in all_atoms(formula) for x in atom.operands)
    newest_first, unsettled = count(0, -1), best
    heap: list[tuple[int, int, Box]] = []

    def bounded(part: Box) -> tuple[int, int, Box]:
        return -_bound(formula, part), next(newest_first), part

    heap.append(bounded({name: sizes if name in names else sizes[-1:] for name, sizes in box.items()}))
    for _ in range(max(_TERMS_BOUNDED // terms, _FEWEST_STEPS)):
        if not heap or not walks or -heap[0][0] <= best:
            break
        bound, _, part = heapq.heappop(heap)
        if count_of(part) > 1:
            longest_first = sorted((x for x in part if length_of(part[x]) > 1), key=lambda x: -length_of(part[x]))
            splits = (list(map(bounded, halves(part, [name]))) for name in longest_first)
            for half in max(splits, key=lambda pair: min(pair)[0]):  # the one that lowers the bound most
                heapq.heappush(heap, half)
            continue
        value, walks = value_at(top_of(part)), walks - 1
        if not isinstance(value, int):
            unsettled = max(unsettled, -bound)
        elif value > best:
            best, where = value, top_of(part)
    high = max(best, unsettled, -heap[0][0] if heap else best)
    return Worst(high, where, high == best)


def _bound(formula: Size, box: Box) -> int:
    """Tighter than `interval` where terms cancel, as in a strip's length: n - 16 * max(0, n // 16 - 9).

    A max with one winner in the box goes, and a long range is written as multiples of its stride and a remainder.
    """
    sizes, names = dict(as_symbols(box).sizes), {*box, *symbols_of(formula)}
    divisions = [atom for atom in all_atoms(formula) if isinstance(atom, Quotient)]
    for name, own in box.items():
        divisors = (x.denominator for x in divisions if name in x.names and isinstance(x.denominator, int))
        stride = max((gcd(each, _LONGEST_STRIDE) for each in divisors), default=1)
        if own.step == 1 and 1 < stride <= length_of(own) // 2:
            multiple = symbol(name, own[0] // stride, own[-1] // stride)
            sizes[name] = stride * multiple + symbol(remainder := f"{name} % {stride}", 0, stride - 1)
            names.add(remainder)
    return int(interval(Substitution(sizes)(formula), {}, names).high)

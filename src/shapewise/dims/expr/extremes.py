"""min and max, flattened and without the operands that cannot win."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from operator import ge, index

from shapewise.dims.expr import atoms, order, printer
from shapewise.dims.expr.absorption import absorbs, difference
from shapewise.dims.expr.core import CACHE_SIZE, Dim, Size, atoms_of, factor_out, from_atom, samples, total
from shapewise.errors import LimitError

MAX_OPERANDS = 500
_FACTORS_WORTH_A_SEARCH = 5
_SIZE_BITS = 31  # no size reaches 2**31


def maximum(*sizes: Size) -> Size:
    return extreme(1, sizes) if Dim in map(type, sizes) else max(sizes)


def minimum(*sizes: Size) -> Size:
    return extreme(-1, sizes) if Dim in map(type, sizes) else min(sizes)


@lru_cache(CACHE_SIZE)
def extreme(sign: int, sizes: tuple[Size, ...]) -> Size:
    """The maximum where `sign` is 1, the minimum where it is -1."""
    plain = (size if isinstance(size, Dim) else index(size) for size in sizes)
    candidates = {operand for size in plain for operand in _flattened(sign, size)}
    kept: list[Size] = []
    for size in sorted(candidates, key=_reading_order):
        if not any(_beats(sign, other, size) for other in kept):
            kept = [*(other for other in kept if not _beats(sign, size, other)), size]
            if len(kept) > MAX_OPERANDS:
                raise LimitError(f"a min or max would have more than {MAX_OPERANDS} operands")
    if len(kept) == 1:
        return kept[0]
    return from_atom(atoms.Extreme.of(sign, tuple(kept)))


def ceil_log2(size: Size) -> Size:
    """The logarithm to base 2, rounded up: the count of the powers of 2 that are below the size."""
    return total(minimum(1, maximum(0, size - 2**power)) for power in range(_SIZE_BITS))


def without_opposites(size: Size) -> Size:
    """A sum without the mins and maxes that cancel: min(2,n) + max(0,n-2) is n."""
    # With d = a-b, max(a,b) is b + max(0,d) and min(a,b) is a - max(0,d). Swapping a and b swaps d for -d.
    groups: dict[Size, list[tuple[int, Size]]] = {}
    for atom in atoms_of(size):
        if isinstance(atom, atoms.Extreme) and len(atom.operands) == 2:
            count, (a, b) = factor_out(size, atom)[0], atom.operands
            if isinstance(count, int):
                a, b = (b, a) if b - a in groups else (a, b)
                straight = b if atom.sign > 0 else a
                groups.setdefault(a - b, []).append((count * atom.sign, count * (straight - from_atom(atom))))
    for group in groups.values():
        if sum(bend for bend, _ in group) == 0:
            size += total(change for _, change in group)
    return size


def _beats(sign: int, size: Size, other: Size) -> bool:
    high, low = (size, other) if sign > 0 else (other, size)
    if not all(map(ge, samples(high), samples(low))):
        return False
    terms = difference(high, low)
    # Proving one tensor's size larger than another's is slow and mostly fails. Keeping a redundant operand is safe.
    if sum(map(len, terms)) > _FACTORS_WORTH_A_SEARCH and max(map(len, terms)) > 1:
        return absorbs(terms)
    return order.never_negative(high - low)


def _reading_order(size: Size) -> tuple[bool, str]:
    return isinstance(size, Dim), printer.formula(size)


def _flattened(sign: int, size: Size) -> Iterator[Size]:
    """max(c*max(a,b) + r, ...) == max(c*a + r, c*b + r, ...) for c > 0, and its mirror images."""
    inner = [atom for atom in atoms_of(size) if isinstance(atom, atoms.Extreme)]
    if len(inner) == 1:
        count, rest = factor_out(size, inner[0])
        if isinstance(count, int) and count * inner[0].sign * sign > 0:
            for operand in inner[0].operands:
                yield from _flattened(sign, count * operand + rest)
            return
    yield size

"""Integer arithmetic on sizes, which wraps round where its type is too narrow."""

from __future__ import annotations

from bisect import bisect_left
from functools import lru_cache

from shapewise.dims import Dim, Size, Substitution, symbol
from shapewise.dims.expr.atoms import Quotient, Symbol
from shapewise.dims.expr.core import CACHE_SIZE, bounds, symbols_of, terms_of
from shapewise.graph.dtypes import BITS, integer_range, name_of
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Undetermined

_FEW = 16  # a sum of so many dimensions is taken to fit in 32 bits
_ORDINARY = {32: 1024, 64: 64}  # by width: a formula that wraps while every size is below this shows the wrapping
_LARGEST_TRIED = 31  # as a power of 2


def wrapped(op: Op, dtype: int, value: Dim) -> Size | None:
    """What a tensor of 32 or 64 bits holds for this formula."""
    bits = BITS[dtype]
    if _count_of_dimensions(value) <= _FEW if bits == 32 else max(map(abs, terms_of(value).values())) < 2**32:
        return value
    low, high = integer_range(dtype)
    limit = _largest_safe_size(value, low, high)
    if limit < _ORDINARY[bits]:
        return (value - low) % (high - low + 1) + low
    if bits == 32 and limit < 2**_LARGEST_TRIED:
        try:
            op.assume(f"{name_of(dtype)} arithmetic does not wrap, which holds for sizes of up to {limit:,}")
        except Undetermined:  # the facts for a rewrite rest on no assumption
            return None
        op.provisional()
    return value


@lru_cache(CACHE_SIZE)
def _count_of_dimensions(size: Size) -> float:
    """How many dimensions it adds up. A product of two, or a large constant, counts as endlessly many."""
    count = 0.0
    for monomial, coefficient in terms_of(size).items():
        varying = [atom for atom in monomial if not 0 <= atom.low <= atom.high <= 1]
        if len(varying) > 1 or abs(coefficient) > 2**30:
            return float("inf")
        for atom in varying:
            if isinstance(atom, Symbol):
                count += abs(coefficient)
            elif isinstance(atom, Quotient):
                count += abs(coefficient) * _count_of_dimensions(atom.numerator) / max(bounds(atom.denominator)[0], 1)
            else:
                count += abs(coefficient) * max(map(_count_of_dimensions, atom.operands))
    return count


def _largest_safe_size(value: Dim, low: int, high: int) -> int:
    """A power of 2, or 0, such that the value is in range while no symbol is larger."""

    def may_wrap(power: int) -> bool:
        least, most = bounds(Substitution({name: symbol(name, 0, 1 << power) for name in symbols_of(value)})(value))
        return least < low or most > high

    return (1 << bisect_left(range(_LARGEST_TRIED + 1), True, key=may_wrap)) // 2

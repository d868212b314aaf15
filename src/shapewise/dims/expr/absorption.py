"""A quick proof that a polynomial is not negative: its positive terms outweigh the negative ones, one by one."""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache

from shapewise.dims.expr import atoms
from shapewise.dims.expr.core import CACHE_SIZE, Atom, Monomial, Size, Terms, terms_of

_MAX_PAIRS = 2000


def absorbs(terms: Terms) -> bool:
    spare = {monomial: count for monomial, count in terms.items() if count > 0}
    owed = [(monomial, -count) for monomial, count in terms.items() if count < 0]
    if len(spare) * len(owed) > _MAX_PAIRS or any(atom.low < 0 for monomial in terms for atom in monomial):
        return False
    # Fewer positive terms can outweigh a term of high degree, so such terms are matched first.
    for monomial, debt in sorted(owed, key=lambda term: -len(term[0])):
        for other in sorted((m for m in spare if _ratio_of_terms(monomial, m)), key=len):
            cost, gain = _ratio_of_terms(monomial, other).as_integer_ratio()
            paid = min(debt, spare[other] * gain // cost)
            spare[other] += -paid * cost // gain
            debt -= paid
        if debt:
            return False
    return True


@lru_cache(CACHE_SIZE)
def _ratio_of_terms(small: Monomial, large: Monomial) -> int | Fraction:
    """A k such that small <= k*large, or 0."""
    pending, unmatched = list(small), list(large)
    product: int | Fraction = 1
    while pending:
        atom = pending.pop()
        if ratios := [(other is not atom, k, at) for at, other in enumerate(unmatched) if (k := _ratio(atom, other))]:
            _, ratio, at = min(ratios)
            del unmatched[at]
        elif isinstance(atom, atoms.Symbol) and atom.ceiling is not None and len(terms_of(atom.ceiling)) == 1:
            ((factors, ratio),) = terms_of(atom.ceiling).items()
            if ratio < 0 or any(factor.low < 0 for factor in factors):
                return 0
            pending += factors
        else:
            return 0
        product *= ratio
    return product if all(atom.low >= 1 for atom in unmatched) else 0


def _ratio(small: Atom, large: Atom) -> int | Fraction:
    """A k such that small <= k*large, or 0. It can relate one size at two strides, such as h//4 and h//2."""
    if small is large:
        return 1
    (x, c, small_rounds_up), (y, d, large_rounds_up) = _as_quotient(small), _as_quotient(large)
    if x != y or x is None:
        return 0
    if small_rounds_up:
        return -(-d // c) if large_rounds_up else 0
    return Fraction(d, c) if large_rounds_up or c % d == 0 else int(c >= d)


def _as_quotient(atom: Atom) -> tuple[Terms | None, int, bool]:
    """(x, c, up) for an atom that is x/c, rounded up or down, where x is not negative."""
    if isinstance(atom, atoms.Symbol):
        return {(atom,): 1}, 1, True
    if isinstance(atom, atoms.Quotient) and isinstance(divisor := atom.denominator, int):
        varying = dict(terms_of(atom.numerator))
        offset = varying.pop((), 0)
        if offset in (0, divisor - 1) and all(count > 0 and all(a.low >= 0 for a in m) for m, count in varying.items()):
            return varying, divisor, offset > 0
    return None, 1, False


def difference(larger: Size, smaller: Size) -> Terms:
    """The terms of larger - smaller, without the cost of interning it."""
    terms = dict(terms_of(larger))
    for monomial, count in terms_of(smaller).items():
        terms[monomial] = terms.get(monomial, 0) - count
    return terms

"""Splits an equality of element counts into one equality for each symbol, where that says the same."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from math import gcd

from shapewise.dims.expr.core import (
    CACHE_SIZE,
    Dim,
    Monomial,
    Size,
    Terms,
    atoms_of,
    from_terms,
    symbols_of,
    terms_of,
)
from shapewise.dims.expr.division import exact_quotient
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.relations import Relation, eq, le

_FAR = 10**15  # a size at which rounding hardly shows in the ratio of two factors
_MAX_SCALE = 10**4


def split_product(relation: Relation, holds: Callable[[Relation], bool]) -> list[Relation] | None:
    """f(h)*g(w) == F(h)*G(w) is f == F and g == G, given 0 <= f <= F, 0 <= g <= G, and F, G >= 1.

    A window partition asks this: h*w == 49*(h//7)*(w//7) says that 7 divides both.
    """
    names = sorted(symbols_of(relation.left))
    if relation.sign != "==" or len(names) < 2 or set(names) != symbols_of(relation.right):
        return None
    far = Substitution(dict.fromkeys(names, _FAR))
    left, right = relation.left, relation.right
    pairs, scale = [], Fraction(1)
    for name in names:
        first, second = _factor_in(name, left), _factor_in(name, right)
        if first is None or second is None:
            return None
        (f, left), (g, right) = first, second
        try:
            f_far, g_far = int(far(f)), int(far(g))
        except ZeroDivisionError:
            return None
        if not f_far or not (ratio := Fraction(g_far, f_far).limit_denominator(_MAX_SCALE)):
            return None
        sign = 1 if g_far > 0 else -1
        pairs.append((sign * ratio.numerator * f, sign * ratio.denominator * g))
        scale *= ratio
    if left == 0 or left * scale.denominator != right * scale.numerator:
        return None
    for ordered in (pairs, [(g, f) for f, g in pairs]):
        if all(f == g or (holds(le(0, f)) and holds(le(f, g))) for f, g in ordered) and all(
            holds(le(1, g)) for _, g in ordered
        ):
            return [eq(f, g) for f, g in pairs]
    return None


@lru_cache(CACHE_SIZE)
def _factor_in(name: str, size: Size) -> tuple[Size, Size] | None:
    """(f, rest) with size == f*rest, where f has only this symbol and the rest does not have it."""
    if not isinstance(size, Dim) or any(len(atom.names) > 1 for atom in atoms_of(size)):
        return None
    by_others: dict[Monomial, Terms] = {}
    for monomial, count in terms_of(size).items():
        others = tuple(atom for atom in monomial if name not in atom.names)
        by_others.setdefault(others, {})[tuple(atom for atom in monomial if name in atom.names)] = count
    terms = next(iter(by_others.values()))
    factor = from_terms(terms) // gcd(*terms.values())
    rest = exact_quotient(size, factor)
    return None if rest is None or name in symbols_of(rest) else (factor, rest)

"""Floor division, with the identities that keep chains of strided windows short."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import gcd

from shapewise.dims.expr import atoms, extremes, order
from shapewise.dims.expr.core import (
    CACHE_SIZE,
    Dim,
    Monomial,
    Size,
    Terms,
    from_atom,
    from_terms,
    monomial_key,
    terms_of,
)

_MAX_DIVISION_STEPS = 500
_MAX_OPENED_DEPTH = 16  # a min or max that nests deeper is not divided operand by operand, which bounds the recursion


def ceil_divide(numerator: Size, denominator: Size) -> Size:
    return -(-numerator // denominator)


@lru_cache(CACHE_SIZE)
def floor_divide(numerator: Size, denominator: Size) -> Size:
    if isinstance(denominator, Dim):
        return _by_expression(numerator, denominator)
    if not isinstance(numerator, Dim):
        return numerator // denominator
    if denominator < 0:
        return floor_divide(-numerator, -denominator)
    # (c*q + x)//c == q + x//c
    whole: Terms = {}
    rest: Terms = {}
    for monomial, count in terms_of(numerator).items():
        if not monomial:
            whole[()], rest[()] = divmod(count, denominator)
        elif count % denominator:
            rest[monomial] = count
        else:
            whole[monomial] = count // denominator
    return from_terms(whole) + _by_constant(from_terms(rest), denominator)


def _by_constant(x: Size, c: int) -> Size:
    """x//c, where c divides no coefficient of x, and its constant term is in [0, c)."""
    if not isinstance(x, Dim):
        return 0
    varying = {monomial: count for monomial, count in terms_of(x).items() if monomial}
    k = terms_of(x).get((), 0)
    (leading, count), *others = varying.items()
    # (g*x + k)//(g*c) == (x + k//g)//c
    if (g := gcd(c, *varying.values())) > 1:
        return (from_terms({m: n // g for m, n in varying.items()}) + k // g) // (c // g)
    # min(x,y)//c == min(x//c, y//c), and so for max
    inner = leading[0]
    if not others and len(leading) == 1 and isinstance(inner, atoms.Extreme) and inner.depth <= _MAX_OPENED_DEPTH:
        sign = inner.sign if count > 0 else -inner.sign
        return extremes.extreme(sign, tuple((count * operand + k) // c for operand in inner.operands))
    # (-x)//c == -((x + c - 1)//c)
    if max(varying.values()) < 0:
        return -((c - 1 - x) // c)
    # (x//a + y)//c == (x + a*y)//(a*c)
    for monomial, count in varying.items():
        nested = monomial[0] if count == 1 and len(monomial) == 1 else None
        if isinstance(nested, atoms.Quotient) and isinstance(a := nested.denominator, int):
            return (nested.numerator + a * (x - from_atom(nested))) // (a * c)
    return _quotient(x, c)


def _by_expression(x: Size, y: Dim) -> Size:
    if (exact := exact_quotient(x, y)) is not None:
        return exact
    if max(terms_of(y).values()) < 0:
        return -x // -y
    # (g*x)//(g*y) == x//y, where the factor g cannot be 0 because y is not
    terms = [*terms_of(x).items(), *terms_of(y).items()]
    shared = from_terms({_common_factors(m for m, _ in terms): gcd(*(count for _, count in terms))})
    if shared != 1:
        top, bottom = exact_quotient(x, shared), exact_quotient(y, shared)
        if top is not None and bottom is not None:
            return top // bottom
    if order.never_negative(x) and order.never_negative(y - x - 1):
        return 0
    return _quotient(x, y)


def _quotient(x: Size, y: Size) -> Size:
    low, high = atoms.Quotient.interval(x, y)
    return int(low) if low == high else from_atom(atoms.Quotient.of(x, y))


def _common_factors(monomials: Iterable[Monomial]) -> Monomial:
    common, *others = monomials
    for other in others:
        common = tuple(atom for at, atom in enumerate(common) if common[: at + 1].count(atom) <= other.count(atom))
    return common


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), monomial_key(term[0])))


def exact_quotient(x: Size, y: Size) -> Size | None:
    """q such that x == q*y as polynomials, if long division finds one."""
    if y == 0:
        return None
    divisor, divisor_count = _leading_term(y)
    quotient: Terms = {}
    for _ in range(_MAX_DIVISION_STEPS):
        if x == 0:
            return from_terms(quotient)
        monomial, count = _leading_term(x)
        factors = _without(monomial, divisor)
        if factors is None or count % divisor_count:
            return None
        quotient[factors] = count // divisor_count
        x -= from_terms({factors: quotient[factors]}) * y
    return None

"""Solves a clause over one symbol exactly.

A formula of sums, floor divisions by constants, min and max splits into a few intervals. In each, it is a linear
function plus a periodic one. So one period of values settles a whole interval, however large the constants are.
"""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, reduce
from math import gcd, inf, lcm
from typing import NamedTuple

from shapewise.dims.expr.atoms import Extreme, Quotient, Symbol, symbols_in
from shapewise.dims.expr.core import Atom, Dim, Monomial, Size, atoms_of, from_atom, from_terms, symbols_of, terms_of
from shapewise.dims.solver.conditions import Clause, sides
from shapewise.dims.solver.relations import Relation
from shapewise.dims.solver.sets import IntegerSet, Irregular, Pattern, fitted, overlaps, stretches

_MAX_DEPTH = 40
_MAX_PIECES = 200
_SEARCH_BITS = 62
_CACHE_SIZE = 1 << 11
_TESTS = {"==": operator.eq, "!=": operator.ne, "<=": operator.ge}


class _Piece(NamedTuple):
    """f(x + period) == f(x) + rise, from `start` up to the next piece."""

    start: int
    period: int
    rise: int

    @property
    def is_constant(self) -> bool:
        return self.period == 1 and self.rise == 0


def domain(variable: Symbol) -> IntegerSet:
    return IntegerSet.between(variable.low, variable.high)


@lru_cache(_CACHE_SIZE)
def solve(clause: Clause) -> tuple[Symbol, IntegerSet] | None:
    """The clause's only symbol and the values at which it holds; None if it has others, or is irregular."""
    gaps = [relation.gap for relation in clause]
    names = frozenset().union(*map(symbols_of, gaps))
    if len(names) != 1 or any(atom.depth > _MAX_DEPTH for gap in gaps for atom in atoms_of(gap)):
        return None
    variable = symbols_in(sides([clause]))[min(names)]
    try:
        truths = (_truth(relation, variable.low) for relation in clause)
        return variable, reduce(operator.or_, truths) & domain(variable)
    except (Irregular, ZeroDivisionError):
        return None


@lru_cache(_CACHE_SIZE)
def _truth(relation: Relation, low: int) -> IntegerSet:
    gap, test = relation.gap, _TESTS[relation.sign]
    try:
        parts = [
            (start, period)
            for piece, stop in stretches(_pieces(gap, low))
            for start, period, _ in _split_by_sign(gap, piece, stop)
        ]
    except Irregular:
        parts = [(start, 1) for start in _monotone_crossings(gap, low)]
    patterns = []
    for start, period in parts:
        bits = sum(1 << at for at, value in enumerate(_values(gap, start, period)) if test(value, 0))
        patterns.append(Pattern(start, period, bits))
    return IntegerSet.of(patterns)


def _split_by_sign(size: Size, piece: _Piece, stop: float) -> list[tuple[int, int, int]]:
    """(start, period, sign) for parts of a piece: of one strict sign, or (sign 0) with signs that repeat."""
    start, period, rise = piece
    if not rise:
        return [(start, period, 0)]
    sign = 1 if rise > 0 else -1
    values = [sign * value for value in _values(size, start, period)]
    first = max(start, min(start + at - value // abs(rise) * period for at, value in enumerate(values)))
    last = max(start + at + -value // abs(rise) * period for at, value in enumerate(values))
    after = max(first, last + 1)
    parts = [(start, 1, -sign)] if start < first else []
    if first < min(after, stop):
        parts.append((first, fitted(after - first, first, stop), 0))
    return [*parts, (after, 1, sign)] if after < stop else parts


@lru_cache(_CACHE_SIZE)
def _pieces(size: Size, low: int) -> Sequence[_Piece]:
    result: Sequence[_Piece] = [_Piece(low, 1, 0)]
    for monomial, count in terms_of(size).items():
        if monomial:
            summed = []
            for start, stop, a, b in overlaps(result, _product_pieces(monomial, low)):
                period = lcm(a.period, b.period)
                rise = a.rise * (period // a.period) + count * b.rise * (period // b.period)
                summed.append(_piece(start, stop, period, rise))
            result = summed
    if len(result) > _MAX_PIECES:
        raise Irregular
    return result


def _piece(start: int, stop: float, period: float, rise: int) -> _Piece:
    length = fitted(period, start, stop)
    return _Piece(start, length, rise if start + length < stop else 0)


def _product_pieces(factors: Monomial, low: int) -> Sequence[_Piece]:
    """Where one of two factors is constant, it scales the other, as min(1,n//8) does on either side of 8."""
    first, rest = factors[0], factors[1:]
    if not rest:
        return _atom_pieces(first, low)
    pieces = []
    for start, stop, a, b in overlaps(_atom_pieces(first, low), _product_pieces(rest, low)):
        if a.is_constant or b.is_constant:
            constant, other = ((first,), b) if a.is_constant else (rest, a)
            scale = _values(from_terms({constant: 1}), start, 1)[0]
            pieces.append(_piece(start, stop, other.period if scale else 1, other.rise * scale))
        else:
            pieces.append(_repeating(start, stop, a, b))
    return pieces


def _repeating(start: int, stop: float, a: _Piece, b: _Piece) -> _Piece:
    """A product or a quotient repeats where both of its operands do."""
    return _piece(start, stop, inf if a.rise or b.rise else lcm(a.period, b.period), 0)


@lru_cache(_CACHE_SIZE)
def _atom_pieces(atom: Atom, low: int) -> Sequence[_Piece]:
    if isinstance(atom, Extreme):
        return _extreme_pieces(atom, low)
    if not isinstance(atom, Quotient):
        return [_Piece(low, 1, 1)]
    top, divisor = _pieces(atom.numerator, low), atom.denominator
    if isinstance(divisor, Dim):
        return [_repeating(*each) for each in overlaps(top, _pieces(divisor, low))]
    return [
        _piece(start, stop, period * divisor // gcd(rise, divisor), rise // gcd(rise, divisor))
        for (start, period, rise), stop in stretches(top)
    ]


def _extreme_pieces(atom: Extreme, low: int) -> Sequence[_Piece]:
    best, *others = atom.operands
    pieces = _pieces(best, low)
    for count, other in enumerate(others, 2):
        lead, result = atom.sign * (best - other), []
        for start, stop, a, b in overlaps(pieces, _pieces(other, low)):
            period = lcm(a.period, b.period)
            mine, theirs = a.rise * (period // a.period), b.rise * (period // b.period)
            if mine == theirs:
                result.append(_piece(start, stop, period, mine))
                continue
            for at, length, sign in _split_by_sign(
                lead, _piece(start, stop, period, atom.sign * (mine - theirs)), stop
            ):
                result.append((a if sign > 0 else b)._replace(start=at) if sign else _Piece(at, length, 0))
        best, pieces = from_atom(Extreme.of(atom.sign, atom.operands[:count])), result
    return pieces


def _monotone_crossings(gap: Size, low: int) -> list[int]:
    """Where the sign of a gap that only rises, or only falls, changes: for squares and for long periods."""
    rising = gap if _rises(gap) else -gap
    if not _rises(rising) or _values(rising, low + (1 << _SEARCH_BITS), 1)[0] <= 0:
        raise Irregular
    places = range(low, low + (1 << _SEARCH_BITS))
    return [
        low,
        *(low + bisect_left(places, level, key=lambda x: _values(rising, x, 1)[0]) for level in (0, 1)),
    ]


@lru_cache(_CACHE_SIZE)
def _rises(size: Size) -> bool:
    return all(
        count > 0
        and all(map(_rises, atom.operands if not isinstance(atom, Symbol) else ()))
        and (len(monomial) == 1 or atom.low >= 0)
        and not (isinstance(atom, Quotient) and isinstance(atom.denominator, Dim))
        for monomial, count in terms_of(size).items()
        for atom in monomial
    )


@lru_cache(_CACHE_SIZE)
def _values(size: Size, start: int, count: int) -> Sequence[int]:
    """Its values at `count` integers from `start`."""
    sums = [0] * count
    for monomial, factor in terms_of(size).items():
        term = [factor] * count
        for atom in monomial:
            term = list(map(operator.mul, term, _atom_values(atom, start, count)))
        sums = list(map(operator.add, sums, term))
    return sums


def _atom_values(atom: Atom, start: int, count: int) -> Sequence[int]:
    if isinstance(atom, Symbol):
        return range(start, start + count)
    columns = [_values(operand, start, count) for operand in atom.operands]
    if isinstance(atom, Extreme):
        return list(map(max if atom.sign > 0 else min, *columns))
    return list(map(operator.floordiv, *columns))

"""Turns the values that one symbol may take into the clauses that are shortest to read."""

from __future__ import annotations

import re
from itertools import islice, product
from math import inf

from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import Dim, from_atom
from shapewise.dims.solver.conditions import Clause, length
from shapewise.dims.solver.periodic import domain
from shapewise.dims.solver.relations import Relation, eq, ge, le, ne
from shapewise.dims.solver.sets import IntegerSet, Irregular, Pattern

_MAX_LISTED = 6  # of values, of gaps, and of runs of remainders


def describe(variable: Symbol, allowed: IntegerSet) -> list[Clause] | None:
    """Clauses that hold at exactly these values, of which there are some. None if there is no short form."""
    x = from_atom(variable)
    if not domain(variable) - allowed:
        return []
    forms: list[list[Clause]] = []
    members = list(islice(allowed.upward(), _MAX_LISTED + 1))
    if len(members) <= _MAX_LISTED:
        forms.append([tuple(eq(x, member) for member in members)])
    repeats = [(1, 1), *((p.period, p.window(0, p.period)) for p in allowed.patterns if p.bits)]
    for (period, bits), generous in product(dict.fromkeys(repeats), (False, True)):
        try:
            forms.append(_around(Pattern(0, period, bits), variable, allowed, generous))
        except Irregular:
            continue
    return min(forms, key=length, default=None)


def _around(pattern: Pattern, variable: Symbol, allowed: IntegerSet, generous: bool) -> list[Clause]:
    """Clauses for `allowed`: a rule about remainders, with its exceptions, and then bounds and gaps.

    One example is `x % 32 == 0 or x <= 4`, with `x <= 512`. The exception `x <= k` covers the first run of allowed
    values. If `generous`, it covers everything up to the last value that breaks the rule.
    """
    x, (low, high) = from_atom(variable), allowed.span()
    start = variable.low
    covered = IntegerSet.of([Pattern(start, pattern.period, pattern.window(start, pattern.period))])
    clauses: list[Clause] = []
    if pattern.period > 1:
        rule = _remainders(x, pattern)
        extra = allowed - covered
        if generous and extra and extra.span()[1] != inf:
            run_end = int(extra.span()[1])
        else:
            run_end = next((IntegerSet.between(low, inf) - allowed).upward(), low) - 1
        early = list(islice((extra & IntegerSet.between(low, run_end)).upward(), 2))
        if len(early) > 1:
            rule.append(le(x, run_end))
            covered |= IntegerSet.between(start, run_end)
        for value in _few(allowed - covered):
            rule.append(eq(x, value))
            covered |= IntegerSet.between(value, value)
        clauses.append(tuple(rule))
    excess = (covered & domain(variable)) - allowed
    if next(excess.upward(), low) < low:
        clauses.append((ge(x, low),))
    if high != inf and next(excess.upward(high), None) is not None:
        clauses.append((le(x, int(high)),))
    return clauses + _gaps(x, allowed, excess & IntegerSet.between(low, high))


def _few(values: IntegerSet) -> list[int]:
    listed = list(islice(values.upward(), _MAX_LISTED + 1))
    if len(listed) > _MAX_LISTED:
        raise Irregular
    return listed


def _gaps(x: Dim, allowed: IntegerSet, missing: IntegerSet) -> list[Clause]:
    low, high = allowed.span()
    clauses: list[Clause] = []
    above = low
    while (hole := next(missing.upward(above), None)) is not None:
        if len(clauses) == _MAX_LISTED:
            raise Irregular
        below, above = next(allowed.downward(hole)), next(allowed.upward(hole))
        if next(missing.downward(above)) == hole:
            clauses.append((ne(x, hole),))
        else:
            clauses.append(((eq if below == low else le)(x, below), (eq if above == high else ge)(x, above)))
    return clauses


def _remainders(x: Dim, pattern: Pattern) -> list[Relation]:
    """Relations that pick out a pattern, one for each run of remainders. A run may wrap around."""
    period = pattern.period
    text = f"{pattern.bits:0{period}b}"[::-1]
    hole = text.index("0")
    if period > 2 and text.count("0") == 1:
        return [ne(x % period, hole)]
    runs = sorted(((run.start() + hole) % period, len(run[0])) for run in re.finditer("1+", text[hole:] + text[:hole]))
    if len(runs) > _MAX_LISTED:
        raise Irregular
    return [_run(x, period, first, count) for first, count in runs]


def _run(x: Dim, period: int, first: int, count: int) -> Relation:
    if count == 1:
        return eq(x % period, first)
    if first + count == period:
        return ge(x % period, first)
    return le((x - first) % period, count - 1)

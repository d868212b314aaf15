"""The sizes at which the page opens, and the sizes of 0 for which it carries a derivation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, combinations, islice

from shapewise.analysis import Analysis
from shapewise.analysis.requirements import clause_at
from shapewise.dims import Size, Substitution, nearest
from shapewise.render.trial import TRIAL_SIZE, Trial

_MOST_ZERO_SETS, _FEWEST_ZERO_SETS = 31, 4
_NODES_DERIVED_AGAIN = 30_000
_NODES_PER_NEED = 30  # simplifying a requirement takes as long as deriving so many nodes


def starting_sizes(analysis: Analysis, given: Mapping[str, int]) -> dict[str, int]:
    """The given sizes, and for the other symbols and unknowns ones at which the model runs."""
    of_inputs = {name: size for name, size in given.items() if name in analysis.symbols}
    trial = Trial(analysis.at(of_inputs))
    sizes = {name: trial(analysis._free[name]) for name in analysis.symbols} | dict(given)
    settled = Substitution(dict(sizes))
    unknowns: dict[str, int] = {}
    for unknown in analysis.unknowns:
        if unknown.name not in sizes:
            bound = TRIAL_SIZE if unknown.bound is None else _bound_at(unknown.bound, sizes | unknowns)
            unknowns[unknown.name] = min(bound, TRIAL_SIZE)
    if unknowns:
        needs = (need for need in analysis._narrowing.needs if need.branch is None)
        clauses = [clause_at(clause_at(need.clause, analysis._pending), settled) for need in needs]
        unknowns = next(iter(nearest(clauses, unknowns)), unknowns)
    return sizes | unknowns


def _bound_at(bound: Size, sizes: Mapping[str, int]) -> int:
    try:
        value = Substitution(sizes)(bound)
    except ZeroDivisionError:
        return 0
    return max(value, 0) if isinstance(value, int) else TRIAL_SIZE


def zero_sets(analysis: Analysis, start: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    """Symbols that are 0 together: those of the start, then one at a time, then in pairs, as far as the budget goes."""
    # An empty cache is an everyday question and an empty batch is not, so that goes last.
    symbols = sorted(analysis.symbols, key=lambda name: ("past" not in name.lower(), start[name] == 1))
    opening = tuple(name for name in symbols if start[name] == 0)
    others = (zeros for count in range(len(symbols)) for zeros in combinations(symbols, count + 1) if zeros != opening)
    affordable = _NODES_DERIVED_AGAIN // max(
        len(analysis._trace.steps) + _NODES_PER_NEED * len(analysis._trace.findings.needs), 1
    )
    return islice(chain([opening] if opening else [], others), min(max(affordable, _FEWEST_ZERO_SETS), _MOST_ZERO_SETS))

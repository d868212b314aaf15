"""The sizes of 0 for which the page carries a derivation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, combinations, islice

from shapewise.analysis import SizedModel
from shapewise.analysis.roles.record import PAST

_MOST_ZERO_SETS, _FEWEST_ZERO_SETS = 31, 4
_NODES_DERIVED_AGAIN = 30_000
_NODES_PER_CONSTRAINT = 30  # simplifying a requirement takes as long as deriving so many nodes


def zero_sets(analysis: SizedModel, start: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    """Symbols that are 0 together: those of the start, then one at a time, then in pairs, as far as the budget goes."""
    if analysis.traced_region:  # a module is traced anew at 0, and variants must share their nodes
        return iter(())
    # An empty KV cache is an everyday question and an empty batch is not, so that goes last.
    pasts = analysis.roles.symbols_for(PAST)
    symbols = sorted(analysis.symbols, key=lambda name: (name not in pasts, start[name] == 1))
    opening = tuple(name for name in symbols if start[name] == 0)
    others = (zeros for count in range(len(symbols)) for zeros in combinations(symbols, count + 1) if zeros != opening)
    affordable = _NODES_DERIVED_AGAIN // max(
        len(analysis.trace.steps) + _NODES_PER_CONSTRAINT * len(analysis.trace.findings.constraints), 1
    )
    return islice(chain([opening] if opening else [], others), min(max(affordable, _FEWEST_ZERO_SETS), _MOST_ZERO_SETS))

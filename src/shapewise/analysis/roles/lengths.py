"""A decoder's lengths. The past is that of the KV cache, which grows by the sequence. A mask's own covers both."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from shapewise.analysis.requirements import clause_at
from shapewise.analysis.roles.caches import growing_axes
from shapewise.analysis.roles.paths import Paths
from shapewise.analysis.roles.record import PAST, SEQUENCE, TOTAL
from shapewise.dims import Condition, Size, Substitution, symbols_of
from shapewise.dims.solver.conditions import names_in

# Sample sizes, at which a sum of two lengths is none of the others.
_PAST, _NEW, _OTHER = 5, 2, 11


def lengths_of_a_decoder(paths: Paths, cache: Mapping[str, str], masks: Collection[str]) -> dict[str, str]:
    """The roles of the symbols that the KV cache and the masks show."""
    facts = paths.facts
    others = {size for name in paths.inputs if name not in (*masks, *cache) for size in facts[name].dims or ()}
    taken = others | {size for name in cache for size in facts[name].dims or ()}
    changed = dict.fromkeys(pair for old, new in cache.items() for pair in growing_axes(facts[old], facts[new]))
    grown = [(old, new) for old, new in changed if old not in others and _is_growth(old, new, _symbols_in(taken))]

    roles = dict.fromkeys(_symbols_in(old for old, _ in grown), PAST)
    sample = dict.fromkeys(_symbols_in(new for _, new in grown), _NEW) | dict.fromkeys(roles, _PAST)
    roles |= {str(new - old): SEQUENCE for old, new in grown if new - old in others}
    for name in masks if cache else ():
        if (dims := facts[name].dims) and dims[-1] not in taken:
            totals = (sample | {str(dims[-1]): _PAST + new} for new in (1, _NEW))
            if not grown or any(_allows(paths, str(dims[-1]), sizes) for sizes in totals):
                roles[str(dims[-1])] = TOTAL
    return roles


def _is_growth(old: Size, new: Size, of_inputs: frozenset[str]) -> bool:
    """Not so where each input has its own name for the batch, and the output has another's, or the greatest."""
    alike = Substitution(dict.fromkeys(of_inputs, _NEW))
    return not isinstance(new, int) and alike(old) != alike(new)


def _allows(paths: Paths, symbol: str, sizes: Mapping[str, int]) -> bool:
    """Whether the requirements on a symbol can hold. A mask may cover an encoder's keys instead, or the past alone."""
    clauses = [clause for clause in paths.main.trace.findings.clauses if symbol in names_in(clause)]
    of_inputs = _symbols_in(size for name in paths.inputs for size in paths.facts[name].dims or ())
    put = Substitution(dict.fromkeys(of_inputs, _OTHER) | dict(sizes))
    return not any(Condition(clause_at(clause, put)).decide() is False for clause in clauses)


def _symbols_in(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset().union(*map(symbols_of, sizes))

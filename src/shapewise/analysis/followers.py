"""Followers: symbols that the model leaves free but that follow from others, as a mask's length is past+seq."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.analysis.model import SizedModel
from shapewise.analysis.roles.record import PAST, SEQUENCE, TOTAL
from shapewise.dims import Size, Substitution, eq, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.dims.solver.reasoning import tie


def followers(model: SizedModel) -> dict[str, Size]:
    """Each follower, with the formula that it follows. No formula contains a follower."""
    found: dict[str, Size] = {}
    if not model.symbols:
        return found
    given, free, leaders = Substitution(model.sizes), set(model.symbols), set[str]()
    for name, formula in (*_total_length(model), *_with_the_batch(model), *_equalities(model)):
        size = given(formula)
        if name in model.sizes:  # a given follower determines the last free symbol of its formula
            solved = tie(eq(model.sizes[name], size))
            if solved is None or not isinstance(solved[1], int) or solved[1] < 1:
                continue
            name, size = solved[0].name, solved[1]
        names = symbols_of(size)
        if name in free and name not in leaders and name not in names and found.keys().isdisjoint({name, *names}):
            found[name] = size
            leaders |= names
    return found


def unsized_followers(model: SizedModel) -> dict[str, Size]:
    """As `followers`, but a formula goes on naming a symbol that has a range, and so holds throughout it."""
    return {name: size for name, size in followers(model.unranged).items() if name not in model.ranges}


def completed(model: SizedModel) -> SizedModel:
    """The model with its followers filled in, if no other symbol is free. Otherwise the model unchanged."""
    following = unsized_followers(model)
    return model.at(following) if following and following.keys() == set(model.symbols) else model


def _total_length(model: SizedModel) -> Iterator[tuple[str, Size]]:
    """A decoder's mask is as long as the KV cache and the new tokens together."""
    roles, symbols = model.roles, model.narrowing.symbols
    facts, pasts = model.narrowing.general.trace.facts, roles.symbols_for(PAST)
    of_tokens = {str(size) for name in roles.tokens for size in facts[name].dims or ()}
    sequences = sorted(roles.symbols_for(SEQUENCE), key=lambda name: name not in of_tokens)  # not an encoder's
    if pasts and sequences:
        yield from ((name, symbols[pasts[0]] + symbols[sequences[0]]) for name in roles.symbols_for(TOTAL))


def _with_the_batch(model: SizedModel) -> Iterator[tuple[str, Size]]:
    """A size that must equal the batch unless one of the two is 1, as the batch axis of a recurrent state must."""
    symbols, batches = model.narrowing.symbols, {name: at for at, name in enumerate(model.possible_batches)}
    for clause in dict.fromkeys(each.clause for each in model.narrowing.general.trace.findings.constraints):
        names = names_in(clause) if len(clause) > 1 else frozenset()
        batch = min(names & batches.keys(), key=batches.__getitem__, default=None)
        if batch and len(names) == 2 and names <= symbols.keys():
            (other,) = names - {batch}
            if eq(symbols[batch], symbols[other]) in clause or eq(symbols[other], symbols[batch]) in clause:
                yield other, symbols[batch]


def _equalities(model: SizedModel) -> Iterator[tuple[str, Size]]:
    free = set(model.symbols)
    required = [each.relations for each, need in model.needs if not need.branch] if model.traced_region else None
    for clause in model.clauses if required is None else required:  # a trace's region ties no sizes
        if len(clause) == 1 and names_in(clause) <= free and (solved := tie(clause[0])):
            yield solved[0].name, solved[1]

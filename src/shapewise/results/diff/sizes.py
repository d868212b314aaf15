"""Sizes and inputs for two models at once: each takes what it has a name for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from shapewise.analysis.sizes import Aliased, read_ranges, read_size, read_sizes, with_rank_of
from shapewise.dims import Dim, Size, Substitution, symbol, symbols_of
from shapewise.errors import ShapeError, UsageError, blamed_on, not_found
from shapewise.results.diff.pairing import STAGES, Pair, Side


def shared_symbols(pair: Pair) -> dict[str, Dim]:
    """Each shared symbol and each unknown, under either model's name for it."""
    shared = {name: name for side in pair for name in (*side.names.values(), *_unknowns(side))}
    own = {own: name for side in pair for own, name in side.names.items()}
    by_place = {
        each.by_place: str(each.symbol)
        for side in pair
        for each in side.general.trace.findings.unknowns
        if str(each.symbol) in shared
    }
    return {alias: symbol(name, low=0) for alias, name in (own | shared | by_place).items()}


def input_names(pair: Pair) -> list[str]:
    return list(dict.fromkeys(name for side in pair for name in side.general.program.graph.inputs))


def narrowed(
    pair: Pair, sizes: Mapping[str, object], inputs: Mapping[str, object], stages: Sequence[str] = STAGES
) -> Pair:
    """`stages` tell the two models apart in an error."""
    symbols, names = shared_symbols(pair), input_names(pair)
    ranges, sizes = read_ranges(sizes, Aliased(symbols, {}))
    shared = _shared_sizes(sizes, symbols)
    if strangers := [name for name in inputs if name not in names]:
        raise not_found("input", strangers[0], names)
    sides = []
    for stage, side in zip(stages, pair):
        with _blamed(stage, side):
            own = dict(_own_sizes(side, shared)), dict(_own_inputs(side, inputs, symbols))
            sides.append(side.with_sized(side.sized.narrowed(*own)))
    # An input that one model lacks may still settle a symbol that both have.
    settled = {name: size for side in sides for name, size in side.sizes.items() if isinstance(size, int)}
    ranged = {str(symbols[alias]): each for alias, each in ranges.items()}
    if twice := [name for name in ranged if name not in Pair(*sides).symbols]:
        raise UsageError(f"{twice[0]} cannot take a range, since it is no free dimension of the inputs")
    for at, stage in enumerate(stages):
        with _blamed(stage, sides[at]):
            sides[at] = sides[at].at(settled).at(ranged)
    return Pair(*sides)


def _blamed(stage: str, side: Side) -> AbstractContextManager[None]:
    return blamed_on(f"{side.title} ({stage})", ShapeError, UsageError)


def _unknowns(side: Side) -> list[str]:
    return [unknown.name for unknown in side.general.unknowns]


def _own_names(side: Side) -> dict[str, str]:
    """By shared name. Where two of its symbols share one, the first."""
    return {name: own for own, name in reversed(list(side.names.items()))}


def _shared_sizes(given: Mapping[str, object], symbols: Mapping[str, Dim]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for alias, value in given.items():
        if alias not in symbols:
            raise not_found("symbol", alias, symbols)
        name, size = str(symbols[alias]), read_size(alias, value, symbols)
        if sizes.setdefault(name, size) != size:
            called = name if name == alias else f"{name} (which is {alias})"
            raise UsageError(f"{called} is given twice, as {sizes[name]} and as {size}")
    return read_sizes(sizes, Aliased(symbols, {}))


def _own_sizes(side: Side, sizes: Mapping[str, Size]) -> Iterator[tuple[str, Size]]:
    unknowns, own_names = _unknowns(side), _own_names(side)
    to_own = Substitution({name: symbol(own, low=0) for name, own in own_names.items()})
    for own in (*side.names, *unknowns):
        if (size := sizes.get(side.names.get(own, own))) is not None:
            if foreign := sorted(symbols_of(size).difference(own_names, unknowns)):
                raise UsageError(f"{own}={size} needs {', '.join(foreign)}, which only the other model has")
            yield own, to_own(size)


def _own_inputs(side: Side, inputs: Mapping[str, object], symbols: Mapping[str, Dim]) -> Iterator[tuple[str, object]]:
    own_names = _own_names(side)
    spelling = {alias: symbol(own_names[str(each)]) for alias, each in symbols.items() if str(each) in own_names}
    for name in (name for name in inputs if name in side.general.program.graph.inputs):
        if isinstance(value := inputs[name], tuple | list):
            yield name, tuple(spelling.get(str(size), size) for size in value)
        else:
            yield name, with_rank_of(name, np.asarray(value), side.general.shape(name))

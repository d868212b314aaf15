"""Applies --at, --input and --value to two models: each takes what it has a name for."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shapewise.analysis.sizes import read_size, read_sizes
from shapewise.cli.assignments import shape_from, without_digit_groups
from shapewise.cli.sizes import assigned, at_given_sizes
from shapewise.dims import Dim, Size, Substitution, symbol, symbols_of
from shapewise.dims.printer import formula, in_backticks
from shapewise.errors import ShapeError, UsageError
from shapewise.render.diff.pairing import STAGES, Pair, Side


def pair_at_given_sizes(pair: Pair, options: argparse.Namespace) -> Pair:
    if not (options.at or options.input or options.value):
        return pair
    shared = {name: name for side in pair for name in (*side.names.values(), *_unknowns(side))}
    aliases = {own: name for side in pair for own, name in side.names.items()} | shared
    sizes = _shared_sizes(options, aliases)
    inputs = dict.fromkeys(name for side in pair for name in side.general._program.graph.inputs)
    shapes, values = (list(assigned(options, option, "input", inputs)) for option in ("--input", "--value"))
    sides = []
    for stage, side in zip(STAGES, pair):
        own_names = {name: own for own, name in reversed(list(side.names.items()))}
        spelling = {alias: formula(symbol(own_names[name])) for alias, name in aliases.items() if name in own_names}
        own_inputs = side.general._program.graph.inputs
        with _blamed_on(stage, side):
            own_options = argparse.Namespace(
                at=_texts(_own_sizes(side, sizes, own_names)),
                input=_texts((name, _respelt(text, spelling)) for name, text in shapes if name in own_inputs),
                value=_texts((name, text) for name, text in values if name in own_inputs),
            )
            sides.append(replace(side, sized=at_given_sizes(side.general, own_options)))
    # An input that one model lacks may still settle a symbol that both have.
    settled = {name: size for side in sides for name, size in side.sizes.items() if isinstance(size, int)}
    for at, stage in enumerate(STAGES):
        with _blamed_on(stage, sides[at]):
            sides[at] = sides[at].at(settled)
    return Pair(*sides)


def _unknowns(side: Side) -> list[str]:
    return [unknown.name for unknown in side.general.unknowns]


def _shared_sizes(options: argparse.Namespace, aliases: Mapping[str, str]) -> dict[str, Size]:
    """Either model's name for a symbol serves."""
    symbols: dict[str, Dim] = {alias: symbol(name, low=0) for alias, name in aliases.items()}
    sizes: dict[str, Size] = {}
    for alias, typed in assigned(options, "--at", "symbol", aliases):
        name = aliases[alias]
        size = read_size(alias, typed if typed in aliases else without_digit_groups(typed), symbols)
        if sizes.setdefault(name, size) != size:
            called = name if name == alias else f"{name} (which is {alias})"
            raise UsageError(f"{called} is given twice, as {sizes[name]} and as {size}")
    return read_sizes(sizes, symbols)


def _own_sizes(side: Side, sizes: Mapping[str, Size], own_names: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    unknowns = _unknowns(side)
    to_own = Substitution({name: symbol(own, low=0) for name, own in own_names.items()})
    for own in (*side.names, *unknowns):
        if (size := sizes.get(side.names.get(own, own))) is not None:
            if foreign := sorted(symbols_of(size).difference(own_names, unknowns)):
                raise UsageError(f"{own}={size} needs {', '.join(foreign)}, which only the other model has")
            yield own, formula(to_own(size))


def _respelt(shape: str, spelling: Mapping[str, str]) -> str:
    return f"[{', '.join(spelling.get(size, size) for size in shape_from(shape))}]"


def _texts(assignments: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{in_backticks(name)}={text}" for name, text in assignments]


@contextmanager
def _blamed_on(stage: str, side: Side) -> Iterator[None]:
    try:
        yield
    except (ShapeError, UsageError) as error:
        raise type(error)(f"{side.title} ({stage}): {error}") from None

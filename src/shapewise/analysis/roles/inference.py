"""Infers the record of roles: the cache first, then the other inputs, the symbols and the logits."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

from shapewise.analysis.roles.caches import cache_pairs
from shapewise.analysis.roles.inputs import Inputs
from shapewise.analysis.roles.lengths import lengths_of_a_decoder
from shapewise.analysis.roles.logits import logits_in, token_axes
from shapewise.analysis.roles.paths import Paths
from shapewise.analysis.roles.record import MASK, POSITIONS, TOKENS, Roles
from shapewise.analysis.roles.stated import Reader, Stated
from shapewise.analysis.roles.symbols import Axes
from shapewise.dims import symbols_of
from shapewise.errors import UsageError
from shapewise.infer.program import Program
from shapewise.opkit.trace import Trace


def infer_roles(program: Program, trace: Trace, names: Collection[str]) -> Roles:
    """`names` are the inputs that the caller feeds."""
    paths = Paths(trace, names)
    symbols = _symbols_in(trace, names)
    stated, axes = _stated(program, trace, names, symbols), Axes(paths)

    cache = _cache(paths, stated)
    inputs = Inputs(paths, [name for name in names if name not in cache], axes)
    of_inputs = inputs.roles | stated.tensors
    tokens, positions, masks = (
        tuple(x for x in names if of_inputs.get(x) == role) for role in (TOKENS, POSITIONS, MASK)
    )

    of_symbols = axes.roles(symbols, lengths_of_a_decoder(paths, cache, masks) | stated.symbols, tokens)
    excluded = {*cache.values(), *stated.tensors}
    logits = stated.logits or logits_in(paths.main, excluded, inputs.vocabularies(tokens), inputs.widths, bool(cache))
    axis = stated.token_axis
    if logits and axis is None:
        candidates = token_axes(paths.main, logits, of_symbols, stated.symbols)
        axis = candidates[0] if len(candidates) == 1 else None
    paddings = {name: stated.paddings.get(name, inputs.paddings.get(name)) for name in masks}
    return Roles(of_symbols, tokens, positions, paddings, cache, logits, axis)


def check_stated(trace: Trace, names: Collection[str], roles: Mapping[str, str]) -> None:
    """Raises UsageError for the first role that this model cannot take."""
    reader = Reader(trace, names, _symbols_in(trace, names))
    for name, role in roles.items():
        reader.read(name, role)


def _symbols_in(trace: Trace, inputs: Collection[str]) -> list[str]:
    sizes = (size for name in inputs for size in trace.facts[name].dims or ())
    return list(dict.fromkeys(name for size in sizes for name in sorted(symbols_of(size))))


def _stated(program: Program, trace: Trace, inputs: Collection[str], symbols: Collection[str]) -> Stated:
    reader = Reader(trace, inputs, symbols)
    for name, role in program.source.roles.items():
        with suppress(UsageError):  # it was checked when it was given, and a rewrite has since taken the name away
            reader.read(name, role)
    return reader.stated


def _cache(paths: Paths, stated: Stated) -> dict[str, str]:
    taken = {*stated.tensors, *stated.cache, *stated.cache.values()}
    pairs = {past: present for past, present in cache_pairs(paths).items() if taken.isdisjoint((past, present))}
    pairs |= stated.cache
    return {name: pairs[name] for name in paths.inputs if name in pairs}

"""Infers the record of roles: the cache first, then the other inputs, the symbols and the logits."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from shapewise.analysis.roles.caches import cache_pairs, growing_axes
from shapewise.analysis.roles.inputs import Inputs
from shapewise.analysis.roles.logits import logits_in, token_axes
from shapewise.analysis.roles.paths import Paths
from shapewise.analysis.roles.record import MASK, PAST, POSITIONS, SEQUENCE, TOKENS, TOTAL, Roles
from shapewise.analysis.roles.stated import Reader, Stated
from shapewise.analysis.roles.symbols import Axes
from shapewise.dims import symbols_of
from shapewise.errors import UsageError
from shapewise.infer.program import Program
from shapewise.opkit.trace import Trace


def infer_roles(program: Program, trace: Trace, names: Collection[str]) -> Roles:
    """`names` are the inputs that the caller feeds."""
    paths = Paths(trace, names, program.opsets.get("", 1))
    symbols = _symbols_in(trace, names)
    stated, axes = _stated(program, trace, names, symbols), Axes(paths)

    cache = _cache(paths, stated)
    inputs = Inputs(paths, [name for name in names if name not in cache], axes.sequences)
    of_inputs = inputs.roles | stated.tensors
    tokens, positions, masks = (
        tuple(x for x in names if of_inputs.get(x) == role) for role in (TOKENS, POSITIONS, MASK)
    )

    of_symbols = axes.roles(symbols, dict(_of_a_decoder(paths, cache, masks)) | stated.symbols, tokens)
    logits = stated.logits
    if logits is None:
        found = logits_in(paths.main, cache, [rows for name, rows in inputs.tables.items() if name in tokens])
        logits = None if found in stated.tensors else found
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


def _of_a_decoder(paths: Paths, cache: Mapping[str, str], masks: Collection[str]) -> Iterator[tuple[str, str]]:
    """The past is the length of the KV cache, which grows by the sequence. A mask's own length covers both."""
    facts = paths.facts
    others = {size for name in paths.inputs if name not in (*masks, *cache) for size in facts[name].dims or ()}
    grown = [pair for past, present in cache.items() for pair in growing_axes(facts[past], facts[present])]
    grown = [(old, new) for old, new in dict.fromkeys(grown) if old not in others and not isinstance(new, int)]
    for old, new in grown:
        yield from ((name, PAST) for name in symbols_of(old))
        if new - old in others:
            yield str(new - old), SEQUENCE
    of_cache = {size for name in cache for size in facts[name].dims or ()}
    for name in masks if cache else ():
        if (dims := facts[name].dims) and dims[-1] not in others | of_cache:
            yield str(dims[-1]), TOTAL

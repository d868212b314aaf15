"""Which inputs are a KV cache or other state, and which outputs replace them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from shapewise.analysis.roles.attention import weighing
from shapewise.analysis.roles.masks import paddings_at_attention
from shapewise.analysis.roles.names import present_by_name
from shapewise.analysis.roles.paths import Paths, Use
from shapewise.dims import Size, symbols_of
from shapewise.graph.dtypes import BOOL, FLOATS, INT32, INT64
from shapewise.opkit.tensor import Fact

_COPIES = ("Identity", "Cast", "Slice")  # a Slice keeps a sliding window
_ONLY_MOVING = (*_COPIES, "Concat", "cat", "Shape", "Size")


def cache_pairs(paths: Paths) -> dict[str, str]:
    """Input to output. State that is not extended, but replaced or only read, shows by its name or its place."""
    pairs: dict[str, str] = {}
    for past, present in (*_extended(paths, 0), *_named_alike(paths), *_extended(paths, 1)):
        if present not in pairs.values():
            pairs.setdefault(past, present)
    pairs |= _placed_alike(paths, pairs)
    return {name: pairs[name] for name in paths.inputs if name in pairs}


def growing_axes(past: Fact, present: Fact) -> list[tuple[Size, Size]]:
    """The old and the new size of each axis that changes."""
    return [(old, new) for old, new in zip(past.dims or (), present.dims or ()) if old != new]


def _is_ids_or_mask(paths: Paths, name: str) -> bool:
    """A step of generation may give these out again too, one token longer."""
    fact = paths.facts[name]
    return fact.dtype in (INT32, INT64, BOOL) or (
        len(fact.dims or ()) == 2 and bool(paddings_at_attention(paths, name))
    )


def _extended(paths: Paths, place: int) -> Iterator[tuple[str, str]]:
    """Each input that comes out again with new elements, and that the graph computes with.

    `place` is its own in a concatenation: 0 where the new elements come after it, and 1 where they come first.
    """
    for name in paths.inputs:
        reached = paths.follow(name, False, partial(_extending, place))
        outputs = [output for output, is_extended in reached.outputs if is_extended]
        only_joins = all(use.node.op_type in _ONLY_MOVING for use, _ in reached.uses)
        if outputs and not only_joins and not _is_ids_or_mask(paths, name):
            outputs = [output for output in outputs if not _may_join_batches(paths, name, output)]
            outputs.sort(key=lambda output: output != present_by_name(name))
            yield from ((name, output) for output in outputs if _can_replace(paths.facts[name], paths.facts[output]))


def _may_join_batches(paths: Paths, past: str, present: str) -> bool:
    """Growth along the first axis is that of a KV cache only in a model that has attention."""
    if (paths.facts[past].dims or ())[:1] == (paths.facts[present].dims or ())[:1]:
        return False
    nodes = ((flow, node) for flow in paths.flows for node in flow.nodes)
    return not any(
        node.op_type.lower().endswith("attention") or (node.op_type == "Softmax" and weighing(flow, node))
        for flow, node in nodes
    )


def _extending(place: int, use: Use, is_extended: bool) -> Iterator[tuple[str, bool]]:
    node = use.node
    if node.op_type in _COPIES or (node.op_type == "Concat" and len(node.inputs) == 1):
        if use.at == 0:
            yield node.outputs[0], is_extended
    elif not is_extended:
        appended = [each.output for each in use.step.appends if each.input == use.at]
        if node.op_type in ("Concat", "cat") and use.at == place and (place == 0 or use.meets_activation):
            appended = [0]
        yield from ((node.outputs[at], True) for at in appended if at < len(node.outputs))


def _can_replace(past: Fact, present: Fact) -> bool:
    """It has the same shape, but for a length that is free."""
    if past.dtype != present.dtype or past.dims is None or present.dims is None or len(past.dims) != len(present.dims):
        return False
    return not any(isinstance(old, int) for old, _ in growing_axes(past, present))


def _named_alike(paths: Paths) -> Iterator[tuple[str, str]]:
    for name in paths.inputs:
        present = present_by_name(name)
        if present and present in paths.main.outputs and paths.facts[present].dtype == paths.facts[name].dtype:
            yield name, present


def _placed_alike(paths: Paths, pairs: dict[str, str]) -> dict[str, str]:
    """Where the outputs repeat the order of the inputs, as with the keys of cross-attention beside a decoder's own."""
    inputs, outputs = list(paths.inputs), list(paths.main.trace.graph.outputs)
    if len(pairs) < 2:
        return {}
    past, present = next(iter(pairs.items()))
    aligned = dict(zip(inputs[inputs.index(past) :], outputs[outputs.index(present) :]))
    if not pairs.items() <= aligned.items():
        return {}
    rank = len(paths.facts[past].dims or ())
    return {old: new for old, new in aligned.items() if _is_same_state(paths.facts[old], paths.facts[new], rank)}


def _is_same_state(past: Fact, present: Fact, rank: int) -> bool:
    """A step that only reads the state may give an empty tensor in its place."""
    is_alike = past.dtype == present.dtype and len(past.dims or ()) == len(present.dims or ()) == rank
    keeps_fixed_axes = all(symbols_of(old) for old, _ in growing_axes(past, present))
    return is_alike and past.dtype in FLOATS and keeps_fixed_axes

"""Which output holds the logits, and which of its axes the tokens.

Shapes alone cannot tell `[batch, seq, vocab]` from `[seq, batch, vocab]`. What the graph does along an axis can: tokens
attend to each other, or extend a KV cache, and the rows of a batch never do.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow, Member
from shapewise.dims import Size
from shapewise.errors import UsageError, not_found
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node
from shapewise.memory.caches import cache_pairs
from shapewise.opkit.indexing import Part

_SEQUENCE_WORDS = frozenset(
    ["seq", "seqlen", "sequence", "len", "length", "time", "steps", "tokens", "positions", "frames", "s", "t"]
)
_RUNTIME_KERNELS = ("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding")
# Their tokens are on the last axis but one.
_ATTENTION_KERNELS = ("Attention", "RotaryEmbedding", *(f"com.microsoft.{name}" for name in _RUNTIME_KERNELS))


class Logits(NamedTuple):
    name: str
    axis: int  # of the tokens


def logits_of(model: SizedModel, choice: object) -> Logits:
    """`choice` is True, an output's name, or a name and an axis."""
    match choice:
        case (str(name), int(axis)):
            rank = len(_shape_of(model, name))
            if not -rank <= axis < rank:
                raise UsageError(f"{name!r} is {model.fact(name)!r}, so it has no axis {axis}")
            return Logits(name, axis % rank)
        case str(name):
            return _the_one_with_tokens(model, [name])
        case Collection():
            raise UsageError(f"last_token is True, an output's name, or a name and an axis, not {choice!r}")
    return _the_one_with_tokens(model, _candidates(model))


def _shape_of(model: SizedModel, output: str) -> Sequence[Size]:
    if output not in model.trace.graph.outputs:
        raise not_found("output", output, model.trace.graph.outputs)
    if not any(output in node.outputs for node in model.trace.graph.nodes):
        raise UsageError(f"--last-token cannot cut {output!r}, which no node computes")
    if (shape := model.shape(output)) is None:
        raise UsageError(f"--last-token cannot cut {output!r}, which is not known to be a tensor of some rank")
    return shape


def _candidates(model: SizedModel) -> list[str]:
    """The float outputs that are no KV cache. Those named as logits exclude the rest, and next those of rank 3."""
    trace = model.trace
    others = {*cache_pairs(trace, model.inputs).values(), *model.inputs, *trace.graph.initializers}
    facts = {name: trace.facts[name] for name in trace.graph.outputs if name not in others}
    ranks = {name: len(fact.dims or ()) for name, fact in facts.items() if fact.dtype in FLOATS}
    found = [name for name, rank in ranks.items() if rank >= 2]
    if not found:
        raise UsageError("--last-token needs a float output with axes for tokens and classes, and this model has none")
    return [name for name in found if "logit" in name.lower()] or [name for name in found if ranks[name] == 3] or found


def _the_one_with_tokens(model: SizedModel, names: Sequence[str]) -> Logits:
    flow = Flow(model.trace, model.program.opsets.get("", 1))
    axes = {name: _token_axes(model, flow, name) for name in names}
    with_tokens = [name for name in names if axes[name]]
    if len(with_tokens) > 1:
        raise UsageError(
            f"--last-token cuts one output, and {', '.join(with_tokens)} each have tokens: choose with"
            f" --last-token-of {with_tokens[0]}, or last_token={with_tokens[0]!r} in Python"
        )
    name = (with_tokens or names)[0]
    if len(axes[name]) == 1:
        return Logits(name, axes[name][0])
    if axes[name]:
        reason = f"axes {' and '.join(map(str, axes[name]))} both look like a sequence"
    else:
        reason = "no attention, recurrence or KV cache runs along one of its axes alone"
    raise UsageError(
        f"--last-token cannot tell where the tokens of {name!r} are, which is {model.fact(name)!r:.100}: {reason}."
        f" If one axis holds the tokens and nothing else, give it with --last-token-of {name}=AXIS,"
        f" or last_token=({name!r}, AXIS) in Python"
    )


def _token_axes(model: SizedModel, flow: Flow, output: str) -> list[int]:
    """Names of dimensions settle a choice that the graph leaves. Where they contradict it, both axes stand."""
    shape, growth = _shape_of(model, output), _cache_growth(model)
    used = [cut.axis for cut in flow.cuts_of(output) if cut.length in growth or _is_sequence(model, flow, output, cut)]
    named = [axis for axis, size in enumerate(shape) if _is_named_as_sequence(model, size)]
    if used:
        return [axis for axis in used if axis in named] or sorted({*used, *named})
    return named if len(shape) >= 3 else []  # without a batch axis, the rows may be several sequences end to end


def _cache_growth(model: SizedModel) -> set[Size]:
    """The input dimensions by which a KV cache gets longer."""
    facts, growth = model.trace.facts, set[Size]()
    for past, present in cache_pairs(model.trace, model.inputs).items():
        growth.update(after - before for before, after in zip(facts[past].dims or (), facts[present].dims or ()))
    return {size for size in growth if str(size) in model.symbols}


def _is_named_as_sequence(model: SizedModel, size: Size) -> bool:
    words = set(re.findall("[a-z]+", str(size).lower()))
    return str(size) in model.symbols and "batch" not in words and not words.isdisjoint(_SEQUENCE_WORDS)


def _is_sequence(model: SizedModel, flow: Flow, output: str, start: Part) -> bool:
    """Whether this axis comes from an input, and on its way is attention's queries or a sequence operator's time."""
    pending = [(output, start, False)]  # each with whether a product further on reads all of another activation
    seen, from_input, as_sequence = set(pending), str(start.length) in model.symbols, False
    while pending and not (from_input and as_sequence):
        name, cut, is_weighing = pending.pop()
        from_input |= name in model.inputs and cut.is_whole
        if (node := flow.producer.get(name)) is None or name in flow.fixed:
            continue
        if (axis := _time_axis(flow, node, name, cut)) is not None:
            as_sequence, sources = True, [(node.inputs[0], cut._replace(axis=axis))]
        elif member := flow.making(name, cut):
            is_rows = cut.axis == len(flow.shape(name) or ()) - 2
            as_sequence |= is_weighing and node.op_type == "Softmax" and is_rows
            is_weighing, sources = is_weighing or _reads_an_activation_whole(flow, member), member.takes
        else:
            continue
        fresh = [step for source in sources if (step := (*source, is_weighing)) not in seen]
        seen.update(fresh)
        pending += fresh
    return from_input and as_sequence


def _reads_an_activation_whole(flow: Flow, member: Member) -> bool:
    """As each query reads all the values. Along the batch, both factors of that product are cut."""
    whole = [name for at, name in enumerate(member.node.inputs[:2]) if at not in member.inputs]
    return bool(flow.steps[member.node].contractions) and any(name not in flow.fixed for name in whole)


def _time_axis(flow: Flow, node: Node, output: str, cut: Part) -> int | None:
    """The axis of the node's first input, where the node runs along this axis of its output as along a sequence."""
    rank, operator = len(flow.shape(output) or ()), node.signature.qualified_name
    if output != node.outputs[0]:
        return None
    if operator in _ATTENTION_KERNELS:
        return cut.axis if cut.axis == rank - 2 else None
    if operator in ("LSTM", "GRU", "RNN"):
        layout = node.signature.attributes.get("layout")
        return cut.axis if cut.axis == (layout.i if layout else 0) else None
    if operator == "Conv":
        return cut.axis if (rank, cut.axis) == (3, 2) else None
    if operator == "CumSum":
        along = flow.trace.facts[node.inputs[1]].values
        return cut.axis if along in ((cut.axis,), (cut.axis - rank,)) else None
    return None

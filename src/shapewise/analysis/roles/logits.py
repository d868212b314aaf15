"""Which output holds the logits, and which axes of an output hold tokens."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from shapewise.analysis.flow import Flow, Member
from shapewise.analysis.roles.names import is_named_as_logits, symbol_role_by_name
from shapewise.analysis.roles.record import BATCH, SEQUENCE
from shapewise.analysis.roles.symbols import time_axis
from shapewise.dims import Size
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part


def scoring_outputs(flow: Flow, excluded: Collection[str]) -> list[str]:
    """The float outputs that may hold scores. Those named as logits exclude the rest, and next those of rank 3."""
    trace = flow.trace
    facts = {name: trace.facts[name] for name in trace.graph.outputs if name in flow.producer and name not in excluded}
    ranks = {name: len(fact.dims or ()) for name, fact in facts.items() if fact.dtype in FLOATS}
    found = [name for name, rank in ranks.items() if rank >= 2]
    return list(filter(is_named_as_logits, found)) or [name for name in found if ranks[name] == 3] or found


def logits_in(
    flow: Flow, excluded: Collection[str], vocabularies: Collection[Size], widths: Collection[Size], is_decoder: bool
) -> str | None:
    """The one output that scores the model's own tokens, or else the only candidate of that name, or of a decoder.

    `widths` are those that a hidden state may have.
    """
    facts = {name: flow.trace.facts[name] for name in flow.trace.graph.outputs if name not in excluded}
    classes = {name: fact.dims[-1] for name, fact in facts.items() if fact.dtype in FLOATS and fact.dims}
    scoring = [name for name, size in classes.items() if size in vocabularies]
    if len(scoring) == 1 and len(facts[scoring[0]].dims or ()) > 2:
        return scoring[0]
    if len(candidates := scoring_outputs(flow, excluded)) != 1:
        return None
    (name,) = candidates
    has_classes = isinstance(classes[name], int) and classes[name] not in widths
    return name if is_named_as_logits(name) or (is_decoder and has_classes) else None


def token_axes(flow: Flow, output: str, symbols: Mapping[str, str], stated: Collection[str]) -> list[int]:
    """The graph's answer. Where it has none or several, the roles of the symbols choose; a name may contradict it."""
    shape = flow.trace.facts[output].dims or ()
    sequences = [axis for axis, size in enumerate(shape) if symbols.get(str(size)) == SEQUENCE]
    if said := [axis for axis in sequences if str(shape[axis]) in stated]:
        return said
    named = [axis for axis, size in enumerate(shape) if _is_named_as_sequence(size, symbols, stated)]
    if len(sequences) == 1 and len(shape) > 2 and named in ([], sequences):
        return sequences
    parts = (part for part in flow.parts_of(output) if symbols.get(str(part.length)) != BATCH)
    if used := [part.axis for part in parts if _is_sequence(flow, output, part)]:
        return [axis for axis in used if axis in named] or sorted({*used, *named})
    return sequences if len(shape) > 2 else []  # without a batch axis, the rows may be several sequences end to end


def _is_named_as_sequence(size: Size, symbols: Collection[str], stated: Collection[str]) -> bool:
    name = str(size)
    return name in symbols and name not in stated and symbol_role_by_name(name) == SEQUENCE


def _is_sequence(flow: Flow, output: str, start: Part) -> bool:
    """Whether this axis comes from an input, and on its way is attention's queries or a sequence operator's time."""
    inputs = [name for name in flow.trace.graph.inputs if name not in flow.fixed]
    free = {size for name in inputs for size in flow.shape(name) or () if not isinstance(size, int)}
    pending = [(output, start, False)]  # each with whether a product further on reads all of another activation
    seen, from_input, as_sequence = set(pending), start.length in free, False
    while pending and not (from_input and as_sequence):
        name, cut, is_weighing = pending.pop()
        from_input |= name in inputs and cut.is_whole
        if (node := flow.producer.get(name)) is None or name in flow.fixed:
            continue
        sources: Sequence[tuple[str, Part]]
        if name == node.outputs[0] and _runs_along(flow, node, cut.axis):
            as_sequence, sources = True, [(node.inputs[0], cut)]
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


def _runs_along(flow: Flow, node: Node, axis: int) -> bool:
    if node.op_type == "Conv":
        return (len(flow.shape(node.outputs[0]) or ()), axis) == (3, 2)
    return axis == time_axis(flow, node)

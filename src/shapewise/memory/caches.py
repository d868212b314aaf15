"""Pairing the cache inputs of a decoder with the outputs that replace them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from shapewise.dims import at_least
from shapewise.errors import UsageError
from shapewise.graph.dtypes import FLOATS
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Trace

_PAST = re.compile(r"past_key_values|past", re.IGNORECASE)


def pairs_by_pattern(trace: Trace, inputs: Sequence[str], patterns: Mapping[str, str]) -> dict[str, str]:
    """Input to output. Each `*` of an output's pattern stands for what that `*` of the input's matched."""
    pairs = []
    for source, target in patterns.items():
        if source.count("*") != target.count("*"):
            raise UsageError(f"{source!r} and {target!r} must have the same number of *")
        pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
        matches = [match for match in map(pattern.fullmatch, inputs) if match]
        if not matches:
            raise UsageError(f"no input matches {source!r}: the inputs are {_listed(inputs)}")
        for match in matches:
            output = "".join(text + filled for text, filled in zip(target.split("*"), (*match.groups(), "")))
            if output not in trace.graph.outputs:
                raise UsageError(f"there is no output {output!r}: the outputs are {_listed(trace.graph.outputs)}")
            before, after = trace.facts[match.string], trace.facts[output]
            if before.dtype != after.dtype:
                raise UsageError(f"{match.string!r} is {before!r}, so it cannot hold {output!r}, which is {after!r}")
            if consumer := _later_consumer(trace, match.string, output):
                raise UsageError(
                    f"{output!r} would overwrite {match.string!r}, which node {consumer!r} has yet to read"
                )
            pairs.append((match.string, output))
    return one_to_one(pairs)


def one_to_one(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    outputs: dict[str, str] = {}
    inputs: dict[str, str] = {}
    for source, target in pairs:
        if outputs.setdefault(source, target) != target:
            raise UsageError(f"{source!r} can hold only one output, not both {outputs[source]!r} and {target!r}")
        if inputs.setdefault(target, source) != source:
            raise UsageError(f"{target!r} can share only one input's buffer, not {inputs[target]!r} and {source!r}")
    return outputs


def _later_consumer(trace: Trace, source: str, target: str) -> str | None:
    """A node that needs the input after the output is written. An output that is made from it is taken to append."""
    derived, is_written = {source}, False
    for node in trace.graph.nodes:
        if is_written:
            if source in node.reads and node.op_type not in ("Shape", "Size"):
                return node.name
        elif derived.isdisjoint(node.reads):
            is_written = target in node.outputs
        elif target in node.outputs:
            break
        else:
            derived.update(node.outputs)
    return None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def cache_pairs(trace: Trace, inputs: Sequence[str]) -> dict[str, str]:
    """Inputs named `past…` with outputs named `present…`, and any input that a node extends into an output."""
    facts, outputs = trace.facts, set(trace.graph.outputs)
    renamed = {name: _PAST.sub("present", name, count=1) for name in inputs}
    pairs = {
        name: new
        for name, new in renamed.items()
        if new != name and new in outputs and facts[new].dtype == facts[name].dtype
    }
    for node, step in zip(trace.graph.nodes, trace.steps):  # a buffer that keeps its size
        for each in (each for each in step.appends if each.output < len(node.outputs)):
            old, new = node.inputs[each.input], node.outputs[each.output]
            if old in renamed and new in outputs and facts[old].dims == facts[new].dims and new not in pairs.values():
                pairs.setdefault(old, new)
    taken = set(pairs.values())
    for source, target in _feeding(trace, set(inputs)):
        if source not in pairs and target not in taken and _extends(facts[source], facts[target]):
            pairs[source] = target
            taken.add(target)
    return pairs


def _feeding(trace: Trace, inputs: set[str]) -> Iterator[tuple[str, str]]:
    """Each graph input that is read by the node which makes a graph output, plain copies on either side aside."""
    original: dict[str, str] = {}
    readings: dict[str, list[str]] = {}
    for node, step in zip(trace.graph.nodes, trace.steps):
        sources = [original.get(name, name) for name in node.inputs]
        copied = [name for name in sources if step.outputs and trace.facts.get(name) is step.outputs[0]]
        if copied and node.op_type in ("Identity", "Concat", "Cast"):
            original[node.outputs[0]] = copied[0]
        elif not inputs.isdisjoint(sources):
            readings.update(dict.fromkeys(node.outputs, sources))
    for output in trace.graph.outputs:
        yield from ((name, output) for name in readings.get(original.get(output, output), ()) if name in inputs)


def _extends(before: Fact, after: Fact) -> bool:
    if before.dtype != after.dtype or before.dims is None or after.dims is None or len(before.dims) != len(after.dims):
        return False
    changed = [(old, new) for old, new in zip(before.dims, after.dims) if old != new]
    return len(changed) == 1 and not isinstance(changed[0][0], int) and bool(at_least(changed[0][1], changed[0][0]))


def logits_among(trace: Trace, inputs: Sequence[str]) -> list[str]:
    """The outputs of the form [batch, positions, classes]. Those that are named as logits exclude the rest."""
    others = {*cache_pairs(trace, inputs).values(), *inputs}
    facts = {name: trace.facts[name] for name in trace.graph.outputs if name not in others}
    found = [name for name, fact in facts.items() if fact.dtype in FLOATS and len(fact.dims or ()) == 3]
    return [name for name in found if "logit" in name.lower()] or found

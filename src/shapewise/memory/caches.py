"""Pairing the KV cache inputs that the user names with the outputs that replace them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from shapewise.errors import UsageError
from shapewise.opkit.trace import Trace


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

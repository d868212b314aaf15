"""From a program and what is given about its inputs to the trace of its main graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from shapewise.dims import Condition, Dim, Size, Substitution, first_contradiction
from shapewise.errors import ShapeError
from shapewise.infer.inputs import input_needs
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared, Walk, failure
from shapewise.ops.tensor import Fact
from shapewise.ops.trace import Trace


@dataclass(frozen=True)
class Given:
    sizes: Mapping[str, Size] = field(default_factory=dict)  # for input symbols and unknowns
    inputs: Mapping[str, Fact] = field(default_factory=dict)  # in place of what the model declares
    symbols: Mapping[str, Dim] = field(default_factory=dict)  # those that only `inputs` name


def derive(program: Program, given: Given, *, certain: bool = False) -> Trace:
    """With `certain`, nothing rests on an assumption, which is what a rewrite needs."""
    pinned = Substitution(given.sizes)
    inputs = {**program.inputs, **given.inputs}
    if given.sizes:
        inputs = {name: fact.map(pinned) for name, fact in inputs.items()}
    symbols = {name: pinned(size) for name, size in {**program.symbols, **given.symbols}.items()}
    walk = Walk(Shared(program, symbols, certain=certain), program.graph, program.opsets)
    for need in input_needs(inputs):
        walk.require(need)
    trace = walk.trace(inputs)
    trace.findings.assumptions[:0] = program.name_assumptions
    if defaults := [name for name in program.graph.inputs if name not in inputs]:
        listed = ", ".join(map(repr, defaults[:3])) + (f" and {len(defaults) - 3} more" if defaults[3:] else "")
        trace.findings.assumptions.insert(0, f"inputs that have a stored default keep it: {listed}")
    needs = [need for need in trace.findings.needs if need.branch is None]
    if len(needs) > 0 and (at := first_contradiction([need.clause for need in needs])) is not None:
        reason = f"it needs {Condition(needs[at].clause)}, and no size meets that and the nodes before it"
        raise ShapeError(failure(needs[at].node, needs[at].inputs, reason))
    return trace

"""From a program and what is given about its inputs to the trace of its main graph."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from shapewise.dims import Dim, Size, Substitution, first_contradiction, ge, symbol
from shapewise.infer.elements import with_element_symbols
from shapewise.infer.inputs import input_constraints, read_inputs
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared, Walk, unmet
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Trace, binding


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

    def walked(facts: Mapping[str, Fact]) -> Trace:
        walk = Walk(Shared(program, symbols, certain=certain), program.graph, program.opsets)
        for constraint in input_constraints(facts):
            walk.require(constraint)
        return walk.trace(facts)

    trace = walked(inputs)
    if trace.findings.unknowns and not certain:
        trace = with_element_symbols(trace, inputs, symbols, walked)
    trace.findings.assumptions[:0] = program.name_assumptions
    if defaults := [name for name in program.graph.inputs if name not in inputs]:
        listed = ", ".join(map(repr, defaults[:3])) + (f" and {len(defaults) - 3} more" if defaults[3:] else "")
        trace.findings.assumptions.insert(0, f"inputs that have a stored default keep it: {listed}")
    if (clauses := trace.findings.clauses) and (at := first_contradiction(clauses)) is not None:
        raise unmet(binding(trace.findings.constraints)[at], ", and no size meets that and the nodes before it")
    return trace


def certain_trace(program: Program, nonempty: Container[str] = (), empty: Container[str] = ()) -> Trace:
    """What a rewrite may rely on: a walk in which a symbol may be 0 unless the model itself needs more.

    Any default may be replaced, and nothing is assumed but that the symbols in `nonempty` are at least 1,
    and that those in `empty` are 0.
    """
    program = program.without_formula_names()
    inputs, symbols, _ = read_inputs(program.source, (), trust_formulas=False)
    lows = {name: int(name in nonempty) for name in symbols}
    while True:
        sizes = {name: 0 if name in empty else symbol(name, low) for name, low in lows.items()}
        trace = derive(program, Given(sizes, inputs), certain=True)
        raised = [name for name, size in sizes.items() if not lows[name] and trace.decide(ge(size, 1))]
        if not raised:
            return trace
        lows.update(dict.fromkeys(raised, 1))

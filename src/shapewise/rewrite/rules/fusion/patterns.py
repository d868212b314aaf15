"""Formulas to look for in a graph, written with Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT16
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.rules.operands import number

Term: TypeAlias = "Pattern | float"


@dataclass(frozen=True)
class Match:
    values: Mapping[str, ir.Value] = field(default_factory=dict)  # by the pattern's names
    nodes: tuple[ir.Node, ...] = ()  # the last one of the formula comes first


@dataclass(frozen=True)
class Pattern:
    """`+` and `*` match their operands in either order."""

    search: Callable[[Edit, ir.Value, Match], Iterator[Match]]

    def __add__(self, other: Term) -> Pattern:
        return call("Add", self, other) | call("Add", other, self)

    def __mul__(self, other: Term) -> Pattern:
        either_order = call("Mul", self, other) | call("Mul", other, self)
        return either_order if isinstance(other, Pattern) else either_order | call("Div", self, 1 / other)

    def __sub__(self, other: Term) -> Pattern:
        return call("Sub", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        def search(edit: Edit, value: ir.Value, match: Match) -> Iterator[Match]:
            yield from self.search(edit, value, match)
            yield from other.search(edit, value, match)

        return Pattern(search)

    def matches(self, edit: Edit, last: ir.Node) -> Iterator[Match]:
        """Each way in which the formula ends at this node, with no step of it read from outside."""
        for match in self.search(edit, last.outputs[0], Match()):
            steps = {node.outputs[0] for node in match.nodes if node is not last}
            if steps.isdisjoint(match.values.values()) and all(_stays_within(step, match.nodes) for step in steps):
                yield match


def _stays_within(value: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return not value.is_graph_output() and all(reader in nodes for reader in value.consumers())


def named(name: str) -> Pattern:
    """Any value, but the same one wherever the name occurs."""

    def search(edit: Edit, value: ir.Value, match: Match) -> Iterator[Match]:
        if match.values.get(name, value) is value:
            yield replace(match, values={**match.values, name: value})

    return Pattern(search)


def call(op_type: str, *operands: Term, where: Callable[[Edit, ir.Node], bool] | None = None) -> Pattern:
    """A node whose first inputs are these."""

    def search(edit: Edit, value: ir.Value, match: Match) -> Iterator[Match]:
        node = edit.maker(value, op_type, shared=True)
        if node is not None and len(node.inputs) >= len(operands) and (where is None or where(edit, node)):
            yield from _search_inputs(edit, node, operands, 0, replace(match, nodes=(*match.nodes, node)))

    return Pattern(search)


def _search_inputs(edit: Edit, node: ir.Node, operands: Sequence[Term], at: int, match: Match) -> Iterator[Match]:
    if at == len(operands):
        yield match
    elif (value := node.inputs[at]) is not None:
        term = operands[at]
        if isinstance(term, Pattern):
            for longer in term.search(edit, value, match):
                yield from _search_inputs(edit, node, operands, at + 1, longer)
        elif _is_number(edit, value, term, node.inputs[1 - at]):
            yield from _search_inputs(edit, node, operands, at + 1, match)


def _is_number(edit: Edit, value: ir.Value, wanted: float, other: ir.Value | None) -> bool:
    """Whether it is that number, to the digits that people type, in a shape that adds no axis to the other operand."""
    found = number(edit, value)
    if found is None or edit.fact(value).rank > len(edit.fact(other).dims or ()):
        return False
    tolerance = 0 if wanted == int(wanted) else 1e-3 if edit.fact(value).dtype == FLOAT16 else 1e-5
    return math.isclose(found, wanted, rel_tol=tolerance)


def scaled_product(left: Pattern, right: Pattern, factor: float) -> Pattern:
    """left*right*factor, however it is bracketed."""
    return (left * right) * factor | (left * factor) * right | left * (right * factor)


def squared(base: Pattern) -> Pattern:
    return call("Pow", base, 2) | call("Mul", base, base)

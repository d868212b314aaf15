"""Which rules are worth trying at a node: those that may fit it, and have not missed there since it last changed.

A built-in rule decides from a node, the nodes upstream of it, and the consumers of all these. So its miss stands
until one of them changes. The driver asks for another try where a rule left a note for later nodes, or was refused.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shapewise.rewrite.engine.edit import qualified_name
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.rewrite.pattern.outlines import ABSENT, ANYTHING, COMPUTED, CONSTANT, Outlines
from shapewise.rewrite.pattern.terms import Pattern


@dataclass(slots=True)
class _Visit:
    """What is known of a node. Times count the changes so far, and a set of rules is a bit for each."""

    changed: int  # the time of the last change to the node, or upstream of it
    tried: int = -1  # the time of its last visit
    count: int = 0  # of its visits
    missed: int = 0  # the rules whose misses stand
    open: int = 0  # the rules that have asked for another try
    outline: int = ANYTHING


class Agenda:
    def __init__(self, rules: Sequence[RewriteRule], explained: Container[str], others: Iterable[RewriteRule]) -> None:
        """The rules in `explained` are tried everywhere, to report their misses. `others` only use `may_match`."""
        self._rules, self._explained = rules, explained
        self._outlines = Outlines(root for rule in (*rules, *others) for root in rule.roots)
        self._bits = {rule.name: 1 << at for at, rule in enumerate(rules)}
        # A user's rule may look anywhere, and one that concludes reports the refusals of its last sweep.
        self._local = self._set_of(x for x in rules if x.is_built_in and not x.conclude and x.name not in explained)
        self._time = self._chosen = 0
        self._visits: dict[ir.Node, _Visit] = {}
        self._leaves: dict[ir.Value, int] = {}  # for inputs and initializers, when their consumers last changed
        self._whole_graphs: dict[tuple[str, ir.Graph], int] = {}  # when a rule last missed a graph
        self._fitting: dict[tuple[str, int], int] = {}
        self._lists: dict[int, list[RewriteRule]] = {}

    def _set_of(self, rules: Iterable[RewriteRule]) -> int:
        return sum(self._bits[rule.name] for rule in rules)

    def choose(self, rules: Iterable[RewriteRule]) -> None:
        """The rules of the sweeps to come."""
        self._chosen = self._set_of(rule for rule in rules if not rule.whole_graph)

    def visit(self, node: ir.Node) -> list[RewriteRule]:
        """The rules to try at this node. Nodes are visited in running order, so their producers are up to date."""
        visits = self._visits
        visit = visits.get(node) or visits.setdefault(node, _Visit(self._time))
        inputs = []
        for value in node.inputs:
            if value is None:
                inputs.append(ABSENT)
                continue
            if (producer := value.producer()) is None:
                changed, outline = self._leaves.get(value, 0), COMPUTED if value.const_value is None else CONSTANT
            elif earlier := visits.get(producer):
                changed, outline = earlier.changed, earlier.outline
            else:
                changed, outline = 0, ANYTHING
            inputs.append(outline)
            if changed > visit.changed:
                visit.changed = changed
        operator = qualified_name(node)
        outline = self._outlines.of_node(operator, tuple(inputs))
        if (fitting := self._fitting.get((operator, outline))) is None:
            fitting = self._fitting[operator, outline] = self._rules_that_fit(operator, outline)
        missed = visit.missed if visit.changed <= visit.tried and not outline & ~visit.outline else 0
        due = fitting & self._chosen & ~missed
        # No miss is final behind a producer that has not been visited, or where every input is a constant.
        is_final = ANYTHING not in inputs and inputs.count(CONSTANT) < len(inputs)
        visit.tried, visit.count, visit.outline = self._time, visit.count + 1, outline
        visit.missed = missed | (due & self._local) if is_final else 0
        if (rules := self._lists.get(due)) is None:
            rules = self._lists[due] = [rule for at, rule in enumerate(self._rules) if due >> at & 1]
        return rules

    def _rules_that_fit(self, operator: str, outline: int) -> int:
        return self._set_of(
            rule
            for rule in self._rules
            if operator in rule.op_types or not rule.op_types
            if not rule.roots or outline & self._outlines.wanted[rule.roots[0]] or rule.name in self._explained
        )

    def may_match(self, term: Pattern | None, value: ir.Value | None) -> bool:
        producer = value and value.producer()
        visit = producer and self._visits.get(producer)
        return not visit or bool(visit.outline & self._outlines.wanted[term])

    def is_due(self, rule: RewriteRule, graph: ir.Graph) -> bool:
        """Whether to try a rule for a whole graph. If so, it counts as tried."""
        is_due = self._whole_graphs.get((rule.name, graph)) != self._time or not self._bits[rule.name] & self._local
        self._whole_graphs[rule.name, graph] = self._time
        return is_due

    def try_again(self, rule: RewriteRule, node: ir.Node | None) -> None:
        if node is None:
            return
        visit, bit = self._visits[node], self._bits[rule.name]
        if visit.count > 1 and not visit.open & bit:  # the nodes downstream were tried without this note
            self._time = visit.changed = self._time + 1
        visit.missed &= ~bit
        visit.open |= bit

    def forget_misses(self) -> None:
        """After a change that bears on every node, such as a new assumption about sizes."""
        for visit in self._visits.values():
            visit.missed = 0

    def record_change(self, nodes: Sequence[ir.Node], values: Iterable[ir.Value | None]) -> None:
        """These nodes are new or have other inputs, and these values have gained or lost consumers.

        Every input of those nodes counts too, since its other consumers may now have a twin or a sibling to merge with.
        A constant such as 0 changes all the time. That matters only to its last consumer, and to those that read
        nothing but constants, whose misses are never final.
        """
        self._time += 1
        self._visits.update((node, _Visit(self._time)) for node in nodes)
        for value in filter(None, {*values, *(value for node in nodes for value in node.inputs)}):
            if (producer := value.producer()) is not None:
                self._visits.setdefault(producer, _Visit(self._time)).changed = self._time
            elif value.const_value is None or len(value.uses()) == 1:
                self._leaves[value] = self._time

"""Which node enforces each requirement. Later facts rest on it, so that node may go only if another takes over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from shapewise.analysis.proofs import LONGEST_SOLVED, implies, implies_by_cases
from shapewise.dims import Condition, Substitution, simplify, symbol
from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.solver.conditions import length, names_in, sides
from shapewise.graph.records import Node
from shapewise.opkit.trace import Clause, Trace, binding

_LONGEST_SHOWN = 200


class Enforced:
    """One requirement of a graph: `clauses[place]`, where `clauses` are all its requirements in node order."""

    def __init__(self, clauses: Sequence[Clause], place: int) -> None:
        self.clause, self._clauses, self._place = clauses[place], clauses, place
        self._answers: dict[tuple[Clause, ...], bool] = {}

    @cached_property
    def wording(self) -> str:
        if length([self.clause]) > _LONGEST_SHOWN:
            return f"a requirement on {', '.join(sorted(names_in(self.clause)))}"
        return " and ".join(str(condition) for condition, _ in simplify([self.clause])) or str(Condition(self.clause))

    def follows_from(self, others: Iterable[Clause]) -> bool:
        """Whether these and the earlier requirements imply it. Later ones do not count: they assume this one."""
        if (given := tuple(dict.fromkeys(others))) not in self._answers:
            self._answers[given] = self._follows_from(given)
        return self._answers[given]

    def follows_by_cases(self, others: Iterable[Clause]) -> bool:
        """Whether one of these is the same check on a tile, whose length has a max or a min. It takes longer."""
        names = names_in(self.clause)
        alike = (each for each in others if names <= names_in(each) and length([each]) <= LONGEST_SOLVED)
        return any(implies_by_cases(each, self.clause) for each in alike)

    def _follows_from(self, given: Sequence[Clause]) -> bool:
        if self.clause in given or not given:
            return bool(given)
        names = names_in(self.clause).union(*map(names_in, given))
        earlier = [each for each in self._clauses[: self._place] if not names.isdisjoint(names_in(each))]
        if length([*earlier, *given, self.clause]) > LONGEST_SOLVED:
            earlier = [each for each in earlier if length([each]) <= _LONGEST_SHOWN // 4]
        return implies([*earlier, *given], self.clause)


def required_by_then(trace: Trace) -> dict[Node, Sequence[Clause]]:
    """For each node, what it and the nodes before it require. A body's requirements count as coming last."""
    constraints = binding(trace.findings.constraints)
    places = {node: at for at, node in enumerate(trace.graph.nodes)}
    found: dict[Node, Sequence[Clause]] = {}
    inherited = set(trace.known).difference(constraint.clause for constraint in constraints)  # from an outer graph
    known = tuple(sorted(inherited, key=str))
    pending = sorted(constraints, key=lambda constraint: -places.get(constraint.node, len(places)))
    for at, node in enumerate(trace.graph.nodes):
        while pending and places.get(pending[-1].node, len(places)) <= at:
            known += (pending.pop().clause,)
        found[node] = known
    return found


def enforcers(trace: Trace) -> Iterator[tuple[Node, Enforced]]:
    """The nodes of this graph, each with a requirement that it is the first to have."""
    own = {node: node for node in trace.graph.nodes}
    for node, step in zip(reversed(trace.graph.nodes), reversed(trace.steps)):
        for body in step.bodies:
            if body.is_call:  # identical calls share a step, and the first of them enforces
                own.update(dict.fromkeys((constraint.node for constraint in body.trace.findings.constraints), node))
    constraints = binding(trace.findings.constraints)
    clauses = [constraint.clause for constraint in constraints]
    for place, constraint in enumerate(constraints):
        if constraint.node in own and not only_bars_empty_inputs(constraint.clause):
            yield own[constraint.node], Enforced(clauses, place)


def only_bars_empty_inputs(clause: Clause) -> bool:
    """Whether it fails only for an empty input. Most views require that, and dropping it changes no element."""
    empty = {name: each for name, each in symbols_in(sides([clause])).items() if each.low < 1}
    at_least_one = Substitution({name: symbol(name, 1, each.ceiling) for name, each in empty.items()})
    return Condition(clause).map(at_least_one).decide() is True

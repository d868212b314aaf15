"""Regions: the sizes at which all of some clauses hold. A point gives each symbol a number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.conditions import Clause, Condition, names_in
from shapewise.dims.solver.search import nearest
from shapewise.dims.solver.simplification import first_contradiction, simplify


def contains(region: Iterable[Clause], point: Mapping[str, int]) -> bool:
    """Whether no clause is false at the point. A clause on a symbol that the point lacks is ignored."""
    put = Substitution(point)
    return all(Condition(clause).map(put).decide() is not False for clause in region)


def is_empty(region: Sequence[Clause]) -> bool:
    """Whether the clauses provably contradict each other."""
    return () in region or first_contradiction(region) is not None


def is_pinning(clause: Clause) -> bool:
    """Whether it holds only at single sizes, as `n == 64 or n == m` does, and `n % 8 == 0` does not."""
    return bool(names_in(clause)) and all(each.sign == "==" and not each.tests_remainder for each in clause)


def points_near(region: Sequence[Clause], point: Mapping[str, int]) -> list[dict[str, int]]:
    """The point itself if it is inside, and else the nearest below and above it, as far as a search finds them."""
    if contains(region, point):
        return [dict(point)]
    return [] if () in region else [each for each in nearest(region, point) if contains(region, each)]


def negated(clause: Clause) -> list[Clause]:
    return [(relation.negated(),) for relation in clause]


def outside(region: Sequence[Clause], point: Mapping[str, int]) -> Clause:
    """The negation of a region, as one clause.

    Where a clause of the region has alternatives, only the first that holds at the point is negated.
    """
    clauses = (condition.relations for condition, _ in simplify(region))
    held = (next((each for each in clause if contains([(each,)], point)), None) for clause in clauses)
    return tuple(each.negated() for each in held if each is not None)

"""Condition: relations of which at least one must hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shapewise.dims.expr.core import Size, symbols_of
from shapewise.dims.solver.relations import Relation

Clause: TypeAlias = tuple[Relation, ...]


@dataclass(frozen=True, slots=True, init=False)
class Condition:
    """Holds where any of its relations does. With none, it never holds."""

    relations: Clause

    def __init__(self, relations: Iterable[Relation]) -> None:
        object.__setattr__(self, "relations", tuple(relations))

    @property
    def symbols(self) -> tuple[str, ...]:
        """The names that it depends on, in alphabetical order."""
        return tuple(sorted(names_in(self.relations)))

    def decide(self) -> bool | None:
        """True or False where that is provable, relation by relation, and otherwise None."""
        answer: bool | None = False
        for relation in self.relations:
            known = relation.decide()
            if known:
                return True
            if known is None:
                answer = None
        return answer

    def map(self, change: Callable[[Size], Size]) -> Condition:
        """The same over changed sizes. A relation that then divides by zero is left out, as false."""
        return Condition(mapped(self.relations, change))

    def __str__(self) -> str:
        return " or ".join(map(str, self.relations)) or "False"


def all_of(conditions: Sequence[Condition]) -> str:
    """As text: `n <= 8 and (m == 1 or m == n)`."""
    if len(conditions) == 1:
        return str(conditions[0])
    return " and ".join(f"({each})" if len(each.relations) > 1 else str(each) for each in conditions)


def sides(clauses: Iterable[Clause]) -> list[Size]:
    return [side for clause in clauses for left, _, right in clause for side in (left, right)]


def names_in(clause: Clause) -> frozenset[str]:
    return frozenset().union(*map(symbols_of, sides([clause])))


def mapped(clause: Clause, change: Callable[[Size], Size]) -> Clause:
    changed = []
    for relation in clause:
        try:
            changed.append(relation.map(change))
        except ZeroDivisionError:
            continue
    return tuple(changed)


def open_part(clause: Clause) -> Clause | None:
    """The relations that may hold, or None where one is sure to."""
    kept = []
    for relation in clause:
        known = relation.decide()
        if known:
            return None
        if known is None:
            kept.append(relation)
    return tuple(kept)


def length(clauses: Iterable[Clause]) -> int:
    """The number of characters in their text, by which the simplifier picks the shortest form."""
    return sum(len(str(relation)) + len(" or ") for clause in clauses for relation in clause)

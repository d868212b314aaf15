"""Clauses in groups that share no symbol. A question about one symbol needs only its own group."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from shapewise.dims.solver.conditions import Clause, names_in


class Group(NamedTuple):
    names: frozenset[str]
    clauses: list[Clause]  # in the order given


class Groups:
    """The clauses that have no symbol make one group."""

    def __init__(self, clauses: Iterable[Clause]) -> None:
        named = [(clause, names_in(clause)) for clause in clauses]
        self._parents: dict[str, str] = {}
        for _, names in named:
            roots = sorted(set(map(self._root, names)))
            self._parents.update(dict.fromkeys(roots[1:], roots[0]) if roots else {})
        members: dict[str | None, list[tuple[Clause, frozenset[str]]]] = {}
        for clause, names in named:
            members.setdefault(self._root(min(names)) if names else None, []).append((clause, names))
        self._groups = {
            root: Group(frozenset[str]().union(*(names for _, names in each)), [clause for clause, _ in each])
            for root, each in members.items()
        }

    def _root(self, name: str) -> str:
        path = []
        while name in self._parents:
            path.append(name)
            name = self._parents[name]
        self._parents.update(dict.fromkeys(path, name))
        return name

    @property
    def all(self) -> list[Group]:
        return list(self._groups.values())

    def of(self, name: str) -> Group:
        return self._groups.get(self._root(name)) or Group(frozenset([name]), [])

    def around(self, names: Iterable[str]) -> Group:
        """The groups of these symbols, as one."""
        groups = list(map(self.of, sorted(set(map(self._root, names)))))
        clauses = [clause for group in groups for clause in group.clauses]
        return Group(frozenset[str]().union(*(group.names for group in groups)), clauses)

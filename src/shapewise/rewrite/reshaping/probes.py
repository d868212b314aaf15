"""Finding what a constant size stands for, from what later nodes require of it.

The first walk replaces the constant by a fresh symbol, a probe. Where a Resize to 16 is added to a tensor of `height`,
the probe must equal `height`. Where it meets a weight of 16 rows, it must stay 16. A probe that meets neither is a
doubt.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from shapewise.dims import Size, Substitution, symbol, symbols_of
from shapewise.dims.solver.conditions import mapped, names_in, open_part
from shapewise.opkit.trace import Clause
from shapewise.rewrite.reshaping.pins import pins
from shapewise.rewrite.reshaping.readings import OldSizes


class Probes:
    def __init__(self) -> None:
        self.olds: dict[str, int] = {}  # each probe's old value, by its name, which ends in a running number
        self._names: dict[Hashable, str] = {}
        self._solved: dict[str, Size] = {}  # in the freed symbols and earlier probes
        self._taken: dict[str, Size] = {}  # the size that the second walk chose for each probe

    def open(self, site: Hashable, old: int) -> Size:
        name = self._names.setdefault(site, f"probe {len(self._names)}")
        self.olds[name] = old
        return symbol(name)

    def are_in(self, names: Iterable[str]) -> bool:
        return any(name in self.olds for name in names)

    def solve(self, clauses: Iterable[Clause], sizes: OldSizes) -> Substitution | None:
        """Solve the first probe that one of these requirements determines, and return its substitution."""
        for clause in clauses:
            names = sorted((name for name in names_in(clause) if name in self.olds), key=lambda x: (len(x), x))
            if names and all(each.sign == "==" for each in clause):
                for candidate in self._candidates(clause, names, sizes):
                    if open_part(mapped(clause, change := Substitution({names[-1]: candidate}))) is None:
                        self._solved[names[-1]] = candidate
                        return change
        return None

    def _candidates(self, clause: Clause, names: Sequence[str], sizes: OldSizes) -> list[Size]:
        """Possible values of the clause's last probe. The old value counts only where the clause pins it."""
        *earlier, last = names
        old = self.olds[last]
        if open_part(mapped(clause, Substitution({last: old}))) is None:
            # A Concat lets an empty operand have any shape, which says nothing of the probe.
            own = tuple(each for each in clause if self.are_in(names_in((each,))))
            return [old] if pins(own, [last]) else []
        twins = [symbol(name) for name in earlier if self.olds[name] == old]
        found: list[Size] = [*twins, *(each.size for each in sizes.of_count(old))]
        return [each for each in found if symbols_of(each) <= names_in(clause) - {last}]

    def shown(self, site: Hashable) -> Size | None:
        """For the second walk: the size that the first walk proved this constant to be, if any."""
        size = self._solved.get(self._names.get(site, ""))
        while size is not None and (names := [name for name in symbols_of(size) if name in self.olds]):
            known = {name: self._taken.get(name, self._solved.get(name)) for name in names}
            size = None if None in known.values() else Substitution(known)(size)  # type: ignore[arg-type]
        return size

    def take(self, site: Hashable, size: Size) -> None:
        self._taken[self._names.get(site, "")] = size

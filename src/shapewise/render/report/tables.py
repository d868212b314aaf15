"""Formulas and records for the page, each stored once and named by its place."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache

from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.dims.expr.atoms import Extreme, Symbol
from shapewise.dims.expr.core import Atom, all_atoms, atom_of, terms_of


class Table:
    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}

    def add(self, *entry: Hashable) -> int:
        return self._places.setdefault(entry, len(self._places))

    @property
    def entries(self) -> list[Hashable]:
        return list(self._places)


class Formulas(Table):
    """The entries that assets/formulas.js evaluates. Integers are text, since JavaScript rounds large numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._atoms: dict[Atom, int] = {}
        self.size, self.figure = cache(self._size), cache(self._figure)

    def _figure(self, figure: Size) -> int:
        known = known_part(figure)
        return self.size(known) if known == figure else self.add("atLeast", self.size(known))

    def _size(self, size: Size) -> int:
        for atom in all_atoms(size, self._atoms):  # innermost first, so that nothing recurses deeply
            self._atoms[atom] = self._atom(atom)
        if alone := atom_of(size):
            return self._atoms[alone]
        terms = terms_of(size).items()
        return self.add("sum", *((str(count), *map(self._atoms.get, factors)) for factors, count in terms))

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self.add("symbol", atom.name)
        kind = ("max" if atom.sign > 0 else "min") if isinstance(atom, Extreme) else "quotient"
        return self.add(kind, *map(self.size, atom.operands))

"""Ties: symbols that equalities have solved for, each in terms of the symbols that are left."""

from __future__ import annotations

from collections.abc import Mapping

from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.expr.core import Dim, Size
from shapewise.dims.expr.substitution import Substitution


class Ties:
    def __init__(self, sizes: Mapping[str, Size] = {}) -> None:
        self.sizes: dict[str, Size] = {}
        self._names: dict[Size, list[str]] = {}  # by their formula, since a chain of equalities gives many the same
        self._formulas: dict[str, dict[Size, None]] = {}  # those that each symbol is in
        for name, size in sizes.items():
            self._enter([name], size)
        self.put = Substitution(self.sizes)

    def add(self, name: str, size: Size) -> bool:
        """False, with nothing changed, where the symbol is tied already or an earlier tie would divide by zero."""
        if name in self.sizes:
            return False
        step = Substitution({name: size})
        try:
            changed = {old: step(old) for old in self._formulas.get(name, ()) if old in self._names}
        except ZeroDivisionError:
            return False
        for names, new in [(self._names.pop(old), new) for old, new in changed.items()]:
            self._enter(names, new)
        self._enter([name], size)
        self.put = Substitution(self.sizes)
        return True

    def _enter(self, names: list[str], size: Size) -> None:
        self.sizes.update(dict.fromkeys(names, size))
        if isinstance(size, Dim):
            self._names.setdefault(size, []).extend(names)
            for name in symbols_in([size]):
                self._formulas.setdefault(name, {})[size] = None

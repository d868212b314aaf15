"""Putting sizes in for symbols."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shapewise.dims import atoms, extremes
from shapewise.dims.core import Atom, Dim, Size, from_atom, product, terms_of, total


class Substitution:
    """Replaces symbols by name, all at once, and remembers its results. May raise ZeroDivisionError."""

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        self.sizes = sizes
        self._done: dict[Dim | Atom, Size] = {}

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, Dim) or not self.sizes:
            return size
        result = self._done.get(size)
        if result is None:
            terms = terms_of(size).items()
            result = self._done[size] = total(
                [product([n, *map(self._atom, factors)]) for factors, n in terms]
            )
        return result

    def _atom(self, atom: Atom) -> Size:
        result = self._done.get(atom)
        if result is None:
            if isinstance(atom, atoms.Quotient):
                result = self(atom.numerator) // self(atom.denominator)
            elif isinstance(atom, atoms.Extreme):
                result = (extremes.maximum if atom.sign > 0 else extremes.minimum)(*map(self, atom.operands))
            elif isinstance(atom, atoms.Symbol) and atom.name in self.sizes:
                result = self.sizes[atom.name]
            else:
                result = from_atom(atom)
            self._done[atom] = result
        return result


def to_sympy(size: Size, sympy: Any) -> Any:
    def convert(atom: Atom) -> Any:
        if isinstance(atom, atoms.Quotient):
            return sympy.floor(to_sympy(atom.numerator, sympy) / to_sympy(atom.denominator, sympy))
        if isinstance(atom, atoms.Extreme):
            return (sympy.Max if atom.sign > 0 else sympy.Min)(*(to_sympy(x, sympy) for x in atom.operands))
        (name,) = atom.names
        return sympy.Symbol(name, integer=True, **{"positive" if atom.low > 0 else "nonnegative": True})

    return sympy.Add(*(sympy.Mul(count, *map(convert, factors)) for factors, count in terms_of(size).items()))

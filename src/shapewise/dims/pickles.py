"""Pickles of a Dim. Each names one public function and holds plain data, so that modules can move."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from shapewise.dims.expr import atoms, core
from shapewise.dims.expr.core import Atom, Size, all_atoms, from_terms, terms_of

# A polynomial's terms, each a coefficient and then the numbers of its atoms: 2*a*b+7 is ((2, 0, 1), (7,)).
Polynomial: TypeAlias = tuple[tuple[int, ...], ...]


def plain_data(size: Size) -> tuple[tuple[tuple[Any, ...], ...], Polynomial]:
    """The arguments of `unpickle_dim`. An atom refers only to earlier ones, so a deep formula needs no recursion."""
    numbers = {atom: at for at, atom in enumerate(all_atoms(size))}

    def polynomial(part: Size) -> Polynomial:
        return tuple((count, *(numbers[atom] for atom in monomial)) for monomial, count in terms_of(part).items())

    def entry(atom: Atom) -> tuple[Any, ...]:
        operands = map(polynomial, atom.operands)
        if isinstance(atom, atoms.Symbol):
            return "symbol", atom.name, atom.low, next(operands, None)
        if isinstance(atom, atoms.Extreme):
            return "max" if atom.sign > 0 else "min", *operands
        return "//", *operands

    return tuple(map(entry, numbers)), polynomial(size)


def unpickle_dim(entries: Sequence[tuple[Any, ...]], terms: Polynomial) -> Size:
    """Rebuild a pickled Dim. `pickle` calls this, and every later release will take the same data."""
    made: list[Atom] = []

    def size(polynomial: Polynomial) -> Size:
        return from_terms({tuple(made[at] for at in factors): count for count, *factors in polynomial})

    for entry in entries:
        match entry:
            case ("symbol", name, low, ceiling):
                made.append(atoms.Symbol.of(name, low, None if ceiling is None else size(ceiling)))
            case ("//", numerator, denominator):
                made.append(atoms.Quotient.of(size(numerator), size(denominator)))
            case ("max" | "min" as kind, *operands):
                made.append(atoms.Extreme.of(1 if kind == "max" else -1, tuple(map(size, operands))))
            case _:
                raise ValueError(f"this Dim was pickled by a later release: it holds {entry!r:.80}")
    return size(terms)


unpickle_dim.__module__ = "shapewise"  # the name that pickles hold

# Pickles from before 0.3 call `core._unpickled`, and `of` on the classes in `atoms`. Those from 0.1 look for both
# modules directly in `shapewise.dims`. pickle imports that package first, and so finds these entries.
vars(core)["_unpickled"] = lambda inner_atoms, terms: from_terms(terms)
sys.modules.update({"shapewise.dims.core": core, "shapewise.dims.atoms": atoms})

"""Simplifying sizes for symbols that are known to lie in a narrower range than their own."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from shapewise.dims.expr import atoms
from shapewise.dims.expr.core import CACHE_SIZE, Dim, Size, all_atoms, from_atom
from shapewise.dims.expr.substitution import Substitution


@lru_cache(CACHE_SIZE)
def has_extremes(size: Size) -> bool:
    return isinstance(size, Dim) and any(isinstance(atom, atoms.Extreme) for atom in all_atoms(size))


def within(size: Size, narrower: Mapping[str, Size]) -> Size:
    """The size without the mins and maxes that cannot bind. `narrower` gives a symbol with tighter bounds."""
    if not narrower or not has_extremes(size):
        return size
    own = {name: from_atom(atom) for name, atom in atoms.symbols_in([size]).items()}
    return Substitution(own)(Substitution(narrower)(size))

"""Putting sizes in for symbols."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NoReturn

from shapewise.dims.expr import atoms, extremes, order
from shapewise.dims.expr.core import Atom, Dim, Size, all_atoms, from_atom, product, symbol, terms_of, total
from shapewise.errors import UsageError


class Substitution:
    """Replaces symbols by name, all at once, and remembers its results. May raise ZeroDivisionError.

    The ceiling of a symbol that stays is rewritten too, or later proofs would rest on a stale bound.
    """

    def __init__(self, sizes: Mapping[str, Size], parts: Mapping[Atom, Size] = {}) -> None:
        """`parts` replaces other atoms than symbols."""
        self.sizes = sizes
        self._done: dict[Dim | Atom, Size] = dict(parts.items())

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, Dim) or not (self.sizes or self._done):
            return size
        done = self._done
        result = done.get(size)
        if result is None:
            for atom in all_atoms(size, done):  # innermost first, so that nothing recurses deeply
                done[atom] = self._atom(atom)
            terms = terms_of(size).items()
            result = done[size] = total([product([n, *map(done.__getitem__, m)]) for m, n in terms])
        return result

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, atoms.Symbol):
            if atom.name in self.sizes:
                return self.sizes[atom.name]
            return symbol(atom.name, atom.low, self(atom.ceiling)) if atom.ceiling is not None else from_atom(atom)
        operands = [self(operand) for operand in atom.operands]
        if isinstance(atom, atoms.Extreme):
            return (extremes.maximum if atom.sign > 0 else extremes.minimum)(*operands)
        return operands[0] // operands[1]


def checked(size: Size, sizes: Mapping[str, object]) -> Size:
    """Substitute a user's sizes. A formula holds only inside its symbols' ranges, so others are refused."""
    given: dict[str, Size] = {}
    for name, value in sizes.items():
        if isinstance(value, bool) or not isinstance(value, Integral | Dim):
            raise UsageError(f"the size of {name!r} must be an integer or a Dim, not {value!r}")
        given[name] = value if isinstance(value, Dim) else int(value)
    put = Substitution(given)
    try:
        for name, atom in atoms.symbols_in([size]).items():
            if name not in given:
                continue
            if not order.never_negative(given[name] - atom.low):
                _refuse(name, f">= {atom.low}", given[name])
            if atom.ceiling is not None and order.at_least(put(atom.ceiling), given[name]) is False:
                _refuse(name, f"<= {put(atom.ceiling)}", given[name])
        return put(size)
    except ZeroDivisionError:
        raise UsageError(f"{size} divides by zero at these sizes") from None


def _refuse(name: str, bound: str, value: Size) -> NoReturn:
    raise UsageError(f"this formula holds only for {name} {bound}, so it has no value at {name}={value}")


def to_sympy(size: Size, sympy: Any) -> Any:
    done: dict[Atom, Any] = {}

    def convert(part: Size) -> Any:
        return sympy.Add(*(sympy.Mul(count, *map(done.get, m)) for m, count in terms_of(part).items()))

    for atom in all_atoms(size):
        if isinstance(atom, atoms.Symbol):
            sign = {"positive": True} if atom.low > 0 else {"nonnegative": True} if atom.low == 0 else {}
            done[atom] = sympy.Symbol(atom.name, integer=True, **sign)
        elif isinstance(atom, atoms.Extreme):
            done[atom] = (sympy.Max if atom.sign > 0 else sympy.Min)(*map(convert, atom.operands))
        else:
            numerator, denominator = map(convert, atom.operands)
            done[atom] = sympy.floor(numerator / denominator)
    return convert(size)

"""The three kinds of atom. `of` interns one without simplifying it; `division` and `extremes` simplify first."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Iterable
from math import inf
from typing import Any, Self
from weakref import WeakValueDictionary

from shapewise.dims.expr import printer
from shapewise.dims.expr.core import Atom, Size, all_atoms, atoms_of, bounds, samples, symbols_of, terms_of
from shapewise.errors import LimitError

MAX_NESTING = 120
MAX_TEXT = 200_000

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = threading.RLock()


class _Interned(Atom):
    __slots__ = ("_parts",)
    _parts: tuple[Any, ...]

    @classmethod
    def of(cls, *parts: Any) -> Self:
        with _interning:
            atom: Self | None = _interned.get((cls, parts))
            if atom is None:
                atom = cls(*parts)
                atom._parts = parts
                atom.has_extremes = cls is Extreme or any(map(has_extremes, atom.operands))
                _interned[cls, parts] = atom
        return atom

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        return self.of, self._parts

    def _enclose(self, text: str, operands: tuple[Size, ...]) -> None:
        self.depth = 1 + max(atom.depth for operand in operands for atom in atoms_of(operand))
        if self.depth > MAX_NESTING:
            raise LimitError(f"a formula would nest more than {MAX_NESTING} levels deep")
        if len(text) > MAX_TEXT:
            raise LimitError(f"a formula would be longer than {MAX_TEXT:,} characters")
        self.text, self.key, self.operands = text, (True, text), operands
        self.names = frozenset().union(*map(symbols_of, operands))


def has_extremes(size: Size) -> bool:
    return any(atom.has_extremes for monomial in terms_of(size) for atom in monomial)


class Symbol(_Interned):
    __slots__ = ("ceiling", "name")
    low: int

    def __init__(self, name: str, low: int, ceiling: Size | None) -> None:
        self.name, self.ceiling, self.operands = name, ceiling, () if ceiling is None else (ceiling,)
        self.text, self.key, self.names = printer.quoted(name), (False, name), frozenset([name])
        self.low, self.high = low, inf if ceiling is None else bounds(ceiling)[1]
        # A bounded symbol is "deeper" than its bound, so that proofs replace it by the bound first.
        self.depth = 0 if ceiling is None else min(1 + max((a.depth for a in atoms_of(ceiling)), default=0), 8)
        seed = zlib.crc32(name.encode(errors="replace"))
        offsets = 0, 1 + seed % 7, 1009 + seed % 997, 0 if seed & 256 else 65537, 65521 if seed & 256 else 0
        self.samples = tuple(low + offset for offset in offsets)
        if ceiling is not None:
            self.samples = tuple(map(min, self.samples, samples(ceiling)))


def symbols_in(sizes: Iterable[Size]) -> dict[str, Symbol]:
    """The symbols of these sizes and of their ceilings, by name."""
    found: dict[Atom, None] = {}
    for size in sizes:
        found.update(dict.fromkeys(all_atoms(size, found)))
    return {atom.name: atom for atom in found if isinstance(atom, Symbol)}


class Quotient(_Interned):
    """numerator // denominator"""

    __slots__ = ("denominator", "numerator")

    def __init__(self, numerator: Size, denominator: Size) -> None:
        self.numerator, self.denominator = numerator, denominator
        self._enclose(printer.quotient(numerator, denominator), (numerator, denominator))
        self.low, self.high = self.interval(numerator, denominator)
        self.samples = tuple(n // d if d else 0 for n, d in zip(samples(numerator), samples(denominator)))

    @staticmethod
    def interval(numerator: Size, denominator: Size) -> tuple[float, float]:
        (low, high), (least, most) = bounds(numerator), bounds(denominator)
        if least < 0:
            return -inf, inf
        least = max(least, 1)  # nothing is divided by 0 in a model that runs
        most = max(most, least)
        return _floor(low, most if low >= 0 else least), _floor(high, least if high >= 0 else most)


def _floor(value: float, divisor: float) -> float:
    if value in (inf, -inf):
        return value
    return (0 if value >= 0 else -1) if divisor == inf else value // divisor


class Extreme(_Interned):
    """The largest of its operands where `sign` is 1, the smallest where it is -1."""

    __slots__ = ("sign",)

    def __init__(self, sign: int, operands: tuple[Size, ...]) -> None:
        self.sign = sign
        pick = max if sign > 0 else min
        self._enclose(f"{pick.__name__}({','.join(map(printer.formula, operands))})", operands)
        self.low, self.high = map(pick, zip(*map(bounds, operands)))
        self.samples = tuple(map(pick, zip(*map(samples, operands))))

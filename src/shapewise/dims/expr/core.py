"""Dim: an interned polynomial with integer coefficients over atoms."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from math import inf, prod
from numbers import Integral
from operator import attrgetter, index
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from shapewise.errors import LimitError, UndecidedError, import_extra

MAX_DEGREE = 256
MAX_PRODUCT_TERMS = 50_000
CACHE_SIZE = 512  # one model needs a few hundred entries, and a long-lived process must not grow
SAMPLE_COUNT = 5


class Atom:
    """A factor that is not itself a polynomial: a symbol, a floor division, a min or a max."""

    __slots__ = ("__weakref__", "depth", "has_extremes", "high", "key", "low", "names", "operands", "samples", "text")
    text: str
    key: tuple[bool, str]  # orders factors: symbols first, then by text
    depth: int
    has_extremes: bool  # whether a min or a max is in it, or in a ceiling
    names: frozenset[str]
    operands: tuple[Size, ...]  # the sizes inside it; for a symbol, its ceiling
    low: float  # an int, or -inf
    high: float
    samples: tuple[int, ...]  # its values at fixed sample sizes, which refute false claims cheaply


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]  # the constant sits under ()


class Dim:
    """A size that depends on symbols. Equal normal forms are one object, and constants stay plain ints."""

    # The slots serve the functions of this package, and are not public.
    __slots__ = ("__weakref__", "known_bounds", "known_names", "known_samples", "known_text", "terms")
    terms: Terms
    known_bounds: tuple[float, float] | None
    known_names: frozenset[str] | None
    known_samples: tuple[int, ...] | None
    known_text: str | None

    def __new__(cls, formula: str) -> Size:  # type: ignore[misc]
        """Read a formula such as `2*batch*seq`. Its symbols are at least 1; a constant gives an int."""
        from shapewise.dims.expr.parser import parse

        return parse(formula)

    @property
    def symbols(self) -> tuple[str, ...]:
        """The names that it depends on, in alphabetical order."""
        return tuple(sorted(symbols_of(self)))

    def at(self, sizes: Mapping[str, Size] | None = None, /, **named: Size) -> Size:
        """Put sizes in for any of its symbols. Other names are ignored."""
        return substitution.checked(self, {**(sizes or {}), **named})

    def to_sympy(self) -> Any:
        """The same expression over sympy's integer symbols."""
        return substitution.to_sympy(self, import_extra("sympy", "sympy"))

    def __add__(self, other: Size) -> Size:
        return _add(self, operand, 1) if (operand := _size(other)) is not None else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return _add(self, operand, -1) if (operand := _size(other)) is not None else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return _add(operand, self, -1) if (operand := _size(other)) is not None else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, operand) if (operand := _size(other)) is not None else NotImplemented

    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return extremes.maximum(self, -self)

    def __pow__(self, exponent: int) -> Size:
        if not isinstance(exponent, int) or exponent < 0:
            return NotImplemented
        return product([self] * min(exponent, MAX_DEGREE + 1))

    def __floordiv__(self, other: Size) -> Size:
        return division.floor_divide(self, operand) if (operand := _size(other)) is not None else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return division.floor_divide(operand, self) if (operand := _size(other)) is not None else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __ge__(self, other: Size) -> bool:
        return self._decide(self - other, ">=", other)

    def __gt__(self, other: Size) -> bool:
        return self._decide(self - other - 1, ">", other)

    def __le__(self, other: Size) -> bool:
        return self._decide(other - self, "<=", other)

    def __lt__(self, other: Size) -> bool:
        return self._decide(other - self - 1, "<", other)

    def _decide(self, margin: Size, sign: str, other: Size) -> bool:
        answer = order.at_least(margin, 0)
        if answer is None:
            _undecided(f"whether {self} {sign} {other}", margin)
        return answer

    def __bool__(self) -> NoReturn:
        _undecided(f"the truth of {self}", self)

    def __int__(self) -> NoReturn:
        _undecided(f"the value of {self}", self)

    __index__ = __float__ = __int__

    def __repr__(self) -> str:
        if self.known_text is None:
            atom = atom_of(self)
            self.known_text = atom.name if isinstance(atom, atoms.Symbol) else printer.formula(self)
        return self.known_text

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec.replace(",", ""))  # one format string then serves ints and Dims

    def __reduce__(self) -> tuple[Any, ...]:
        from shapewise.dims.pickles import plain_data, unpickle_dim

        return unpickle_dim, plain_data(self)

    def __deepcopy__(self, memo: object) -> Dim:
        return self


Size: TypeAlias = int | Dim

_interned: WeakValueDictionary[frozenset[tuple[Monomial, int]], Dim] = WeakValueDictionary()
_interning = threading.Lock()
_atom_key = attrgetter("key")


def _undecided(question: str, size: Size) -> NoReturn:
    raise UndecidedError(f"{question} depends on {', '.join(sorted(symbols_of(size)))}")


def _size(value: object) -> Size | None:
    if type(value) is int or type(value) is Dim:
        return value
    return int(value) if isinstance(value, Integral) else None


@lru_cache(CACHE_SIZE)
def monomial_key(monomial: Monomial) -> list[tuple[bool, str]]:
    return [atom.key for atom in monomial]


def from_terms(terms: Terms) -> Size:
    """The one object for this polynomial."""
    if 0 in terms.values():
        terms = {monomial: count for monomial, count in terms.items() if count}
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    with _interning:
        dim = _interned.get(key)
        if dim is None:
            dim = _interned[key] = object.__new__(Dim)
            # A fixed order keeps every later result independent of how this one was reached.
            dim.terms = terms if len(terms) == 1 else {m: terms[m] for m in sorted(terms, key=monomial_key)}
            dim.known_bounds = dim.known_names = dim.known_samples = dim.known_text = None
    return dim


def from_atom(atom: Atom) -> Dim:
    return from_terms({(atom,): 1})  # type: ignore[return-value]


def terms_of(size: Size) -> Terms:
    """Its terms, which the caller must not change."""
    if isinstance(size, Dim):
        return size.terms
    return {(): size} if size else {}


def atom_of(size: Size) -> Atom | None:
    """The atom that it consists of, if it is nothing more."""
    if isinstance(size, Dim) and len(size.terms) == 1:
        ((monomial, count),) = size.terms.items()
        if count == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def atoms_of(size: Size) -> list[Atom]:
    """Its outermost atoms, each once."""
    return list(dict.fromkeys(atom for monomial in terms_of(size) for atom in monomial))


def all_atoms(size: Size, skip: Container[Any] = ()) -> list[Atom]:
    """Its atoms at every level, ceilings included, each after those inside it."""
    found: dict[Atom, None] = {}
    stack = [(atom, False) for atom in atoms_of(size)]
    while stack:
        atom, opened = stack.pop()
        if atom in found or atom in skip:
            continue
        if opened or not atom.operands:
            found[atom] = None
        else:
            stack.append((atom, True))
            stack += [(inner, False) for operand in atom.operands for inner in atoms_of(operand)]
    return list(found)


def symbols_of(size: Size) -> frozenset[str]:
    if not isinstance(size, Dim):
        return frozenset()
    if size.known_names is None:
        size.known_names = frozenset().union(*(atom.names for monomial in size.terms for atom in monomial))
    return size.known_names


def symbol(name: str, low: int = 1, high: Size | None = None) -> Dim:
    """A named size of at least `low`, and at most `high` where that is given."""
    return from_atom(atoms.Symbol.of(name, index(low), None if high is None else _size(high)))


def factor_out(size: Size, atom: Atom) -> tuple[Size, Size]:
    """(c, r) such that size == c*atom + r, and r has no term with that atom as a factor."""
    inside: Terms = {}
    rest: Terms = {}
    for monomial, count in terms_of(size).items():
        if atom in monomial:
            at = monomial.index(atom)
            inside[monomial[:at] + monomial[at + 1 :]] = count
        else:
            rest[monomial] = count
    return from_terms(inside), from_terms(rest)


def total(sizes: Iterable[Size]) -> Size:
    """The sum, in time linear in the number of terms."""
    constant = 0
    terms: Terms = {}
    for size in sizes:
        if isinstance(size, Dim):
            for monomial, count in size.terms.items():
                terms[monomial] = terms.get(monomial, 0) + count
        else:
            constant += index(size)  # a numpy integer would overflow inside an interned formula
    terms[()] = terms.get((), 0) + constant
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    constant = 1
    symbolic: Size = 1
    for size in sizes:
        if isinstance(size, Dim):
            symbolic = size if symbolic == 1 else _multiply(symbolic, size)
        else:
            constant *= index(size)
    return _multiply(symbolic, constant) if isinstance(symbolic, Dim) else symbolic * constant


@lru_cache(CACHE_SIZE)
def _add(left: Size, right: Size, sign: int) -> Size:
    terms = dict(terms_of(left))
    for monomial, count in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * count
    return from_terms(terms)


@lru_cache(CACHE_SIZE)
def _multiply(left: Dim, right: Size) -> Size:
    if not isinstance(right, Dim):
        return left if right == 1 else from_terms({m: count * right for m, count in left.terms.items()})
    if len(left.terms) * len(right.terms) > MAX_PRODUCT_TERMS:
        raise LimitError(f"a formula would have more than {MAX_PRODUCT_TERMS:,} terms")
    terms: Terms = {}
    for first, a in left.terms.items():
        for second, b in right.terms.items():
            monomial = tuple(sorted(first + second, key=_atom_key))
            terms[monomial] = terms.get(monomial, 0) + a * b
    if max(map(len, terms)) > MAX_DEGREE:
        raise LimitError(f"a formula would multiply more than {MAX_DEGREE} sizes together")
    return from_terms(terms)


def bounds(size: Size) -> tuple[float, float]:
    """An interval that holds it, term by term. `order` proves more, at more cost."""
    if not isinstance(size, Dim):
        return size, size
    if size.known_bounds is None:
        low: float = 0
        high: float = 0
        for monomial, count in size.terms.items():
            ends = _bounds_of(monomial)
            least, most = _times(count, ends[count < 0]), _times(count, ends[count > 0])
            low = -inf if -inf in (low, least) else low + least
            high = inf if inf in (high, most) else high + most
        size.known_bounds = low, high
    return size.known_bounds


@lru_cache(CACHE_SIZE)
def _bounds_of(monomial: Monomial) -> tuple[float, float]:
    least: float = 1
    most: float = 1
    for atom in monomial:
        corners = [_times(a, b) for a in (least, most) for b in (atom.low, atom.high)]
        least, most = min(corners), max(corners)
    return least, most


def _times(a: float, b: float) -> float:
    """A product of bounds in which 0 beats infinity, and a huge int is never turned into a float."""
    if type(a) is int and type(b) is int:
        return a * b
    if not a or not b:
        return 0
    return inf if (a > 0) == (b > 0) else -inf


def samples(size: Size) -> tuple[int, ...]:
    if not isinstance(size, Dim):
        return (size,) * SAMPLE_COUNT
    if size.known_samples is None:
        sums = [0] * SAMPLE_COUNT
        for monomial, count in size.terms.items():
            sums = [so_far + count * value for so_far, value in zip(sums, _samples_of(monomial))]
        size.known_samples = tuple(sums)
    return size.known_samples


@lru_cache(CACHE_SIZE)
def _samples_of(monomial: Monomial) -> list[int]:
    return [prod(atom.samples[at] for atom in monomial) for at in range(SAMPLE_COUNT)]


from shapewise.dims.expr import atoms, division, extremes, order, printer, substitution  # noqa: E402

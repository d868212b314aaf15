"""Sizes as Python expressions."""

from __future__ import annotations

import keyword
import re

from shapewise.dims.expr import atoms
from shapewise.dims.expr.core import Dim, Monomial, Size, atom_of, atoms_of, from_atom, terms_of
from shapewise.errors import LimitError

MAX_DIGITS = 4300  # the most that Python converts
NUMBER_LIMIT = 10**MAX_DIGITS
PLAIN_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")


def quoted(name: str) -> str:
    """A symbol's name as it stands inside an expression."""
    plain = PLAIN_NAME.fullmatch(name) and name.replace(".", "_").isidentifier()
    if plain and not keyword.iskeyword(name) and name not in ("max", "min"):
        return name
    return in_backticks(name)


def in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def formula(size: Size) -> str:
    """Text that parses back to this size. Unlike str(), it quotes an odd name that stands alone."""
    if not isinstance(size, Dim):
        return _digits(size)
    terms = sorted(terms_of(size).items(), key=lambda term: not term[0])
    first = next((term for term in terms if term[1] > 0), terms[0])  # seq-past reads better than -past+seq
    terms.remove(first)
    head = _term(first[0], abs(first[1]), enclose=first[1] < 0)
    tail = "".join(("+" if count > 0 else "-") + _term(monomial, abs(count)) for monomial, count in terms)
    return ("-" if first[1] < 0 else "") + head + tail


def _digits(number: int) -> str:
    if abs(number) >= NUMBER_LIMIT:
        raise LimitError(f"a formula would have a number of more than {MAX_DIGITS:,} digits")
    return str(number)


def _term(monomial: Monomial, count: int, enclose: bool = False) -> str:
    enclose = enclose or count != 1 or len(monomial) > 1
    factors = [f"({a.text})" if enclose and isinstance(a, atoms.Quotient) else a.text for a in monomial]
    return "*".join(factors if count == 1 and factors else [_digits(count), *factors])


def remainder_of(size: Size) -> atoms.Quotient | None:
    """The division n//d, where the size is its remainder, n - d*(n//d)."""
    for atom in atoms_of(size):
        if isinstance(atom, atoms.Quotient) and size == atom.numerator - atom.denominator * from_atom(atom):
            return atom
    return None


def as_remainder(size: Size) -> str | None:
    """`n % d`, where the size is a remainder."""
    division = remainder_of(size)
    return None if division is None else quotient(division.numerator, division.denominator, " % ")


def quotient(numerator: Size, denominator: Size, sign: str = "//") -> str:
    top, bottom = formula(numerator), formula(denominator)
    if len(terms_of(numerator)) > 1 or top.startswith("-"):
        top = f"({top})"
    if isinstance(denominator, Dim) and not isinstance(atom_of(denominator), atoms.Symbol | atoms.Extreme):
        bottom = f"({bottom})"
    return top + sign + bottom

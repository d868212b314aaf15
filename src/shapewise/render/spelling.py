"""One formula as text, with common factors taken out and powers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from shapewise.dims import Size
from shapewise.dims.expr.atoms import Extreme, Quotient, Symbol
from shapewise.dims.expr.core import Atom, atom_of, terms_of
from shapewise.dims.expr.factoring import Polynomial, Term, factored
from shapewise.render.text import Signs
from shapewise.units import amount

_SMALLEST_FACTOR = Fraction(1, 10)  # a smaller one reads better as a divisor


@dataclass(frozen=True)
class Spelling:
    signs: Signs
    letter: Callable[[str], str]
    parts: Mapping[Atom, str] = field(default_factory=dict)  # those that have a name
    rounds: bool = True  # numbers to three digits

    def formula(self, size: Size) -> str:
        alone = atom_of(size)
        return self.definition(alone) if alone and alone not in self.parts else self.polynomial(terms_of(size))

    def polynomial(self, terms: Polynomial) -> str:
        return self._sum(factored(terms))

    def definition(self, atom: Atom) -> str:
        if isinstance(atom, Extreme):
            return f"{'max' if atom.sign > 0 else 'min'}({', '.join(map(self.formula, atom.operands))})"
        if isinstance(atom, Quotient):
            operands = map(self.formula, atom.operands)
            return "//".join(x if re.fullmatch(r"[\w.]+", x) else f"({x})" for x in operands)
        return self.letter(next(iter(atom.names)))

    def _sum(self, terms: tuple[Term, ...]) -> str:
        ordered = sorted(
            map(_with_sign_outside, terms), key=lambda each: (each.count_ < 0, not (each.atoms or each.inner))
        )
        is_plain = not any(each.inner or each.atoms[1:] or abs(each.count_) >= 1000 for each in terms)
        gap = "" if is_plain else " "
        text = "".join(f"{gap}{'-' if each.count_ < 0 else '+'}{gap}{self._term(each)}" for each in ordered)
        return re.sub(r"^ ?(?:\+|(-)) ?", r"\1", text) or "0"

    def _term(self, term: Term) -> str:
        count = abs(Fraction(term.count_))
        factors = [self._atom(atom) + self._power(power) for atom, power in Counter(term.atoms).items()]
        factors += [f"({self._sum(term.inner)})"] if term.inner else []
        if 0 < count < _SMALLEST_FACTOR and factors:
            return f"{self.signs.times.join(factors)}/{self._number(1 / count)}"
        return self.signs.times.join(factors if count == 1 and factors else [self._number(count), *factors])

    def _power(self, power: int) -> str:
        return {1: "", 2: self.signs.squared, 3: self.signs.cubed}.get(power, f"^{power}")

    def _number(self, count: Fraction) -> str:
        if not self.rounds:
            return str(count)
        return amount(round(count)) if count >= 100 or count % 1 == 0 else f"{float(count):.3g}"

    def _atom(self, atom: Atom) -> str:
        if atom in self.parts:
            return self.parts[atom]
        return f"({self.definition(atom)})" if isinstance(atom, Quotient) else self.definition(atom)


def _with_sign_outside(term: Term) -> Term:
    """-S*(2*S + 3), for S*(-2*S - 3)."""
    inner = tuple(map(_with_sign_outside, term.inner))
    if inner and all(each.count_ < 0 for each in inner):
        return Term(-term.count_, term.atoms, tuple(each._replace(count_=-each.count_) for each in inner))
    return term


def repeated_parts(size: Size) -> list[Atom]:
    """The quotients, mins and maxes that the factored formula would spell more than once, innermost first."""
    uses: Counter[Atom] = Counter()

    def atoms_in(terms: tuple[Term, ...]) -> Iterator[Atom]:
        for term in terms:
            yield from dict.fromkeys(term.atoms)
            yield from atoms_in(term.inner)

    def count(part: Size) -> None:
        for atom in atoms_in(factored(terms_of(part))):
            if not isinstance(atom, Symbol):
                for operand in () if atom in uses else atom.operands:
                    count(operand)
                uses[atom] += 1

    count(size)
    return [atom for atom, times in uses.items() if times > 1]

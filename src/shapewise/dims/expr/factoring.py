"""A formula with its common factors taken out, and its leading behaviour. Both are for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from shapewise.dims.expr.atoms import Extreme, Quotient
from shapewise.dims.expr.core import Atom, Monomial, Size, from_atom, monomial_key, product, terms_of, total

Polynomial: TypeAlias = Mapping[Monomial, Fraction | int]


class Term(NamedTuple):
    """count * atoms * (the sum of `inner`, if there are any)."""

    count_: Fraction | int
    atoms: Monomial
    inner: tuple[Term, ...] = ()


def factored(terms: Polynomial) -> tuple[Term, ...]:
    """The terms with common factors taken out, starting with the atom that most of them have.

    `128*B*P*S + 24576*B*S + 128*B*S*S` becomes `B*S*(24576 + 128*(P + S))`.
    """
    rest, found = dict(terms), []
    while (uses := Counter(atom for monomial in rest for atom in dict.fromkeys(monomial))) and max(uses.values()) > 1:
        ((common, _),) = uses.most_common(1)
        having = [monomial for monomial in rest if common in monomial]
        inner = factored({_without(monomial, common): rest.pop(monomial) for monomial in having})
        is_one = len(inner) == 1
        found.append(inner[0]._replace(atoms=(common, *inner[0].atoms)) if is_one else Term(1, (common,), inner))
    alike: dict[Fraction | int, list[Monomial]] = {}
    for monomial, count in sorted(rest.items(), key=lambda term: len(term[0])):
        alike.setdefault(count, []).append(monomial)
    for count, monomials in alike.items():
        ones = tuple(Term(1, each) for each in monomials)
        found += [Term(count, (), ones)] if ones[1:] and abs(count) != 1 else [Term(count, each) for each in monomials]
    return tuple(found)


def _without(monomial: Monomial, atom: Atom) -> Monomial:
    at = monomial.index(atom)
    return monomial[:at] + monomial[at + 1 :]


def expanded(terms: tuple[Term, ...]) -> Size:
    """The formula again, for terms with whole counts."""
    return total(
        int(x.count_) * product(map(from_atom, x.atoms)) * (expanded(x.inner) if x.inner else 1) for x in terms
    )


def smoothed(size: Size, weigh: Callable[[Size], int]) -> dict[Monomial, Fraction]:
    """Roughly the same, as a polynomial: nothing is rounded, and a max or a min is the operand that `weigh` picks."""
    result: Counter[Monomial] = Counter()
    for monomial, count in terms_of(size).items():
        parts: dict[Monomial, Fraction] = {(): Fraction(count)}
        for atom in monomial:
            parts = _times(parts, _smoothed_atom(atom, weigh))
        result.update(parts)
    return {monomial: Fraction(count) for monomial, count in result.items() if count}


def _smoothed_atom(atom: Atom, weigh: Callable[[Size], int]) -> dict[Monomial, Fraction]:
    if isinstance(atom, Extreme):
        return smoothed(max(atom.operands, key=lambda each: atom.sign * weigh(each)), weigh)
    if isinstance(atom, Quotient):
        top, bottom = smoothed(atom.numerator, weigh), smoothed(atom.denominator, weigh)
        if list(bottom) == [()]:
            return {monomial: count / bottom[()] for monomial, count in top.items() if monomial or len(top) == 1}
        return {(): Fraction(weigh(from_atom(atom)))}
    return {(atom,): Fraction(1)}


def _times(left: Polynomial, right: Polynomial) -> dict[Monomial, Fraction]:
    result: dict[Monomial, Fraction] = {}
    for ours, count in left.items():
        for theirs, other in right.items():
            key = tuple(sorted(ours + theirs, key=lambda atom: monomial_key((atom,))))
            result[key] = result.get(key, Fraction(0)) + count * other
    return result

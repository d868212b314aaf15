"""What follows from clauses over several symbols: cancelling, ties, implication and contradiction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations, islice
from math import gcd, inf

from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import (
    CACHE_SIZE,
    Dim,
    Size,
    atom_of,
    atoms_of,
    bounds,
    factor_out,
    from_terms,
    symbol,
    symbols_of,
    terms_of,
)
from shapewise.dims.expr.division import exact_quotient
from shapewise.dims.expr.order import never_negative
from shapewise.dims.expr.printer import as_remainder, formula
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.conditions import Clause, Condition, mapped, names_in, open_part
from shapewise.dims.solver.periodic import domain, solve
from shapewise.dims.solver.relations import Relation, ge, le
from shapewise.dims.solver.sets import IntegerSet, Irregular
from shapewise.dims.solver.ties import Ties

MAX_PAIRS = 1500


def cancelled(relation: Relation, positive: Callable[[Size], bool]) -> Relation:
    """The relation without the terms that both sides have, and without common factors that are at least 1."""
    if isinstance(atom_of(relation.left), Symbol) and isinstance(atom_of(relation.right), Symbol):
        return relation
    gap = relation.gap
    if not isinstance(gap, Dim):
        return relation
    while (smaller := _without_a_factor(gap, positive)) is not None:
        gap = smaller
    if not isinstance(gap, Dim):
        return Relation(0, relation.sign, gap)
    if relation.sign == "<=":
        gap //= gcd(*(count for monomial, count in terms_of(gap).items() if monomial))
    else:
        gap //= gcd(*terms_of(gap).values())
        for remainder in (gap, -gap):
            if as_remainder(remainder):
                return Relation(remainder, relation.sign, 0)
    left = from_terms({monomial: -count for monomial, count in terms_of(gap).items() if count < 0})
    right = gap + left
    if {left, right} == {relation.left, relation.right}:
        return relation
    if relation.sign != "<=":
        left, right = sorted((left, right), key=lambda side: (len(terms_of(side)), formula(side)))
    shorter = Relation(left, relation.sign, right)
    return shorter if len(str(shorter)) < len(str(relation)) else relation


def _without_a_factor(gap: Size, positive: Callable[[Size], bool]) -> Size | None:
    for atom in atoms_of(gap):
        cofactor = factor_out(gap, atom)[0]
        cofactor //= gcd(*terms_of(cofactor).values())
        for factor in (from_terms({(atom,): 1}), cofactor, -cofactor):
            if isinstance(factor, Dim) and positive(factor):
                rest = exact_quotient(gap, factor)
                if rest is not None:
                    return rest
    return None


@lru_cache(CACHE_SIZE)
def tie(relation: Relation) -> tuple[Symbol, Size] | None:
    """Solves an equality for one symbol: `a == b + 1` gives (a, b+1).

    It prefers a symbol whose solution provably meets that symbol's lower bound.
    """
    if relation.sign != "==":
        return None
    ties = []
    for atom in atoms_of(relation.gap):
        count, rest = factor_out(relation.gap, atom)
        if isinstance(atom, Symbol) and count in (1, -1) and atom.name not in symbols_of(rest):
            ties.append((atom, -count * rest))
    return max(ties, key=lambda found: never_negative(found[1] - found[0].low), default=None)


def implies(premise: Clause, clause: Clause) -> bool:
    """Whether the clause provably holds wherever the premise does."""
    return all(_follows(relation, clause) for relation in premise)


def _follows(given: Relation, clause: Clause) -> bool:
    if any(_entails(given, relation) for relation in clause):
        return True
    if (found := tie(given)) is None:
        return False
    return always(mapped(clause, Substitution({found[0].name: found[1]})), {})


def always(clause: Clause, allowed: Mapping[str, IntegerSet]) -> bool:
    """Whether a clause provably holds wherever the symbols have these values."""
    rest = open_part(clause)
    if rest is None:
        return True
    if (solved := solve(rest)) is None:
        return False
    variable, values = solved
    try:
        return not allowed.get(variable.name, domain(variable)) - values
    except Irregular:
        return False


def _entails(given: Relation, relation: Relation) -> bool:
    known, gap = given.gap, relation.gap
    if given.sign == "!=" or relation.sign == "==":
        if given.sign != relation.sign:
            return False
        return gap in (known, -known) if given.sign == "!=" else exact_quotient(gap, known) is not None
    margins = [gap] if relation.sign == "<=" else [gap - 1, -gap - 1]
    floors = [known] if given.sign == "<=" else [known, -known]
    # Plain bounds, not the prover: this runs for many pairs, and most of them are unrelated.
    return any(bounds(margin - floor)[0] >= 0 for margin in margins for floor in floors)


def exhaustive(clause: Clause) -> bool:
    """Whether one relation holds wherever another fails, as in `a <= b or b <= a`."""
    return any(_entails(first.negated(), second) for first, second in combinations(clause, 2))


def in_range(variable: Symbol, value: Size) -> list[Clause]:
    """The clauses that keep a value within a symbol's bounds."""
    ceiling = [] if variable.ceiling is None else [(le(value, variable.ceiling),)]
    return [(ge(value, variable.low),), *ceiling]


def narrowed(allowed: Mapping[str, IntegerSet]) -> Substitution:
    """Writes each symbol as least + step*k, for a new symbol k, so that proofs can use its values."""
    sizes: dict[str, Size] = {}
    for name, values in allowed.items():
        low, high = values.span()
        step = values.step()
        count = None if high == inf else (int(high) - low) // (step or 1)
        sizes[name] = low + step * symbol(f"\0{name}", 0, count)  # a name that no model uses
    return Substitution(sizes)


@dataclass
class Consequences:
    """What the clauses imply: the values that each symbol can still take, and the symbols that others determine."""

    allowed: dict[str, IntegerSet] = field(default_factory=dict)
    tied: set[str] = field(default_factory=set)

    def restrict(self, clause: Clause) -> bool:
        """Take in a clause over one symbol. False for any other, and for one that is too irregular."""
        if (solved := solve(clause)) is None:
            return False
        name, values = solved[0].name, solved[1]
        try:
            self.allowed[name] = self.allowed[name] & values if name in self.allowed else values
        except Irregular:
            return False
        return True


def consequences(clauses: Iterable[Clause]) -> Consequences | None:
    """None where the clauses provably cannot all hold."""
    ties, pending, is_settled = Ties(), list(clauses), False
    while not is_settled:  # a new tie changes the clauses before it too
        known, kept, mixed, is_settled = Consequences(), dict[Clause, None](), [], True
        for clause in pending:
            rest = open_part(mapped(clause, ties.put) if ties.sizes else clause)
            if rest == ():
                return None
            if rest is None or rest in kept:
                continue
            if not known.restrict(rest):
                if len(rest) == 1 and (found := tie(rest[0])) and ties.add(found[0].name, found[1]):
                    pending += in_range(*found)
                    is_settled = False
                mixed.append(rest)
            kept[rest] = None
        if not all(known.allowed.values()):
            return None
        pending = list(kept)
    known.tied = set(ties.sizes)
    return None if mixed and _clash(mixed, narrowed(known.allowed)) else known


def _clash(clauses: Sequence[Clause], put: Substitution) -> bool:
    if any(Condition(clause).map(put).decide() is False for clause in clauses):
        return True
    units: dict[frozenset[str], list[Relation]] = {}
    for clause in (each for each in clauses if len(each) == 1):
        units.setdefault(names_in(clause), []).append(clause[0])
    pairs = (pair for alike in units.values() for pair in combinations(alike, 2))
    return any(_entails(a, b.negated()) or _entails(b, a.negated()) for a, b in islice(pairs, MAX_PAIRS))

"""Many clauses as a few that say exactly the same, and the point at which they contradict each other."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import accumulate
from typing import TypeAlias

from shapewise.dims.expr.atoms import Extreme, Symbol, symbols_in
from shapewise.dims.expr.core import Dim, Size, atom_of
from shapewise.dims.expr.order import never_negative
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.conditions import Clause, Condition, length, mapped, names_in, open_part, sides
from shapewise.dims.solver.description import describe
from shapewise.dims.solver.periodic import domain, solve
from shapewise.dims.solver.products import split_product
from shapewise.dims.solver.reasoning import (
    MAX_PAIRS,
    Consequences,
    always,
    cancelled,
    consequences,
    exhaustive,
    implies,
    narrowed,
    tie,
)
from shapewise.dims.solver.relations import Relation, le
from shapewise.dims.solver.sets import IntegerSet, Irregular
from shapewise.dims.solver.ties import Ties
from shapewise.errors import LimitError

_Blamed: TypeAlias = tuple[Clause, int]
_SAMPLE_SIZES = (256, 1, 224)


def simplify(clauses: Sequence[Clause]) -> list[tuple[Condition, int]]:
    """Conditions that hold exactly where all the clauses do, each with the index of the clause to blame."""
    return list(_simplified(tuple(clauses))[0])


@lru_cache(16)  # one analysis asks several questions of the same clauses
def _simplified(clauses: tuple[Clause, ...]) -> tuple[list[tuple[Condition, int]], bool]:
    """The result of `simplify`, and whether some clause was found to be false."""
    first: dict[Clause, int] = {}
    for index, clause in enumerate(clauses):
        first.setdefault(clause, index)
    known = Consequences()
    single: dict[str, list[_Blamed]] = {}
    mixed = list(first.items())
    # What is learnt about one symbol can reduce other clauses to one symbol, so this goes in rounds.
    learnt = True
    while learnt and all(known.allowed.values()):
        facts, waiting, mixed, learnt = _Facts(known), mixed, [], False
        for clause, index in waiting:
            if parts := facts.split(clause):
                waiting += [((part,), index) for part in parts]
                continue
            rest = facts.reduce(clause)
            if rest == ():
                causes = _worded(single) if facts.allowed else []
                return sorted([*causes, (Condition(clauses[index]), index)], key=operator.itemgetter(1)), True
            if rest is None:
                continue
            if known.restrict(rest):
                single.setdefault(_solved(rest)[0].name, []).append((rest, index))
                learnt = True
            else:
                mixed.append((rest, index))
    mixed.sort(key=operator.itemgetter(1))
    kept = [(Condition(_reworded(clause)), index) for clause, index in _independent(mixed)]
    # Drop a bound that another condition implies, such as past <= 511 beside past+seq <= 512.
    around: dict[str, list[Clause]] = {}
    for other, _ in kept:
        for name in names_in(other.relations):
            around.setdefault(name, []).append(other.relations)
    bounds = [
        (bound, index)
        for bound, index in _worded(single)
        if not any(
            names_in(bound.relations) <= names_in(other) and implies(other, bound.relations)
            for other in around.get(min(names_in(bound.relations), default=""), ())
        )
    ]
    return sorted([*bounds, *kept], key=operator.itemgetter(1)), False


def first_contradiction(clauses: Sequence[Clause]) -> int | None:
    """The first index at which the clauses so far provably cannot all hold."""
    distinct = list(dict.fromkeys(clauses))
    if is_met_at_an_everyday_size(distinct) or not _refuted(clauses):
        return None
    at = bisect_left(range(len(distinct)), True, key=lambda last: _refuted(distinct[: last + 1]))
    return clauses.index(distinct[at])


def is_met_at_an_everyday_size(clauses: Sequence[Clause]) -> bool:
    """Most models run at one of a few sizes, and trying those costs less than reasoning."""
    variables = symbols_in(sides(clauses))
    pinned: dict[str, Size] = {}
    for relations in clauses:
        match relations:
            case [(Dim() as size, "==", int(value))] | [(int(value), "==", Dim() as size)]:
                if (variable := variables.get(str(size))) and variable.ceiling is None and value >= variable.low:
                    pinned[variable.name] = value
    for sample in _SAMPLE_SIZES:
        sizes: dict[str, Size] = {
            name: max(variable.low, sample) if variable.ceiling is None else variable.low
            for name, variable in variables.items()
        }
        put = Substitution(sizes | pinned)
        if all(Condition(clause).map(put).decide() for clause in clauses):
            return True
    return False


def _refuted(clauses: Sequence[Clause]) -> bool:
    try:
        conditions, refuted = _simplified(tuple(clauses))
        return refuted or consequences(condition.relations for condition, _ in conditions) is None
    except LimitError:  # a proof whose formulas grow too long is no proof, and no fault of the model
        return False


class _Facts:
    """Reduces clauses by the values that single symbols are known to take."""

    def __init__(self, known: Consequences) -> None:
        spans = {name: values.span() for name, values in known.allowed.items()}
        self.allowed = dict(known.allowed)
        self.pin = Substitution({name: low for name, (low, high) in spans.items() if low == high})
        self.narrow = narrowed(known.allowed)
        self._reduced: dict[Relation, Relation | bool] = {}

    def reduce(self, clause: Clause) -> Clause | None:
        """What is left of a clause, or None where it is sure to hold."""
        kept: dict[tuple[str, frozenset[Size]], Relation] = {}
        for given in clause:
            if given not in self._reduced:  # the clauses of a broadcast share most of their relations
                self._reduced[given] = self._reduce_relation(given)
            if (relation := self._reduced[given]) is True:
                return None
            if relation is not False:
                gaps = [relation.gap] if relation.sign == "<=" else [relation.gap, -relation.gap]
                kept.setdefault((relation.sign, frozenset(gaps)), relation)
        rest = open_part(tuple(kept.values()))
        return None if rest is None or (solve(rest) is None and exhaustive(rest)) else rest

    def _reduce_relation(self, given: Relation) -> Relation | bool:
        for relation in mapped((given,), self.pin):
            if solve((relation,)) is None:
                relation = cancelled(relation, self._positive)
            known = Condition([relation]).map(self.narrow).decide()
            return relation if known is None else known
        return False  # it divides by zero

    def split(self, clause: Clause) -> list[Relation] | None:
        return split_product(clause[0], self._holds) if len(clause) == 1 else None

    def _holds(self, relation: Relation) -> bool:
        return always((relation,), self.allowed)

    def _positive(self, size: Size) -> bool:
        return never_negative(self.narrow(size) - 1)


def _solved(clause: Clause) -> tuple[Symbol, IntegerSet]:
    solved = solve(clause)
    if solved is None:
        raise Irregular
    return solved


def _worded(single: dict[str, list[_Blamed]]) -> list[tuple[Condition, int]]:
    worded = []
    for group in single.values():
        try:
            merged = _merged(sorted(group, key=operator.itemgetter(1)))
        except Irregular:
            merged = group
        worded += [(Condition(clause), index) for clause, index in merged]
    return worded


def _merged(group: list[_Blamed]) -> list[_Blamed]:
    """The clauses over one symbol, in the shortest form that we find."""
    variable = _solved(group[0][0])[0]
    everything = domain(variable)
    sets = [_solved(clause)[1] for clause, _ in group]
    so_far = list(accumulate(sets, operator.and_, initial=everything))
    allowed = so_far[-1]
    needed: list[_Blamed] = []
    later = everything
    for at in reversed(range(len(group))):
        if (so_far[at] & later) - allowed:
            needed.insert(0, group[at])
            later &= sets[at]
    form = describe(variable, allowed) if allowed else None
    if form is None or (sum(map(len, form)) > 1 and length(form) > length(clause for clause, _ in needed)):
        return needed
    blamed = []
    for clause in form:
        others = reduce(operator.and_, (_solved(other)[1] for other in form if other is not clause), everything)
        at = bisect_left(so_far, True, lo=1, key=lambda values: not (values & others) - allowed)
        blamed.append((clause, group[at - 1][1]))
    return blamed


def _reworded(clause: Clause) -> Clause:
    """Shortens the relations over one symbol inside a clause over several, such as the guard of a branch."""
    groups: dict[frozenset[str], Clause] = {}
    clause = tuple(map(_without_extreme, clause))
    for relation in clause:
        names = names_in((relation,))
        groups[names] = (*groups.get(names, ()), relation)
    changed = False
    for names, group in groups.items():
        if len(group) == 1 and isinstance(atom_of(group[0].left), Symbol) and isinstance(group[0].right, int):
            continue  # as short as can be
        solved = solve(group)
        form = describe(*solved) if solved and solved[1] else None
        if form and len(form) == 1 and length(form) < length([group]):
            groups[names], changed = form[0], True
    return tuple(relation for group in groups.values() for relation in group) if changed else clause


def _without_extreme(relation: Relation) -> Relation:
    """min(a,b) == b says that b <= a."""
    for side, other in ((relation.left, relation.right), (relation.right, relation.left)):
        atom = atom_of(side)
        if relation.sign == "==" and isinstance(atom, Extreme) and len(atom.operands) == 2 and other in atom.operands:
            (rival,) = (operand for operand in atom.operands if operand != other)
            return le(other, rival) if atom.sign < 0 else le(rival, other)
    return relation


def _independent(clauses: list[_Blamed]) -> list[_Blamed]:
    """Without the clauses that follow from the equalities before them, or from any one other clause."""
    ties = Ties()
    kept: dict[Clause, int] = {}
    for clause, index in clauses:
        rest = open_part(mapped(clause, ties.put))
        if rest is None:
            continue
        kept.setdefault(clause, index)
        if len(rest) == 1 and (found := tie(rest[0])):
            ties.add(found[0].name, found[1])
    names = {clause: names_in(clause) for clause in kept}
    pairs_left = MAX_PAIRS
    places, by_name = {clause: at for at, clause in enumerate(kept)}, defaultdict(list)
    uses = Counter(name for each in names.values() for name in each)
    for clause in kept:  # under its rarest symbol, since one symbol may be in every clause
        by_name[min(sorted(names[clause]), key=uses.__getitem__, default="")].append(clause)
    for clause in reversed(list(kept)):
        near = (other for name in names[clause] for other in by_name[name] if other is not clause and other in kept)
        premises = sorted((other for other in near if names[other] <= names[clause]), key=places.__getitem__)[
            :pairs_left
        ]
        pairs_left -= len(premises)
        if any(implies(premise, clause) for premise in premises):
            del kept[clause]
    return list(kept.items())

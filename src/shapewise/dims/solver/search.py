"""Finding sizes that meet every clause: the nearest to some that do not, or a few small ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, combinations, islice
from math import inf
from typing import NamedTuple, TypeAlias

from shapewise.dims.expr.atoms import Symbol, symbols_in
from shapewise.dims.expr.core import from_atom
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.conditions import Clause, Condition, mapped, names_in, open_part, sides
from shapewise.dims.solver.groups import Group, Groups
from shapewise.dims.solver.periodic import domain
from shapewise.dims.solver.reasoning import Consequences, consequences, in_range
from shapewise.dims.solver.sets import IntegerSet
from shapewise.dims.solver.simplification import first_contradiction, is_met_at_an_everyday_size, simplify

_MAX_STEPS = 1500  # partial assignments tried for one answer, in one group of symbols
MAX_REPAIR_STEPS = 2000  # and for all the repairs of one group of symbols
_MAX_BRANCHES = 480  # values tried for the second last symbol; earlier ones get a tenth of that
_MANY_SYMBOLS = 8  # in one group. A step of the search reads all its clauses, so more get a quicker try first
_MOST_UNEQUAL = 32  # a value may come again after so many symbols, or small sizes would grow with their number
_MAX_SUBSETS = 24  # choices of which symbols to change, for each number of them

_Sizes: TypeAlias = dict[str, int]
_Preference: TypeAlias = Callable[[str, IntegerSet, _Sizes], Iterator[int]]  # the values to try, best first


class _Repair(NamedTuple):
    sizes: _Sizes
    distance: int
    growth: int


def nearest(clauses: Sequence[Clause], sizes: Mapping[str, int], steps: int = MAX_REPAIR_STEPS) -> list[dict[str, int]]:
    """The closest sizes below and above that break no clause, with as few symbols changed as possible.

    Each has all the keys of `sizes`. Empty if `sizes` break no clause, or if a bounded search finds none.
    """
    put = Substitution(sizes)
    if all(Condition(clause).map(put).decide() for clause in clauses):
        return []
    variables = symbols_in(sides(clauses))
    if is_met_at_an_everyday_size([mapped(clause, put) for clause in (*_bounds(variables, sizes), *clauses)]):
        return []  # the symbols that have no size can follow
    # Simplifying holds only within the symbols' ranges, so a size below that (0, mostly) is put in first.
    outside = Substitution({name: n for name, n in sizes.items() if name in variables and n < variables[name].low})
    pinned = [mapped(clause, outside) for clause in clauses]
    if outside.sizes and first_contradiction(pinned) is not None:
        pinned = list(clauses)
    below, above = dict(sizes), dict(sizes)
    places = {name: at for at, name in enumerate(sizes)}
    for names, group in Groups(_essentials(pinned, sizes)).all:
        own = {name: sizes[name] for name in sorted(names & places.keys(), key=places.__getitem__)}
        if _Search(group, variables).complete(own, [], _ascending) is None:
            repairs = _repairs(group, variables, own, steps)
            if not repairs:
                return []
            below.update(repairs[0])
            above.update(repairs[-1])
    return [] if below == sizes else [below] if below == above else [below, above]


def examples(
    clauses: Sequence[Clause], symbols: Sequence[str], count: int, steps: int = _MAX_STEPS
) -> list[dict[str, int]]:
    """Up to `count` small assignments that break no clause: the smallest, then odd and unequal sizes."""
    variables = symbols_in(sides(clauses))
    groups = Groups(_essentials(clauses, symbols))
    to_choose: dict[frozenset[str], tuple[Group, list[str]]] = {}
    for name in symbols:
        group = groups.of(name)
        to_choose.setdefault(group.names, (group, []))[1].append(name)
    to_choose |= {group.names: (group, []) for group in groups.all if group.names not in to_choose}

    def assignment(skip: int) -> _Sizes | None:
        sizes, taken = _Sizes(), list[int]()
        prefer = partial(_varied, skip, taken) if skip else _ascending
        for group, names in to_choose.values():
            search = _Search(group.clauses, variables, steps)
            own = search.greedily(names, prefer) if len(names) > _MANY_SYMBOLS else None
            if own is None and (own := search.complete({}, names, prefer)) is None:
                return None
            sizes.update(own)
            taken += own.values()
        return sizes

    found: list[_Sizes] = []
    failures = 0
    for skip in range(4 * count + 4):
        if len(found) >= count or failures == 3:
            break
        sizes = assignment(skip)
        if sizes is None:
            failures += 1
        elif sizes not in found:
            found.append({name: sizes[name] for name in symbols})
    return found


def _essentials(clauses: Sequence[Clause], names: Iterable[str]) -> list[Clause]:
    """The clauses simplified, and the bounds of the symbols that will be given values."""
    return [condition.relations for condition, _ in simplify(clauses)] + _bounds(symbols_in(sides(clauses)), names)


def _bounds(variables: Mapping[str, Symbol], names: Iterable[str]) -> list[Clause]:
    chosen = [variables[name] for name in names if name in variables]
    return [clause for variable in chosen for clause in in_range(variable, from_atom(variable))]


def _repairs(clauses: list[Clause], variables: Mapping[str, Symbol], sizes: _Sizes, budget: int) -> list[_Sizes]:
    """The closest repair that lowers the sizes, then the closest that raises them; either may be missing."""
    for count in range(1, len(sizes) + 1):
        repairs: list[_Repair] = []
        for changed in islice(combinations(sizes, count), _MAX_SUBSETS):
            fixed = {name: size for name, size in sizes.items() if name not in changed}
            for downward in (True, False):
                # Each choice of symbols gets a part of the budget, so that a hopeless one cannot use it all.
                search = _Search(clauses, variables, share := budget // 3)
                found = search.complete(fixed, changed, partial(_near, sizes, downward)) if share else None
                budget -= share - search.steps_left
                if found is not None:
                    moves = [found[name] - sizes[name] for name in changed]
                    repairs.append(_Repair(found, sum(map(abs, moves)), sum(moves)))
        if repairs:
            # A repair that raises one size and lowers another is a last resort.
            plain = [repair for repair in repairs if repair.distance == abs(repair.growth)] or repairs
            ways = ([repair for repair in plain if (repair.growth > 0) == up] for up in (False, True))
            return [min(way, key=lambda repair: repair.distance).sizes for way in ways if way]
    return []


def _ascending(name: str, allowed: IntegerSet, chosen: _Sizes) -> Iterator[int]:
    return allowed.upward()


def _near(sizes: _Sizes, downward: bool, name: str, allowed: IntegerSet, chosen: _Sizes) -> Iterator[int]:
    size = sizes[name]
    if downward:
        return chain(allowed.downward(size), allowed.upward(size + 1))
    return chain(allowed.upward(size), allowed.downward(size - 1))


def _varied(skip: int, taken: list[int], name: str, allowed: IntegerSet, chosen: _Sizes) -> Iterator[int]:
    """Prefers values after the first `skip` that no other symbol has, and odd ones where `skip` is odd.

    `taken` are the values of the symbols in other groups.
    """
    latest = list(islice(chain(reversed(chosen.values()), reversed(taken)), _MOST_UNEQUAL))
    values, used = allowed.upward(), set(latest)
    skipped, others = list(islice(values, skip)), []
    for value in islice(values, 2 * len(latest) + 2):
        if value not in used and skip % 2 <= value % 2:
            yield value
        else:
            others.append(value)
    yield from sorted([*others, *skipped[::-1]], key=lambda n: (n in used, n in skipped, skip % 2 > n % 2))
    yield from values


class _Search:
    """Gives one symbol a value at a time, and backtracks when the rest provably cannot follow."""

    def __init__(self, clauses: Sequence[Clause], variables: Mapping[str, Symbol], steps: int = _MAX_STEPS) -> None:
        self.clauses, self.variables = clauses, variables
        self.steps_left = steps

    def greedily(self, names: Sequence[str], prefer: _Preference) -> _Sizes | None:
        """Each symbol takes its best value, going by its own clauses alone. Only the result is held against all."""
        own: dict[str, list[Clause]] = {name: [] for name in names}
        for clause in self.clauses:
            for name in own.keys() & names_in(clause):
                own[name].append(clause)
        chosen = _Sizes()
        for name in names:
            put, known = Substitution(chosen), Consequences()
            for clause in own[name]:
                if rest := open_part(mapped(clause, put)):
                    known.restrict(rest)
            if not all(known.allowed.values()):
                return None
            chosen[name] = next(prefer(name, self._allowed(name, known), chosen))
        return self.complete(chosen, [], prefer)

    def _allowed(self, name: str, known: Consequences) -> IntegerSet:
        whole = domain(self.variables[name]) if name in self.variables else IntegerSet.between(1, inf)
        return known.allowed.get(name, whole)

    def complete(self, chosen: _Sizes, names: Sequence[str], prefer: _Preference) -> _Sizes | None:
        self.steps_left -= 1
        put = Substitution(chosen)
        known = consequences(mapped(clause, put) for clause in self.clauses)
        if known is None or not names:
            return None if known is None else chosen
        name = min(names, key=known.tied.__contains__)  # a tied symbol follows from the others, so it goes last
        rest = [other for other in names if other != name]
        allowed = self._allowed(name, known)
        values = prefer(name, allowed, chosen)
        if rest:  # beyond the first few, values far apart stand a better chance than their neighbours
            branches = _MAX_BRANCHES if len(rest) == 1 else _MAX_BRANCHES // 10
            leaps = (value for bits in range(6, 32) for value in islice(allowed.upward(1 << bits), 1))
            values = chain(islice(values, branches), leaps, islice(allowed.upward(), 1))
        for value in values:
            if self.steps_left <= 0:
                break
            found = self.complete({**chosen, name: value}, rest, prefer)
            if found is not None:
                return found
        return None

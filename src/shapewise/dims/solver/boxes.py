"""Boxes: a range of sizes for each of some symbols. What a formula can be in one, and where a clause fails there."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import product as combinations
from math import prod
from typing import NamedTuple, TypeAlias

from shapewise.dims.expr.atoms import Extreme, Symbol
from shapewise.dims.expr.core import Atom, Dim, Size, all_atoms, bounds, symbol, terms_of, total
from shapewise.dims.expr.extremes import maximum, minimum
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.solver.conditions import Clause, Condition, names_in
from shapewise.dims.solver.regions import contains, is_empty, negated
from shapewise.dims.solver.relations import Relation, ge, le
from shapewise.errors import UndecidedError

Box: TypeAlias = Mapping[str, range]  # each range rises, and is not empty
Point: TypeAlias = dict[str, int]

_MOST_STEPS = 5000


def length_of(sizes: range) -> int:
    """As `len`, which fails from 2**63."""
    return (sizes[-1] - sizes[0]) // sizes.step + 1


def count_of(box: Box) -> int:
    return prod(map(length_of, box.values()))


def bottom_of(box: Box) -> Point:
    return {name: sizes[0] for name, sizes in box.items()}


def top_of(box: Box) -> Point:
    return {name: sizes[-1] for name, sizes in box.items()}


def points_in(box: Box) -> Iterator[Point]:
    return (dict(zip(box, sizes)) for sizes in combinations(*box.values()))


def corners_of(box: Box) -> Iterator[Point]:
    return (dict(zip(box, sizes)) for sizes in combinations(*(sorted({x[0], x[-1]}) for x in box.values())))


def cut(box: Box, name: str, count: int) -> tuple[Box, Box]:
    """The box with the first `count` sizes of a symbol, and that with the rest."""
    return {**box, name: box[name][:count]}, {**box, name: box[name][count:]}


def halves(box: Box, names: Collection[str]) -> tuple[Box, Box]:
    """Along the longest range of these symbols."""
    name = max((each for each in box if each in names), key=lambda each: length_of(box[each]))
    return cut(box, name, length_of(box[name]) // 2)


def as_symbols(box: Box) -> Substitution:
    """Puts in symbols that take just the box's sizes, so that what is then proved holds throughout it."""

    def bounded(name: str, sizes: range) -> Size:
        if sizes[0] == sizes[-1]:
            return sizes[0]
        if sizes.step == 1:
            return symbol(name, sizes[0], sizes[-1])
        return sizes[0] + sizes.step * symbol(name, 0, length_of(sizes) - 1)

    return Substitution({name: bounded(name, sizes) for name, sizes in box.items()})


class Interval(NamedTuple):
    """Its ends are formulas in the symbols that have no range."""

    low: Size
    high: Size


def interval(size: Size, box: Box, loose: Collection[str] = ()) -> Interval:
    """Holds all that a size is in the box. The `loose` symbols may be anything between their own bounds.

    Each term is bounded apart, so terms that cancel make it too wide, but by less as the box shrinks.
    """
    known: dict[Atom, Interval] = {}

    def of_sum(each: Size) -> Interval:
        terms = []
        for monomial, count in terms_of(each).items():
            term = Interval(count, count)
            for atom in monomial:
                term = _times(term, known[atom])
            terms.append(term)
        return Interval(total(term.low for term in terms), total(term.high for term in terms))

    def of_symbol(atom: Symbol) -> Interval:
        if atom.name in box:
            return Interval(box[atom.name][0], box[atom.name][-1])
        ceiling = None if atom.ceiling is None else of_sum(atom.ceiling).high
        if atom.name in loose and ceiling is not None:
            return Interval(atom.low, ceiling)
        return Interval(free := symbol(atom.name, atom.low, ceiling), free)

    for atom in all_atoms(size):  # innermost first
        if isinstance(atom, Symbol):
            known[atom] = of_symbol(atom)
        elif isinstance(atom, Extreme):
            pick, operands = maximum if atom.sign > 0 else minimum, list(map(of_sum, atom.operands))
            known[atom] = Interval(pick(*(x.low for x in operands)), pick(*(x.high for x in operands)))
        else:
            known[atom] = _divided(*map(of_sum, atom.operands))
    return of_sum(size)


def _times(first: Interval, second: Interval) -> Interval:
    if _is_never_negative(second.low):
        if _is_never_negative(first.low):
            return Interval(first.low * second.low, first.high * second.high)
        if _is_never_negative(-first.high):
            return Interval(first.low * second.high, first.high * second.low)
    return _spanning([a * b for a in first for b in second])


def _divided(numerator: Interval, denominator: Interval) -> Interval:
    if _is_never_negative(denominator.low):  # nothing is divided by 0 in a model that runs
        least, most = (maximum(each, 1) for each in denominator)
        if _is_never_negative(numerator.low):
            return Interval(numerator.low // most, numerator.high // least)
        return _spanning([a // b for a in numerator for b in (least, most)])
    return _spanning([*numerator, -numerator.low, -numerator.high])


def _spanning(sizes: list[Size]) -> Interval:
    return Interval(minimum(*sizes), maximum(*sizes))


def _is_never_negative(size: Size) -> bool:
    return bounds(size)[0] >= 0


def holds_throughout(clause: Clause, box: Box) -> bool:
    """True only on proof."""
    if any(_holds_on_interval(relation, box) for relation in clause):
        return True
    return Condition(clause).map(as_symbols(box)).decide() is True


def _holds_on_interval(relation: Relation, box: Box) -> bool:
    low, high = interval(relation.gap, box)
    if isinstance(low, Dim) or isinstance(high, Dim):
        return False
    return {"<=": low >= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[relation.sign]


def counterexample(clause: Clause, box: Box, *, from_top: bool = False) -> Point | None:
    """The first point at which a clause on the box's symbols is false. Raises UndecidedError if the search gives up."""
    end_of, names = top_of if from_top else bottom_of, names_in(clause)
    pending: list[Box] = [{name: sizes for name, sizes in box.items() if name in names}]
    for step in range(_MOST_STEPS):
        if not pending:
            return None
        part = pending.pop()
        if not contains([clause], end_of(part)):
            return end_of(box) | end_of(part)
        if count_of(part) > 1 and not holds_throughout(clause, part):
            if step == 0 and _is_implied(clause, part):
                return None
            lower, upper = halves(part, names)
            pending += (lower, upper) if from_top else (upper, lower)
    raise UndecidedError(f"cannot tell whether {Condition(clause)} throughout the range")


def _is_implied(clause: Clause, box: Box) -> bool:
    """The solver also proves a clause whose alternatives take turns, as those on a remainder do."""
    ends = [(ge(symbol(name, 0), sizes[0]), le(symbol(name, 0), sizes[-1])) for name, sizes in box.items()]
    general = Condition(clause).map(Substitution({name: symbol(name, 0) for name in box})).relations
    return is_empty([*((end,) for pair in ends for end in pair), *negated(general)])

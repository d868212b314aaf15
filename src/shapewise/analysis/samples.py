"""Sizes for a model that has not been given any: typical ones to rank formulas by, and small ones to run it at."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property

from shapewise.analysis.followers import batch_symbols, followers
from shapewise.analysis.model import SizedModel
from shapewise.analysis.records import Unknown
from shapewise.analysis.requirements import clause_at
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution, examples, nearest, symbols_of
from shapewise.errors import ShapeError, UsageError
from shapewise.opkit.trace import Clause, binding

TRIAL_SIZE = 256
_SIZES_NAMED = 8


class TrialSizes:
    """A batch of 1 and TRIAL_SIZE for the rest, or the nearest sizes to those at which the model runs."""

    def __init__(self, model: SizedModel, given: Mapping[str, int] | None = None) -> None:
        """The others are chosen to suit `given`."""
        self._model, self._given, self.symbols = model, given or {}, model.symbols

    @cached_property
    def sizes(self) -> dict[str, int]:
        """One for each free symbol and unknown."""
        model, given = self._model, self._given
        of_inputs = {name: size for name, size in given.items() if name in model.symbols}
        chosen = _typical(model.at(of_inputs) if of_inputs else model) | dict(given)
        sizes = {name: chosen[name] for name in model.symbols} | dict(given)
        return sizes | _typical_unknowns(model, sizes)

    @cached_property
    def _put(self) -> Substitution:
        return Substitution(self.sizes)

    def __call__(self, figure: Size) -> int:
        """What the figure is at least, at these sizes. Where they give no number it is 0, and so ranks last."""
        return figure if isinstance(figure, int) else _evaluated(known_part(figure), self._put) or 0

    def scaled(self, names: Container[str], factor: int) -> Callable[[Size], int]:
        """As a call, with some of the sizes so many times as large."""
        put = Substitution({name: size * factor if name in names else size for name, size in self.sizes.items()})
        return lambda figure: _evaluated(known_part(figure), put) or 0

    def made_up(self, figures: Iterable[Size]) -> list[str]:
        """The unknowns on which some figure rests: over their range, they move it by more than a hundredth."""
        known = {known_part(figure) for figure in figures}
        used = frozenset[str]().union(*map(symbols_of, known))

        def matters(unknown: Unknown) -> bool:
            bound = None if unknown.bound is None else _evaluated(unknown.bound, self._put)
            ends = 0, 2 * self.sizes[unknown.name] if bound is None else bound
            low, high = (Substitution({**self.sizes, unknown.name: size}) for size in ends)
            return any(100 * abs((_evaluated(x, high) or 0) - (_evaluated(x, low) or 0)) > self(x) for x in known)

        return [x.name for x in self._model.unknowns if x.name in used and x.about is None and matters(x)]

    def remark(self, figures: Iterable[Size]) -> str:
        """Says which sizes these figures are counted at, if any. Unknowns that hardly matter are left out."""
        figures = set(figures)
        used = frozenset[str]().union(*(symbols_of(known_part(figure)) for figure in figures))
        names = [*(name for name in self._model.symbols if name in used), *self.made_up(figures)] if used else []
        named = [f"{name}={self.sizes[name]}" for name in names or sorted(used & self.sizes.keys() if used else ())]
        more = f" and {len(named) - _SIZES_NAMED} more" if named[_SIZES_NAMED:] else ""
        return f"at trial sizes {', '.join(named[:_SIZES_NAMED])}{more}" if named else ""


def small_sizes(model: SizedModel, count: int) -> list[dict[str, int]]:
    """A few assignments of the free symbols that meet the requirements: every branch's too, where they can."""
    constraints = model.trace.findings.constraints
    branches = list(dict.fromkeys(constraint.branch for constraint in constraints))
    choices: list[list[str | None]] = [branches, *([None, branch] for branch in branches), [None]]
    for honoured in choices:
        clauses = [clause_at(each.clause, model.pending) for each in constraints if each.branch in honoured]
        if found := small_sizes_where(model, clauses, count):
            return found
    raise UsageError("found no sizes that meet the requirements: give some with --at")


def small_sizes_where(model: SizedModel, clauses: Sequence[Clause], count: int) -> list[dict[str, int]]:
    """Those at which the model runs, of a few that meet these clauses."""

    def runs(sizes: dict[str, int]) -> bool:
        try:
            model.at(sizes)
        except ShapeError:
            return False
        return True

    return list(filter(runs, examples(clauses, model.symbols, count)))


def _nearest(clauses: Sequence[Clause], wished: dict[str, int]) -> dict[str, int]:
    return next(iter(nearest(clauses, wished)), wished) if wished and clauses else wished


def _typical(model: SizedModel) -> dict[str, int]:
    batches = batch_symbols(model)
    wished = {name: 1 if name in batches else TRIAL_SIZE for name in model.symbols}
    put = Substitution(wished)
    wished |= {name: size for name, each in followers(model).items() if (size := _evaluated(each, put) or 0) > 0}
    return _nearest(model.clauses, wished)


def _typical_unknowns(model: SizedModel, sizes: Mapping[str, int]) -> dict[str, int]:
    """TRIAL_SIZE, or the bound where that is less. A bound may name an earlier unknown."""
    wished: dict[str, int] = {}
    for unknown in (each for each in model.unknowns if each.name not in sizes):
        bound = None if unknown.bound is None else _evaluated(unknown.bound, Substitution({**sizes, **wished}))
        wished[unknown.name] = TRIAL_SIZE if bound is None else min(max(bound, 0), TRIAL_SIZE)
        if unknown.about is not None and bound is not None:
            wished[unknown.name] = bound - 1
    put, constraints = Substitution(sizes), binding(model.narrowing.constraints) if wished else []
    return _nearest([clause_at(clause_at(each.clause, model.pending), put) for each in constraints], wished)


def _evaluated(size: Size, sizes: Substitution) -> int | None:
    try:
        value = sizes(size)
    except ZeroDivisionError:
        return 0
    return value if isinstance(value, int) else None

"""Sizes for a model that has not been given any: typical ones to rank formulas by, and small ones to run it at."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import permutations

from shapewise.analysis.model import SizedModel
from shapewise.analysis.requirements import clause_at
from shapewise.cost.placeholders import known_part
from shapewise.dims import Dim, Size, Substitution, eq, examples, nearest, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError, UsageError
from shapewise.memory.caches import cache_pairs
from shapewise.opkit.trace import Clause, binding

TRIAL_SIZE = 256
_SIZES_NAMED = 6


class TrialSizes:
    """A batch of 1 and TRIAL_SIZE for the rest, or the nearest sizes to those at which the model runs."""

    def __init__(self, model: SizedModel, given: Mapping[str, int] | None = None) -> None:
        """The others are chosen to suit `given`."""
        self._model, self._given = model, given or {}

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

    def remark(self, figures: Iterable[Size]) -> str:
        """Says which sizes ranking these figures takes, if any."""
        used = frozenset[str]().union(*(symbols_of(known_part(figure)) for figure in set(figures)))
        named = [f"{name}={size}" for name, size in self.sizes.items() if name in used] if used else []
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
    shapes = [model.shape(name) or () for name in model.inputs]
    leading = {str(shape[0]) for shape in shapes if len(shape) > 1}
    batches = {name for name in model.symbols if name in leading or "batch" in name.lower()}
    in_any_branch = {clause_at(constraint.clause, model.pending) for constraint in model.trace.findings.constraints}
    batches |= _broadcast_with(batches, in_any_branch, model.free)
    wished = {name: 1 if name in batches else TRIAL_SIZE for name in model.symbols}
    for name, length in _totals(model).items():
        wished[name] = _evaluated(length, Substitution(wished)) or wished[name]
    return _nearest(model.clauses, wished)


def _totals(model: SizedModel) -> dict[str, Size]:
    """In a decoder, the length of a mask that no other input has is that of the past and the new tokens together."""
    general = model.narrowing.general
    facts, pairs = general.trace.facts, cache_pairs(general.trace, general.inputs) if model.symbols else {}
    pasts = [old for pair in pairs.items() for old, new in zip(*(facts[x].dims or () for x in pair)) if old != new]
    rows = {name: dims[1] for name in general.inputs if len(dims := facts[name].dims or ()) == 2}
    news = [size for name, size in rows.items() if "mask" not in name]
    owns = [str(size) for name, size in rows.items() if "mask" in name and size not in (*news, *pasts)]
    return {
        name: Substitution(model.sizes)(pasts[0] + news[0])
        for name in owns[:1]
        if pasts and news and name in model.symbols
    }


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


def _broadcast_with(batches: set[str], clauses: Iterable[Clause], free: Mapping[str, Dim]) -> set[str]:
    """The symbols that must equal a batch unless one of the two is 1, as the batch axis of a recurrent state must."""
    found: set[str] = set()
    for clause in clauses:
        names = sorted(names_in(clause).intersection(free))
        is_choice = len(clause) > 1 and len(names) == 2 and not batches.isdisjoint(names)
        if is_choice and any(eq(free[a], free[b]) in clause for a, b in permutations(names)):
            found.update(names)
    return found


def _evaluated(size: Size, sizes: Substitution) -> int | None:
    try:
        value = sizes(size)
    except ZeroDivisionError:
        return 0
    return value if isinstance(value, int) else None

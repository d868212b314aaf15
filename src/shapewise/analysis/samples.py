"""Sample sizes for a model that has been given none: typical ones to rank formulas by, and small ones to run it at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product

from shapewise.analysis.followers import followers
from shapewise.analysis.model import SizedModel
from shapewise.analysis.named_sizes import named_bounds
from shapewise.analysis.records import Unknown
from shapewise.analysis.requirements import clause_at
from shapewise.analysis.roles.record import BATCH
from shapewise.cost.placeholders import known_part
from shapewise.dims import Condition, Size, Substitution, examples, nearest, symbols_of
from shapewise.dims.expr.core import from_terms, terms_of
from shapewise.dims.solver.conditions import names_in
from shapewise.dims.solver.search import MAX_REPAIR_STEPS
from shapewise.errors import ShapeError, UsageError
from shapewise.opkit.trace import Clause, binding

SAMPLE_SIZE = 256
_OTHER_SIZES = 224, 128, 384, 512, 64, 32, 16, 8
_CHECKPOINT_SIZES = {"samples": 16000}  # a second of speech
_SIZES_NAMED = 8
_BRIEF_SEARCH = 100  # steps, which are tried from every start before a long search from any
_MOST_WEIGHED = 64  # unknowns that `made_up` tests one by one: each takes two passes over the figures


class SampleSizes:
    """A batch of 1 and SAMPLE_SIZE for the rest, or the nearest sizes to those at which the model runs."""

    def __init__(self, model: SizedModel, given: Mapping[str, int] | None = None) -> None:
        """The other sizes are chosen to suit those in `given`."""
        self._model, self._given, self.symbols = model, given or {}, model.symbols

    @cached_property
    def sizes(self) -> dict[str, int]:
        """One for each free symbol and unknown."""
        known, key = self._model.sample_sizes, tuple(self._given.items())
        if key not in known:
            known[key] = self._chosen()
        return dict(known[key])

    def _chosen(self) -> dict[str, int]:
        model, given = self._model, self._given
        of_inputs = {name: size for name, size in given.items() if name in model.symbols}
        chosen = _typical(model.within(of_inputs) if of_inputs else model) | dict(given)
        sizes = {name: chosen[name] for name in model.symbols} | dict(given)
        return sizes | _typical_unknowns(model, sizes)

    @cached_property
    def _put(self) -> Substitution:
        return Substitution(self.sizes)

    def __call__(self, figure: Size) -> int:
        """What the figure is at least, at these sizes. Where they give no number it is 0, and so ranks last."""
        return figure if isinstance(figure, int) else _evaluated(known_part(figure), self._put) or 0

    def scaled(self, names: Container[str], factor: int, less: int = 0) -> Callable[[Size], int]:
        """A function that evaluates a figure with these sizes times `factor`, less `less`. None falls below 1."""
        grown = {x: max(max(size, 1) * factor - less, 1) for x, size in self.sizes.items() if x in names}
        put = Substitution(self.sizes | grown)
        return lambda figure: _evaluated(known_part(figure), put) or 0

    def made_up(self, figures: Iterable[Size]) -> list[str]:
        """The unknowns that matter: over its range, each moves some figure by more than 1%.

        Where they are very many, all count: together they may move it far, though none does alone.
        """
        known = {known_part(figure) for figure in figures}
        used = frozenset[str]().union(*map(symbols_of, known))

        unknowns = [x for x in self._model.unknowns if x.name in used and x.about is None]
        are_many = len(unknowns) > _MOST_WEIGHED
        return [x.name for x in unknowns if are_many or any(self._moves(x, figure) for figure in known)]

    def _moves(self, unknown: Unknown, figure: Size) -> bool:
        if unknown.name not in symbols_of(figure):
            return False
        # The other terms are the same at both ends.
        own = from_terms({m: n for m, n in terms_of(figure).items() if any(unknown.name in atom.names for atom in m)})
        bound = None if unknown.bound is None else _evaluated(unknown.bound, self._put)
        ends = 0, 2 * self.sizes[unknown.name] if bound is None else bound
        low, high = (_evaluated(own, Substitution({**self.sizes, unknown.name: size})) or 0 for size in ends)
        return 100 * abs(high - low) > self(figure)

    def remark(self, figures: Iterable[Size]) -> str:
        """Says which sizes these figures are counted at, if any. Unknowns that hardly matter are left out."""
        figures = set(figures)
        used = frozenset[str]().union(*(symbols_of(known_part(figure)) for figure in figures))
        names = [*(name for name in self._model.symbols if name in used), *self.made_up(figures)] if used else []
        named = [f"{name}={self.sizes[name]}" for name in names or sorted(used & self.sizes.keys() if used else ())]
        more = f" and {len(named) - _SIZES_NAMED} more" if named[_SIZES_NAMED:] else ""
        return f"at sample sizes {', '.join(named[:_SIZES_NAMED])}{more}" if named else ""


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
    """Up to `count` small sizes that meet these clauses and at which the model runs."""

    def runs(sizes: dict[str, int]) -> bool:
        try:
            model.at(sizes)
        except ShapeError:
            return False
        return True

    return list(filter(runs, examples(clauses, model.symbols, count)))


def _nearest(clauses: Sequence[Clause], preferred: dict[str, int], steps: int = MAX_REPAIR_STEPS) -> dict[str, int]:
    return dict(_searched(tuple(clauses), tuple(preferred.items()), steps)) if preferred and clauses else preferred


@lru_cache(8)  # the models of one screen often have the same requirements, and a search that fails is long
def _searched(clauses: tuple[Clause, ...], preferred: tuple[tuple[str, int], ...], steps: int) -> dict[str, int]:
    return next(iter(nearest(clauses, dict(preferred), steps)), dict(preferred))


def _batches(model: SizedModel) -> set[str]:
    """The symbols to sample as a batch. One that only may be a batch, and cannot be 1, is a length."""
    clauses_on = defaultdict(list)
    for clause in model.clauses:
        for name in names_in(clause):
            clauses_on[name].append(clause)
    known = model.roles.symbols_for(BATCH)
    return {x for x in model.possible_batches if x in known or not _broken(clauses_on[x], {x: 1})}


def _typical(model: SizedModel) -> dict[str, int]:
    """Typical sizes that suit every branch where they can, since a total counts the costlier branch."""
    if not model.symbols:
        return {}
    batches, following = _batches(model), followers(model)

    def with_followers(sizes: dict[str, int]) -> dict[str, int]:
        put = Substitution(sizes)
        return sizes | {name: size for name, each in following.items() if (size := _evaluated(each, put) or 0) > 0}

    usual = _CHECKPOINT_SIZES if model.source.checkpoint else {}
    preferred = with_followers({name: 1 if name in batches else usual.get(name, SAMPLE_SIZE) for name in model.symbols})
    others, constraints = preferred.keys() - batches, model.trace.findings.constraints
    in_branches = dict.fromkeys(clause_at(each.clause, model.pending) for each in constraints if each.branch)
    for clauses in dict.fromkeys([(*model.clauses, *in_branches), model.clauses]):
        # `nearest` moves one symbol alone, which would make an image of 135 by 15. So try equal sizes first.
        joint = [each for each in _broken(clauses, preferred) if len(names_in(each) & others) > 1]
        names = frozenset[str]().union(*map(names_in, joint)) & others
        alike = (with_followers(preferred | dict.fromkeys(names, size)) for size in _OTHER_SIZES if joint)
        sizes = _nearest(clauses, next((each for each in alike if not _broken(joint, each)), preferred))
        if not _broken(clauses, sizes):
            break
    return sizes


def _broken(clauses: Iterable[Clause], sizes: Mapping[str, int]) -> list[Clause]:
    put = Substitution(sizes)
    return [each for each in clauses if Condition(each).map(put).decide() is False]


def _typical_unknowns(model: SizedModel, sizes: Mapping[str, int]) -> dict[str, int]:
    """Near SAMPLE_SIZE. Where that leads to none that run, as for the factors of one input size, they start smaller."""
    if all(each.name in sizes for each in model.unknowns):
        return {}
    put, constraints = Substitution(sizes), binding(model.narrowing.constraints)
    clauses = [clause_at(clause_at(each.clause, model.pending), put) for each in constraints]
    for steps, most in product((_BRIEF_SEARCH, MAX_REPAIR_STEPS), (SAMPLE_SIZE, 16, 2)):
        if not _broken(clauses, chosen := _nearest(clauses, _unknowns_up_to(most, model, sizes), steps)):
            return chosen
    return _unknowns_up_to(SAMPLE_SIZE, model, sizes)


def _unknowns_up_to(most: int, model: SizedModel, sizes: Mapping[str, int]) -> dict[str, int]:
    """`most`, or the bound where that is less, or where it counts real tokens. A bound may name an earlier unknown."""
    preferred, named = dict[str, int](), named_bounds(model)
    so_far = dict(sizes)
    put = Substitution(so_far)  # it remembers no size too early, since a bound names only earlier unknowns
    for unknown in (each for each in model.unknowns if each.name not in sizes):
        bound = None if unknown.bound is None else _evaluated(unknown.bound, put)
        preferred[unknown.name] = most if bound is None else min(max(bound, 0), most)
        if unknown.name in named and bound is not None:
            preferred[unknown.name] = bound
        if unknown.about is not None and bound is not None:
            preferred[unknown.name] = bound - 1
        so_far[unknown.name] = preferred[unknown.name]
    return preferred


def _evaluated(size: Size, sizes: Substitution) -> int | None:
    try:
        value = sizes(size)
    except ZeroDivisionError:
        return 0
    return value if isinstance(value, int) else None

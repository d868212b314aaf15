"""The inputs on which to compare a model with its rewritten form: ordinary ones, and edge cases."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.requirements import clause_at
from shapewise.analysis.roles.record import PAST
from shapewise.analysis.samples import small_sizes, small_sizes_where
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution, at_least, examples, ge, ne
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError, UsageError
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause

_SAMPLES = 3
_MOST_OF_A_KIND = 4
_AFFORDABLE_FLOPS, _AFFORDABLE_BYTES = 10**11, 2**31


class Expectation(Enum):
    RUNS = "the comparison is incomplete if the original refuses it"
    MAY_RUN = "it goes against an assumption"
    FAILS = "it breaks a requirement, so where the original refuses it, the result must too"


class Trial(NamedTuple):
    sizes: Mapping[str, Size]
    inputs: Mapping[str, Fact]
    expectation: Expectation = Expectation.RUNS


def trials_for(
    general: SizedModel,
    analysis: SizedModel,
    at: Mapping[str, Size],
    limits: list[str],
    excused: Set[str],
    long: Set[str],
) -> list[Trial]:
    """`analysis` is `general` with the inputs that the user gave. What cannot be tried is added to `limits`.

    A requirement on a symbol in `excused` need not be enforced any more. Each symbol in `long` gets a large size too.
    """
    ordinary = list(map(_trial, _ordinary(general, analysis, at, limits)))
    doubting = analysis.without_formula_names() if analysis.program.name_assumptions else analysis
    others = [
        *(_trial(sized) for name in sorted(long) for sized in _long_along(analysis, name, at.get(name))),
        *_where(doubting, _names_contradicted(analysis, doubting), Expectation.MAY_RUN),
        *_where(doubting, _broadcasts(doubting), Expectation.MAY_RUN),
        *_breaking_requirements(doubting, excused),
    ]
    found: dict[object, Trial] = {}
    for trial in (*ordinary, *others):
        found.setdefault(repr(trial.inputs), trial)
    return [*found.values(), *_with_defaults_replaced(analysis, ordinary[-1])]


def _trial(sized: SizedModel, expectation: Expectation = Expectation.RUNS) -> Trial:
    return Trial(sized.sizes, {name: sized.fact(name) for name in sized.inputs}, expectation)


def _ordinary(
    general: SizedModel, analysis: SizedModel, at: Mapping[str, Size], limits: list[str]
) -> Iterator[SizedModel]:
    """A few small sizes, an empty KV cache, and the sizes of `at`."""
    yield from map(analysis.at, small_sizes(analysis, _SAMPLES))
    for wanted in (dict.fromkeys(general.roles.symbols_for(PAST), 0), at):
        if sizes := {name: size for name, size in wanted.items() if name in analysis.symbols}:
            with suppress(ShapeError, UsageError):  # the model does not run there, or not with the given inputs
                partly = analysis.at(sizes)
                sized = partly.at(small_sizes(partly, 2)[-1])
                if wanted is at and not is_affordable(sized):
                    limits.append(f"{spelt(sizes)} is too large to run")
                else:
                    yield sized


def _long_along(analysis: SizedModel, name: str, size: Size | None) -> Iterator[SizedModel]:
    """One symbol at this size, or as near as is affordable, and the others small."""
    while isinstance(size, int) and size > 1:
        with suppress(ShapeError, UsageError):
            partly = analysis.at({name: size})
            if is_affordable(sized := partly.at(small_sizes(partly, 2)[-1])):
                yield sized
                return
        size //= 2


def is_affordable(sized: SizedModel) -> bool:
    figures = ((sized.flops, _AFFORDABLE_FLOPS), (sized.peak_memory, _AFFORDABLE_BYTES))
    return not any(at_least(known_part(figure), limit) for figure, limit in figures)


def _where(analysis: SizedModel, goals: Iterable[Sequence[Clause]], expectation: Expectation) -> Iterator[Trial]:
    """For each goal, sizes that meet it and the requirements."""
    for goal in islice(goals, _MOST_OF_A_KIND):
        for sizes in small_sizes_where(analysis, [*analysis.clauses, *goal], 2)[-1:]:
            if is_affordable(sized := analysis.at(sizes)):
                yield _trial(sized, expectation)


def _names_contradicted(trusting: SizedModel, doubting: SizedModel) -> Iterator[list[Clause]]:
    """An axis that is longer than its name says, and one that is shorter."""
    shapes = ((trusting.shape(name) or (), doubting.shape(name) or ()) for name in trusting.inputs)
    for named, own in dict.fromkeys(pair for both in shapes for pair in zip(*both) if pair[0] != pair[1]):
        yield [(ge(own, named + 2),)]
        yield [(ge(named, own + 1),)]


def _broadcasts(analysis: SizedModel) -> Iterator[list[Clause]]:
    """For a requirement with alternatives, as broadcasting has, a goal that meets each alternative alone."""
    for clause in analysis.clauses:
        if len(clause) > 1 and names_in(clause) <= analysis.symbols.members:
            for relation in clause:
                yield [(relation,), *((other.negated(),) for other in clause if other != relation)]


def _breaking_requirements(analysis: SizedModel, excused: Set[str]) -> Iterator[Trial]:
    """Small sizes that break one requirement each. A rewrite that lost it could mix elements up instead of failing."""
    clauses, symbols, live = analysis.clauses, analysis.symbols, _live_requirements(analysis)
    binding = set(symbols) - excused
    candidates = (at for at, clause in enumerate(clauses) if clause in live and names_in(clause) <= binding)
    for at in islice(candidates, _MOST_OF_A_KIND):
        broken = [(relation.negated(),) for relation in clauses[at]]
        not_one = [(ne(analysis.free[name], 1),) for name in symbols]
        found = examples([*clauses[:at], *broken, *not_one], symbols, 2) or examples(
            [*clauses[:at], *broken], symbols, 1
        )
        for sizes in found:
            inputs = {name: analysis.fact(name).map(Substitution(sizes)) for name in analysis.inputs}
            if all(isinstance(size := fact.nbytes, int) and 0 < size < 2**24 for fact in inputs.values()):
                yield Trial({**analysis.sizes, **sizes}, inputs, Expectation.FAILS)


def _live_requirements(analysis: SizedModel) -> set[Clause]:
    """The requirements of nodes that an output needs. Those of dead nodes are removed with them."""
    graph = analysis.trace.graph
    live = set(graph.live_nodes())
    return {
        clause_at(constraint.clause, analysis.pending)
        for constraint in analysis.trace.findings.constraints
        if constraint.node in live
    }


def _with_defaults_replaced(analysis: SizedModel, ordinary: Trial) -> Iterator[Trial]:
    """Other values for the inputs that have a stored default."""
    graph, can_be_fed = analysis.program.graph, analysis.source.proto.ir_version > 3
    defaults = {name: analysis.fact(name) for name in graph.inputs if name not in analysis.inputs and can_be_fed}
    if others := {name: fact.blank() for name, fact in defaults.items() if isinstance(fact, Tensor)}:
        yield Trial(ordinary.sizes, {**ordinary.inputs, **others}, Expectation.MAY_RUN)

"""The sizes at which an export is held against torch, and torch's outputs there.

A trace follows one side of each test of a size, and ONNX keeps no record of that. So each test is also run on its
other side, where torch must either fail or agree. That side is traced too, for the tests that only it reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from onnx import helper

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import small_sizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Substitution, at_least
from shapewise.dims.solver.conditions import Condition, names_in
from shapewise.dims.solver.regions import contains, negated, points_near
from shapewise.errors import ModelError, VerificationError
from shapewise.exporting.conversion import Converted, tests_at
from shapewise.exporting.exportable import Case, Exportable, Point
from shapewise.opkit.trace import Clause
from shapewise.progress import working_on
from shapewise.runtime.comparison import compare
from shapewise.runtime.session import RunRefused
from shapewise.runtime.varied import Arrays, InputMaker
from shapewise.torch.dry_runs import dry_run
from shapewise.torch.exporting import ModuleError, blaming_its_line
from shapewise.torch.patches.internals import needs_data
from shapewise.torch.recording import SizeTest

_MOST_GUARDS = 4  # of the export's requirements, and of torch's guards, which are mostly about layout
_FEW_PATHS, _COMBINED_PATHS, _MOST_PATHS = 2, 8, 24
_MOST_FLOPS, _MOST_TRAFFIC = 10**12, 5 * 10**10  # of one run


class BranchError(VerificationError):
    """The export may differ on the other side of a test of sizes. `other_side` has sizes to trace that side at."""

    def __init__(self, problem: str, test: SizeTest, other_side: Point | None = None) -> None:
        super().__init__(f"{problem}. Change that code, or fix {' and '.join(sorted(test.symbols))} with --fix")
        self.symbols, self.line, self.other_side = test.symbols, test.line, other_side

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return VerificationError, self.args


@dataclass
class Cases:
    found: list[Case] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)  # what they do not show
    unchecked: list[str] = field(
        default_factory=list
    )  # warnings, as of the module's own checks that the export has lost
    tests: list[SizeTest] = field(default_factory=list)  # of the export's own trace


@working_on("Running torch")
def cases_for(
    exportable: Exportable, converted: Converted, model: SizedModel, given: Arrays, judge: Callable[[Cases], object]
) -> Cases:
    """`given` has the user's inputs. `judge` raises if the export fails the cases so far, to spare a long search."""
    runs = _Runs(exportable, model)
    for feeds in (*exportable.given, _as_feeds(given, model)):
        with suppress(RunRefused):
            if (sizes := exportable.sizes_of(feeds)) is not None:
                runs.cases.found.append(Case(sizes, feeds, exportable.run(feeds)))
    for point in exportable.points() or _around(exportable.example, model):
        runs.add(point)
    small = runs.smallest()
    runs.cases.tests = converted.tests
    for test in (each for each in converted.tests if not each.is_branch):
        for point in _points_in(negated(_formula_of(test)), test.symbols, model, small):
            runs.add_beyond(point, test)
    paths = _Paths(runs, model, small)
    paths.branch_off([], converted.tests)
    if len(paths.others) > _FEW_PATHS:  # not always, since torch's weights are still in memory
        judge(runs.cases)
    for region, point in paths.others:
        paths.branch_off(region, tests_at(exportable, point))
    for assumed in (model.clauses, converted.guards):
        own = (each for each in assumed if names_in(each) <= small.keys())
        for clause in islice(own, _MOST_GUARDS):
            for point in points_near(negated(clause), small)[:1]:
                runs.add(point)
    runs.require_repeatable()
    for name in exportable.example:
        if len({exportable.example[name], *(each.sizes[name] for each in runs.cases.found)}) == 1:
            runs.cases.limits.append(f"no run had another {name} than the trace")
    return runs.cases


def _as_feeds(given: Arrays, model: SizedModel) -> Arrays:
    if given:
        model.with_inputs(given)  # it refuses those that do not fit
    return {name: x.astype(helper.tensor_dtype_to_np_dtype(model.fact(name).dtype)) for name, x in given.items()}


def _around(example: Point, model: SizedModel) -> Iterator[Point]:
    """The least sizes, then some below the example's and some above, which differ from each other."""
    if not example:
        yield {}
    for sizes in small_sizes(model, 2):
        yield {**example, **{name: size for name, size in sizes.items() if name in example}}
    for share, step in ((0.3, 1), (0.55, 3), (1, 5)):
        wanted = {name: int(size * share) + step + 2 * at for at, (name, size) in enumerate(example.items())}
        wanted |= {name: 1 if share == 1 else step + 1 for name in model.possible_batches if example.get(name, 9) < 4}
        yield from points_near(model.clauses, wanted)[:1]


class _Paths:
    """`others` grows with each path that is found: the conditions that lead to it, and sizes at which it ran."""

    def __init__(self, runs: _Runs, model: SizedModel, near: Point) -> None:
        self._runs, self._model, self._near = runs, model, near
        self._seen: set[Clause] = set()
        self.others: list[tuple[list[Clause], Point]] = []

    def branch_off(self, region: list[Clause], tests: list[SizeTest]) -> None:
        """Runs the other side of each test on one path. Once the paths are many, only a new test adds one."""
        for test in (each for each in tests if each.is_branch):
            clause = _formula_of(test)
            if clause not in region and (len(self.others) < _COMBINED_PATHS or clause not in self._seen):
                self._seen.update([clause, *negated(clause)])
                beyond = [*region, *negated(clause)]
                points = _points_in(beyond, test.symbols, self._model, self._near)
                if ran := [point for point in points if self._runs.add_beyond(point, test)]:
                    self.others.append((beyond, ran[-1]))
                if len(self.others) > _MOST_PATHS:
                    raise BranchError(f"the module has too many paths to verify, such as that at {test.line}", test)
            region = [*region, clause]


def _formula_of(test: SizeTest) -> Clause:
    if test.clause is None:
        raise BranchError(f"the export bakes in a size at {test.line}, in a way that has no formula", test)
    return test.clause


def _points_in(region: list[Clause], symbols: Set[str], model: SizedModel, near: Point) -> list[Point]:
    """The nearest sizes, and some that are larger in these symbols. They meet the requirements where they can."""
    required = [each for each in model.clauses if len(each) == 1]  # alternatives make a search long
    for clauses in ([*region, *required], region):
        if close := points_near(clauses, near):
            far = {name: 2 * size + 3 if name in symbols else size for name, size in close[-1].items()}
            return [*close, *(points_near(clauses, far)[-1:])]
    return []


class _Runs:
    def __init__(self, exportable: Exportable, model: SizedModel) -> None:
        self._exportable, self._model, self._maker = exportable, model, InputMaker(model)
        self._refusals: dict[tuple[tuple[str, int], ...], str | None] = {}
        self.cases = Cases()

    def add(self, point: Point) -> None:
        if self._is_affordable(point):
            self._refusal_at(point)

    def add_beyond(self, point: Point, test: SizeTest) -> bool:
        """Whether torch ran at these sizes, which are on the other side of the test."""
        clause = _formula_of(test)
        if self._is_affordable(point):
            if self._refusal_at(point) is None:
                return True
        elif not self._has_run_beyond(clause) and not self._fails_without_data(point):
            raise BranchError(
                f"the export bakes in a size at {test.line}, and is known to hold only where {Condition(clause)}."
                f" The other side starts at {spelt(point)}, which is too large to run",
                test,
            )
        lost = f"torch needs {Condition(clause)}, at {test.line}, which the export does not check"
        if contains(self._model.clauses, point) and not self._has_run_beyond(clause):
            self.cases.unchecked += [] if lost in self.cases.unchecked else [lost]
        return False

    def smallest(self) -> Point:
        """Of the sizes that ran, avoiding a size of 1. Where none did, the example's are the last hope."""
        if not self.cases.found and (refusal := self._refusal_at(self._exportable.example)):
            raise ModelError(f"cannot verify {self._exportable.name} on made-up inputs: {refusal}. Give examples")
        points = [each.sizes for each in self.cases.found]
        return min(points, key=lambda point: (min(point.values(), default=2) < 2, sum(point.values())))

    def require_repeatable(self) -> None:
        case = self.cases.found[0]
        with suppress(RunRefused):
            again = self._exportable.run_twice(case.feeds)
            for name in (name for name in case.expected if compare(case.expected[name], again[name], 1e-3).difference):
                raise VerificationError(
                    f"{self._exportable.name} gives another {name!r} when it is called again, so no export can equal"
                    " it: pass its state, or its random numbers, as inputs"
                )

    def _has_run_beyond(self, clause: Clause) -> bool:
        return any(not contains([clause], each.sizes) for each in self.cases.found)

    def _refusal_at(self, point: Point) -> str | None:
        if (key := tuple(sorted(point.items()))) not in self._refusals:
            self._refusals[key] = None
            try:
                self.cases.found.append(self._exportable.case(point, self._maker, len(self._refusals)))
            except RunRefused as refusal:
                self._refusals[key] = str(refusal)
        return self._refusals[key]

    def _is_affordable(self, point: Point) -> bool:
        put, figures = Substitution(point), ((self._model.flops, _MOST_FLOPS), (self._model.traffic, _MOST_TRAFFIC))
        with suppress(ZeroDivisionError):
            return not any(at_least(put(known_part(figure)), limit) for figure, limit in figures)
        return True

    def _fails_without_data(self, point: Point) -> bool:
        try:
            with self._exportable.untouched(), blaming_its_line("torch fails"), dry_run():
                self._exportable.call_eagerly(self._exportable.zeros_at(point))
        except ModuleError as error:
            return not needs_data(error.__cause__)
        return False

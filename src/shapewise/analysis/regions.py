"""A module's traces. Each holds in a region of sizes, outside which the module takes another path, or raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from shapewise.analysis.derivation import Derivation, WhatIf
from shapewise.analysis.narrowing import Narrowing
from shapewise.analysis.requirements import merged, with_advice
from shapewise.dims import Condition, Size, Substitution, eq, symbol, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.dims.solver.regions import contains, is_empty, is_pinning, negated, outside, points_near
from shapewise.errors import ShapeError, UsageError
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.io.traced import TESTS_NODE, Traced
from shapewise.opkit.trace import Clause, Constraint, binding

_MOST_FAILURES = 4  # paths to an error that are followed to show that a test is a requirement


class Limits(NamedTuple):
    """A trace's constraints, grouped by what happens outside them."""

    region: list[Constraint]  # the module may run outside these, on another path
    required: list[Constraint]  # within the region, it raises outside these


class Region:
    """One trace, walked with every symbol free but those that it has at 0."""

    def __init__(self, derivation: Derivation, traced: Traced, others: dict[Traced, Region] | None = None) -> None:
        self.derivation, self.traced = derivation, traced
        self._all = {} if others is None else others  # shared by all the regions of one analysis
        self._all[traced] = self
        self._supposed: list[Derivation] = [derivation]

    @property
    def first(self) -> Region:
        return next(iter(self._all.values()))

    def narrowing(self, given: Given, what_if: WhatIf) -> Narrowing:
        """This trace at the given sizes. Raises ShapeError outside the region."""
        program, zeros = self.derivation.program, _zeros(self.traced)
        if strangers := {*what_if.shared.values()}.difference(program.graph.outputs):
            raise UsageError(f"at these sizes the module has no output {min(strangers)!r}: share the cache after `at`")
        derivation = next((each for each in self._supposed if each.what_if == what_if), None)
        if derivation is None:
            self._supposed.append(derivation := Derivation(program, zeros, what_if, self.derivation.trace))
        known = {*program.symbols, *(str(each.symbol) for each in derivation.trace.findings.unknowns)}
        # A size given as a formula stays, although it is 0 in this region.
        sizes = {name: size for name, size in given.sizes.items() if name in known and size != zeros.sizes.get(name)}
        return Narrowing.of(derivation)._replace(given=zeros).further(sizes, given.inputs, given.symbols)

    def at(self, given: Given, what_if: WhatIf) -> tuple[Narrowing, Region]:
        """The trace that holds at the given sizes, which may be this one."""
        symbols = self.traced.example.keys()
        sizes = {name: size for name, size in given.sizes.items() if name in symbols and symbols_of(size) <= symbols}
        region = self._holding(sizes)
        try:
            return region.narrowing(given, what_if), region
        except ShapeError:  # the module runs, so our rule for a symbol is stricter than torch is
            if len(sizes) < len(given.sizes) or given.inputs:
                raise
        region = self._holding(sizes, as_numbers=True)
        return region.narrowing(given, what_if), region

    def _holding(self, sizes: Mapping[str, Size], *, as_numbers: bool = False) -> Region:
        first = self.first.derivation.program
        try:
            source = self.traced.tracer.trace(sizes, self.traced.example, first.graph.outputs, as_numbers=as_numbers)
        except ShapeError as error:
            raise self._explained(error, sizes) from error.__cause__
        assert source.traced is not None
        if source.traced not in self._all:
            return _region_of(first.source.with_trace(source), self._all)
        return self._all[source.traced]

    def _explained(self, error: ShapeError, sizes: Mapping[str, Size]) -> ShapeError:
        """The error, with the requirement that the sizes break, if they are in this region."""
        put, message = Substitution(sizes), str(error)

        def broken(constraints: Sequence[Constraint]) -> list[Constraint]:
            return [each for each in constraints if Condition(each.clause).map(put).decide() is False]

        if not broken(self.derivation.trace.findings.constraints) or broken(self.limits.region):
            return ShapeError(message)
        for clause, node, *_ in broken(self.limits.required):
            refusal = ShapeError(message, node=node.name, condition=str(Condition(clause)))
            return with_advice(refusal, self.derivation.trace.findings.clauses, sizes)
        return ShapeError(message)

    @cached_property
    def limits(self) -> Limits:
        """Sort the guards into requirements and region borders, by running the module just outside each."""
        constraints, symbols = self.derivation.trace.findings.constraints, self.traced.example.keys()
        of_sizes = [each for each in binding(constraints) if names_in(each.clause) <= symbols]
        limits = Limits(self._at_zero(), [each for each in constraints if each not in of_sizes])
        tests: list[Clause] = []
        for test in _merged([each for each in of_sizes if each.node.name == TESTS_NODE]):
            is_required = self._always_raises([*tests, *negated(test.clause)])
            (limits.required if is_required else limits.region).append(test)
            tests.append(test.clause)
        needs = _merged(of_sizes)
        for need in needs:
            beyond = [*tests, *negated(need.clause)]
            if not is_empty(beyond):
                others = [each.clause for each in needs if each is not need]
                (limits.required if self._raises_nearby(beyond, others) else limits.region).append(need)
        # `n == 64` may be all that runs in this region, but says nothing of the next.
        bounded = {name for each in limits.region for name in names_in(each.clause)}
        for need in [each for each in limits.required if each.branch is None and names_in(each.clause) & bounded]:
            if names_in(need.clause) & self.traced.numbers or is_pinning(need.clause):
                limits.required.remove(need)
                limits.region.append(need)
        return limits

    def _at_zero(self) -> list[Constraint]:
        """`n == 0` for each size that was traced at 0. The walk has put those in, but a user may give a formula."""
        nodes = [node for node in self.derivation.program.graph.nodes if node.name == TESTS_NODE]
        return [Constraint((eq(symbol(name, 0), 0),), nodes[0], []) for name in _zeros(self.traced).sizes]

    def _always_raises(self, region: list[Clause]) -> bool:
        """Python code may do anything at any size, so each path through the region must be seen to raise."""
        tracer = self.traced.tracer
        for _ in range(_MOST_FAILURES):
            points = points_near(region, self.traced.example)
            if not points or any(map(tracer.runs, points)):
                break
            region = [*region, outside(tracer.failing_region(points[-1]), points[-1])]
        return is_empty(region)

    def _raises_nearby(self, region: list[Clause], others: list[Clause]) -> bool:
        """Whether the module raises just outside an operator's guard. If not, it only takes another path there."""
        example = self.traced.example
        points = points_near([*region, *others], example) or points_near(region, example)
        doubled = ({**example, name: 2 * size} for name, size in example.items())
        points += [each for each in doubled if contains(region, each)]
        return bool(points) and not any(map(self.traced.tracer.runs, points))


def _merged(constraints: Sequence[Constraint]) -> list[Constraint]:
    """Simplified, in the order in which the code meets them."""
    found = sorted(merged(constraints, Substitution({})), key=lambda pair: constraints.index(pair[1]))
    return [constraint._replace(clause=condition.relations) for condition, constraint in found]


def _zeros(traced: Traced) -> Given:
    return Given({name: 0 for name, size in traced.example.items() if not size})


def _region_of(source: Source, others: dict[Traced, Region]) -> Region:
    assert source.traced is not None
    return Region(Derivation(Program(source), _zeros(source.traced)), source.traced, others)

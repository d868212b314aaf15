"""One shape-inference walk and its figures, shared by all analyses that only substitute sizes into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING

from shapewise.analysis.roles.inference import infer_roles
from shapewise.analysis.roles.record import Roles
from shapewise.cost.partitions import Partition, partitions_in, with_sums
from shapewise.cost.weights import WeightSheet
from shapewise.cost.widths import Widths
from shapewise.cost.work import StepWorkSheet, WorkSheet
from shapewise.dims import Size, symbol
from shapewise.dims.expr.atoms import has_extremes
from shapewise.dims.expr.core import bounds
from shapewise.dims.expr.ranges import on_multiples, within
from shapewise.dims.solver.reasoning import consequences
from shapewise.dims.solver.sets import IntegerSet
from shapewise.errors import ShapeError
from shapewise.graph.build import build_function
from shapewise.graph.name_list import NameList
from shapewise.infer.derive import Given, derive
from shapewise.infer.program import Program
from shapewise.memory.lifetimes import Lifetimes
from shapewise.memory.onnxruntime.shapes import Names, planned_shapes
from shapewise.memory.peak import Profile, StepProfile
from shapewise.memory.training import lifetimes_in_step
from shapewise.opkit.trace import Trace

if TYPE_CHECKING:  # most commands model no runtime
    from shapewise.memory.eager import EagerRun
    from shapewise.memory.margins import CpuMargin
    from shapewise.memory.onnxruntime.process import Process


@dataclass(frozen=True)
class WhatIf:
    """Ways of running the model that change its bytes, but not its shapes."""

    float_type: int | None = None
    shared: Mapping[str, str] = field(default_factory=dict)  # an input, and the output that lives in its buffer
    overwrites: bool = True


class Derivation:
    def __init__(
        self, program: Program, given: Given, what_if: WhatIf | None = None, trace: Trace | None = None
    ) -> None:
        self.program, self.what_if = program, what_if or WhatIf()
        self.widths = Widths(self.what_if.float_type, program.source)
        self.inputs = NameList(name for name in program.graph.inputs if name in program.inputs or name in given.inputs)
        self.trace = trace or derive(program, given)
        self._tidied: dict[Size, Size] = {}
        self._process: Process | None = None

    def tidied(self, figure: Size) -> Size:
        """A figure simplified by the requirements: min(512,seq) becomes seq where the model needs seq <= 512."""
        if figure not in self._tidied:
            summed = self.with_known_sums(figure)
            self._tidied[figure] = self._without_extremes(summed) if has_extremes(summed) else summed
        return self._tidied[figure]

    def _without_extremes(self, figure: Size) -> Size:
        figure = within(figure, self._ranges)
        for name, least, step in self._multiples:
            figure = on_multiples(figure, name, least, step)
        return figure

    def with_known_sums(self, figure: Size) -> Size:
        return with_sums(figure, self._partitions)

    @property
    def pinned(self) -> set[str]:
        """The symbols that have only one size at which the model runs."""
        return {name for name, size in self._ranges.items() if len(set(bounds(size))) == 1}

    @cached_property
    def _partitions(self) -> list[Partition]:
        return list(partitions_in(self.trace))

    @cached_property
    def _allowed(self) -> dict[str, IntegerSet]:
        known = consequences(self.trace.findings.clauses)
        return known.allowed if known else {}

    @cached_property
    def _multiples(self) -> list[tuple[str, int, int]]:
        """Each symbol that must be a multiple of some step, with its least size and that step."""
        progressions = ((name, values.span()[0], values.step()) for name, values in self._allowed.items())
        return [(name, least, step) for name, least, step in progressions if step > 1 and least % step == 0]

    @cached_property
    def _ranges(self) -> dict[str, Size]:
        spans = {name: values.span() for name, values in self._allowed.items()}
        return {name: symbol(name, low, None if high == inf else int(high)) for name, (low, high) in spans.items()}

    @cached_property
    def roles(self) -> Roles:
        return infer_roles(self.program, self.trace, self.inputs)

    @cached_property
    def work(self) -> WorkSheet:
        if step := self.program.source.step:
            return StepWorkSheet(self.trace, self.inputs, self.widths, step)
        return WorkSheet(self.trace, self.inputs, self.widths, shared=self.what_if.shared)

    @cached_property
    def weights(self) -> WeightSheet:
        functions = [build_function(function, {}) for function in self.program.functions.values()]
        return WeightSheet(self.trace, self.work.fixed, self.widths, functions)

    @cached_property
    def lifetimes(self) -> Lifetimes:
        if step := self.program.source.step:
            return lifetimes_in_step(self.trace, self.inputs, self.widths, step)
        shared, overwrites = self.what_if.shared, self.what_if.overwrites
        return Lifetimes(self.trace, self.inputs, self.widths, shared=shared, allows=lambda *_: overwrites)

    @cached_property
    def profile(self) -> Profile:
        return (StepProfile if self.program.source.step else Profile)(self.lifetimes)

    @cached_property
    def eager_run(self) -> EagerRun:
        from shapewise.memory.eager import EagerRun

        return EagerRun(self.trace, self.inputs, self.widths, self.what_if.shared)

    @cached_property
    def cpu_margin(self) -> CpuMargin:
        from shapewise.memory.margins import CpuMargin

        assert self.program.source.step is not None
        return CpuMargin(self.lifetimes, self.program.source.step)

    @cached_property
    def planned_shapes(self) -> dict[str, Names]:
        return planned_shapes(self.trace)

    def process(self, general: Derivation) -> Process:
        """onnxruntime's. `general` is the walk with every symbol free, which is all that it knows when it plans."""
        from shapewise.memory.onnxruntime.process import Process

        if self._process is None:
            self._process = Process(self.program.source, self.trace, self.inputs, general.planned_shapes)
        return self._process


def first_derivation(program: Program) -> Derivation:
    """The walk with no size given. Dimension names that are formulas are ignored if they would pin a symbol."""
    if not program.name_assumptions:
        return Derivation(program, Given())
    try:
        trusting = Derivation(program, Given())
    except ShapeError:
        return Derivation(program.without_formula_names(), Given())
    if trusting.pinned and trusting.pinned - (plain := Derivation(program.without_formula_names(), Given())).pinned:
        return plain
    return trusting

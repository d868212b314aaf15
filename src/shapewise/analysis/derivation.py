"""One walk and the figures that follow from it, shared by the analyses that only put sizes into it."""

from __future__ import annotations

from functools import cached_property

from shapewise.cost.weights import WeightSheet
from shapewise.cost.work import WorkSheet
from shapewise.graph.build import build_function
from shapewise.infer.derive import Given, derive
from shapewise.infer.program import Program


class Derivation:
    def __init__(self, program: Program, given: Given) -> None:
        self.program = program
        self.inputs = tuple(name for name in program.graph.inputs if name in program.inputs or name in given.inputs)
        self.trace = derive(program, given)

    @cached_property
    def work(self) -> WorkSheet:
        return WorkSheet(self.trace, self.inputs)

    @cached_property
    def weights(self) -> WeightSheet:
        functions = [build_function(function, {}) for function in self.program.functions.values()]
        return WeightSheet(self.trace, self.work.fixed, functions)

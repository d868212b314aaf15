"""What an export says of itself, before the optimiser's passes do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.results.documents import interface_of
from shapewise.results.pass_report import Report
from shapewise.runtime.verification import Verification


@dataclass(frozen=True)
class ExportReport(Report):
    architecture: str  # the module's class
    part: str | None  # of an encoder-decoder
    example: Mapping[str, int]  # the sizes of the trace
    fixed: Mapping[str, int]  # the symbols that were traced as numbers
    findings: Sequence[str] = ()  # lint's
    warnings: Sequence[str] = ()
    verification: Verification | None = None  # of the export against torch, before it was optimised

    def not_fixed(self, sizes: Mapping[str, object]) -> dict[str, object]:
        return {name: size for name, size in sizes.items() if name not in self.fixed}

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"export": self, **interface_of(after)}

"""Whether the formulas agree with what onnxruntime computes."""

from __future__ import annotations

from typing import Any

from shapewise.analysis import SizedModel
from shapewise.errors import UsageError
from shapewise.results.documents import document
from shapewise.results.footprint import Measured, footprint_of
from shapewise.runtime.check import checked_runs
from shapewise.runtime.measuring import measured
from shapewise.units import counted


class Check:
    """With `memory`, `estimated` and `measured` say what onnxruntime takes. They do not bear on `passed`."""

    def __init__(self, model: SizedModel, runs: int, memory: bool = False) -> None:
        if type(runs) is not int or runs < 1:
            raise UsageError(f"runs must be a whole number of at least 1, not {runs!r}")
        if memory and model.symbols:
            raise UsageError(
                f"measuring memory needs sizes for the symbols that are still free: {', '.join(model.symbols)}"
            )
        self.inner, self.runs = model, checked_runs(model, runs)
        self.passed = all(run.passed for run in self.runs)
        self.estimated = footprint_of(model, "onnxruntime") if memory and self.passed else None
        self.measured = Measured(*measured(model)) if self.estimated else None

    def __repr__(self) -> str:
        outcome = "passed" if self.passed else "failed"
        return f"<Check of {self.inner.source.name!r}: {outcome} in {counted(len(self.runs), 'run')}>"

    def to_dict(self) -> dict[str, Any]:
        model = self.inner
        own = {"model": model.source.name, "passed": self.passed, "runs": self.runs, "gaps": model.gaps}
        memory = (
            {"peak_memory": model.peak_memory, "estimated": self.estimated, "measured": self.measured}
            if self.measured
            else {}
        )
        return document(own | memory)

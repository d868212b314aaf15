"""Whether onnxruntime bears the formulas out."""

from __future__ import annotations

from typing import Any

from shapewise.analysis import SizedModel
from shapewise.errors import UsageError
from shapewise.results.documents import document
from shapewise.runtime.check import checked_runs
from shapewise.units import counted


class Check:
    def __init__(self, model: SizedModel, runs: int) -> None:
        if type(runs) is not int or runs < 1:
            raise UsageError(f"runs must be a whole number of at least 1, not {runs!r}")
        self.inner, self.runs = model, checked_runs(model, runs)
        self.passed = all(run.passed for run in self.runs)

    def __repr__(self) -> str:
        outcome = "passed" if self.passed else "failed"
        return f"<Check of {self.inner.source.name!r}: {outcome} in {counted(len(self.runs), 'run')}>"

    def to_dict(self) -> dict[str, Any]:
        model = self.inner
        return document({"model": model.source.name, "passed": self.passed, "runs": self.runs, "gaps": model.gaps})

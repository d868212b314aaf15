"""Running the rules on a model, as often as it takes to find the rewrite that spoils it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from shapewise.analysis import SizedModel
from shapewise.errors import VerificationError
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.results.optimization import Miss
from shapewise.rewrite.engine.driver import Driver, Rewrite
from shapewise.rewrite.engine.preparation import finished
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import Selection
from shapewise.rewrite.engine.validity import INFERENCE, objections
from shapewise.rewrite.engine.workspace import Workspace
from shapewise.rewrite.passes.declarations import correct_declarations


@dataclass(frozen=True)
class Outcome:
    source: Source
    history: list[Rewrite]
    applied: dict[str, int]
    skipped: dict[str, str]
    corrected: dict[str, str]
    misses: dict[str, list[Miss]]


class Attempts:
    def __init__(self, before: SizedModel, program: Program, selection: Selection, pricing: Pricing) -> None:
        self._before, self._program, self._selection, self._pricing = before, program, selection, pricing

    def _run(self, limit: float = math.inf) -> Outcome:
        workspace = Workspace(self._program)
        corrected = correct_declarations(workspace, {conflict.tensor for conflict in self._before.conflicts})
        driver = Driver(workspace, self._selection, self._pricing, limit)
        driver.run()
        reasons: dict[str, list[str]] = {}
        for name, reason in sorted(driver.refused):
            reasons.setdefault(name, []).append(reason)
        source = replace(self._program.source, proto=finished(workspace, self._before, corrected))
        skipped = {name: "; ".join(each) for name, each in reasons.items()}
        misses = {name: sorted(each, key=lambda miss: -miss.matched) for name, each in driver.misses.items()}
        return Outcome(source, driver.history, dict(driver.applied), skipped, corrected, misses)

    def first_at_fault(self, outcome: Outcome, fails: Callable[[Source], bool]) -> Rewrite | None:
        """By bisection, for an outcome that fails. None where the model fails before any rewrite."""
        count = bisect_left(range(len(outcome.history)), True, key=lambda limit: fails(self._run(limit).source))
        return outcome.history[count - 1] if count else None

    def valid_outcome(self) -> Outcome:
        """Our facts follow the kernels, and ONNX's inference at times does not. A rule that upsets it stays out."""
        left_out: dict[str, str] = {}
        while (fault := self._invalidated(outcome := self._run())) is not None:
            rewrite, judge, complaint = fault
            if not rewrite.rule.default:
                if judge == INFERENCE:
                    raise VerificationError(f"rule {rewrite} is wrong: its result fails {judge}: {complaint}")
                break  # it may use an operator that only the user's runtime knows
            left_out[rewrite.rule.name] = f"its result at {rewrite.place!r} would fail {judge}"
            self._selection = self._selection.without(rewrite.rule)
        return replace(outcome, skipped=outcome.skipped | left_out)

    def _invalidated(self, outcome: Outcome) -> tuple[Rewrite, str, str] | None:
        found = objections(outcome.source.proto) if outcome.history else {}
        if found:  # the model as it was given usually shows that this is nothing new
            given = objections(self._before.source.proto) if not outcome.corrected else {}
            found = {judge: complaint for judge, complaint in found.items() if judge not in given}
        for judge, complaint in sorted(found.items(), key=lambda each: each[0] != INFERENCE):
            if rewrite := self.first_at_fault(outcome, lambda source, judge=judge: judge in objections(source.proto)):  # type: ignore[misc]
                return rewrite, judge, complaint
        return None

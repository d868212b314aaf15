"""Running the rules on a model, again and again if need be, to get a valid result or to find the faulty rewrite."""

from __future__ import annotations

import gc
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.collector import collector_paused
from shapewise.errors import VerificationError
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.results.optimization import RulesReport
from shapewise.results.pass_report import Section
from shapewise.rewrite.engine.declarations import correct_declarations
from shapewise.rewrite.engine.driver import Driver, Faulty, Rewrite
from shapewise.rewrite.engine.hoisting import hoist_constants
from shapewise.rewrite.engine.preparation import finished, prepared
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import Selection, all_rules
from shapewise.rewrite.engine.validity import INFERENCE, objections
from shapewise.rewrite.engine.workspace import Workspace
from shapewise.rewrite.options import Options


class RuleRun(NamedTuple):
    """What one rule did in a run. Its `conclude` hook gets this."""

    workspace: Workspace
    before: SizedModel
    applied: int
    refused: Mapping[ir.Node, str]  # in its last sweep
    nonempty: tuple[str, ...]  # the symbols that the result needs to be at least 1
    all_ones: tuple[str, ...]  # the inputs that it needs to be all ones


class Conclusion(NamedTuple):
    """A rule's own part of the report, in place of a row under "Skipped"."""

    entries: Mapping[str, object]
    sections: Sequence[Section]
    retry_nonempty: frozenset[str]  # it may apply at more places if these symbols are at least 1


class Outcome(NamedTuple):
    source: Source
    history: list[Rewrite]
    report: RulesReport
    conclusions: Mapping[str, Conclusion]  # by rule
    all_ones: tuple[str, ...]
    excused: set[str]  # symbols whose requirements may have been dropped


class Attempts:
    """`model` is rewritten. `before` is an analysis of the same tensors, which saves walking `model` too."""

    def __init__(
        self,
        before: SizedModel,
        model: SizedModel,
        selection: Selection,
        pricing: Pricing,
        options: Options,
        nonempty: frozenset[str] = frozenset(),
    ) -> None:
        source = prepared(model)
        is_bulk = selection.get("Constant") and "Constant" not in selection.explained
        self._hoisted = hoist_constants(source.proto.graph) if is_bulk else 0
        self._before, self._model, self._program = before, model, Program(source)
        self._selection, self._pricing, self._options, self._nonempty = selection, pricing, options, nonempty

    def best_outcome(self) -> Outcome:
        """A rule may ask for a second run with more symbols taken as nonempty. That run wins if it applies more."""
        best = self._valid_outcome()
        for name, conclusion in best.conclusions.items():
            if symbols := conclusion.retry_nonempty.intersection(self._before.symbols):
                first = self._selection, self._nonempty
                self._nonempty |= symbols
                second = self._valid_outcome()
                if second.report.applied.get(name, 0) > best.report.applied.get(name, 0):
                    best = second
                else:
                    self._selection, self._nonempty = first
        return best

    def first_at_fault(self, outcome: Outcome, fails: Callable[[Source], bool]) -> Rewrite | None:
        """The first rewrite after which `fails` holds, by bisection. None where the model fails before any."""

        def fails_after(limit: int) -> bool:
            gc.collect()  # the last run's graph, which may hold weights
            return fails(self._run(limit).source)

        count = bisect_left(range(len(outcome.history)), True, key=fails_after)
        return outcome.history[count - 1] if count else None

    def _valid_outcome(self) -> Outcome:
        """Run again without any rule whose result ONNX's checks reject. They do not always agree with the kernels."""
        while (fault := self._invalidated(outcome := self._settled())) is not None:
            rewrite, judge, complaint = fault
            if not rewrite.rule.is_built_in:
                if judge == INFERENCE:
                    raise VerificationError(f"rule {rewrite} is wrong: its result fails {judge}: {complaint}")
                break  # it may use an operator that only the user's runtime knows
            reason = f"its result at {rewrite.place!r} would fail {judge}"
            self._selection = self._selection.without(rewrite.rule, reason)
        return outcome

    def _settled(self) -> Outcome:
        """Run, and start again without any built-in rule that crashes. Each run rebuilds its graph from the model."""
        while True:
            try:
                return self._run()
            except Faulty as fault:
                if fault.__cause__ and objections(self._before.source.proto):
                    raise  # a malformed node is the likelier cause, and the caller reports that
                self._selection = self._selection.without(fault.rule, str(fault))

    def _invalidated(self, outcome: Outcome) -> tuple[Rewrite, str, str] | None:
        found = objections(outcome.source.proto) if outcome.report.applied else {}
        if found:  # ignore objections that the original model has too
            given = objections(self._before.source.proto) if not outcome.report.corrected else {}
            found = {judge: complaint for judge, complaint in found.items() if judge not in given}
        for judge, complaint in sorted(found.items(), key=lambda each: each[0] != INFERENCE):
            if rewrite := self.first_at_fault(outcome, lambda source, judge=judge: judge in objections(source.proto)):  # type: ignore[misc]
                return rewrite, judge, complaint
        return None

    @collector_paused()
    def _run(self, limit: float = math.inf) -> Outcome:
        workspace = Workspace(self._program, self._options, self._nonempty)
        corrected = correct_declarations(workspace, {conflict.tensor for conflict in self._before.conflicts})
        driver = Driver(workspace, self._selection, self._pricing, limit)
        driver.run()
        all_ones = tuple(sorted(mask.name or "" for mask in workspace.all_ones))
        conclusions = self._conclusions(driver, all_ones)
        reasons: dict[str, list[str]] = {}
        for name, reason in sorted(each for each in driver.refused if each[0] not in conclusions):
            reasons.setdefault(name, []).append(reason)
        report = RulesReport(
            applied=dict(Counter(Constant=self._hoisted) + driver.applied),
            skipped={name: "; ".join(each) for name, each in reasons.items()} | dict(self._selection.left_out),
            corrected=corrected,
            misses={name: sorted(each, key=lambda miss: -miss.matched) for name, each in driver.misses.items()},
            own_entries={key: x for each in conclusions.values() for key, x in each.entries.items()}
            | asdict(self._options),
            own_sections=[section for each in conclusions.values() for section in each.sections],
        )
        source = replace(self._program.source, proto=finished(workspace, self._model, corrected))
        return Outcome(source, driver.history, report, conclusions, all_ones, workspace.symbols_of_unread_masks)

    def _conclusions(self, driver: Driver, all_ones: tuple[str, ...]) -> dict[str, Conclusion]:
        workspace, found = driver.workspace, {}
        taken = self._nonempty.union(*(scope.nonempty.symbols for scope in workspace.scopes.values()))
        nonempty = tuple(name for name in self._before.symbols if name in taken)
        for rule in all_rules():
            if rule.conclude:
                refused = {node: why for node, why in driver.left.get(rule.name, {}).items() if node}
                run = RuleRun(workspace, self._before, driver.applied[rule.name], refused, nonempty, all_ones)
                found[rule.name] = rule.conclude(run)
        return found

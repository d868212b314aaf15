"""Running the rules on a model, as often as it takes to find the rewrite that spoils it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx import helper

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.errors import VerificationError
from shapewise.io.source import Source
from shapewise.results.optimization import AttentionReport, Miss, Unfused
from shapewise.rewrite.engine.driver import Driver, Faulty, Rewrite
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.engine.preparation import finished, prepared
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import RewriteRule, Selection
from shapewise.rewrite.engine.validity import INFERENCE, objections
from shapewise.rewrite.engine.workspace import Workspace
from shapewise.rewrite.options import Options, has_attention_kernel
from shapewise.rewrite.passes.declarations import correct_declarations
from shapewise.rewrite.rules.attention.block import rows_of
from shapewise.rewrite.rules.attention.by_row import drop_query_lengths, with_query_lengths

_ATTENTION = "Attention"  # the rule that has a report of its own
_NO_PADDING = "shapewise.no_padding"


@dataclass(frozen=True)
class Outcome:
    source: Source
    history: list[Rewrite]
    applied: dict[str, int]
    skipped: dict[str, str]
    corrected: dict[str, str]
    misses: dict[str, list[Miss]]
    attention: AttentionReport
    unfused_rows: list[Size]  # the sizes of the scores that were left, other than their keys
    excused: set[str]  # symbols whose requirements may have gone


class Attempts:
    def __init__(
        self,
        before: SizedModel,
        model: SizedModel,
        selection: Selection,
        pricing: Pricing,
        options: Options,
        nonempty: frozenset[str] = frozenset(),
    ) -> None:
        self._before, self._program, self._selection, self._pricing = before, prepared(model), selection, pricing
        self._model, self._options = model, options
        self._nonempty = nonempty
        self._left_out: dict[str, str] = {}  # built-in rules that spoilt a run, each with the reason

    def _run(self, limit: float = math.inf) -> Outcome:
        workspace = Workspace(self._program, self._options, self._nonempty)
        corrected = correct_declarations(workspace, {conflict.tensor for conflict in self._before.conflicts})
        needs_new_release = bool(with_query_lengths(workspace))
        driver = Driver(workspace, self._selection, self._pricing, limit)
        driver.run()
        if not needs_new_release:
            drop_query_lengths(workspace)
        left = driver.left.get(_ATTENTION, {})
        unfused = tuple(Unfused(node.name or node.outputs[0].name or "", why) for node, why in left.items() if node)
        nonempty = self._nonempty.union(*(scope.nonempty.symbols for scope in workspace.scopes.values()))
        all_ones = tuple(sorted(mask.name or "" for mask in workspace.all_ones))
        needed = tuple(name for name in self._before.symbols if name in nonempty)
        attention = AttentionReport(driver.applied[_ATTENTION], unfused, needed, all_ones)
        reasons: dict[str, list[str]] = {}
        for name, reason in sorted(each for each in driver.refused if each[0] != _ATTENTION):
            reasons.setdefault(name, []).append(reason)
        source = replace(self._program.source, proto=finished(workspace, self._model, corrected))
        if all_ones:
            metadata = {entry.key: entry.value for entry in source.proto.metadata_props}
            helper.set_model_props(source.proto, metadata | {_NO_PADDING: ",".join(all_ones)})
        skipped = {name: "; ".join(each) for name, each in reasons.items()}
        misses = {name: sorted(each, key=lambda miss: -miss.matched) for name, each in driver.misses.items()}
        rows = [size for softmax in left if softmax for size in self._rows(softmax)]
        findings = dict(driver.applied), skipped, corrected, misses, attention
        return Outcome(source, driver.history, *findings, rows, workspace.symbols_of_unread_masks)

    def _rows(self, softmax: ir.Node) -> list[Size]:
        fact = self._before.trace.facts.get(softmax.outputs[0].name or "")
        return rows_of(softmax, (fact and fact.dims) or (), self._program.opsets.get("", 1))

    def first_at_fault(self, outcome: Outcome, fails: Callable[[Source], bool]) -> Rewrite | None:
        """By bisection, for an outcome that fails. None where the model fails before any rewrite."""
        count = bisect_left(range(len(outcome.history)), True, key=lambda limit: fails(self._run(limit).source))
        return outcome.history[count - 1] if count else None

    def best_outcome(self) -> Outcome:
        """Sizes that may be 0 make for formulas that can hide a block's form, so one that is left gets a second try."""
        outcome = self._valid_outcome()
        nonempty = frozenset(emptying(outcome.unfused_rows)).intersection(self._before.symbols)
        if not nonempty or not has_attention_kernel(self._options, self._program.opsets.get("", 1)):
            return outcome
        first = self._selection, self._nonempty, self._left_out
        self._nonempty |= nonempty
        if (second := self._valid_outcome()).attention.fused > outcome.attention.fused:
            return second
        self._selection, self._nonempty, self._left_out = first
        return outcome

    def _valid_outcome(self) -> Outcome:
        """Our facts follow the kernels, and ONNX's inference at times does not. A rule that upsets it stays out."""
        while (fault := self._invalidated(outcome := self._settled())) is not None:
            rewrite, judge, complaint = fault
            if not rewrite.rule.is_built_in:
                if judge == INFERENCE:
                    raise VerificationError(f"rule {rewrite} is wrong: its result fails {judge}: {complaint}")
                break  # it may use an operator that only the user's runtime knows
            self._leave_out(rewrite.rule, f"its result at {rewrite.place!r} would fail {judge}")
        return replace(outcome, skipped=outcome.skipped | self._left_out)

    def _leave_out(self, rule: RewriteRule, reason: str) -> None:
        self._selection, self._left_out = self._selection.without(rule), self._left_out | {rule.name: reason}

    def _settled(self) -> Outcome:
        """A run without the built-in rules that spoil it. Each try builds its graph afresh from the model."""
        while True:
            try:
                return self._run()
            except Faulty as fault:
                if fault.__cause__ and objections(self._before.source.proto):
                    raise  # a malformed node is the likelier cause, and the caller reports that
                self._leave_out(fault.rule, str(fault))

    def _invalidated(self, outcome: Outcome) -> tuple[Rewrite, str, str] | None:
        found = objections(outcome.source.proto) if outcome.history else {}
        if found:  # the model as it was given usually shows that this is nothing new
            given = objections(self._before.source.proto) if not outcome.corrected else {}
            found = {judge: complaint for judge, complaint in found.items() if judge not in given}
        for judge, complaint in sorted(found.items(), key=lambda each: each[0] != INFERENCE):
            if rewrite := self.first_at_fault(outcome, lambda source, judge=judge: judge in objections(source.proto)):  # type: ignore[misc]
                return rewrite, judge, complaint
        return None

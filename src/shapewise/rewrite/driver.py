"""Runs rules to a fixed point, and carries out the replacements that they propose."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from shapewise.errors import ShapewiseError, UndecidedError
from shapewise.ops.tensor import Undetermined
from shapewise.rewrite.checks import check
from shapewise.rewrite.edit import Edit, Refusal, title_of
from shapewise.rewrite.pricing import Pricing
from shapewise.rewrite.registry import RewriteRule, Selection, Stage
from shapewise.rewrite.surgery import Replacements, carry_out, discard, dying_with, is_progress
from shapewise.rewrite.workspace import SMALL_BYTES, Scope, Workspace, bodies_of, content_of

_MAX_IDLE_PASSES = 100  # in a row, that leave no fewer nodes than there have been


class Rewrite(NamedTuple):
    rule: RewriteRule
    place: str | None  # the first output of the node that it matched, unless it is a rule for the whole graph

    def __str__(self) -> str:
        return self.rule.name if self.place is None else f"{self.rule.name} at {self.place!r}"


class Driver:
    """The same model and rules give the same rewrites in the same order. `limit` stops after so many."""

    def __init__(self, workspace: Workspace, selection: Selection, pricing: Pricing, limit: float = math.inf) -> None:
        self.workspace, self.selection, self.pricing, self.limit = workspace, selection, pricing, limit
        self.history: list[Rewrite] = []
        self.applied: Counter[str] = Counter()
        self.refused: dict[tuple[str, str], set[str | None]] = {}  # by rule and reason, the places

    def run(self) -> None:
        for scope in self.workspace.scopes.values():
            for value in scope.graph.initializers.values():
                tensor = self.workspace.tensor_of(value)
                if (
                    tensor is not None
                    and tensor.size <= SMALL_BYTES
                    and (array := self.workspace.array_of(value)) is not None
                ):
                    scope.literals.setdefault(content_of(array), value)
        for stage in Stage:
            rules = [rule for rule in self.selection.rules if rule.stage <= stage]
            if any(rule.stage == stage for rule in rules):
                self._to_fixed_point(rules)

    def _to_fixed_point(self, rules: list[RewriteRule]) -> None:
        fewest, idle = math.inf, 0
        while idle < _MAX_IDLE_PASSES:
            before = self.applied.copy()
            self._pass(self.workspace.scopes[self.workspace.model.graph], rules)
            if self.applied == before:
                return
            nodes = sum(map(len, self.workspace.scopes))
            fewest, idle = (nodes, 0) if nodes < fewest else (fewest, idle + 1)
        raise ShapewiseError(f"these rules keep undoing each other's work: {', '.join(self.applied - before)}")

    def _pass(self, scope: Scope, rules: list[RewriteRule]) -> None:
        edit = Edit(self.workspace, scope)
        by_operator: dict[str, list[RewriteRule]] = {}
        for node in list(scope.graph):
            if not edit.is_live(node):
                continue
            title = title_of(node)
            if title not in by_operator:
                by_operator[title] = [r for r in rules if not r.whole_graph and (title in r.op_types or not r.op_types)]
            if not any(self._try(rule, edit, node) for rule in by_operator[title]):
                for _, body in bodies_of(node):
                    if body in self.workspace.scopes:
                        self._pass(self.workspace.scopes[body], rules)
        self.workspace.sweep()
        for rule in rules:
            if rule.whole_graph and self._try(rule, edit, None):
                self.workspace.sweep()

    def _try(self, rule: RewriteRule, edit: Edit, node: ir.Node | None) -> bool:
        if len(self.history) >= self.limit:
            return False
        place = node.outputs[0].name if node is not None and node.outputs else None
        hint = f"{rule.name}Pattern_{place}" if place else rule.name
        edit._begin(hint, keeps_every_bit=rule.name in self.selection.exact)
        try:
            result = rule.function(edit) if node is None else rule.function(edit, node)
            if result is not None and self._accept(rule, edit, node, _as_replacements(rule, node, result)):
                self.history.append(Rewrite(rule, place))
                return True
        except Refusal as refusal:
            self.refused.setdefault((rule.name, str(refusal)), set()).add(place)
        except (Undetermined, UndecidedError):
            pass  # the rule needs a fact that we lack
        if edit._nodes or edit._stored:
            discard(edit)
        return False

    def _accept(self, rule: RewriteRule, edit: Edit, node: ir.Node | None, proposed: Replacements) -> bool:
        replacements = {old: new for old, new in proposed.items() if is_progress(edit, old, new)}
        if not replacements:
            return False
        check(rule.name, edit, replacements)
        for old in replacements if rule.rounds else ():
            if culprit := self.workspace.last_bit.culprit(old) or self.workspace.zero_sign.culprit(old):
                raise Refusal(f"it changes last bits, which a later {culprit} would magnify")
        if rule.trades and rule.name not in self.selection.named:
            self.pricing.judge(edit, dying_with(replacements))
        carry_out(edit, node, replacements)
        self.applied[rule.name] += len(replacements) if node is None else 1
        return True


def _as_replacements(rule: RewriteRule, node: ir.Node | None, result: object) -> Replacements:
    pairs: Iterable[tuple[object, object]]
    if isinstance(result, Mapping):
        pairs = result.items()
    else:
        pairs = zip(node.outputs if node else (), result if isinstance(result, list | tuple) else [result])
    replacements: Replacements = {}
    for old, new in pairs:
        if not isinstance(old, ir.Value) or not isinstance(new, ir.Value | None):
            raise ShapewiseError(f"rule {rule.name} must return values or None, not {result!r:.80}")
        replacements[old] = new
    return replacements

"""Runs rules to a fixed point, and commits the replacements that they propose."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from shapewise.errors import LimitError, ShapewiseError, UndecidedError, VerificationError
from shapewise.opkit.tensor import Undetermined
from shapewise.results.optimization import Miss
from shapewise.rewrite.engine.agenda import Agenda
from shapewise.rewrite.engine.checks import check
from shapewise.rewrite.engine.edit import Mismatch, Proposal, Refusal, Unproved
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.protection import Protection
from shapewise.rewrite.engine.registry import RewriteRule, Selection, all_rules
from shapewise.rewrite.engine.surgery import (
    Replacements,
    commit,
    dead_after,
    discard,
    is_progress,
    put_in_order,
    remove_unread,
)
from shapewise.rewrite.engine.workspace import SMALL_BYTES, Scope, Workspace, bodies_of, content_of
from shapewise.rewrite.order import Stage
from shapewise.rewrite.pattern.matcher import Match, Matcher

_MAX_IDLE_SWEEPS = 100  # sweeps in a row that bring the node count no lower
# A built-in rule that fails is skipped, and the run goes on. The tests switch this off, so that they see the failure.
_FORGIVES_BUILT_IN = True


class Faulty(Exception):
    """A built-in rule may have spoilt the graph, so the run must start again without it."""

    def __init__(self, rule: RewriteRule, reason: str) -> None:
        super().__init__(reason)
        self.rule = rule


def _is_forgiven(rule: RewriteRule) -> bool:
    return rule.is_built_in and _FORGIVES_BUILT_IN


def _as_our_fault(complaint: object) -> str:
    return f"{complaint} (this is a bug in shapewise, and the result does not suffer from it)"


def excuse_for(rule: RewriteRule, error: Exception) -> str | None:
    """What to report of a Python error in a built-in rule. None for an error that must end the run."""
    if not _is_forgiven(rule) or isinstance(error, Faulty | ShapewiseError | MemoryError | OSError):
        return None
    return _as_our_fault(f"it raised {error!r:.200}")


def excuse_for_pass(rule: RewriteRule, error: Exception) -> str | None:
    """As `excuse_for`, for a pass that users choose like a rule. The model has no part in its failed checks."""
    return excuse_for(rule, RuntimeError(str(error)) if isinstance(error, ShapewiseError) else error)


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
        self.refused: set[tuple[str, str]] = set()  # rules, each with a reason
        self.left: dict[str, dict[ir.Node | None, str]] = {}  # by rule, the refusals of its last sweep
        self.misses: dict[str, list[Miss]] = {}
        protected = [rule for rule in all_rules() if rule.protects]
        self._agenda = Agenda(selection.rules, selection.explained, protected)
        self._protection = Protection(protected, self._agenda.may_match)

    def run(self) -> None:
        for scope in self.workspace.scopes.values():
            for value in scope.graph.initializers.values():
                tensor = self.workspace.tensor_of(value)
                is_small = tensor is not None and tensor.size <= SMALL_BYTES
                if is_small and (array := self.workspace.array_of(value)) is not None:
                    scope.literals.setdefault(content_of(array), value)
        for stage in list(Stage)[: Stage.LAST]:
            # Attention does not run again with KERNELS, which may fuse an unfused block's products and hide its reason.
            rules = [
                rule for rule in self.selection.rules if rule.stage == stage or rule.stage < min(stage, Stage.ATTENTION)
            ]
            own = [rule for rule in rules if rule.stage == stage]
            # Most models have nothing for the last stages, and one sweep of their own rules shows that quickly.
            if own and (stage < Stage.ATTENTION or self._changes(own)):
                self._to_fixed_point(rules)

    def _changes(self, rules: list[RewriteRule]) -> bool:
        """Sweep once, and say whether any rule applied. Only the misses of a rule's last sweep are kept."""
        before = len(self.history)
        self.misses |= {rule.name: [] for rule in rules if rule.name in self.selection.explained}
        self.left |= {rule.name: {} for rule in rules}
        self._agenda.choose(rules)
        self._sweep(self.workspace.scopes[self.workspace.model.graph], rules)
        return len(self.history) > before

    def _to_fixed_point(self, rules: list[RewriteRule]) -> None:
        fewest, idle = math.inf, 0
        before = self.applied.copy()
        while idle < _MAX_IDLE_SWEEPS:
            if idle == _MAX_IDLE_SWEEPS // 2:  # by now only the cycle's rules apply, over several sweeps
                before = self.applied.copy()
            if not self._changes(rules):
                return
            nodes = sum(map(len, self.workspace.scopes))
            fewest, idle = (nodes, 0) if nodes < fewest else (fewest, idle + 1)
        culprits = [rule for rule in rules if self.applied[rule.name] > before[rule.name]]
        complaint = f"these rules keep undoing each other's work: {', '.join(rule.name for rule in culprits)}"
        if all(map(_is_forgiven, culprits)):
            raise Faulty(culprits[-1], _as_our_fault(complaint))  # the earlier rules are the more basic
        raise ShapewiseError(complaint)

    def _sweep(self, scope: Scope, rules: list[RewriteRule]) -> None:
        """Try the rules at each node, in running order, and then the rules for the whole graph."""
        proposal = Proposal(self.workspace, scope)
        for node in list(scope.graph):
            if not proposal.edit.is_live(node):
                continue
            for rule in self._agenda.visit(node):
                if self._try(rule, proposal, node):
                    break
            else:
                for _, body in bodies_of(node):
                    if body in self.workspace.scopes:
                        self._sweep(self.workspace.scopes[body], rules)
                proposal.passed.add(node)
        self.workspace.sweep()
        for rule in rules:
            if rule.whole_graph and self._agenda.is_due(rule, scope.graph) and self._try(rule, proposal, None):
                self.workspace.sweep()

    def _try(self, rule: RewriteRule, proposal: Proposal, node: ir.Node | None) -> bool:
        if len(self.history) >= self.limit:
            return False
        place = node.outputs[0].name if node is not None and node.outputs else None
        try:
            if rule.roots and node is not None:
                matched, reason = self._try_matches(rule, proposal, node, place)
            else:
                matched, reason = int(node is not None), self._propose(rule, proposal, node, place, None)
        except Refusal as refusal:
            self.refused.add((rule.name, str(refusal)))
            self.left[rule.name][node] = str(refusal)
            self._agenda.try_again(rule, node)
            matched, reason = proposal.matched, str(refusal)
        except Exception as error:
            if excuse := excuse_for(rule, error):  # it may have come halfway through a change to the graph
                raise Faulty(rule, excuse) from error
            raise
        if reason is not None and rule.name in self.misses:
            self.misses[rule.name].append(Miss(place or proposal.scope.graph.name or "", matched, reason))
        return reason is None

    def _try_matches(
        self, rule: RewriteRule, proposal: Proposal, node: ir.Node, place: str | None
    ) -> tuple[int, str | None]:
        """Apply the first accepted match. Returns the number of nodes matched, and why none applied, if so."""
        matcher = Matcher(proposal.edit) if rule.name in self.misses else Matcher(proposal.edit, self._agenda.may_match)
        declined = None
        for match in matcher.matches(rule.roots, node):
            if (reason := self._propose(rule, proposal, node, place, match)) is None:
                return len(match.nodes), None
            declined = declined or (len(match.nodes), reason)
        return declined or (matcher.nearest[0], matcher.reason if rule.name in self.misses else "")

    def _propose(
        self, rule: RewriteRule, proposal: Proposal, node: ir.Node | None, place: str | None, match: Match | None
    ) -> str | None:
        """Call the rule's function, and commit what it returns. Gives the reason if nothing came of it."""
        hint = f"{rule.name}Pattern_{place}" if place else rule.name
        is_exact, is_named = rule.name in self.selection.exact, rule.name in self.selection.named
        proposal.begin(hint, len(match.nodes) if match else 1, is_exact, is_named)
        try:
            if match is not None:
                self._protection.guard_match(rule, proposal, match)
                result = rule.function(proposal.edit, **match.arguments(rule.parameters, node))
            else:
                result = rule.function(proposal.edit) if node is None else rule.function(proposal.edit, node)
            if result is None:
                return "its own conditions do not hold"
            self._agenda.try_again(rule, node)
            self._accept_some(rule, proposal, node, _as_replacements(rule, node, match, result))
        except (Mismatch, Undetermined, UndecidedError) as reason:
            return str(reason)
        except LimitError:
            raise Unproved("its result is right, since a formula is too long") from None
        finally:
            if proposal.is_provisional:
                self._agenda.try_again(rule, node)
            discard(proposal)
        self.history.append(Rewrite(rule, place))
        return None

    def _accept_some(self, rule: RewriteRule, proposal: Proposal, node: ir.Node | None, proposed: Replacements) -> None:
        """All or nothing, except for dead code: one node that must stay to enforce a requirement keeps no others."""
        try:
            self._accept(rule, proposal, node, proposed)
        except Refusal:
            applied = self.applied[rule.name]
            for old in proposed if node is None and rule.is_built_in and not any(proposed.values()) else ():
                with suppress(Refusal):
                    self._accept(rule, proposal, None, {old: None})
            if self.applied[rule.name] == applied:
                raise

    def _accept(self, rule: RewriteRule, proposal: Proposal, node: ir.Node | None, proposed: Replacements) -> None:
        replacements = {old: new for old, new in proposed.items() if is_progress(proposal, old, new)}
        if not replacements:
            raise Mismatch("it would change nothing")
        dead = dead_after(replacements)
        self._protection.guard(rule, proposal, node, dead)
        try:
            check(rule.name, proposal, replacements, dead)
        except VerificationError as error:
            if _is_forgiven(rule):
                raise Refusal(_as_our_fault(error)) from None
            raise
        for old in replacements if rule.rounds else ():
            if culprit := self.workspace.last_bit.culprit(old) or self.workspace.zero_sign.culprit(old):
                raise Refusal(f"it changes last bits, which a later {culprit} may magnify")
        if rule.trades and rule.name not in self.selection.named:
            self.pricing.judge(proposal, dead)
        # New nodes go before the current node. That keeps the graph sorted only if they replace that node.
        may_be_out_of_order = bool(proposal.nodes) and (len(rule.roots) > 1 or (node is None and not rule.is_built_in))
        may_be_out_of_order |= not rule.is_built_in and _reads_other_values(proposal, replacements, dead)
        self._commit(proposal, node, replacements)
        if may_be_out_of_order and not put_in_order(proposal):
            complaint = f"rule {rule.name} is wrong: its result has a cycle"
            raise Faulty(rule, _as_our_fault(complaint)) if _is_forgiven(rule) else VerificationError(complaint)
        self.applied[rule.name] += len(replacements) if node is None else 1

    def _commit(self, proposal: Proposal, node: ir.Node | None, replacements: Replacements) -> None:
        is_nonempty_new = proposal.scope.nonempty is not proposal.nonempty_before
        if proposal.inlined is not None or is_nonempty_new or self.workspace.all_ones != proposal.all_ones_before:
            self._agenda.forget_misses()
        changed = [*proposal.nodes, *proposal.rewired, *(use.node for old in replacements for use in old.uses())]
        released = remove_unread(proposal, commit(proposal, node, replacements))
        self._agenda.record_change(changed, [*replacements.values(), *released])


def _reads_other_values(proposal: Proposal, replacements: Replacements, dead: Iterable[ir.Node]) -> bool:
    """Whether it uses a computed value that the old nodes did not read, and which may therefore come after them."""
    reads = {*replacements.values(), *(value for node in proposal.nodes for value in node.inputs)}
    reads -= {value for node in dead for value in node.inputs}
    return any(node and node not in proposal.nodes for node in (value.producer() for value in reads if value))


def _as_replacements(rule: RewriteRule, node: ir.Node | None, match: Match | None, result: object) -> Replacements:
    pairs: Iterable[tuple[object, object]]
    if isinstance(result, Mapping):
        pairs = result.items()
    else:
        values = result if isinstance(result, list | tuple) else [result]
        is_for_roots = match is not None and len(values) == len(match.roots)
        pairs = zip(match.roots if match and is_for_roots else node.outputs if node else (), values)
    replacements: Replacements = {}
    for old, new in pairs:
        if not isinstance(old, ir.Value) or not isinstance(new, ir.Value | None):
            raise ShapewiseError(f"rule {rule.name} must return values or None, not {result!r:.80}")
        replacements[old] = new
    return replacements

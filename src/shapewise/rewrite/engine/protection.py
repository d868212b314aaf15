"""Regions that a fusion or the runtime will want whole, such as the nodes of a Gelu in an opset that lacks it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Mismatch, Proposal, qualified_name
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.rewrite.order import Stage
from shapewise.rewrite.pattern.matcher import Filter, Match, Matcher

_LONGEST_TAIL = 2  # optional nodes at the end of a pattern, such as a norm's scale and bias


class Protection:
    def __init__(self, rules: Sequence[RewriteRule], may_match: Filter) -> None:
        self._rules, self._may_match = rules, may_match

    def guard_match(self, rule: RewriteRule, proposal: Proposal, match: Match) -> None:
        """Raises Mismatch, before any weight is read, where a match holds a region's last node and nodes after it."""
        for last in match.nodes[1:] if rule.stage != Stage.CLEAN and not rule.stage.fuses else ():
            for owner, _ in self._regions(proposal, last) if last not in match.shared else ():
                raise _broken_up(owner, last)

    def guard(self, rule: RewriteRule, proposal: Proposal, anchor: ir.Node | None, dead: Sequence[ir.Node]) -> None:
        """Raises Mismatch where a rewrite would spoil a region. The clean-up never does.

        The last node of a region may go where a new node ends the same pattern, or where a fusion takes the whole.
        """
        if rule.stage == Stage.CLEAN or not dead:
            return
        is_fusion = rule.stage.fuses
        for last in (*dead, *(_tail(proposal, anchor) if is_fusion and anchor else ())):
            for owner, region in self._regions(proposal, last):
                removed = [node in dead for node in region.nodes]
                if any(removed) and not (all(removed) and is_fusion) and not _is_rebuilt(proposal, owner):
                    raise _broken_up(owner, last)

    def _regions(self, proposal: Proposal, last: ir.Node) -> Iterator[tuple[RewriteRule, Match]]:
        for owner in self._rules:
            if qualified_name(last) in owner.op_types and self._may_match(owner.roots[0], last.outputs[0]):
                matcher = Matcher(proposal.edit, self._may_match, ignoring=proposal.nodes)
                if region := next(matcher.matches(owner.roots, last), None):
                    yield owner, region


def _broken_up(owner: RewriteRule, last: ir.Node) -> Mismatch:
    return Mismatch(f"it would break up the {owner.name} that ends at {last.outputs[0].name!r}")


def _tail(proposal: Proposal, node: ir.Node) -> Iterator[ir.Node]:
    for _ in range(_LONGEST_TAIL):
        if not node.outputs or not proposal.edit.has_one_use(node.outputs[0]):
            return
        yield (node := node.outputs[0].consumers()[0])


def _is_rebuilt(proposal: Proposal, owner: RewriteRule) -> bool:
    return any(next(Matcher(proposal.edit).loose_matches(owner.roots, node), None) for node in proposal.nodes)

"""What every rewrite must pass before it enters the graph, whichever rule proposes it.

Each check is proved, refuted or unknown, and only a proof lets the rewrite in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from shapewise.analysis.proofs import PROVED, REFUTED, UNKNOWN, Status, Verdict, judge
from shapewise.dims import Condition, eq
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError, VerificationError
from shapewise.graph.dtypes import FLOAT16, INTEGERS, UNDEFINED
from shapewise.infer.one_node import Applied
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause
from shapewise.rewrite.engine.edit import Proposal, Refusal, Unproved, qualified_name
from shapewise.rewrite.engine.requirements import Enforced, only_bars_empty_inputs
from shapewise.rewrite.engine.structure import are_computed_alike, have_one_type, matching_nodes, takes_any_shape
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.engine.workspace import bodies_of

_LONGEST_CLAIM = 120  # characters


def check(rule: str, proposal: Proposal, replacements: Replacements, dead: Sequence[ir.Node]) -> None:
    """Raises VerificationError where the rule is proved wrong, and Refusal where it must not apply here."""
    added = _needed_nodes(proposal, replacements)
    place = next(iter(replacements)).name
    for node in added:
        if (reason := proposal.failures.get(node)) is not None:
            if any(proposal.edit.fact(old).dims is None for old in replacements):  # the old node may not run either
                raise Refusal("its result cannot run")
            raise VerificationError(f"rule {rule} is wrong at {place!r}: its new {reason}")
    pairs = {old: new for old, new in replacements.items() if new is not None}
    rewired = {node.inputs[at]: new for node, each in proposal.rewired.items() for at, new in each.inputs.items()}
    _require_same_facts(rule, proposal, {old: new for old, new in (rewired | pairs).items() if old is not None})
    for old, new in pairs.items():
        _refuse_zero_divisor(proposal, old, new)
        _refuse_to_skip_rounding(proposal, old, new)
        _refuse_sum_before_wide_norm(proposal, old, new)
    clauses = [clause for node in added if (applied := proposal.nodes[node]) for clause in applied.clauses]
    _require_known_requirements(proposal, pairs, [*added, *dead])
    _refuse_new_requirements(proposal, clauses, dead)
    for old, new in pairs.items():
        _refuse_vacuous_check(proposal, old, new, clauses)
    proposal.handed_on = _handed_on(proposal, _with_captured(dead, proposal.inlined, replacements), added)


def _needed_nodes(proposal: Proposal, replacements: Replacements) -> list[ir.Node]:
    """The new nodes that the result uses. A rule may have added others and then abandoned them."""
    needed = {value for value in replacements.values() if value is not None}
    needed.update(value for each in proposal.rewired.values() for value in each.inputs.values())
    nodes = []
    for node in reversed(proposal.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return nodes[::-1]


def _require_same_facts(rule: str, proposal: Proposal, pairs: Mapping[ir.Value, ir.Value]) -> None:
    """Each new value must have the old one's type and shape. A refutation is raised before an unproved claim."""
    doubt = None
    for old, new in pairs.items():
        was, now = map(proposal.workspace.fact_of, (old, new))
        for what, verdict in (("type", _same_type(proposal, old, new)), ("shape", _same_shape(proposal, old, new))):
            if verdict.status is Status.REFUTED:
                where = verdict.counterexample and f", which differ at {verdict.counterexample}"
                raise VerificationError(f"rule {rule} is wrong at {old.name!r}: it puts {now!r} for {was!r}{where}")
            if verdict.status is Status.UNKNOWN and old not in proposal.evaluated:
                doubt = doubt or Unproved(_claim(what, was, now))
    if doubt:
        raise doubt


def _claim(what: str, was: Fact, now: Fact) -> str:
    """The unproved claim, in words. `what` is "type" or "shape"."""
    is_known = [fact.dtype != UNDEFINED if what == "type" else fact.dims is not None for fact in (was, now)]
    if not all(is_known):
        return f"the {what} stays the same, since the {'new' if is_known[0] else 'old'} one is unknown"
    claim = f"{now!r} is the same as {was!r}"
    return claim if len(claim) <= _LONGEST_CLAIM else "the shape stays the same"


def _same_type(proposal: Proposal, old: ir.Value, new: ir.Value) -> Verdict:
    was, now = facts = [proposal.workspace.fact_of(value) for value in (old, new)]
    is_kind_known = all(fact.dtype != UNDEFINED or not isinstance(fact, Tensor) for fact in facts)
    if is_kind_known and isinstance(was, Tensor) != isinstance(now, Tensor):
        return REFUTED
    if UNDEFINED not in (was.dtype, now.dtype):
        return PROVED if was.dtype == now.dtype else REFUTED
    return PROVED if have_one_type(proposal, old, new) or are_computed_alike(old, new) else UNKNOWN


def _same_shape(proposal: Proposal, old: ir.Value, new: ir.Value) -> Verdict:
    was, now = proposal.edit.fact(old).dims, proposal.edit.fact(new).dims
    if was is None or now is None:
        verdicts = [UNKNOWN]
    elif len(was) != len(now):
        return REFUTED
    else:
        verdicts = [_verdict(proposal, (eq(left, right),)) for left, right in zip(was, now) if left != right]
    for verdict in verdicts:
        if verdict.status is Status.REFUTED:
            return verdict
    return PROVED if UNKNOWN not in verdicts or matching_nodes(proposal, old, new) else UNKNOWN


def _verdict(proposal: Proposal, clause: Clause, also: Sequence[Clause] = ()) -> Verdict:
    """Whether the clause holds at all sizes that meet the graph's requirements, and `also`."""
    scope = proposal.scope
    if (key := (clause, *also, *scope.nonempty.symbols)) not in scope.verdicts:
        premises = [*also, *scope.known, *scope.nonempty.clauses]
        is_plain = any(map(proposal.edit.holds, clause))
        scope.verdicts[key] = PROVED if is_plain else judge(premises, clause, proposal.workspace.symbols)
    return scope.verdicts[key]


def _require_known_requirements(
    proposal: Proposal, pairs: Mapping[ir.Value, ir.Value], nodes: Iterable[ir.Node]
) -> None:
    """Refuse to add or remove a node with a tensor of unknown rank: we do not know all that it requires."""

    def has_unknown_rank(node: ir.Node) -> bool:
        facts = (proposal.workspace.fact_of(each) for each in (*node.inputs, *node.outputs) if each and each.name)
        return any(isinstance(fact, Tensor) and fact.dims is None for fact in facts)

    doubtful = [node for node in nodes if has_unknown_rank(node) and not takes_any_shape(proposal.edit, node)]
    if not doubtful or pairs.keys() <= proposal.evaluated:  # they have run, or no output needed them
        return
    matching = {node for old, new in pairs.items() for node in matching_nodes(proposal, old, new)}
    for node in doubtful:
        if node not in matching:
            raise Unproved(f"the same sizes run, since the {qualified_name(node)} has a tensor of unknown rank")


def _refuse_new_requirements(proposal: Proposal, clauses: Sequence[Clause], dead: Sequence[ir.Node]) -> None:
    for clause in dict.fromkeys(clauses):
        verdict = _verdict(proposal, clause)
        if verdict != PROVED and (before := _clauses_of(proposal, dead)):
            verdict = _verdict(proposal, clause, before)
        if verdict.status is Status.REFUTED:
            raise Refusal(f"its result would need {Condition(clause)}")
        if verdict.status is Status.UNKNOWN:
            claim = f"{Condition(clause)}, which its result would need"
            raise Unproved(claim if len(claim) <= _LONGEST_CLAIM else "its result runs wherever the model does")


def _clauses_of(proposal: Proposal, nodes: Iterable[ir.Node]) -> list[Clause]:
    """What these nodes require, unsimplified, as a new node would state it. The graph's list is simplified."""
    clauses: list[Clause] = []
    for node in nodes:
        with suppress(ShapeError):
            if node.graph is proposal.scope.graph and (applied := proposal.workspace.apply(proposal.scope, node)):
                clauses += applied.clauses
    return clauses


def _refuse_zero_divisor(proposal: Proposal, old: ir.Value, new: ir.Value) -> None:
    """onnxruntime refuses to load an integer division by a constant 0, even in a branch that never runs."""
    edit = proposal.edit
    if edit.fact(new).dtype not in INTEGERS or not edit.is_constant(new) or edit.is_constant(old):
        return
    if any(use.node.op_type in ("Div", "Mod") and use.idx == 1 for use in old.uses()):
        divisor = edit.constant(new)
        if divisor is not None and not divisor.all():
            raise Refusal("it would divide by a constant 0")


def _refuse_sum_before_wide_norm(proposal: Proposal, old: ir.Value, new: ir.Value) -> None:
    """onnxruntime 1.23 fuses an Add of rank 3 into any layer norm after it, and the kernel takes only the last axis."""

    def is_sum(value: ir.Value | None) -> bool:
        node = value.producer() if value else None
        return node is not None and (is_sum(node.inputs[0]) if node.op_type == "Identity" else node.op_type == "Add")

    norms = (node for node, at in old.uses() if node.op_type == "LayerNormalization" and at == 0)
    is_wide = any(node.attributes.get_int("axis", -1) not in (-1, 2) for node in norms)
    if is_wide and len(proposal.edit.fact(old).dims or ()) == 3 and is_sum(new) and not is_sum(old):
        raise Refusal("onnxruntime 1.23 would fuse an Add into a layer norm over several axes, and fail")


def _refuse_to_skip_rounding(proposal: Proposal, old: ir.Value, new: ir.Value) -> None:
    """onnxruntime does float16 arithmetic in float32, and may round only at a node that copies, such as an Identity."""
    if proposal.edit.fact(old).dtype != FLOAT16 or proposal.edit.is_constant(new) or are_computed_alike(old, new):
        return
    is_bypass = new.producer() is not None and new.producer() not in proposal.nodes
    if is_bypass and (culprit := proposal.workspace.last_bit.culprit(old)):
        raise Refusal(f"it may drop a rounding to float16, which a later {culprit} may magnify")


def _refuse_vacuous_check(proposal: Proposal, old: ir.Value, new: ir.Value, clauses: Sequence[Clause]) -> None:
    """Two sizes may be equal only because a later node checks it. Substituting would make that check vacuous."""
    workspace = proposal.workspace
    for was, now in zip(proposal.edit.fact(old).dims or (), proposal.edit.fact(new).dims or ()):
        if was == now or old in proposal.evaluated or are_computed_alike(old, new):
            continue
        names = names_in(same := (eq(was, now),))
        earlier = workspace.required_before.get(old, ())
        equality = Enforced([*earlier, same], len(earlier))
        if only_bars_empty_inputs(same) or equality.follows_from([*clauses, *earlier[-1:]]):
            continue
        for node in _downstream(old):
            for requirement in workspace.enforced.get(node, ()):
                if not names.isdisjoint(names_in(requirement.clause)):
                    raise Refusal(f"no node would be left to enforce {requirement.wording}")


def _downstream(value: ir.Value) -> Iterator[ir.Node]:
    pending, seen = list(value.consumers()), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.successors()


def _handed_on(
    proposal: Proposal, removed: Iterable[ir.Node], added: Sequence[ir.Node]
) -> dict[ir.Node, list[Enforced]]:
    """The new nodes that take over each requirement of the removed ones, so that no shape check is dropped."""
    heirs: dict[ir.Node, list[Enforced]] = {}
    applied: dict[ir.Node, Applied] = {node: each for node in added if (each := proposal.nodes[node]) and each.clauses}
    for node in removed:
        for requirement in proposal.workspace.enforced.get(node, ()):
            if not requirement.follows_from(clause for each in applied.values() for clause in each.clauses):
                if names_in(requirement.clause) & proposal.workspace.symbols_of_unread_masks:
                    continue
                raise Refusal(f"no node would be left to enforce {requirement.wording}")
            for heir in applied:
                heirs.setdefault(heir, []).append(requirement)
    return heirs


def _with_captured(dead: Iterable[ir.Node], kept: ir.Graph | None, replacements: Replacements) -> Iterable[ir.Node]:
    """The dead nodes, the nodes in their bodies, and the outer nodes that only those bodies needed."""
    gone = dict.fromkeys(_with_inner(dead := list(dead), kept))
    pending = [value for node in gone for value in node.inputs] if len(gone) > len(dead) else []
    while pending:
        node = value.producer() if (value := pending.pop()) else None
        if node is not None and node not in gone and set(replacements.values()).isdisjoint(node.outputs):
            is_needed = any(each.is_graph_output() or not gone.keys() >= set(each.consumers()) for each in node.outputs)
            if not is_needed:
                gone[node] = None
                pending += node.inputs
    return gone


def _with_inner(nodes: Iterable[ir.Node], kept: ir.Graph | None) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for _, body in bodies_of(node):
            yield from _with_inner(body, kept) if body is not kept else ()

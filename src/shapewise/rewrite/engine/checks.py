"""What every rewrite must pass before it enters the graph, whichever rule proposes it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from shapewise.dims import Condition, Substitution, eq, examples
from shapewise.dims.solver.conditions import length, names_in
from shapewise.errors import VerificationError
from shapewise.graph.dtypes import INTEGERS, UNDEFINED
from shapewise.infer.one_node import Applied
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.engine.requirements import LONGEST_SOLVED, Enforced, only_bars_empty_inputs
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.engine.workspace import bodies_of

_SEARCH_STEPS = 100  # a counterexample is small, and a long search mostly means that there is none


def check(rule: str, edit: Edit, replacements: Replacements, dead: Iterable[ir.Node]) -> None:
    """Raises VerificationError where the rule is wrong, and Refusal where it is right but must not apply here."""
    added = _needed_nodes(edit, replacements)
    place = next(iter(replacements)).name
    for node in added:
        if (reason := edit.inner.failures.get(node)) is not None:
            if any(edit.fact(old).dims is None for old in replacements):  # the old node may be as impossible
                raise Refusal("its result cannot run")
            raise VerificationError(f"rule {rule} is wrong at {place!r}: its new {reason}")
    for old, new in replacements.items():
        if new is not None:
            was, now = map(edit.inner.workspace.fact_of, (old, new))
            if (mismatch := _mismatch(edit, was, now)) is not None:
                raise VerificationError(f"rule {rule} is wrong at {old.name!r}: it puts {now!r} for {was!r}{mismatch}")
            _refuse_zero_divisor(edit, old, new)
    clauses = [clause for node in added if (applied := edit.inner.nodes[node]) for clause in applied.clauses]
    for clause in dict.fromkeys(clauses):
        if _counterexample(edit, clause) is not None:
            raise Refusal(f"its result would need {Condition(clause)}")
    for old, new in replacements.items():
        _refuse_to_disarm(edit, old, new, clauses)
    edit.inner.handed_on = _handed_on(edit, _with_captured(dead, edit.inner.inlined, replacements), added)


def _needed_nodes(edit: Edit, replacements: Replacements) -> list[ir.Node]:
    """A rule may have tried nodes that it then did not use."""
    needed = {value for value in replacements.values() if value is not None}
    nodes = []
    for node in reversed(edit.inner.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return nodes[::-1]


def _mismatch(edit: Edit, was: Fact, now: Fact) -> str | None:
    """The end of a sentence, where the two differ. What is unknown of either is no difference."""
    if was is now:
        return None
    is_known = [fact.dtype != UNDEFINED or not isinstance(fact, Tensor) for fact in (was, now)]
    if all(is_known) and isinstance(was, Tensor) != isinstance(now, Tensor):
        return ""
    if UNDEFINED not in (was.dtype, now.dtype) and was.dtype != now.dtype:
        return ""
    if was.dims is None or now.dims is None:
        return None
    if len(was.dims) != len(now.dims):
        return ""
    for old, new in zip(was.dims, now.dims):
        if old != new and (sizes := _counterexample(edit, (eq(old, new),))) is not None:
            return sizes and f", which differ at {sizes}"
    return None


def _counterexample(edit: Edit, clause: Clause) -> str | None:
    """Sizes that meet all that the graph requires, and break this clause."""
    scope = edit.inner.scope
    if (key := (clause, *scope.nonempty.symbols)) not in scope.counterexamples:
        # Two sizes that depend on the data may be equal without our knowing it.
        is_open = names_in(clause) <= edit.inner.workspace.symbols and clause not in scope.known
        is_open = is_open and not any(map(edit.holds, clause))
        scope.counterexamples[key] = _search([*scope.known, *scope.nonempty.clauses], clause) if is_open else None
    return scope.counterexamples[key]


def _search(known: Sequence[Clause], clause: Clause) -> str | None:
    clauses = [*_related(known, clause), *((relation.negated(),) for relation in clause)]
    names = sorted(frozenset[str]().union(*map(names_in, clauses)))
    for sizes in examples(clauses, names, 1, _SEARCH_STEPS) if length(clauses) <= LONGEST_SOLVED else ():
        if _all_hold(clauses, Substitution(sizes)):
            return ", ".join(f"{name}={sizes[name]}" for name in sorted(names_in(clause)))
    return None


def _all_hold(clauses: Iterable[Clause], sizes: Substitution) -> bool:
    return all(Condition(clause).map(sizes).decide() for clause in clauses)


def _related(known: Sequence[Clause], clause: Clause) -> list[Clause]:
    """Those that share a symbol with it, directly or through others."""
    names, related, rest = names_in(clause), [], list(known)
    while joined := [each for each in rest if not names.isdisjoint(names_in(each))]:
        rest = [each for each in rest if names.isdisjoint(names_in(each))]
        related += joined
        names = names.union(*map(names_in, joined))
    return related


def _refuse_zero_divisor(edit: Edit, old: ir.Value, new: ir.Value) -> None:
    """onnxruntime refuses to load one that is a constant, even in a branch that never runs."""
    if edit.fact(new).dtype not in INTEGERS or not edit.is_constant(new) or edit.is_constant(old):
        return
    if any(use.node.op_type in ("Div", "Mod") and use.idx == 1 for use in old.uses()):
        divisor = edit.constant(new)
        if divisor is not None and not divisor.all():
            raise Refusal("it would divide by a constant 0")


def _refuse_to_disarm(edit: Edit, old: ir.Value, new: ir.Value | None, clauses: Sequence[Clause]) -> None:
    """Two sizes may be equal only because a later node demands it. Given one for the other, it would demand nothing."""
    workspace = edit.inner.workspace
    for was, now in zip(edit.fact(old).dims or (), edit.fact(new).dims or ()):
        if was == now or not (names := names_in(same := (eq(was, now),))) <= workspace.symbols:
            continue
        earlier = workspace.required_before.get(old, ())
        if only_bars_empty_inputs(same) or Enforced([*earlier, same], len(earlier)).follows_from(
            [*clauses, *earlier[-1:]]
        ):
            continue
        for node in _downstream(old):
            for requirement in workspace.enforced.get(node, ()):
                if not names.isdisjoint(names_in(requirement.clauses[requirement.place])):
                    raise Refusal(f"no node would be left to enforce {requirement.wording}")


def _downstream(value: ir.Value) -> Iterator[ir.Node]:
    pending, seen = list(value.consumers()), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.successors()


def _handed_on(edit: Edit, removed: Iterable[ir.Node], added: Sequence[ir.Node]) -> dict[ir.Node, list[Enforced]]:
    """The new nodes that take over each requirement of the removed ones, so that a loud failure stays loud."""
    heirs: dict[ir.Node, list[Enforced]] = {}
    applied: dict[ir.Node, Applied] = {
        node: each for node in added if (each := edit.inner.nodes[node]) and each.clauses
    }
    for node in removed:
        for requirement in edit.inner.workspace.enforced.get(node, ()):
            if not requirement.follows_from(clause for each in applied.values() for clause in each.clauses):
                if names_in(requirement.clauses[requirement.place]) & edit.inner.workspace.symbols_of_unread_masks:
                    continue
                raise Refusal(f"no node would be left to enforce {requirement.wording}")
            for heir in applied:
                heirs.setdefault(heir, []).append(requirement)
    return heirs


def _with_captured(dead: Iterable[ir.Node], kept: ir.Graph | None, replacements: Replacements) -> Iterable[ir.Node]:
    """With the nodes of their bodies, and those that only their bodies needed."""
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

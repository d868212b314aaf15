"""If."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from shapewise.dims import Dim, Relation, Size, at_least, eq, first_contradiction, le, maximum
from shapewise.dims.expr.atoms import Extreme, symbols_in
from shapewise.dims.expr.core import atom_of
from shapewise.errors import ShapeError
from shapewise.graph.records import Graph
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Element, Fact, Tensor
from shapewise.opkit.trace import Body, Clause, Trace
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.merging import Merger, meaning_of


@operator("If")
def if_(op: Op, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> Sequence[Fact]:
    flag = condition.item
    holds = meaning_of(flag) if isinstance(flag, Dim) else None
    if holds and (known := op.decide(holds)) is not None:
        flag = int(known)
    if isinstance(flag, int):
        op.include(Body(trace := op.run(then_branch if flag else else_branch)))
        return trace.outputs
    op.provisional(states_every_need=True)
    guards: dict[str, Sequence[Relation]] = {
        "then": [holds] if holds else [],
        "else": [holds.negated()] if holds else [],
    }
    traces, errors = {}, {}
    for name, graph in (("then", then_branch), ("else", else_branch)):
        try:
            traces[name] = op.run(graph, assuming=guards[name])
        except ShapeError as error:
            errors[name] = error
    if not traces:
        raise CannotRun(f"neither branch runs. In the first, {errors['then']}. In the second, {errors['else']}")
    if errors:
        ((name, trace),), (refusal,) = traces.items(), errors.values()
        if holds:
            op.require(*guards[name])
        else:
            op.assume(f"node {op.name!r} takes its {name} branch: in the other, {refusal}")
        op.include(Body(trace))
        return trace.outputs
    _include_both(op, traces, guards)
    return list(map(_merger(op, flag, traces["then"], traces["else"]), traces["then"].outputs, traces["else"].outputs))


def _include_both(op: Op, traces: dict[str, Trace], guards: dict[str, Sequence[Relation]]) -> None:
    in_both: set[Clause] = set()
    for trace, other in permutations(traces.values()):
        for constraint in trace.findings.constraints:
            if constraint.clause not in in_both and _holds_in(other, constraint.clause):
                in_both.add(constraint.clause)
                op.adopt(constraint)
    for name, trace in traces.items():
        trace.findings.constraints = [
            constraint
            for constraint in trace.findings.constraints
            if constraint.clause not in in_both and not _is_ensured(constraint.clause, guards[name])
        ]
        unless = tuple(guard.negated() for guard in guards[name])
        op.include(Body(trace, is_choice=True), unless, None if unless else f"the {name} branch of {op.name}")


def _holds_in(trace: Trace, clause: Clause) -> bool:
    """Whether that branch needs it too, or meets one of its alternatives anyway."""
    return clause in trace.findings.clauses or (len(clause) > 1 and any(map(trace.decide, clause)))


def _is_ensured(clause: Clause, guards: Sequence[Relation]) -> bool:
    """Whether the branch's condition implies the clause. The walk may miss that: it tries each part alone."""
    if not guards:
        return False
    return first_contradiction([*((each,) for each in guards), *((each.negated(),) for each in clause)]) is not None


def _merger(op: Op, flag: Size | None, taken: Trace, other: Trace) -> Merger:
    unknowns: dict[tuple[Size, Size], Size] = {}

    def agreed(first: Size, second: Size) -> Size | None:
        """One of the two, if it is right on both branches."""
        return first if _are_equal(other, first, second) else second if _are_equal(taken, first, second) else None

    def sizes(first: Size, second: Size) -> Size:
        if (size := agreed(first, second)) is not None:
            return size
        for size, zero, trace in ((first, second, other), (second, first, taken)):
            if zero == 0 and _is_0_by_its_bound(size, trace):
                return size
        if flag is not None:
            return second + flag * (first - second)
        if (first, second) not in unknowns:
            unknowns[first, second] = op.unknown(maximum(first, second))
        return unknowns[first, second]

    def elements(first: Element, second: Element) -> Element:
        if isinstance(first, int | Dim) and isinstance(second, int | Dim):
            size = agreed(first, second)
            return arithmetic.select(flag, first, second) if size is None else size
        return first if first == second else None

    return Merger(sizes, elements)


def _are_equal(trace: Trace, first: Size, second: Size) -> bool:
    """On this branch. Its condition may settle a `max` that the other branch leaves open."""
    if trace.decide(eq(first, second)):
        return True
    for size, atom in (first, atom_of(second)), (second, atom_of(first)):
        if isinstance(atom, Extreme) and atom.sign > 0 and size in atom.operands:
            return all(trace.decide(le(each, size)) for each in atom.operands)
    return False


def _is_0_by_its_bound(size: Size, trace: Trace) -> bool:
    """Whether an unknown of the other branch has the bound 0 in this one, as a count of boxes may."""
    atoms = symbols_in([size])
    most = atoms[str(size)].ceiling if str(size) in atoms else None
    zeros = (each.left + each.right for each, *others in trace.known if not others and each.sign == "==" and 0 in each)
    return most is not None and (trace.decide(le(most, 0)) is True or any(at_least(each, most) for each in zeros))

"""The walk's constraints, made short enough to read, and enforced at given sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from shapewise.dims import Condition, Size, Substitution, first_contradiction, nearest, simplify
from shapewise.dims.solver.conditions import all_of, mapped, names_in
from shapewise.errors import ShapeError
from shapewise.infer.provenance import Provenance
from shapewise.infer.walk import failure
from shapewise.opkit.trace import Clause, Constraint, Trace, binding

_READABLE_LENGTH = 40  # a node's condition that is longer than this, and than the model's, is left out


def clause_at(clause: Clause, change: Callable[[Size], Size]) -> Clause:
    """A clause with sizes put in. An alternative that would divide by zero does not hold."""
    return mapped(clause, change)


def merged(constraints: Sequence[Constraint], change: Callable[[Size], Size]) -> list[tuple[Condition, Constraint]]:
    """Each condition with the need that it comes from. A branch leaves out what the whole model requires."""
    by_branch: dict[str | None, list[Constraint]] = {None: []}
    for constraint in constraints:
        by_branch.setdefault(constraint.branch, []).append(constraint)
    found: dict[tuple[str, str | None], tuple[Condition, Constraint]] = {}
    for branch, group in by_branch.items():
        for condition, at in simplify([clause_at(constraint.clause, change) for constraint in group]):
            if (text := str(condition), None) not in found:
                found[text, branch] = condition, group[at]
    return list(found.values())


def enforce(constraints: Sequence[Constraint], change: Substitution) -> None:
    """Raise ShapeError at the first node that cannot run at these sizes."""
    still_open = []
    for constraint in binding(constraints):
        clause = clause_at(constraint.clause, change)
        holds = Condition(clause).decide()
        if holds is False:
            raise _refusal(constraint, change)
        if holds is None:
            still_open.append((constraint, clause))
    if still_open and (at := first_contradiction([clause for _, clause in still_open])) is not None:
        raise _refusal(still_open[at][0], change)


def _refusal(constraint: Constraint, change: Substitution) -> ShapeError:
    try:
        inputs = [fact and fact.map(change) for fact in constraint.inputs]
    except ZeroDivisionError:
        inputs = list(constraint.inputs)
    needs = [condition for condition, _ in simplify([constraint.clause])]
    return failure(constraint.node, inputs, f"it needs {all_of(needs)}", needs)


def blame(error: ShapeError, trace: Trace) -> str:
    """A sentence on where the size that the failing node needs comes from, if that is not the node itself."""
    for clause, node, *_ in trace.findings.constraints:
        if node.name == error.node:
            relations = (each for condition, _ in simplify([clause]) for each in condition.relations)
            numbers = [side for each in relations if each.sign == "==" for side in (each.left, each.right)]
            if (cause := Provenance(trace).constant_behind(node, numbers)) and cause.node is not node:
                where = f"node {cause.node.name!r} ({cause.node.op_type})" if cause.node else repr(cause.place.tensor)
                return f". The {cause.size} comes from {where}"
    return ""


def with_advice(
    error: ShapeError, required: Sequence[Clause], sizes: Mapping[str, Size], blamed: str = ""
) -> ShapeError:
    """The error, followed by what the whole model needs and the nearest sizes that meet it."""
    concrete = {name: size for name, size in sizes.items() if isinstance(size, int)}
    ties = Substitution({name: size for name, size in sizes.items() if name not in concrete})
    clauses = [clause_at(clause, ties) for clause in required]
    broken = [
        condition
        for condition, _ in simplify(clauses)
        if Condition(clause_at(condition.relations, Substitution(concrete))).decide() is False
    ]
    message, said = str(error), set(map(str, error.needs))
    if broken and len(all_of(error.needs)) > max(_READABLE_LENGTH, len(all_of(broken))):
        message, said = error.symptom, set()
    if unsaid := [condition for condition in broken if str(condition) not in said]:
        message += f". The model needs {all_of(unsaid)}"
    message += blamed
    options = nearest(clauses, concrete) if concrete and clauses else ()
    changes = [{name: size for name, size in each.items() if size != concrete.get(name)} for each in options]
    if changes := list(filter(None, changes)):
        typed = (",".join(f"{name}={size}" for name, size in each.items()) for each in changes)
        message += f". Nearest sizes that run: {' or '.join(typed)}"
    if empty := _saved_by_zero(clauses, concrete):
        message += f". A free symbol is taken to be at least 1: give {empty}=0 if it is empty"
    return ShapeError(message, node=error.node, condition=error.condition, nearest=changes)


def _saved_by_zero(clauses: Sequence[Clause], sizes: Mapping[str, int]) -> str | None:
    """A free symbol that would meet the broken requirements if it were 0, as a KV cache's length may."""
    broken = [clause for clause in clauses if Condition(clause).map(Substitution(sizes)).decide() is False]
    for name in sorted(frozenset[str]().union(*map(names_in, broken)) - sizes.keys()):
        at_zero = Substitution({**sizes, name: 0})
        bounds = [[each for each in clause_at(clause, at_zero) if each.sign == "<="] for clause in broken]
        if all(any(each.decide() and each.left != 0 for each in relations) for relations in bounds):
            return name
    return None

"""A tiled body must accept the same sizes as before. `Editor.finish` proves that only of the main graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.proofs import Status, judge
from shapewise.dims import Condition, Size, Substitution
from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.expr.core import from_atom
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import LimitError
from shapewise.graph.records import Graph, Node
from shapewise.infer.derive import certain_trace
from shapewise.opkit.trace import Body, Clause, Constraint, Trace
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.engine.model_checks import DroppedChecks, Rejected
from shapewise.rewrite.engine.requirements import only_bars_empty_inputs
from shapewise.rewrite.memory.places import Place

Path = tuple[Trace, ...]  # a body's walk, after those of the graphs around it


def check_bodies(model: SizedModel, main: Flow, tiled: Iterable[Place], result: SizedModel) -> None:
    """Raises Rejected. It compares `certain_trace`s, which also have the branches that only an empty input takes."""
    if not (changed := {place.flow.trace.graph for place in tiled if place.flow is not main}):
        return
    try:
        before, after = main.trace, certain_trace(named_as(model, result).program, main.nonempty)
    except LimitError as error:
        raise Rejected(str(error)) from None
    symbols = symbols_in(size for name in before.graph.inputs for size in before.facts[name].dims or ())
    as_before = {name: from_atom(atom) for name, atom in symbols.items()}
    for old, new, renamed in _pairs((before,), (after,), as_before, changed):
        was, now = (_known(path, names) for path, names in ((old, {}), (new, renamed)))
        of_outer_nodes = {each.clause for trace in old[:-1] for each in _own_constraints(trace)}
        if dropped := _not_implied(set(old[-1].known) - of_outer_nodes, now):
            raise _refusal(old, dropped[0])
        of_outer_nodes = {each.clause for trace in new[:-1] for each in _own_constraints(trace)}
        if added := _not_implied(_renamed(set(new[-1].known) - of_outer_nodes, renamed), was):
            raise Rejected(f"the result would need {Condition(added[0])}")


def _pairs(
    old: Path, new: Path, renamed: Mapping[str, Size], changed: Collection[Graph]
) -> Iterator[tuple[Path, Path, Mapping[str, Size]]]:
    """Each walk of a changed body, before and after, with the old symbols for the new ones."""
    steps = {tuple(node.outputs): step for node, step in zip(new[-1].graph.nodes, new[-1].steps) if step.bodies}
    for node, step in zip(old[-1].graph.nodes, old[-1].steps):
        if not _holds_any(node, changed):
            continue
        bodies: Sequence[Body] = steps[tuple(node.outputs)].bodies if tuple(node.outputs) in steps else ()
        if len(bodies) != len(step.bodies):
            raise Rejected(f"the bodies of node {node.name!r} are no longer understood")
        for was, now in zip(step.bodies, bodies):
            # An iteration is named after its node's place, which has moved.
            counter = {} if was.counter is None else {str(now.counter): was.counter}
            pair = (*old, was.trace), (*new, now.trace), {**renamed, **counter}
            if was.trace.graph in changed:
                yield pair
            yield from _pairs(*pair, changed)


def _holds_any(node: Node, graphs: Collection[Graph]) -> bool:
    bodies = node.signature.bodies.values()
    return any(body in graphs or any(_holds_any(inner, graphs) for inner in body.nodes) for body in bodies)


def _known(path: Path, renamed: Mapping[str, Size]) -> set[Clause]:
    return _renamed({clause for trace in path for clause in trace.known}, renamed)


def _renamed(clauses: Set[Clause], symbols: Mapping[str, Size]) -> set[Clause]:
    change = Substitution(symbols)
    return {tuple(relation.map(change) for relation in clause) for clause in clauses}


def _own_constraints(trace: Trace) -> list[Constraint]:
    nodes = set(trace.graph.nodes)
    return [each for each in trace.findings.constraints if each.node in nodes]


def _not_implied(clauses: Set[Clause], premises: Set[Clause]) -> list[Clause]:
    known = sorted(premises, key=str)
    doubtful = (each for each in sorted(clauses - premises, key=str) if not only_bars_empty_inputs(each))
    return [each for each in doubtful if judge(known, each, set()).status is not Status.PROVED]


def _refusal(path: Path, dropped: Clause) -> Rejected:
    """It names the nodes that may have enforced the clause. An If or a Loop rewords its body's constraints."""
    nodes = set(path[-1].graph.nodes)
    constraints = [each for trace in path for each in trace.findings.constraints if each.node in nodes]
    suspects = [each for each in constraints if set(dropped) <= set(each.clause)]
    suspects = suspects or [each for each in constraints if names_in(each.clause) & names_in(dropped)]
    wording = str(Condition(dropped))
    if not suspects:
        return Rejected(f"no node would be left to enforce {wording}")
    return DroppedChecks({each.node: wording for each in suspects})

"""The nodes inside If, Loop and function bodies, and the branches between which the data chooses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shapewise.cost.modules import module_of
from shapewise.cost.placeholders import placeholder
from shapewise.cost.work import WorkSheet, over_iterations
from shapewise.dims import Size, total
from shapewise.graph.records import Graph, Node
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Body, Trace


class InnerNode(NamedTuple):
    path: tuple[int | str, ...]  # from the main graph down: a node's place in the run, the name of its body, and so on
    node: Node
    module: str
    within: str  # `the then branch of output`
    outputs: list[Fact | None]  # None where it differs between iterations
    work: list[Size]  # MACs, FLOPs and traffic, over all iterations


class Fork(NamedTuple):
    """An If, by the names that its branches' requirements carry."""

    node: str
    branches: list[str]
    within: str | None  # the branch that it lies in


class _Visit(NamedTuple):
    """One walk of a graph. An unrolled loop has one for each iteration."""

    sheet: WorkSheet
    bodies: tuple[Body, ...]  # those around it, the innermost first

    def in_all(self, figure: Size) -> Size:
        for body in self.bodies:
            if (summed := over_iterations(figure, body)) is None:
                return placeholder("flops", "body")
            figure = summed
        return figure


def inner_nodes(sheet: WorkSheet) -> Iterator[InnerNode]:
    for at, node in enumerate(sheet.trace.graph.nodes):
        if sheet.trace.steps[at].bodies:
            yield from _inside([_Visit(sheet, ())], (at,), module_of(node))


def _inside(visits: Sequence[_Visit], path: tuple[int | str, ...], module: str) -> Iterator[InnerNode]:
    at, by_name = int(path[-1]), dict[str, list[_Visit]]()
    owner = visits[0].sheet.trace.graph.nodes[at]
    for sheet, around in visits:
        for which, body in enumerate(sheet.trace.steps[at].bodies):
            visit = _Visit(sheet.of_body(owner, body, which), (body, *around))
            by_name.setdefault(_name_of(body.trace.graph, owner), []).append(visit)
    for name, inner in by_name.items():
        for place, node in enumerate(inner[0].sheet.trace.graph.nodes):
            facts = ([each.sheet.trace.facts[output] for each in inner] for output in node.outputs if output)
            outputs = [first if all(x.dims == first.dims for x in others) else None for first, *others in facts]
            work = [total(each.in_all(each.sheet.by_node[place][key]) for each in inner) for key in range(3)]
            own_path, own_module = (*path, name, place), module_of(node) or module
            yield InnerNode(own_path, node, own_module, f"the {name} of {owner.name}", outputs, work)
            yield from _inside(inner, own_path, own_module)


def _name_of(graph: Graph, owner: Node) -> str:
    return next((key.replace("_", " ") for key, each in owner.signature.bodies.items() if each is graph), "body")


def forks_in(trace: Trace, within: str | None = None) -> Iterator[Fork]:
    for node, step in zip(trace.graph.nodes, trace.steps):
        if branches := [body.branch for body in step.bodies if body.is_choice and body.branch]:
            yield Fork(node.name, branches, within)
        for body in step.bodies:
            yield from forks_in(body.trace, body.branch or within)


def has_open_choice(bodies: Sequence[Body]) -> bool:
    """Whether the cost of some If among these is that of its costlier branch."""
    return any(body.is_choice or any(has_open_choice(step.bodies) for step in body.trace.steps) for body in bodies)

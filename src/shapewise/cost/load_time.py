"""Work that depends on no graph input, which a runtime does once, when it loads the model."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from shapewise.graph.records import Node
from shapewise.opkit.trace import Body, Step, Trace


def fixed_tensors(trace: Trace, varying: Collection[str]) -> set[str]:
    """The tensors that depend on none of the `varying` inputs and captures. It includes "", the absent input."""
    graph = trace.graph
    fixed = {"", *graph.initializers, *graph.inputs, *graph.captures}.difference(varying)
    for node, step in zip(graph.nodes, trace.steps):
        if fixed.issuperset(node.inputs) and fixed.issuperset(node.signature.captures) and not _is_random(step):
            fixed.update(node.outputs)
    return fixed


def _is_random(step: Step) -> bool:
    if step.operator and step.operator.random:
        return True
    return bool(step.bodies) and any(_is_random(inner) for body in step.bodies for inner in body.trace.steps)


def varying_in(body: Body, node: Node, fixed: Collection[str]) -> frozenset[str]:
    """Those inputs and captures of a node's body that are not known at load time."""
    graph = body.trace.graph
    inputs: Iterable[str] = graph.inputs
    if body.is_call:
        inputs = (inner for inner, outer in zip(graph.inputs, node.inputs) if outer not in fixed)
    return frozenset([*inputs, *(name for name in graph.captures if name not in fixed)])

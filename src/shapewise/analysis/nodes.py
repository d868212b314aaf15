"""Each node's figures, for the main graph and for the bodies inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

from shapewise.analysis.derivation import Derivation
from shapewise.analysis.records import NodeInfo
from shapewise.cost.modules import module_of
from shapewise.cost.weights import Weights
from shapewise.cost.work import WorkSheet, over_iterations
from shapewise.dims import Size, total
from shapewise.graph.records import Node

_WORK = ("macs", "flops", "traffic")


def _info(node: Node, sheet: WorkSheet, *figures: Size) -> NodeInfo:
    identity = node.name, node.op_type, node.signature.domain, module_of(node), tuple(node.inputs), tuple(node.outputs)
    macs, flops, traffic, parameters, weight_bytes, live = figures
    return NodeInfo(*identity, macs, flops, traffic, parameters, weight_bytes, live, sheet.is_load_time(node))


def main_nodes(derivation: Derivation, figure: Callable[[Size], Size], memory: Iterable[Size]) -> tuple[NodeInfo, ...]:
    sheet, figure = derivation.work, cache(figure)
    rows = zip(sheet.trace.graph.nodes, sheet.by_node, derivation.weights.by_node, memory)
    return tuple(_info(node, sheet, *map(figure, (*work[:3], *stored, live))) for node, work, stored, live in rows)


def with_bodies_opened(
    sheet: WorkSheet, infos: tuple[NodeInfo, ...], figure: Callable[[Size], Size]
) -> Iterator[NodeInfo]:
    """The nodes, each followed by its body's nodes, which take over its cost. Its weights stay with it."""
    for at, info in enumerate(infos):
        step = sheet.trace.steps[at]
        bodies = [_body_nodes(sheet, at, which, info, figure) for which in range(len(step.bodies))]
        if bodies and step.bodies[0].is_choice:  # only the costlier branch counts, if we know which
            bodies = [nodes for nodes in bodies if nodes and _adds_up(nodes, info)][:1]
        inner = [node for nodes in bodies for node in nodes]
        if inner and _adds_up(inner, info):
            yield replace(info, macs=0, flops=0, traffic=0)
            yield from inner
        else:
            yield info


def _adds_up(parts: list[NodeInfo], whole: NodeInfo) -> bool:
    return all(total(getattr(part, key) for part in parts) == getattr(whole, key) for key in _WORK)


def _body_nodes(
    sheet: WorkSheet, at: int, which: int, owner: NodeInfo, figure: Callable[[Size], Size]
) -> list[NodeInfo]:
    body = sheet.trace.steps[at].bodies[which]
    inner = sheet.of_body(sheet.trace.graph.nodes[at], body, which)

    def in_all_iterations(size: Size) -> Size:
        summed = over_iterations(size, body)
        return 0 if summed is None else figure(summed)  # then the body's nodes are not listed

    infos = (
        _info(node, inner, *map(in_all_iterations, work[:3]), *Weights(), 0)
        for node, work in zip(body.trace.graph.nodes, inner.by_node)
    )
    placed = tuple(info if info.module else replace(info, module=owner.module) for info in infos)
    return list(with_bodies_opened(inner, placed, in_all_iterations))

"""Writing tags, buffer reuse and cost into a graph's metadata."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from onnx import GraphProto

from shapewise.analysis.annotate import walked_bodies
from shapewise.analysis.derivation import Derivation
from shapewise.cost.work import WorkSheet
from shapewise.dims import Size
from shapewise.graph.metadata import (
    FLOPS,
    MACS,
    NODE_TAG,
    TRAFFIC,
    VALUE_TAG,
    reuse_entries,
    subgraphs,
    write_entries,
)
from shapewise.memory.lifetimes import Lifetimes
from shapewise.memory.tags import Tags, find_tags

_COST_KEYS = (MACS, FLOPS, TRAFFIC)


def write_metadata(
    graph: GraphProto, derivation: Derivation, figure: Callable[[Size], Size], *, tags: bool, reuse: bool, cost: bool
) -> None:
    """`graph` is the derivation's, or a copy of it. `figure` puts the given sizes into a formula."""
    if tags:
        write_tags(graph)
    if reuse:
        _write_reuse(graph, derivation.lifetimes)
    if cost:
        _write_cost(graph, derivation.work, cache(lambda size: str(figure(size))))


def write_tags(graph: GraphProto) -> None:
    _write_tags(graph, find_tags(graph))


def _write_tags(graph: GraphProto, tags: Tags) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        write_entries(value, {VALUE_TAG: tags.of_value(value.name)})
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        write_entries(tensor, {VALUE_TAG: tags.of_value(tensor.name)})
    for index, node in enumerate(graph.node):
        write_entries(node, {NODE_TAG: tags.of_node(index)})
        for name, body in subgraphs(node.attribute):
            _write_tags(body, tags.bodies[index, name])


def _write_reuse(graph: GraphProto, lifetimes: Lifetimes) -> None:
    for at, (node, step) in enumerate(zip(lifetimes.trace.graph.nodes, lifetimes.trace.steps)):
        write_entries(graph.node[node.index], reuse_entries(lifetimes.reuses[at], lifetimes.released[at]))
        for body, walk in walked_bodies(graph, node, step):
            if walk is None or at not in lifetimes.bodies:
                _write_everywhere(body, reuse_entries(None, ()))
            else:
                _write_reuse(body, lifetimes.bodies[at][walk])


def _write_cost(graph: GraphProto, sheet: WorkSheet, spelt: Callable[[Size], str]) -> None:
    for node, step, work in zip(sheet.trace.graph.nodes, sheet.trace.steps, sheet.by_node):
        figures = map(spelt, (work.macs, work.flops, work.traffic))
        write_entries(graph.node[node.index], dict(zip(_COST_KEYS, figures)))
        for body, walk in walked_bodies(graph, node, step):
            if walk is None:
                _write_everywhere(body, dict.fromkeys(_COST_KEYS, ""))
            else:
                _write_cost(body, sheet.of_body(node, step.bodies[walk], walk), spelt)


def _write_everywhere(graph: GraphProto, entries: Mapping[str, str]) -> None:
    for node in graph.node:
        write_entries(node, entries)
        for _, body in subgraphs(node.attribute):
            _write_everywhere(body, entries)

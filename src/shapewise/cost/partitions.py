"""Unknown counts whose sum is known: a mixture sends each token to so many experts, whichever they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from shapewise.dims import Dim, Size, symbols_of, total
from shapewise.dims.expr.core import atom_of, factor_out
from shapewise.graph.dtypes import BOOL
from shapewise.graph.records import Node
from shapewise.opkit.node_map import NodeMap
from shapewise.opkit.tensor import Undetermined
from shapewise.opkit.trace import Trace
from shapewise.opkit.walked import WalkedNode


class Partition(NamedTuple):
    counts: Sequence[Dim]
    whole: Size


def partitions_in(trace: Trace) -> Iterator[Partition]:
    """Each set of NonZeros that count, class by class, a OneHot of a TopK's or an ArgMax's indices."""
    counters = [each for each in trace.findings.unknowns if each.node.op_type == "NonZero"]
    nodes = zip(trace.graph.nodes, trace.steps) if counters else ()
    made = {name: WalkedNode(node, step) for node, step in nodes for name in node.outputs}
    by_source: dict[Node, dict[int, Dim]] = {}
    for each in counters:
        with suppress(Undetermined, KeyError):
            source, index = _class_counted(made, each.node.inputs[0])
            by_source.setdefault(source, {})[index] = each.symbol
    for source, counts in by_source.items():
        one_hot = made[source.outputs[0]]
        if len(counts) == one_hot.output()[one_hot.node.attribute("axis", -1)]:
            yield Partition(list(counts.values()), one_hot.input(0).size)


def _class_counted(made: Mapping[str, WalkedNode], name: str) -> tuple[Node, int]:
    while made[name].node.op_type == "Cast" and made[name].node.attribute("to") == BOOL:
        name = made[name].node.inputs[0]
    pick = made[name]
    if pick.node.op_type != "Gather" or not isinstance(index := pick.input(1).item, int):
        raise Undetermined("it counts no single class")
    axis, one_hot = pick.node.attribute("axis", 0) % pick.input(0).rank, made[pick.node.inputs[0]]
    while one_hot.node.op_type == "Transpose" and (source := NodeMap.of(one_hot.step).source_axis(axis)) is not None:
        axis, one_hot = source, made[one_hot.node.inputs[0]]
    if one_hot.node.op_type != "OneHot" or axis != one_hot.node.attribute("axis", -1) % one_hot.rank:
        raise Undetermined("it picks no class of a OneHot")
    chooser, classes = made[one_hot.node.inputs[0]], one_hot.output()[axis]
    default = {"TopK": -1, "ArgMax": 0}[chooser.node.op_type]
    is_chosen = one_hot.node.inputs[0] == chooser.node.outputs[-1]
    if (
        not is_chosen
        or one_hot.input(2).values != (0, 1)
        or chooser.input(0).shape[chooser.node.attribute("axis", default)] != classes
    ):
        raise Undetermined("an index may be in no class")
    return one_hot.node, index % int(classes)


def with_sums(figure: Size, partitions: Sequence[Partition]) -> Size:
    """Where every count of a partition costs the same, their sum stands for them."""
    for counts, whole in partitions:
        rates = {factor_out(figure, atom)[0] for atom in map(atom_of, counts) if atom is not None}
        if len(rates) == 1 and symbols_of(rate := rates.pop()).isdisjoint(map(str, counts)):
            figure += rate * (whole - total(counts))
    return figure

"""Which nodes run on the packed tokens."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shapewise.graph.dtypes import BOOL, FLOATS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.padding.demands import Demand, Picked
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.padding.kernels import KEYS, QUERIES, VALUES, kernel_of, nan_guard
from shapewise.rewrite.padding.needs import Needs


class Packed(NamedTuple):
    """A node that goes token by token. Its other inputs are the same for every token."""

    inputs: Mapping[int, Place]
    by_column: Mapping[int, Part]  # inputs that all rows share, such as a table of positions
    outputs: Mapping[int, Place]


@dataclass(frozen=True)
class Plan:
    packed: Mapping[Node, Packed]
    by_row: Collection[Node]  # attention that runs on each row's own tokens
    demands: Collection[Demand]


def planned(grid: Grid, needs: Needs, barred: Container[int] = ()) -> Plan | None:
    """None where no contraction would run on fewer tokens. The nodes whose indices are `barred` stay as they are."""
    flow = grid.flow
    candidates = (
        node for node in flow.nodes if node.index not in barred and grid.activations.intersection(node.outputs)
    )
    packed = {node: found for node in candidates if (found := _packed(grid, needs, node))}
    packed = {node: packed[node] for node in sorted(_with_contractions(grid, packed), key=flow.position.__getitem__)}
    made = ((node.outputs[at], place) for node, each in packed.items() for at, place in each.outputs.items())
    demands = set[Demand]().union(*(needs.proofs.get(name, {}).get(place, ()) for name, place in made))
    if all(isinstance(each, Picked) for each in demands):
        return None  # no mask bears on them
    by_row = []
    for node in flow.nodes:
        if node.index not in barred and (found_by_row := _by_row(grid, needs, node)) is not None:
            by_row.append(node)
            demands |= found_by_row
            for guard in nan_guard(flow, node) or ():  # it goes along with the kernel
                packed.pop(guard, None)
    return Plan(packed, by_row, demands)


def _packed(grid: Grid, needs: Needs, node: Node) -> Packed | None:
    flow, operator = grid.flow, grid.flow.steps[node].operator
    if operator is None or operator.indices or flow.stays_whole(node) or kernel_of(flow, node):
        return None
    for at, name in enumerate(node.inputs):
        for place in grid.places.get(name, ()):
            if not grid.is_matrix(name, place):
                continue
            outputs = grid.onward(node, at, place)
            named = [out for out, each in enumerate(node.outputs[: 1 if grid.takes_a_range(node) else None]) if each]
            if outputs.keys() == set(named) and all(_may_drop(grid, needs, node.outputs[x], outputs[x]) for x in named):
                if flow.node_map(node).is_view or grid.takes_a_range(node):
                    return Packed({0: place}, {}, outputs)
                return _with_inputs(grid, node, outputs)
    return None


def _may_drop(grid: Grid, needs: Needs, name: str, place: Place) -> bool:
    return grid.is_matrix(name, place) and place in needs.proofs.get(name, [place])


def _with_inputs(grid: Grid, node: Node, outputs: Mapping[int, Place]) -> Packed | None:
    flow, first = grid.flow, min(outputs)
    # Integer arithmetic can fail on a value, and such a failure at a padded position must stay.
    if node.op_type in ("Div", "Mod") and flow.facts[node.outputs[0]].dtype not in (*FLOATS, BOOL):
        return None
    by_batch, by_token = (flow.making(node.outputs[first], part) for part in outputs[first].parts)
    if by_batch is None or by_token is None or any(x.link.stated or x.link.shifted for x in (by_batch, by_token)):
        return None
    if not by_batch.inputs.keys() <= by_token.inputs.keys():
        return None
    inputs, by_column = dict[int, Place](), dict[int, Part]()
    for at, token in by_token.inputs.items():
        name = node.inputs[at]
        batch = grid.single_row(name) if grid.batch == 1 else by_batch.inputs.get(at)
        if batch and grid.is_matrix(name, Place(batch, token)):
            inputs[at] = Place(batch, token)
        elif (batch is None or grid.batch == 1) and token.is_whole:
            by_column[at] = token
        else:
            return None
    return Packed(inputs, by_column, outputs)


def _with_contractions(grid: Grid, packed: Mapping[Node, Packed]) -> set[Node]:
    """Those that are connected to a contraction. The others would save less than it takes to gather their tokens."""
    flow = grid.flow
    pending = [node for node in packed if flow.steps[node].contractions]
    found = set(pending)
    while pending:
        node = pending.pop()
        before = (flow.producer.get(name) for name in node.inputs)
        after = (each for name in node.outputs for each in flow.consumers.get(name, ()))
        new = {each for each in (*before, *after) if each is not None and each in packed} - found
        found |= new
        pending += new
    return found


def _by_row(grid: Grid, needs: Needs, node: Node) -> set[Demand] | None:
    """For self-attention on tensors of [batch, seq, width], of which only the result is read."""
    flow, place = grid.flow, grid.at(0, 1)
    kernel = kernel_of(flow, node)
    if kernel is None or kernel.lengths is not None or kernel.projects or any(node.outputs[1:]):
        return None
    tensors, bias = (*node.inputs[: VALUES + 1], node.outputs[0]), flow.tensor(node.inputs[kernel.bias])
    if not all(len(flow.dims(name)) == 3 and place in grid.places.get(name, ()) for name in tensors):
        return None
    if bias.rank != 4 or bias.dtype not in FLOATS or not all(grid.is_matrix(name, place) for name in tensors):
        return None
    if place not in needs.proofs.get(node.outputs[0], ()) or not flow.same(bias.shape[2], grid.seq):
        return None
    proofs = [needs.of_input(node, at, place) for at in (QUERIES, KEYS, VALUES)]
    return None if None in proofs else set[Demand]().union(*filter(None, proofs))

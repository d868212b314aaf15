"""Stretching: rebuilding at another length a tensor that was built for the old one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from shapewise.dims import Size
from shapewise.dims.expr.core import terms_of
from shapewise.graph.records import Node
from shapewise.infer.program import Program
from shapewise.opkit.indexing import Link, Part
from shapewise.opkit.node_map import Action
from shapewise.opkit.walked import WalkedNode
from shapewise.rewrite.reshaping.constants import at_other_sizes, is_like_a_mask, stored_array
from shapewise.rewrite.reshaping.repairs import Change, Stuck, is_layer
from shapewise.rewrite.reshaping.visit import Visit

_DEEPEST = 200  # nodes, which keeps the recursion within Python's limit
_LARGEST_READ = 2**26  # elements


class Copy(NamedTuple):
    """A copy of a node, rebuilt for the new sizes."""

    outputs: Sequence[ir.Value]
    restated: set[tuple[int, int]]  # the inputs and elements that got a new size


class Stretcher:
    def __init__(self, program: Program) -> None:
        """`program` has the inputs at their new sizes."""
        self._source, self._inputs = program.source, program.inputs
        self._made: dict[object, ir.Value] = {}
        self.copies: dict[Node, list[Copy]] = {}
        self.edited: dict[Node, Mapping[int, ir.Value]] = {}  # the rewritten inputs of nodes that the walk has passed

    def stretched(self, visit: Visit, at: int, sizes: Mapping[int, Size], depth: int = 0) -> ir.Value:
        """Rebuild an input with these sizes, by axis. The old tensor stays for its other consumers."""
        flow, consumer, name = visit.flow, visit.node, visit.node.inputs[at]
        if (key := (name, *sorted(sizes.items()))) not in self._made:
            if name in self._inputs and all((self._inputs[name].dims or ())[a] == x for a, x in sizes.items()):
                raise Stuck(consumer, f"gets the old size of {name!r}, since an earlier node could not be followed")
            if name in flow.trace.graph.inputs:
                raise Stuck(consumer, f"meets input {name!r}, which keeps its old size: give it the new one too")
            if depth > _DEEPEST:
                raise Stuck(consumer, "has an operand that takes too many steps to make")
            if flow.made_by(name) in ("", "Constant"):
                self._made[key] = self._stored(visit, name, sizes)
            else:
                producer = replace(visit, node=flow.producer[name], tensors=flow.facts)
                self._made[key] = self._remade(producer, name, sizes, depth)
        return self._made[key]

    def _stored(self, visit: Visit, name: str, sizes: Mapping[int, Size]) -> ir.Value:
        flow, consumer = visit.flow, visit.node
        array, fact = stored_array(flow, self._source, name, _LARGEST_READ), flow.facts[name]
        scalars = {axis: visit.scalar(size) for axis, size in sizes.items()}
        is_state = consumer.op_type in ("LSTM", "GRU", "RNN") and name in consumer.inputs[5:7]
        is_stack = consumer.op_type == "MatMul" and max(sizes) < len(flow.dims(name)) - 2
        is_weight = is_layer(flow, consumer) and not (is_state or is_stack)
        # Indices that count through a flattened grid would point at other cells in a grid of another shape.
        grids = [axis for axis, size in sizes.items() if any(len(monomial) > 1 for monomial in terms_of(size))]
        is_weight |= array is not None and any((array != array.take([0], axis)).any() for axis in grids)
        if array is None or is_weight or (made := at_other_sizes(visit.editor, array, scalars)) is None:
            described = f"{name!r}, which is {fact!r}"
            if array is None or is_weight or not is_like_a_mask(array):
                raise Stuck(consumer, f"has the weight {described}", is_limit=True)
            raise Stuck(consumer, f"has the constant {described}, and its form at other sizes is not clear")
        lengths = " and ".join(dict.fromkeys(map(str, sizes.values())))
        visit.changes.append(Change(consumer, f"the stored {fact!r} is now made for {lengths}", (name, 0)))
        return made

    def _remade(self, visit: Visit, name: str, sizes: Mapping[int, Size], depth: int) -> ir.Value:
        """`visit` is of the tensor's producer, at the old sizes."""
        node, editor, restated = visit.node, visit.editor, set[tuple[int, int]]()
        node_map, output = visit.flow.node_map(node), list(node.outputs).index(name)
        visit.inputs.update(self.edited.get(node, {}))
        wanted: dict[int, dict[int, Size]] = {}
        for axis, size in sizes.items():
            old = visit.flow.dims(name)[axis]
            route = node_map.backward(Part(axis, old), output)
            link = route.link if route.action is Action.SAME else None
            stated = link.stated if link and node.op_type != "Reshape" else _stated_size(visit, axis, old, link)
            if link is None and stated is None:
                is_limit = not node_map.is_view and node.op_type not in ("Range", "Slice", "Concat", "Pad")
                raise Stuck(node, f"gives {name!r} a size of {old}, where {size} is needed", is_limit=is_limit)
            for at, own in link.inputs.items() if link else ():
                if visit.dims(at)[own] != 1:  # else it is broadcast
                    wanted.setdefault(at, {})[own] = size
            if stated:
                restated.add(stated)
                new = editor.add("Cast", visit.scalar(size), to=visit.facts[stated[0]].dtype)
                new = editor.add("Add", node.inputs[0], new) if node.op_type == "Range" else new
                visit.write(*stated, new, f"{old} is now {size}")
        if wanted.keys() & visit.rewritten:
            raise Stuck(node, f"would have to make {name!r} again from an input that has been rewritten already")
        stretched = {at: self.stretched(visit, at, each, depth + 1) for at, each in wanted.items()}
        outputs = editor.copy(node, visit.rewritten | stretched)
        self.copies.setdefault(node, []).append(Copy(outputs, restated))
        return outputs[output]


def _stated_size(visit: Visit, axis: int, old: Size, link: Link | None) -> tuple[int, int] | None:
    """The (input, element) that sets this axis: a Reshape's or Resize's size, or a Range's or Slice's end."""
    node, values = visit.node, visit.values
    if node.op_type == "Reshape":
        return (1, axis) if link and values(1) and values(1)[axis] == old else None
    if node.op_type == "Resize" and 3 in visit.inputs and "axes" not in node.signature.attributes:
        return 3, axis
    if node.op_type == "Range":
        # One that starts at another constant may count back from its end.
        has_plain_start = values(0) in [(0,), (1,)] or (values(0) and not visit.is_fixed(0))
        return (1, 0) if has_plain_start and values(2) == (1,) else None
    if node.op_type != "Slice" or not values(1) or not values(2):
        return None
    known = WalkedNode(node, visit.flow.steps[node])
    axes = [each % known.rank for each in known.ints("axes", 3) or range(len(values(1)))]
    at, steps = axes.index(axis), known.ints("steps", 4) or [1] * len(axes)
    return (2, at) if (values(1)[at], values(2)[at], steps[at]) == (0, old, 1) else None

"""Stretching: rebuilding at another length a tensor that was built for the old one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from shapewise.analysis.flow import Flow
from shapewise.dims import Size
from shapewise.dims.expr.core import terms_of
from shapewise.graph.records import Node
from shapewise.infer.program import Program
from shapewise.opkit.indexing import Link, Part
from shapewise.opkit.node_map import Action
from shapewise.opkit.walked import WalkedNode
from shapewise.rewrite.engine.building import with_element
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.constants import at_other_sizes, is_like_a_mask, stored_array
from shapewise.rewrite.reshaping.repairs import Change, Stuck, is_layer

_DEEPEST = 200  # nodes, which keeps the recursion within Python's limit
_LARGEST_READ = 2**26  # elements


class Copy(NamedTuple):
    """A copy of a node, rebuilt for the new sizes."""

    outputs: Sequence[ir.Value]
    restated: set[tuple[int, int]]  # the inputs and elements that got a new size


class Stretcher:
    def __init__(
        self, flow: Flow, program: Program, editor: Editor, changes: list[Change], size: Callable[[Size], ir.Value]
    ) -> None:
        """`size` writes the nodes that give a size as a scalar."""
        self._flow, self._source, self._editor, self._changes, self._size = flow, program.source, editor, changes, size
        self._inputs = program.inputs  # at their new sizes
        self._made: dict[object, ir.Value] = {}
        self.copies: dict[Node, list[Copy]] = {}
        self.edited: dict[Node, Mapping[int, Operand]] = {}  # the inputs of nodes that the walk has passed

    def stretched(self, consumer: Node, name: str, sizes: Mapping[int, Size], depth: int = 0) -> ir.Value:
        """Rebuild the tensor with these sizes, by axis. The old one stays for its other consumers."""
        if (key := (name, *sorted(sizes.items()))) not in self._made:
            node = self._flow.producer.get(name)
            if name in self._inputs and all((self._inputs[name].dims or ())[a] == x for a, x in sizes.items()):
                raise Stuck(consumer, f"gets the old size of {name!r}, since an earlier node could not be followed")
            if name in self._flow.trace.graph.inputs:
                raise Stuck(consumer, f"meets input {name!r}, which keeps its old size: give it the new one too")
            if depth > _DEEPEST:
                raise Stuck(consumer, "has an operand that takes too many steps to make")
            is_stored = node is None or node.op_type == "Constant"
            self._made[key] = (
                self._stored(consumer, name, sizes) if is_stored or not node else self._remade(node, name, sizes, depth)
            )
        return self._made[key]

    def _stored(self, consumer: Node, name: str, sizes: Mapping[int, Size]) -> ir.Value:
        array, fact = stored_array(self._flow, self._source, name, _LARGEST_READ), self._flow.trace.facts[name]
        scalars = {axis: self._size(size) for axis, size in sizes.items()}
        is_state = consumer.op_type in ("LSTM", "GRU", "RNN") and name in consumer.inputs[5:7]
        is_stack = consumer.op_type == "MatMul" and max(sizes) < len(fact.dims or ()) - 2
        is_weight = is_layer(self._flow, consumer) and not (is_state or is_stack)
        # Indices that count through a flattened grid would point at other cells in a grid of another shape.
        grids = [axis for axis, size in sizes.items() if any(len(monomial) > 1 for monomial in terms_of(size))]
        is_weight |= array is not None and any((array != array.take([0], axis)).any() for axis in grids)
        if array is None or is_weight or (made := at_other_sizes(self._editor, array, scalars)) is None:
            if array is None or is_weight or not is_like_a_mask(array):
                raise Stuck(consumer, f"has the weight {name!r}, which is {fact!r}", is_limit=True)
            raise Stuck(
                consumer, f"has the constant {name!r}, which is {fact!r}, and its form at other sizes is not clear"
            )
        lengths = " and ".join(dict.fromkeys(map(str, sizes.values())))
        self._changes.append(Change(consumer, f"the stored {fact!r} is now made for {lengths}", (name, 0)))
        return made

    def _remade(self, node: Node, name: str, sizes: Mapping[int, Size], depth: int) -> ir.Value:
        editor, inputs, restated = self._editor, dict(self.edited.get(node, {})), set[tuple[int, int]]()
        wanted: dict[int, dict[int, Size]] = {}
        for axis, size in sizes.items():
            old = (self._flow.trace.facts[name].dims or ())[axis]
            route = self._flow.node_map(node).backward(Part(axis, old), list(node.outputs).index(name))
            link = route.link if route.action is Action.SAME else None
            stated = link.stated if link and node.op_type != "Reshape" else self._stated_size(node, axis, old, link)
            if link is None and stated is None:
                is_limit = not self._flow.is_view(node) and node.op_type not in ("Range", "Slice", "Concat", "Pad")
                raise Stuck(node, f"gives {name!r} a size of {old}, where {size} is needed", is_limit=is_limit)
            for at, own in link.inputs.items() if link else ():
                if (self._flow.trace.facts[node.inputs[at]].dims or ())[own] != 1:  # else it is broadcast
                    wanted.setdefault(at, {})[own] = size
            if stated:
                restated.add(stated)
                at, element = stated
                fact, given = self._flow.trace.facts[node.inputs[at]], inputs.get(at, node.inputs[at])
                new = editor.add("Cast", self._size(size), to=fact.dtype)
                new = editor.add("Add", node.inputs[0], new) if node.op_type == "Range" else new
                inputs[at] = with_element(editor, given, int(fact.dims[0]), element, new) if fact.dims else new
                self._changes.append(Change(node, f"{old} is now {size}", (node.inputs[at], element)))
        if any(inputs.get(at, node.inputs[at]) != node.inputs[at] for at in wanted):
            raise Stuck(node, f"would have to make {name!r} again from an input that has been rewritten already")
        inputs |= {at: self.stretched(node, node.inputs[at], each, depth + 1) for at, each in wanted.items()}
        outputs = editor.copy(node, inputs)
        self.copies.setdefault(node, []).append(Copy(outputs, restated))
        return outputs[list(node.outputs).index(name)]

    def _stated_size(self, node: Node, axis: int, old: Size, link: Link | None) -> tuple[int, int] | None:
        """The (input, element) that sets this axis: a Reshape's or Resize's size, or a Range's or Slice's end."""
        values = [self._flow.trace.facts[name].values if name else None for name in node.inputs]
        if node.op_type == "Reshape":
            return (1, axis) if link and values[1] and values[1][axis] == old else None
        if node.op_type == "Resize" and any(node.inputs[3:]) and "axes" not in node.signature.attributes:
            return 3, axis
        if node.op_type == "Range":
            # One that starts at another constant may count back from its end.
            counts_up = (
                values[2] == (1,)
                and values[0] is not None
                and (values[0] in [(0,), (1,)] or node.inputs[0] not in self._flow.fixed)
            )
            return (1, 0) if counts_up else None
        if node.op_type != "Slice" or not values[1] or not values[2]:
            return None
        known = WalkedNode(node, self._flow.steps[node], self._flow.opset)
        axes = [each % known.rank for each in known.ints("axes", 3) or range(len(values[1]))]
        at, steps = axes.index(axis), known.ints("steps", 4) or [1] * len(axes)
        return (2, at) if (values[1][at], values[2][at], steps[at]) == (0, old, 1) else None

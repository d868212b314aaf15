"""Adding a batch to a model that was exported for one row. Each result row is the model's output for that row.

Every tensor keeps its rank, and the batch is merged into one of its axes: its slot. The batch passes only through axes
along which an operator is independent, so a poor slot may cost a Transpose, but cannot change a value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, exact_quotient, product
from shapewise.graph.records import Node
from shapewise.infer.provenance import Place, Provenance
from shapewise.opkit.indexing import Link, Part, places_in_view
from shapewise.opkit.registry import elementwise_operators
from shapewise.opkit.tensor import Shape
from shapewise.opkit.walked import WalkedNode
from shapewise.rewrite.engine.building import reshaped, with_element
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.repairs import Change, Stuck

SHARE_A_RANGE = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_ALONG_AN_AXIS = ("Reduce", "Arg", "Squeeze", "Gather", "Concat", "Softmax", "BatchNormalization")
# These index the batch axis, or include it by default, without meaning to mix rows. They run row by row, in a Loop.
_WITHIN_A_ROW = ("GatherND", "ScatterND", "Compress", "RoiAlign", "MaxRoiPool", "CropAndResize", "MeanVariance")
_BROADCAST_BOTH_WAYS = {*elementwise_operators(broadcasting=True), "MatMul", "FusedMatMul", "Einsum"} - {"PRelu"}
_ACROSS = "works along the batch axis, so it is not clear what it should do with more rows"


class NoRule(Stuck):
    """The node is not known to mix rows, but we have no rule to batch it. The caller falls back on a Loop."""


class Slot(NamedTuple):
    """Where a tensor holds the batch: `axis` is laid out as [outer, batch, the rest]."""

    axis: int
    outer: Size = 1
    is_sure: bool = False  # the input's batch axis provably went here, so a node that works along it mixes rows


class Batcher:
    """For one graph. `slots` are those of its inputs and captures, and `batch` is the batch's size as a vector."""

    def __init__(
        self, flow: Flow, editor: Editor, slots: Mapping[str, Slot], batch: ir.Value, nodes: Iterable[Node]
    ) -> None:
        """`nodes` are in running order, and hold all that the batch can reach."""
        self.flow, self.editor, self.slots, self.batch = flow, editor, dict(slots), batch
        self.changes: list[Change] = []
        without_rule: list[NoRule] = []
        for node in nodes:
            self.node = node
            try:
                if not self.slots.keys().isdisjoint(node.reads):
                    editor.go_to(node)
                    self._batch(node)
            except NoRule as cause:  # a later node may still work along the batch axis, which is a refusal
                without_rule.append(cause)
        if without_rule:
            raise without_rule[0]

    @staticmethod
    def of_model(flow: Flow, editor: Editor, inputs: Mapping[str, int], nodes: Sequence[Node]) -> Batcher:
        """`inputs` gives the batch's axis in each input that has it."""
        graph, (name, axis) = flow.trace.graph, next(iter(inputs.items()))
        editor.go_to(next(iter(graph.nodes), graph), "batch")
        batch = editor.add("Gather", editor.add("Shape", name), [axis])
        batcher = Batcher(flow, editor, {name: Slot(axis, 1, True) for name, axis in inputs.items()}, batch, nodes)
        editor.go_to(graph, "batch")
        made = {name for node in nodes for name in node.outputs}
        for name in (each for each in dict.fromkeys(graph.outputs) if each in made):
            if name in batcher.slots:
                batcher.settle_output(name)
            else:
                batcher.repeat_output(name, inputs)
        return batcher

    def shape(self, name: str) -> Shape:
        if (dims := self.flow.facts[name].dims) is None:
            raise NoRule(self.node, "has a tensor of unknown rank")
        return dims

    def _batch(self, node: Node) -> None:
        name = node.signature.qualified_name
        if name in ("Shape", "Size"):
            self._measure(node)
        elif name == "Reshape":
            self._reshape(node)
        elif name in ("If", "Scan"):
            self._with_bodies(node)
        elif name == "ai.onnx.ml.ZipMap" and self.slots[node.inputs[0]][:2] == (0, 1):  # a map for each row
            pass
        elif node.op_type in SHARE_A_RANGE:
            raise NoRule(node, "would quantise all rows by one range")
        elif name in ("Gather", "GatherND") and (slot := self._pick_within_rows(node)):
            self.changes.append(Change(node, "its indices", outcome=", which now count within each row"))
            self.slots[node.outputs[0]] = slot
        else:
            batched = {at: self.slots[each] for at, each in enumerate(node.inputs) if each in self.slots}
            self._along(node, batched, self._link(node, batched))

    # Sizes

    def _scale(self, rank: int, axis: int) -> ir.Value:
        """A vector of `rank` ones, with the batch size at `axis`."""
        return with_element(self.editor, [1] * rank, rank, axis, self.batch)

    def _row_shape(self, x: Operand, rank: int, axis: int) -> ir.Value:
        return self.editor.add("Div", self.editor.add("Shape", x), self._scale(rank, axis))

    def _measure(self, node: Node) -> None:
        """Rewrite a Shape or a Size so that later nodes still see the sizes of one row."""
        (x,), (y,), editor = node.inputs, node.outputs, self.editor
        if node.op_type == "Size":
            editor.replace(y, editor.add("Div", editor.add("Size", x), editor.add("Gather", self.batch, 0)))
            return
        rank = len(self.shape(x))
        axes = range(rank)[node.attribute("start") : node.attribute("end")]
        editor.replace(y, editor.add("Gather", self._row_shape(x, rank, self.slots[x].axis), list(axes)))

    def _reshape(self, node: Node) -> None:
        (x, target), (y,), editor = node.inputs, node.outputs, self.editor
        entries, old = self.flow.facts[target].values, self.shape(x)
        if target in self.slots or entries is None or None in entries:
            raise NoRule(node, "takes its shape from the data")
        slot, new, data, sizes = self.slots[x], self.shape(y), editor.value(x), editor.value(target)
        if (place := self._best_place(node, slot)) is None:
            data, slot = self.moved(x, Slot(0)), Slot(0)
            if (place := self._best_place(node, slot)) is None:
                raise Stuck(node, "makes a scalar, which has no axis for the batch")
        if self.flow.copied_axes(node):
            axes = np.arange(len(new)).clip(max=len(old) - 1)
            copied = editor.add("Gather", self._row_shape(data, len(old), slot.axis), axes)
            sizes = editor.add("Where", [each == 0 for each in entries], copied, sizes)
        if entries[place.axis] != -1:
            sizes = editor.add("Mul", sizes, self._scale(len(new), place.axis))
            self.changes.append(Change(node, f"axis {place.axis} of its target", (target, place.axis)))
        self.editor.rewire(node, {0: data, 1: sizes})
        self.slots[y] = place

    def _places(self, view: Node, slot: Slot) -> list[Slot]:
        """The slots that the batch can take in a view's output without a Transpose."""
        old, new = self.shape(view.inputs[0]), self.shape(view.outputs[0])
        inner = exact_quotient(old[slot.axis], slot.outer)
        found = () if inner is None else places_in_view(Part(slot.axis, 1, slot.outer, inner), old, new)
        return [Slot(each.axis, each.outer) for each in found]

    def _best_place(self, view: Node, slot: Slot) -> Slot | None:
        """Prefer an axis of size 1, and avoid the last axis, which holds the features."""
        places, new = self._places(view, slot), self.shape(view.outputs[0])
        if ones := [each for each in places if new[each.axis] == 1]:
            return ones[0]._replace(is_sure=slot.is_sure and len(ones) == 1)
        return min(places, key=lambda each: (each.axis == len(new) - 1, each.outer != 1), default=None)

    # Moving the batch

    def _exposed(self, x: str) -> tuple[ir.Value, list[int]]:
        """`x` with its slot split into [outer, batch, rest], and the old axis that each new axis came from."""
        slot, shape, editor = self.slots[x], self.shape(x), self.editor
        inner = exact_quotient(shape[slot.axis], slot.outer)
        axes = [*range(slot.axis), *[slot.axis] * 3, *range(slot.axis + 1, len(shape))]
        sizes = editor.add("Gather", self._row_shape(x, len(shape), slot.axis), axes)
        if not isinstance(fixed := slot.outer if isinstance(slot.outer, int) else inner, int):
            raise NoRule(self.node, "needs the batch apart from two other sizes that it is merged with")
        given, rest = (slot.axis, slot.axis + 2) if isinstance(slot.outer, int) else (slot.axis + 2, slot.axis)
        sizes = editor.add("Div", sizes, [fixed if at == rest else 1 for at in range(len(axes))])
        sizes = with_element(editor, sizes, len(axes), given, fixed)
        return reshaped(editor, x, with_element(editor, sizes, len(axes), slot.axis + 1, self.batch)), axes

    def moved(self, x: str, to: Slot) -> ir.Value:
        """`x` with the batch moved to `to`, which must be the front of an axis unless the batch is there already."""
        slot, rank, editor, data = self.slots[x], len(self.shape(x)), self.editor, self.editor.value(x)
        if slot[:2] == to[:2]:
            return data
        target = editor.add("Mul", self._row_shape(x, rank, slot.axis), self._scale(rank, to.axis))
        if _offset(self.shape(x), slot) != _offset(self.shape(x), to):
            data, axes = self._exposed(x)
            order = [at for at in range(len(axes)) if at != slot.axis + 1]
            order.insert(order.index(axes.index(to.axis)), slot.axis + 1)
            data = editor.add("Transpose", data, perm=order)
        return reshaped(editor, data, target)

    # Operators

    def _link(self, node: Node, batched: Mapping[int, Slot]) -> Link:
        """Choose the axis along which the node takes the batch, so that the fewest inputs need moving."""
        step, node_map = self.flow.steps[node], self.flow.node_map(node)
        links = node_map.links
        if node.op_type == "Squeeze" and not WalkedNode(node, step).ints("axes", 1):
            raise Stuck(node, "drops every axis of size 1, and so the batch axis too")
        if step.index_map is None:
            raise NoRule(node, "has no rule for a batch")
        for at, slot in batched.items():
            is_free = any(link.inputs.get(at) == slot.axis for link in links)
            is_data = at == 0 or node.op_type in ("Concat", "MatMul")
            if slot.is_sure and is_data and not is_free and step.costed and not self._takes_all(node):
                if node.op_type.startswith(_WITHIN_A_ROW):
                    raise NoRule(node, "has no rule for a batch")
                raise (Stuck if links or node.op_type.startswith(_ALONG_AN_AXIS) else NoRule)(node, _ACROSS)

        def fits(link: Link) -> bool:
            """A row cannot be broadcast within an axis that the batch is merged with."""
            if not batched.keys() <= link.inputs.keys() or link.shifted:
                return False
            size = self._size(node, link)
            return node_map.is_view or all(self.shape(node.inputs[at])[link.inputs[at]] == size for at in batched)

        def moves(link: Link) -> tuple[int, bool, int]:
            count = sum(1 + slot.is_sure for at, slot in batched.items() if slot.axis != link.inputs[at])
            return count, self._size(node, link) != 1, min(link.outputs.values())

        if not (fitting := list(filter(fits, links))):
            raise NoRule(node, "has no axis that could take the batch")
        return min(fitting, key=moves)

    def _takes_all(self, node: Node) -> bool:
        """Whether it is a Slice that runs forwards from the first row, as converters write for axes that stay whole."""
        if node.op_type != "Slice" or node.inputs[0] not in self.slots:
            return False
        given = {at: self.flow.facts[name].values or () for at, name in enumerate(node.inputs) if name}
        starts, own, rank = given[1], self.slots[node.inputs[0]].axis, len(self.shape(node.inputs[0]))
        axes, steps = given.get(3, range(len(starts))), given.get(4, [1] * len(starts))
        return all(cut == [0, 1] for axis, *cut in zip(axes, starts, steps) if axis in (own, own - rank))

    def _size(self, node: Node, link: Link) -> Size:
        at, axis = next(iter(link.outputs.items()))
        return self.shape(node.outputs[at])[axis]

    def _along(self, node: Node, batched: Mapping[int, Slot], link: Link) -> None:
        others = [at for at in link.inputs if at not in batched]
        is_mutual = node.op_type in _BROADCAST_BOTH_WAYS  # otherwise the first operand sets the size
        may_stay = [at for at in others if link.broadcasts and (is_mutual or at != min(link.inputs))]
        repeated = [at for at in others if at not in may_stay or self.shape(node.inputs[at])[link.inputs[at]] != 1]
        outers = {slot.outer if slot.axis == link.inputs[at] else 1 for at, slot in batched.items()}
        outer = outers.pop() if len(outers) == 1 and not repeated else 1
        inputs = {at: self.moved(node.inputs[at], Slot(link.inputs[at], outer)) for at in batched}
        for at in repeated:
            name = node.inputs[at]
            if self.shape(name)[link.inputs[at]] != (size := self._size(node, link)):
                raise NoRule(node, "would have to broadcast within a row")
            op_type = "Expand" if size == 1 else "Tile"
            inputs[at] = self.editor.add(op_type, name, self._scale(len(self.shape(name)), link.inputs[at]))
            self.changes.append(Change(node, f"its input {name!r}", outcome=", which is now repeated for each row"))
        if link.stated is not None:
            at, element = link.stated
            scale = self._scale(int(self.shape(node.inputs[at])[0]), element)
            inputs[at] = self.editor.add("Mul", node.inputs[at], scale)
            self.changes.append(Change(node, f"element {element} of its sizes", (node.inputs[at], element)))
        self.editor.rewire(node, inputs)
        is_sure = any(slot.is_sure and slot.axis == link.inputs[at] for at, slot in batched.items())
        if node.op_type == "Flatten":  # which merges the batch's axis with others
            places = self._places(node, Slot(link.inputs[0], outer))
            outer = next((each.outer for each in places if each.axis == link.outputs[0]), 1)
            is_sure &= self._size(node, link) == 1
        self.slots.update({node.outputs[at]: Slot(axis, outer, is_sure) for at, axis in link.outputs.items()})

    def _pick_within_rows(self, node: Node) -> Slot | None:
        """Batch a Gather or GatherND whose indices were folded for a batch of 1, like those into a padding mask."""
        (x, indices), (y,), editor = node.inputs, node.outputs, self.editor
        if x not in self.slots or self.shape(indices)[:1] != (1,):
            return None
        slot, shape, rank = self.slots[x], self.shape(x), len(self.shape(indices))
        if node.op_type == "GatherND":
            if indices in self.slots or slot.axis or shape[0] != 1 or rank < 2 or node.attribute("batch_dims"):
                return None
            rows = editor.add("Range", 0, editor.add("Gather", self.batch, 0), 1)
            first_column = np.eye(int(self.shape(indices)[-1]), dtype="i8")[0]
            offsets = editor.add("Mul", editor.add("Reshape", rows, [-1, *[1] * (rank - 1)]), first_column)
            editor.rewire(node, {1: editor.add("Add", editor.add("Mul", indices, 1 - first_column), offsets)})
            return slot
        axis = node.attribute("axis", 0) % len(shape)
        if slot.axis != axis or slot.is_sure or (indices in self.slots and (axis or editor.opset < 12)):
            return None
        sizes = editor.add("Gather", self._row_shape(x, len(shape), axis), sorted([axis, *range(len(shape))]))
        data = self.moved(x, Slot(axis))
        by_row = reshaped(editor, data, with_element(editor, sizes, len(shape) + 1, axis, self.batch))
        if indices in self.slots:
            own = editor.add_with_axes("Unsqueeze", self.moved(indices, Slot(0)), [rank])
            picked = editor.add("GatherND", by_row, editor.add("Cast", own, to=TensorProto.INT64), batch_dims=1)
        else:
            picked = editor.add("Gather", by_row, editor.add("Gather", indices, 0), axis=axis + 1)
        editor.replace(y, picked)
        return Slot(axis)

    # Bodies

    def _with_bodies(self, node: Node) -> None:
        """An If whose condition is the same for all rows, or a Scan whose state alone has the batch."""
        traces = [body.trace for body in self.flow.steps[node].bodies]
        states = 0 if node.op_type == "If" else len(node.inputs) - node.attribute("num_scan_inputs")
        is_plain = len(traces) == len(node.signature.bodies) and "scan_output_axes" not in node.signature.attributes
        if not is_plain or not self.slots.keys().isdisjoint(node.inputs[states:]):
            raise NoRule(node, "may take another course for each row")
        given = {at: self.slots[name] for at, name in enumerate(node.inputs[:states]) if name in self.slots}
        inner = []
        for trace in traces:
            slots = {name: self.slots[name] for name in trace.graph.captures if name in self.slots}
            slots |= {trace.graph.inputs[at]: slot for at, slot in given.items()}
            inner.append(batcher := Batcher(Flow(trace), self.editor, slots, self.batch, trace.graph.nodes))
            self.changes += batcher.changes
        made = dict(given)
        for batcher in inner:
            for at, name in enumerate(batcher.flow.trace.graph.outputs):
                if name in batcher.slots and at not in made:
                    if at < states:
                        raise NoRule(node, "has a state that starts the same for all rows")
                    made[at] = batcher.slots[name]
        for batcher in inner:
            batcher.end_body(node, made)
        stacked = node.op_type == "Scan"
        for at, slot in made.items():
            self.slots[node.outputs[at]] = slot._replace(axis=slot.axis + (stacked and at >= states))

    def end_body(self, owner: Node, outputs: Mapping[int, Slot]) -> None:
        """Move the batch to these slots in the body's outputs. An empty output needs no batch."""
        self.node, graph = owner, self.flow.trace.graph
        self.editor.go_to(graph, owner.name)
        for at, slot in outputs.items():
            if (name := graph.outputs[at]) not in self.slots:
                if 0 not in self.shape(name):
                    raise NoRule(owner, "ends a branch with an output that has no batch, where the other's has one")
            elif self.slots[name][:2] != slot[:2]:
                if slot.outer != 1 or graph.outputs.count(name) > 1:
                    raise NoRule(owner, "ends its branches with the batch at different places")
                self.editor.replace_output(at, self.moved(name, slot))

    def settle_output(self, name: str) -> None:
        """Move an output's batch to an axis of size 1. Without one, it must already lead the first axis."""
        slot, shape = self.slots[name], self.shape(name)
        self.node = node = self.flow.producer[name]
        if shape[slot.axis] == 1 or (1 not in shape and slot[:2] == (0, 1)):
            return
        if 1 not in shape:
            raise Stuck(node, f"makes the output {name!r}, which has no axis for the batch")
        settled = Slot(shape.index(1))
        self._replace_output(name, self.moved(name, settled), settled)

    def repeat_output(self, name: str, inputs: Mapping[str, int]) -> None:
        """Expand an output that depends only on shapes, along the axis whose size was read from the batch axis."""
        shape, provenance = self.flow.shape(name) or (), Provenance(self.flow.trace)
        for axis in (axis for axis, size in enumerate(shape) if size == 1):
            origins = {each.place for each in provenance.causes([Place(name, axis)])}
            if any(Place(*each) in origins for each in inputs.items()):
                self._replace_output(name, self.editor.add("Expand", name, self._scale(len(shape), axis)), Slot(axis))
                return

    def _replace_output(self, name: str, new: ir.Value, slot: Slot) -> None:
        self.editor.replace_output(self.flow.trace.graph.outputs.index(name), new)
        self.slots[name] = slot


def _offset(shape: Shape, slot: Slot) -> Size:
    """The number of blocks outside the batch in memory. A Reshape moves it between slots with equal offsets."""
    return product(shape[: slot.axis]) * slot.outer

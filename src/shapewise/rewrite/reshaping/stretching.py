"""Stretching: rebuilding at another length a tensor that was built for the old one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.dims import Size, total
from shapewise.graph.records import Node
from shapewise.infer.program import Program
from shapewise.opkit.indexing import Part
from shapewise.opkit.node_map import Action
from shapewise.opkit.walked import WalkedNode
from shapewise.rewrite.reshaping.constants import at_other_sizes, is_like_a_mask, is_uniform, stored_array
from shapewise.rewrite.reshaping.grids.folding import Folder
from shapewise.rewrite.reshaping.grids.forms import lines_of, shows_levels
from shapewise.rewrite.reshaping.grids.pieces import is_flattened, pieces_of
from shapewise.rewrite.reshaping.grids.regridding import regridded
from shapewise.rewrite.reshaping.grids.tables import resized_again, resized_by_scales
from shapewise.rewrite.reshaping.layouts import Layout, part_of, plain, through_view, whole
from shapewise.rewrite.reshaping.repairs import Change, Stuck, is_layer
from shapewise.rewrite.reshaping.visit import Visit

_DEEPEST = 200  # nodes, which keeps the recursion within Python's limit
_LARGEST_READ = 2**26  # elements


class Copy(NamedTuple):
    """A copy of a node, rebuilt for the new sizes."""

    outputs: Sequence[ir.Value]
    restated: set[tuple[int, int]]  # the inputs and elements that got a new size


class Stretcher:
    def __init__(self, program: Program, folder: Folder) -> None:
        """`program` has the inputs at their new sizes."""
        self._source, self._inputs, self._folder = program.source, program.inputs, folder
        self._made: dict[object, ir.Value] = {}
        self._grids: set[str] = set()
        self.copies: dict[Node, list[Copy]] = {}
        self.edited: dict[Node, Mapping[int, ir.Value]] = {}  # the rewritten inputs of nodes that the walk has passed

    def stretched(self, visit: Visit, at: int, layouts: Mapping[int, Layout], depth: int = 0) -> ir.Value:
        """Rebuild an input with these layouts, by axis. The old tensor stays for its other consumers."""
        flow, consumer, name = visit.flow, visit.node, visit.node.inputs[at]
        if (key := (name, visit.places, *sorted(layouts.items()))) not in self._made:
            dims = self._inputs[name].dims if name in self._inputs else None
            if dims and all(dims[axis] == whole(each).new for axis, each in layouts.items()):
                raise Stuck(consumer, f"gets the old size of {name!r}, since an earlier node could not be followed")
            if name in flow.trace.graph.inputs:
                raise Stuck(consumer, f"meets input {name!r}, which keeps its old size: give it the new one too")
            if depth > _DEEPEST:
                raise Stuck(consumer, "has an operand that takes too many steps to make")
            if flow.made_by(name) in ("", "Constant"):
                self._made[key] = self._stored(visit, name, layouts)
            elif (grid := self._folded_grid(visit, name, layouts)) is not None:
                self._made[key] = grid
            else:
                producer = replace(visit, node=flow.producer[name], tensors=flow.facts)
                self._made[key] = self._remade(producer, name, layouts, depth)
        visit.checked.update(self._grids & {name})
        return self._made[key]

    def is_grid(self, visit: Visit, at: int, layouts: Mapping[int, Layout]) -> bool:
        """Whether the values of an input show that it was made for these layouts, before anything requires that."""
        array = self._folder.array(visit.node.inputs[at])
        return array is not None and shows_levels(lines_of(array, layouts, visit))

    def _folded_grid(self, visit: Visit, name: str, layouts: Mapping[int, Layout]) -> ir.Value | None:
        array = None if _is_weight(visit, name, layouts) else self._folder.array(name)
        if array is None or all(is_uniform(array, axis) for axis in layouts):
            return None
        return self._grid(visit, name, array, layouts)

    def _grid(self, visit: Visit, name: str, array: NDArray[Any], layouts: Mapping[int, Layout]) -> ir.Value | None:
        """A count may run through a whole axis, as positions do past a class token, or start again in each block."""
        unbroken = {axis: plain(*whole(each)) for axis, each in layouts.items()}
        made = regridded(visit, array, unbroken) or (regridded(visit, array, layouts) if layouts != unbroken else None)
        if made is not None:
            self._grids.add(name)
            _report(visit, name, layouts, "made")
        return made

    def _stored(self, visit: Visit, name: str, layouts: Mapping[int, Layout]) -> ir.Value:
        array, described = (
            stored_array(visit.flow, self._source, name, _LARGEST_READ),
            f"{name!r}, which is {visit.flow.facts[name]!r}",
        )
        if array is not None and not _is_weight(visit, name, layouts):
            sizes = {axis: whole(each).new for axis, each in layouts.items()}
            is_plain = all(is_uniform(array, axis) for axis, size in sizes.items() if is_flattened(size))
            scalars = {axis: visit.scalar(size) for axis, size in sizes.items()}
            if is_plain and (made := at_other_sizes(visit.editor, array, scalars)):
                _report(visit, name, layouts, "made")
                return made
            if made := self._grid(visit, name, array, layouts):
                return made
            if table := resized_again(visit, array, layouts):
                _report(visit, name, layouts, f"{table[1]},")
                return table[0]
            if is_plain and is_like_a_mask(array):
                raise Stuck(visit.node, f"has the constant {described}, and its form at other sizes is not clear")
            if any(len(piece.cells) > 1 for piece in pieces_of(array, layouts)):
                described += ": it is no grid, and no table that was enlarged (shrinking one loses its values)"
        raise Stuck(visit.node, f"has the weight {described}", is_limit=True)

    def _remade(self, visit: Visit, name: str, layouts: Mapping[int, Layout], depth: int) -> ir.Value:
        """`visit` is of the tensor's producer, at the old sizes."""
        node, editor, restated = visit.node, visit.editor, set[tuple[int, int]]()
        node_map, output = visit.flow.node_map(node), list(node.outputs).index(name)
        visit.inputs.update(self.edited.get(node, {}))
        if not visit.rewritten and (resized := resized_by_scales(visit, layouts)):
            return resized
        wanted: dict[int, dict[int, Layout]] = {}
        for axis, layout in layouts.items():
            old, size = whole(layout)
            route = node_map.backward(Part(axis, old), output)
            link = route.link if route.action is Action.SAME else None
            if node.op_type == "Slice" and (not link or link.stated) and _is_cropped(visit, is_whole=bool(link)):
                link = None
            stated = link.stated if link and node.op_type != "Reshape" else _stated_size(visit, axis, old)
            if link:
                sources = [(at, own, layout) for at, own in link.inputs.items() if visit.dims(at)[own] != 1]
            else:
                sources = list(_sources(visit, axis, layouts))
            if not link and not sources and (stated is None or node_map.is_view):
                is_limit = not node_map.is_view and node.op_type not in ("Range", "Slice", "Concat", "Pad")
                raise Stuck(node, f"gives {name!r} a size of {old}, where {size} is needed", is_limit=is_limit)
            for at, own, part in sources:
                wanted.setdefault(at, {})[own] = part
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


def _is_cropped(visit: Visit, *, is_whole: bool) -> bool:
    """Whether a Slice goes on cutting a table that a Resize made, which may instead have followed the old size."""
    if visit.flow.made_by(visit.origin(0, "Slice", "Transpose", "Add", "Mul")) != "Resize":
        return False
    follow = "the table is resized to the new size" if is_whole else None
    return not visit.follows("crops a resized table", "the table keeps its size, and is cropped", follow)


def _is_weight(visit: Visit, name: str, layouts: Mapping[int, Layout]) -> bool:
    flow, consumer = visit.flow, visit.node
    is_state = consumer.op_type in ("LSTM", "GRU", "RNN") and name in consumer.inputs[5:7]
    is_stack = consumer.op_type == "MatMul" and max(layouts) < len(flow.dims(name)) - 2
    # A soft argmax multiplies by the coordinates of an image's cells.
    is_points = consumer.op_type == "MatMul" and name == consumer.inputs[1] and flow.dims(name)[1:] == (2,)
    is_points &= all(is_flattened(whole(each).new) for each in layouts.values())
    return is_layer(flow, consumer) and not (is_state or is_stack or is_points)


def _report(visit: Visit, name: str, layouts: Mapping[int, Layout], how: str) -> None:
    lengths = " and ".join(dict.fromkeys(str(whole(each).new) for each in layouts.values()))
    what = f"the stored {visit.flow.facts[name]!r} is now {how} for {lengths}"
    visit.changes.append(Change(visit.node, what, (name, 0)))


def _sources(visit: Visit, axis: int, layouts: Mapping[int, Layout]) -> Iterator[tuple[int, int, Layout]]:
    """(input, axis, layout) of what a view merges into this axis of its output, or a Concat joins along it."""
    node, found = visit.node, list[tuple[int, int, Layout]]()
    if visit.flow.node_map(node).is_view:
        axes = [layouts.get(at) or plain(size, size) for at, size in enumerate(visit.flow.dims(node.outputs[0]))]
        found = [(0, *each) for each in enumerate(through_view(axes, visit.dims()) or ())]
    elif node.op_type == "Concat" and axis == visit.axis:
        lengths = [visit.dims(at)[axis] for at in visit.inputs]
        for at, length in enumerate(lengths):
            if (part := part_of(layouts[axis], total(lengths[:at]), length)) is None:
                return
            found.append((at, axis, part))
    yield from (each for each in found if whole(each[2]).varies)


def _stated_size(visit: Visit, axis: int, old: Size) -> tuple[int, int] | None:
    """The (input, element) that sets this axis: a Reshape's or Resize's size, or a Range's or Slice's end."""
    node, values = visit.node, visit.values
    if node.op_type == "Reshape":
        return (1, axis) if values(1) and values(1)[axis] == old else None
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

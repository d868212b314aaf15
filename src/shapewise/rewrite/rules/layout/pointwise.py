"""A change of layout that is made before element-wise operators and changed again after them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from shapewise.opkit.tensor import Shape
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.rules.layout.transposes import transposed
from shapewise.rewrite.rules.layout.views import RESHAPES, permutation, view_like
from shapewise.rewrite.rules.operands import ELEMENTWISE, operand, rebuilt

_LARGEST_REGION = 16  # without a limit, each layer would walk the whole residual stream before it


class _Region(NamedTuple):
    """Element-wise nodes whose values nothing else reads."""

    nodes: list[ir.Node]  # in running order
    entries: list[ir.Node]  # the changes of layout that feed them
    others: list[ir.Value]  # their remaining operands


def _region_before(edit: Edit, end: ir.Node, entry_types: Sequence[str]) -> _Region | None:
    if edit.opset < 7 or edit.producer(end.inputs[0], *ELEMENTWISE) is None:
        return None
    region, shape = _Region([], [], []), edit.fact(end.inputs[0]).shape
    seen: set[ir.Value] = set()

    def visit(value: ir.Value) -> None:
        seen.add(value)
        node = edit.producer(value, *ELEMENTWISE, *entry_types, shared=True)
        if node is None or len(seen) > 2 * _LARGEST_REGION or not edit.same(edit.fact(value).shape, shape):
            region.others.append(value)
        elif node.op_type in entry_types:
            region.entries.append(node)
        else:
            for each in node.inputs:
                if each is not None and each not in seen:
                    visit(each)
            region.nodes.append(node)

    visit(operand(end))
    if not shape and any(node.op_type == "Clip" for node in region.nodes):  # whose bounds must stay scalars
        return None
    inside = {end, *region.nodes}
    made = [node.outputs[0] for node in (*region.nodes, *region.entries)]
    is_closed = all(not value.is_graph_output() and inside.issuperset(value.consumers()) for value in made)
    return region if region.entries and is_closed else None


def _without_entries(edit: Edit, region: _Region, fits: Callable[[Shape], bool]) -> ir.Value | None:
    """The region's result in the layout from before its entries, if the shape of each other operand `fits` that."""
    if not all(fits(edit.fact(value).shape) for value in region.others):
        return None
    new: dict[ir.Value | None, ir.Value] = {node.outputs[0]: operand(node) for node in region.entries}
    for node in region.nodes:
        new[node.outputs[0]] = rebuilt(edit, node, *(new.get(value, value) for value in node.inputs))
    return new[region.nodes[-1].outputs[0]]


@rule("TransposeAcrossElementwise", "Transpose")
def transpose_across_elementwise(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge the Transposes before and after element-wise operators."""
    region = _region_before(edit, node, ["Transpose"])
    if region is None:
        return None
    inner = permutation(edit, region.entries[0])
    if any(permutation(edit, entry) != inner for entry in region.entries):
        return None
    result = _without_entries(edit, region, lambda shape: all(size == 1 for size in shape))
    return None if result is None else transposed(edit, result, [inner[axis] for axis in permutation(edit, node)])


@rule("ViewAcrossElementwise", *RESHAPES)
def view_across_elementwise(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge the views before and after element-wise operators."""
    region = _region_before(edit, node, RESHAPES)
    if region is None:
        return None
    source, middle = edit.fact(region.entries[0].inputs[0]).shape, edit.fact(node.inputs[0]).shape
    builder = view_like(edit, node, source)
    if builder is None or not all(edit.same(edit.fact(entry.inputs[0]).shape, source) for entry in region.entries):
        return None

    def fits(shape: Shape) -> bool:
        """It may vary only along last axes that the two layouts share."""
        varying = next((len(shape) - axis for axis, size in enumerate(shape) if size != 1), 0)
        return len(shape) <= len(source) and edit.same(source[::-1][:varying], middle[::-1][:varying])

    result = _without_entries(edit, region, fits)
    return None if result is None else builder(result)

"""Transposes in a row, and beside views that only add or drop axes of size 1."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.layout.views import RESHAPES, operand, permutation, view_like


def transposed(edit: Edit, x: ir.Value, order: Sequence[int]) -> ir.Value:
    return x if list(order) == sorted(order) else edit.add("Transpose", x, perm=list(order))


@rule("TransposeChain", "Transpose")
def transpose_chain(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge two Transposes in a row into one or none."""
    first = edit.maker(node.inputs[0], "Transpose", shared=True)
    if first is None:
        return None
    inner = permutation(edit, first)
    return transposed(edit, operand(first), [inner[axis] for axis in permutation(edit, node)])


def _origins(edit: Edit, node: ir.Node) -> dict[int, int] | None:
    """For each output axis whose size is not 1, in order, its input axis. None where axes are merged or split."""
    source, result = edit.fact(node.inputs[0]).dims, edit.fact(node.outputs[0]).dims
    if source is None or result is None:
        return None
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (source, result))
    if node.op_type == "Transpose":
        order = permutation(edit, node)
        return {axis: order[axis] for axis in new}
    return dict(zip(new, old)) if edit.same([source[at] for at in old], [result[at] for at in new]) else None


@rule("TransposeUnitAxes", "Transpose", *RESHAPES)
def transpose_unit_axes(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Shorten a run of Transposes and of views that only add or drop axes of size 1."""
    earlier = edit.maker(node.inputs[0], "Transpose", *RESHAPES)
    if earlier is None or (last := _origins(edit, node)) is None:
        return None
    axes, run = list(last.values()), [node]
    while earlier is not None and (origins := _origins(edit, earlier)) is not None and origins.keys() == set(axes):
        axes = [origins[axis] for axis in axes]
        run.append(earlier)
        earlier = edit.maker(earlier.inputs[0], "Transpose", *RESHAPES)
    if all(each.op_type != "Transpose" for each in run):
        return None
    x = operand(run[-1])
    source, result = edit.fact(x).shape, edit.fact(node.outputs[0]).shape
    units = [axis for axis in range(len(source)) if axis not in axes]
    if len(source) == len(result) and len(run) > 1:
        return transposed(edit, x, [axes.pop(0) if axis in last else units.pop(0) for axis in range(len(result))])
    order = [axis if axis in units else axes.pop(0) for axis in range(len(source))]
    builder = view_like(edit, node, tuple(source[axis] for axis in order))
    return builder(transposed(edit, x, order)) if builder and len(run) > 2 else None


@rule("TransposeGather", "Gather")
def transpose_gather(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Transpose that moves only the axis which a Gather of one index then drops."""
    first = edit.maker(node.inputs[0], "Transpose")
    if first is None or edit.fact(node.inputs[1]).rank:
        return None
    order = permutation(edit, first)
    axis = order.pop(node.attributes.get_int("axis", 0))
    return edit.add("Gather", first.inputs[0], node.inputs[1], axis=axis) if order == sorted(order) else None

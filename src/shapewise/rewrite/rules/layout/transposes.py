"""Transposes in a row, and beside views that only add or drop axes of size 1."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import op, var
from shapewise.rewrite.rules.layout.views import MOVES, permutation, view_like
from shapewise.rewrite.rules.operands import operand


def transposed(edit: Edit, x: ir.Value, order: Sequence[int]) -> ir.Value:
    return x if list(order) == sorted(order) else edit.add("Transpose", x, perm=list(order))


@rule("TransposeChain", op.Transpose(op.Transpose(var("x")).shared().as_node("first")))
def transpose_chain(edit: Edit, node: ir.Node, first: ir.Node, x: ir.Value) -> ir.Value:
    """Merge two Transposes in a row into one or none."""
    inner = permutation(edit, first)
    return transposed(edit, x, [inner[axis] for axis in permutation(edit, node)])


def _origins(edit: Edit, node: ir.Node) -> dict[int, int] | None:
    """For each output axis whose size is not 1, in order, its input axis. None where axes are merged or split."""
    if not _has_as_many_long_axes(edit, node):
        return None
    known, axes = edit.index_map(node), _long_axes(edit, node.outputs[0])
    origins = {axis: source for axis in axes if (source := known.source_axis(axis)) is not None}
    return origins if len(origins) == len(axes) else None


def _long_axes(edit: Edit, value: ir.Value | None) -> list[int]:
    return [axis for axis, size in enumerate(edit.fact(value).shape) if size != 1]


def _has_as_many_long_axes(edit: Edit, node: ir.Node) -> bool:
    values = node.inputs[0], node.outputs[0]
    is_known = all(edit.fact(value).dims is not None for value in values)
    return is_known and len({len(_long_axes(edit, value)) for value in values}) == 1


@rule("TransposeUnitAxes", *MOVES)
def transpose_unit_axes(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Shorten a run of Transposes and of views that only add or drop axes of size 1."""
    earlier = edit.producer(node.inputs[0], *MOVES)
    if earlier is None or not _has_as_many_long_axes(edit, earlier) or (last := _origins(edit, node)) is None:
        return None
    axes, run = list(last.values()), [node]
    while earlier is not None and (origins := _origins(edit, earlier)) is not None and origins.keys() == set(axes):
        axes = [origins[axis] for axis in axes]
        run.append(earlier)
        earlier = edit.producer(earlier.inputs[0], *MOVES)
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


@rule("TransposeGather", op.Gather(op.Transpose(var("x")).as_node("first"), var("index", []), axis=var("axis")))
def transpose_gather(edit: Edit, first: ir.Node, x: ir.Value, index: ir.Value, axis: int) -> ir.Value:
    """Remove a Transpose that moves only the axis which a Gather of one index then drops."""
    order = permutation(edit, first)
    dropped = order.pop(axis)
    if order != sorted(order):
        raise Mismatch("its Transpose moves other axes too")
    return edit.add("Gather", x, index, axis=dropped)

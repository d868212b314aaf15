"""Nodes that keep the elements in their order, and change only the shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from shapewise.dims import Size, le, ne, product
from shapewise.graph.dtypes import BFLOAT16
from shapewise.opkit.tensor import Shape
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.rules.operands import operand
from shapewise.rewrite.rules.shape_arithmetic import constant_target

Builder: TypeAlias = Callable[[ir.Value], ir.Value]

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
MOVES = ("Transpose", *RESHAPES)
_COPIES = ("Gather", "Slice", "Expand", "Tile", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
VIEWS = (*MOVES, *_COPIES)  # `is_view` says whether a given node is one


def permutation(edit: Edit, node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("perm") or range(edit.fact(node.inputs[0]).rank)[::-1])


def is_view(edit: Edit, node: ir.Node) -> bool:
    """Whether a node of one of VIEWS gives each element of its input once, in the same order."""
    if node.op_type in RESHAPES:
        return True
    source, result = edit.fact(node.inputs[0]), edit.fact(node.outputs[0])
    if source.dims is None or result.dims is None:
        return False
    if node.op_type == "Transpose":
        moved = [axis for axis in permutation(edit, node) if not edit.holds(le(source.shape[axis], 1))]
        return moved == sorted(moved)
    if node.op_type == "Gather":
        length, indices = source.shape[node.attributes.get_int("axis", 0)], edit.fact(node.inputs[1])
        if not isinstance(length, int) or indices.size != length:
            return False
        return length == 1 or [index % length for index in indices.ints or ()] == list(range(length))
    if node.op_type == "Slice":
        steps = edit.ints(node, "steps", 4, ())
        axes = edit.ints(node, "axes", 3, range(len(steps or ())))
        if steps is None or axes is None or any(source.shape[at] != 1 for at, step in zip(axes, steps) if step < 0):
            return False
    if node.op_type.startswith("Reduce") and not edit.may_flip_zero(node.outputs[0]):  # a sum starts from 0
        return False
    return edit.same([source.size], [result.size])


def _added_ones(edit: Edit, short: Sequence[Size], long: Sequence[Size]) -> list[int] | None:
    """The axes of size 1 that make `long` out of `short`."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if not edit.same(short[axis - len(axes) :][:1], [size]):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(short) + len(axes) == len(long) else None


def view_builder(edit: Edit, source: Shape, result: Shape) -> Builder | None:
    """How to get from one shape to another of the same size, in at most one node that reads no computed sizes."""
    if edit.same(source, result):
        return lambda x: x
    if added := _added_ones(edit, source, result):
        return lambda x: edit.add_with_axes("Unsqueeze", x, added)
    if dropped := _added_ones(edit, result, source):
        return lambda x: edit.add_with_axes("Squeeze", x, dropped)
    if (target := constant_target(edit, source, result)) is not None:
        return lambda x: edit.add("Reshape", x, target)
    if len(result) == 2 and edit.opset >= 9:  # before that, Flatten takes only floats
        for axis in range(len(source) + 1):
            if edit.same([product(source[:axis]), product(source[axis:])], result):
                return lambda x: edit.add("Flatten", x, axis=axis)
    return None


def _target_fits(edit: Edit, reshape: ir.Node, source: Shape | None) -> bool:
    """Whether its target means the same for another input. A 0 in it copies a size from the input."""
    before, after = edit.fact(reshape.inputs[0]).dims or (), edit.fact(reshape.outputs[0]).dims or ()
    target = edit.fact(operand(reshape, 1))
    if reshape.attributes.get_int("allowzero", 0):  # next to a 0, a -1 depends on the input's other sizes
        entries = target.elements if target.is_small else (None,)
        others = [entry for entry in entries if entry != -1]
        return None not in entries and (len(others) == len(entries) or edit.at_least_one(*others))
    return target.is_small and all(
        (entry is not None and edit.holds(ne(entry, 0)))
        or any(edit.same([size], (source or ())[axis : axis + 1]) for size in before[axis:][:1] + after[axis:][:1])
        for axis, entry in enumerate(target.elements)
    )


def view_like(edit: Edit, node: ir.Node, source: Shape | None) -> Builder | None:
    """How to make a view's output from the same elements in another shape, in at most one node."""
    result = edit.fact(node.outputs[0])
    is_portable = result.dtype <= BFLOAT16 or edit.opset >= 21  # before 21, not every view takes the narrow types
    builder = None if source is None or result.dims is None else view_builder(edit, source, result.dims)
    if builder and is_portable:
        return builder
    if node.op_type == "Reshape" and _target_fits(edit, node, source):
        allowzero = node.attributes.get_int("allowzero")
        return lambda x: edit.add("Reshape", x, node.inputs[1], allowzero=allowzero)
    return None


@rule("ViewChain", *VIEWS)
def view_chain(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge a run of Reshape, Flatten, Squeeze, Unsqueeze and other views into one node or none."""
    sources = [operand(node)]
    # An earlier view may have other consumers, since keeping a view costs nothing.
    while (earlier := edit.producer(sources[-1], *VIEWS, shared=True)) and is_view(edit, earlier):
        sources.append(operand(earlier))
    if len(sources) > 1 and is_view(edit, node):
        for source in sources[:0:-1]:
            if builder := view_like(edit, node, edit.fact(source).dims):
                return builder(source)
    return None


@rule("PlainView", "Reshape", *_COPIES)
def plain_view(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Use a plain view for a Gather, Slice, Expand, reduction or computed Reshape that only changes the shape."""
    if (node.op_type == "Reshape" and edit.is_constant(node.inputs[-1])) or not is_view(edit, node):
        return None
    result = edit.fact(node.outputs[0])
    builder = view_builder(edit, edit.fact(node.inputs[0]).shape, result.shape)
    return builder(operand(node)) if builder and result.dtype <= BFLOAT16 else None

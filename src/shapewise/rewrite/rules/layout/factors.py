"""Which original axes each axis of a tensor is made of, followed through moves: views and Transposes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from shapewise.dims import Size, exact_quotient, product
from shapewise.opkit.indexing import overlaps
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.rules.layout.transposes import transposed
from shapewise.rewrite.rules.layout.views import MOVES, permutation, view_builder


@dataclass(eq=False)
class Factor:
    """An axis, or a part of one. Where some view splits it, it gets `parts`, for every layout that holds it."""

    size: Size
    parts: tuple[Factor, ...] = ()


Axis: TypeAlias = tuple[Factor, ...]  # the outermost first; an axis of size 1 has none
Layout: TypeAlias = tuple[Axis, ...]


class ValueWithLayout(NamedTuple):
    value: ir.Value
    layout: Layout


def leaves(*axes: Iterable[Factor]) -> Axis:
    """The factors that no view has split, in order."""
    return tuple(leaf for axis in axes for each in axis for leaf in (leaves(each.parts) if each.parts else (each,)))


def size_of(axis: Axis) -> Size:
    return product(factor.size for factor in axis)


def fresh(shape: Iterable[Size]) -> Layout:
    return tuple(() if size == 1 else (Factor(size),) for size in shape)


def regrouped(edit: Edit, layout: Layout, shape: Sequence[Size]) -> Layout | None:
    """The layout of a view of this shape. None where it cuts across the factors, as [2,3] to [3,2] does."""
    factors = leaves(*layout)
    found = overlaps([each.size for each in factors], shape, lambda left, right: edit.same([left], [right]))
    if found is None or any(len(each.source) > 1 for each in found):
        return None
    axes: list[list[Factor]] = [[] for _ in shape]
    for at, factor in enumerate(factors):
        own = [each for each in found if at in each.source]
        if len(own) > 1:
            factor.parts = tuple(Factor(each.size) for each in own)
        for each, part in zip(own, factor.parts or [factor]):
            axes[each.axis].append(part)
    return tuple(map(tuple, axes))


def before(edit: Edit, move: ir.Node, layout: Layout) -> Layout | None:
    """The layout of a move's input, given that of its output."""
    if move.op_type != "Transpose":
        return regrouped(edit, layout, edit.simplest_shape(move.inputs[0]))
    order = permutation(edit, move)
    return tuple(layout[order.index(axis)] for axis in range(len(order)))


def after(edit: Edit, move: ir.Node, layout: Layout) -> Layout | None:
    """The layout of a move's output, given that of its input."""
    if move.op_type != "Transpose":
        return regrouped(edit, layout, edit.simplest_shape(move.outputs[0]))
    return tuple(layout[axis] for axis in permutation(edit, move))


def upstream(edit: Edit, tensor: ValueWithLayout) -> ValueWithLayout:
    """The tensor before any views, Transposes, Expands and Tiles. Its layout lacks the factors that only repeat it."""
    while node := edit.producer(tensor.value, *MOVES, "Expand", "Tile", shared=True):
        source = node.inputs[0]
        if source is None or edit.fact(source).dims is None:
            break
        is_move = node.op_type in MOVES
        layout = before(edit, node, tensor.layout) if is_move else _unrepeated(edit, node, tensor.layout)
        if layout is None:
            break
        tensor = ValueWithLayout(source, layout)
    return tensor


def _unrepeated(edit: Edit, node: ir.Node, layout: Layout) -> Layout | None:
    source, result = edit.simplest_shape(node.inputs[0]), edit.simplest_shape(node.outputs[0])
    axes = []
    for old, new, axis in zip(source[::-1], result[::-1], layout[::-1]):
        if old == 1 or edit.same([old], [new]):
            axes.append(() if old == 1 else axis)
            continue
        copies = exact_quotient(new, old) if node.op_type == "Tile" else None
        if copies is None or (both := regrouped(edit, (axis,), [copies, old])) is None:
            return None
        axes.append(both[1])
    return tuple(axes[::-1])


class Arranger:
    """Adds the nodes that bring tensors into other layouts. Their sizes are read from `sources` if need be."""

    def __init__(self, edit: Edit, sources: Sequence[ir.Value]) -> None:
        self.edit, self.sizes = edit, SizeBuilder(edit, sources)

    def __call__(self, tensor: ValueWithLayout, *axes: Iterable[Factor]) -> ir.Value:
        """The tensor with these axes, which hold all its factors. It is repeated along any others."""
        edit, target = self.edit, [leaves(axis) for axis in axes]
        have, want, x = leaves(*tensor.layout), leaves(*target), tensor.value
        if have != want:
            runs = list(_runs(target, [leaves(axis) for axis in tensor.layout]))
            present = [run for run in runs if run[0] in have]
            in_source = sorted(present, key=lambda run: have.index(run[0]))
            if in_source != present:
                x = self.reshaped(x, list(map(size_of, in_source)))
                x = transposed(edit, x, list(map(in_source.index, present)))
            if present != runs:
                x = self._repeated(x, target, runs, present)
        return self.reshaped(x, list(map(size_of, target)))

    def _repeated(self, x: ir.Value, target: Sequence[Axis], runs: Sequence[Axis], present: Sequence[Axis]) -> ir.Value:
        axes = target if all(not axis or axis in runs for axis in target) else runs  # `target` saves a view
        x = self.reshaped(x, [size_of(axis) if axis in present else 1 for axis in axes])
        return self.edit.add("Expand", x, self.sizes.vector([1 if axis in present else size_of(axis) for axis in axes]))

    def reshaped(self, x: ir.Value, shape: Sequence[Size]) -> ir.Value:
        edit = self.edit
        if builder := view_builder(edit, tuple(edit.simplest_shape(x)), tuple(shape)):
            return builder(x)
        needs_zero = edit.opset >= 14 and not edit.at_least_one(*shape)
        return edit.add("Reshape", x, self.sizes.vector(shape), allowzero=1 if needs_zero else None)


def _runs(target: Sequence[Axis], source: Sequence[Axis]) -> Iterator[Axis]:
    """The target's factors, in the longest runs that are also neighbours within one axis of the source."""
    neighbours = {pair for axis in source for pair in pairwise(axis)}
    for axis in target:
        cuts = [at for at in range(1, len(axis)) if axis[at - 1 : at + 1] not in neighbours]
        yield from (axis[start:stop] for start, stop in pairwise([0, *cuts, len(axis)]) if start < stop)


def broadcast_against(edit: Edit, value: ir.Value, result: Layout) -> Layout | None:
    """The layout of an operand that is broadcast to `result`. None where one of its sizes may or may not be 1."""
    shape = edit.simplest_shape(value)
    axes = result[len(result) - len(shape) :]
    if len(shape) > len(result) or not all(n == 1 or edit.same([n], [size_of(axis)]) for n, axis in zip(shape, axes)):
        return None
    return tuple(() if size == 1 else axis for size, axis in zip(shape, axes))

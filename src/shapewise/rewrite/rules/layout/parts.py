"""The parts of a tensor along one axis: those that a Concat joins, and those that a Split, Slice or Gather takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from shapewise.dims import Size, ge, minimum
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.rules.layout.views import RESHAPES, view_builder, view_like
from shapewise.rewrite.rules.operands import operand


class _Part(NamedTuple):
    """A value that holds a run of positions along one axis of another, and all of its other axes."""

    value: ir.Value
    axis: int
    start: Size
    length: Size


def _axis(edit: Edit, node: ir.Node) -> int:
    axis = node.attributes.get_int("axis", 0)
    return axis + edit.fact(node.inputs[0]).rank if axis < 0 else axis


def part_of(edit: Edit, node: ir.Node, output: int = 0) -> _Part | None:
    """What a Slice, a Split or a Gather of one index takes from its input."""
    value = node.outputs[output]
    source, result = edit.fact(node.inputs[0]).dims, edit.fact(value).dims
    if source is None or result is None or qualified_name(node) not in ("Slice", "Split", "Gather"):
        return None
    if node.op_type == "Gather":
        axis, index = _axis(edit, node), edit.fact(node.inputs[1]).item
        return _Part(value, axis, index + source[axis] * (index < 0), 1) if isinstance(index, int) else None
    known = edit.index_map(node)
    shifts = [each for each in known.slides if each.output == output and each.window.stride == 1]
    cuts = [each for each in shifts if not edit.same([source[each.axis]], [result[each.axis]])]
    if len(cuts) != 1 or len(shifts) + len(known.links) != len(source):
        return None
    axis, start = cuts[0].axis, -cuts[0].window.before
    if not edit.holds(ge(source[axis], start)):
        start = minimum(start, source[axis])
    return _Part(value, axis, start, result[axis])


def _laid_end_to_end(edit: Edit, values: Sequence[ir.Value | None], axis: int) -> list[_Part]:
    lengths = [edit.fact(value).shape[axis] for value in values]
    starts = accumulate(lengths, initial=0)
    return [_Part(value, axis, start, length) for value, start, length in zip(values, starts, lengths) if value]


def _run_of(edit: Edit, whole: _Part, parts: Sequence[_Part]) -> list[_Part] | None:
    """Those of the parts that make up the whole, in order."""
    run: list[_Part] = []
    position, unused = whole.start, [part for part in parts if part.axis == whole.axis]
    while not edit.same([position], [whole.start + whole.length]):
        part = next((part for part in unused if edit.same([part.start], [position])), None)
        if part is None:
            return None
        unused.remove(part)
        run.append(part)
        position += part.length
    return run


def _split(edit: Edit, x: ir.Value, axis: int, lengths: Sequence[Size]) -> Sequence[ir.Value] | None:
    """A Split, where that needs no computed sizes."""
    count = len(lengths)
    if all(isinstance(length, int) for length in lengths):
        sizes = list(map(int, lengths))
        if edit.opset >= 13:
            return edit.add_node("Split", [x, sizes], {"axis": axis}, count).outputs
        return edit.add_node("Split", [x], {"axis": axis, "split": sizes}, count).outputs
    num_outputs = count if edit.opset >= 18 else None  # which onnxruntime refuses on an empty axis
    if not edit.same(lengths, [lengths[0]] * count) or (num_outputs and not edit.at_least_one(lengths[0])):
        return None
    return edit.add_node("Split", [x], {"axis": axis, "num_outputs": num_outputs}, count).outputs


def _kept_shape(edit: Edit, x: ir.Value, part: _Part) -> tuple[Size, ...]:
    """The part's shape with its axis kept, which a Gather may drop."""
    shape = edit.fact(x).shape
    return (*shape[: part.axis], part.length, *shape[part.axis + 1 :])


def _needs_own_view(edit: Edit, x: ir.Value, part: _Part) -> bool:
    """Whether a Gather changes the rank, and no view after it can do that too."""
    shape = _kept_shape(edit, x, part)
    merges = (qualified_name(node) in RESHAPES and view_like(edit, node, shape) for node in part.value.consumers())
    return edit.fact(part.value).rank != len(shape) and (part.value.is_graph_output() or not all(merges))


@rule("SlicesSplit", "Slice", "Gather")
def slices_split(edit: Edit, node: ir.Node) -> Replacements | None:
    """Replace Slices or Gathers that together cover an axis by one Split, where that takes fewer nodes."""
    x = operand(node)
    head = part_of(edit, node)
    if head is None or head.start != 0 or edit.is_constant(x) or edit.fact(x).values is not None:
        return None
    siblings = [other for other in x.consumers() if other.graph is edit.graph and other.inputs[0] is x]
    picks = [other for other in siblings if other is not node and other.op_type != "Split"]
    parts = [part for other in picks if (part := part_of(edit, other))]
    run = _run_of(edit, _Part(x, head.axis, 0, edit.fact(x).shape[head.axis]), [head, *parts])
    if run is None or 1 + sum(_needs_own_view(edit, x, part) for part in run) >= len(run):
        return None
    views = [view_builder(edit, _kept_shape(edit, x, part), edit.fact(part.value).shape) for part in run]
    outputs = _split(edit, x, head.axis, [part.length for part in run])
    if outputs is None or not all(views):
        return None
    edit.place_after(x)
    return {part.value: view(output) for part, view, output in zip(run, views, outputs) if view}


@rule("PickView", *RESHAPES)
def pick_view(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Use one Gather to take a single position, where a view after it only drops or restores that axis."""
    pick = edit.producer(node.inputs[0], "Slice", "Gather")
    part = None if pick is None else part_of(edit, pick)
    if pick is None or part is None or part.length != 1:
        return None
    x, axis, result = operand(pick), part.axis, edit.fact(node.outputs[0]).shape
    source = edit.fact(x).shape
    index = part.start if isinstance(part.start, int) else part.start - source[axis]
    for kept in ((), (1,)):
        if isinstance(index, int) and edit.same((*source[:axis], *kept, *source[axis + 1 :]), result):
            return edit.add("Gather", x, [index] if kept else index, axis=axis)
    return None


def joined(edit: Edit, parts: Sequence[ir.Value | None], axis: int) -> ir.Value | None:
    return parts[0] if len(parts) == 1 else edit.add("Concat", *parts, axis=axis)


@rule("ConcatChain", "Concat")
def concat_chain(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge a Concat into the Concat on the same axis that reads it."""
    if any(_merges_into(edit, node, outer) for outer in node.outputs[0].consumers()):
        return None  # a whole chain is merged at its end, in one step
    parts: list[ir.Value | None] = []
    pending = [(part, node) for part in reversed(node.inputs)]
    while pending:
        part, outer = pending.pop()
        if (inner := edit.producer(part, "Concat")) is not None and _merges_into(edit, inner, outer):
            pending += [(each, inner) for each in reversed(inner.inputs)]
        else:
            parts.append(part)
    return None if parts == list(node.inputs) else joined(edit, parts, _axis(edit, node))


def _merges_into(edit: Edit, inner: ir.Node, outer: ir.Node) -> bool:
    value = inner.outputs[0]
    is_only_use = len(value.uses()) == 1 and not value.is_graph_output() and outer.graph is inner.graph
    return is_only_use and qualified_name(outer) == "Concat" and _axis(edit, inner) == _axis(edit, outer)


@rule("SplitConcat", "Concat")
def split_concat(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Read a Split's input where a Concat puts all its parts back in order."""
    parts = list(node.inputs)
    for at, part in enumerate(parts):
        cut = edit.producer(part, "Split", shared=True)
        if cut and _axis(edit, cut) == _axis(edit, node) and parts[at : at + len(cut.outputs)] == list(cut.outputs):
            return joined(edit, [*parts[:at], cut.inputs[0], *parts[at + len(cut.outputs) :]], _axis(edit, node))
    return None


@rule("ConcatPick", "Slice", "Gather", "Split")
def concat_pick(edit: Edit, node: ir.Node) -> Replacements | None:
    """Read a Concat's inputs directly, where a Slice, Gather or Split only takes them out again."""
    concat = edit.producer(node.inputs[0], "Concat", shared=True)
    if concat is None:
        return None
    axis, x = _axis(edit, concat), concat.outputs[0]
    available = _laid_end_to_end(edit, concat.inputs, axis)
    is_split = node.op_type == "Split"
    wanted = _laid_end_to_end(edit, node.outputs, _axis(edit, node)) if is_split else [part_of(edit, node)]
    replacements: Replacements = {}
    joins = 0
    for part in wanted:
        run = None if part is None else _run_of(edit, part, available)
        if part is None or not run or (value := joined(edit, [each.value for each in run], axis)) is None:
            return None
        shape = _kept_shape(edit, x, part)
        view = view_builder(edit, shape, edit.fact(part.value).shape)
        if view is None or not edit.same(edit.fact(value).shape, shape):  # an empty part may have other sizes
            return None
        replacements[part.value] = view(value)
        joins += len(run) > 1
    return replacements if joins <= 1 + edit.has_one_use(x) else None

"""Slices in a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from shapewise.dims import Size
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.rules.operands import operand

END = 2**63 - 1
TO_THE_END = (2**31 - 1, END)  # onnxruntime reads these as "the end" in either direction


class Cut(NamedTuple):
    start: int
    end: int
    step: int = 1

    def positions(self, length: int) -> range:
        if self.step > 0:
            return range(length)[self.start : END if self.end in TO_THE_END else self.end : self.step]
        start, end = (bound + length * (bound < 0) for bound in (self.start, self.end))
        return range(min(max(start, 0), length - 1), -1 if self.end in TO_THE_END else max(end, -1), self.step)


def sliced(edit: Edit, x: ir.Value, cuts: Mapping[int, Cut]) -> ir.Value:
    """A Slice, in the form that the opset has."""
    axes = sorted(cuts)
    starts, ends, steps = ([max(-END, min(bound, END)) for bound in each] for each in zip(*map(cuts.__getitem__, axes)))
    if edit.opset < 10:
        return edit.add("Slice", x, starts=starts, ends=ends, axes=axes)
    inputs = [starts, ends, axes] if set(steps) == {1} else [starts, ends, axes, steps]
    return edit.add("Slice", x, *inputs)


def _cuts(edit: Edit, node: ir.Node) -> dict[int, Cut] | None:
    """What a Slice with fixed bounds takes, by axis."""
    starts, ends = edit.ints(node, "starts", 1), edit.ints(node, "ends", 2)
    if not starts or ends is None:
        return None
    axes, steps = edit.ints(node, "axes", 3, range(len(starts))), edit.ints(node, "steps", 4, [1] * len(starts))
    if axes is None or steps is None:
        return None
    axes = tuple(axis + edit.fact(node.inputs[0]).rank if axis < 0 else axis for axis in axes)
    ends = tuple(END if end in TO_THE_END else end for end in ends)
    return dict(zip(axes, map(Cut, starts, ends, steps)))


def _composed(first: Cut, second: Cut, length: Size | None) -> Cut | None:
    """One cut that takes what two take in turn, at every length that the axis may have."""
    if isinstance(length, int):
        outer = first.positions(length)
        inner = second.positions(len(outer))
        if not inner:
            return Cut(0, 0)
        start, last, step = outer[inner[0]], outer[inner[-1]], outer.step * inner.step
        return Cut(start, last + 1, step) if step > 0 else Cut(start, last - 1 if last else -END, step)
    if min(first.step, second.step) < 0 or second.start < 0 or (first.start < 0 and second.start > 0):
        return None
    if second.end == END:
        end = first.end
    elif min(first.start, first.end, second.end) >= 0:
        end = min(first.end, first.start + second.end * first.step)
    elif second.end < 0 and first.step == 1 and (first.end < 0 or first.end == END):
        end = second.end + min(first.end, 0)
    else:
        return None
    return Cut(first.start + second.start * first.step, end, first.step * second.step)


def _merged(edit: Edit, first: ir.Node, second: ir.Node) -> dict[int, Cut] | None:
    if second.op_type != "Slice" or second.domain or second.inputs[0] is not first.outputs[0]:
        return None
    cuts, later = _cuts(edit, first), _cuts(edit, second)
    if cuts is None or later is None:
        return None
    shape = edit.fact(first.inputs[0]).dims
    for axis, cut in later.items():
        both = _composed(cuts[axis], cut, shape[axis] if shape else None) if axis in cuts else cut
        if both is None:
            return None
        cuts[axis] = both
    return cuts


@rule("SliceChain", "Slice")
def slice_chain(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge two Slices in a row, on different axes or on the same one."""
    first = edit.producer(node.inputs[0], "Slice", shared=True)
    if first is None or first.outputs[0].is_graph_output():
        return None
    merged = {consumer: _merged(edit, first, consumer) for consumer in first.outputs[0].consumers()}
    cuts = merged[node]
    return sliced(edit, operand(first), cuts) if cuts and all(merged.values()) else None

"""Gathers of constant indices that can read past the node before them."""

from __future__ import annotations

from itertools import accumulate

import numpy as np
import onnx_ir as ir

from shapewise.dims import ge
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import const, op, var
from shapewise.rewrite.rules.operands import data

_INNER = op.Gather(var("x"), const("first", ["count"]), axis=var("inner_axis"))


@rule("GatherChain", op.Gather(_INNER, const("second"), axis=var("axis")))
def gather_chain(edit: Edit, x: ir.Value, first: ir.Value, second: ir.Value, inner_axis: int, axis: int) -> ir.Value:
    """Merge two Gathers of constant indices along one axis."""
    rank, outer, inner = edit.fact(x).rank, data(edit, second), data(edit, first)
    if axis % rank != inner_axis % rank or not ((-len(inner) <= outer) & (outer < len(inner))).all():
        raise Mismatch("they are along different axes, or an index is out of range")
    return edit.add("Gather", x, inner[outer], axis=axis)


@rule("GatherConcat", op.Gather(op.Concat(...).as_node("concat"), const("indices"), axis=var("axis")))
def gather_concat(edit: Edit, concat: ir.Node, indices: ir.Value, axis: int) -> ir.Value:
    """Gather from the one part of a Concat that holds all the constant indices."""
    shape, picked = edit.fact(concat.outputs[0]).shape, data(edit, indices).astype(np.int64)
    is_same_axis = axis % len(shape) == concat.attributes.get_int("axis", 1) % len(shape)
    if not is_same_axis or not picked.size or (picked.min() < 0 <= picked.max()):
        raise Mismatch("it picks along another axis, or from both ends")
    from_end = picked.max() < 0
    parts = concat.inputs[::-1] if from_end else concat.inputs
    lengths = [edit.fact(each).shape[axis] for each in parts]
    distances = -1 - picked if from_end else picked
    first, last = int(distances.min()), int(distances.max())
    for part, length, start in zip(parts, lengths, accumulate(lengths, initial=0)):
        if isinstance(start, int) and start <= first and edit.holds(ge(start + length, last + 1)):
            return edit.add("Gather", part, picked + start if from_end else picked - start, axis=axis)
    raise Mismatch("no one part is proved to hold them all")

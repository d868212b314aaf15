"""Shape arithmetic, most of which the analysis makes needless."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx import helper

from shapewise.dims import Dim, Size, ge
from shapewise.graph.dtypes import BOOL, INT32, INT64
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, is_read
from shapewise.rewrite.rules.operands import at_rank


def is_known(fact: Tensor) -> bool:
    """Whether every element is an integer or a formula. A float's value may be rounded, so none counts."""
    return fact.dtype in (INT64, INT32, BOOL) and fact.values is not None and None not in fact.values


@rule("KnownValue")
def known_value(edit: Edit, node: ir.Node) -> Replacements | None:
    """Replace a computed shape tensor by a constant, or by an earlier tensor that holds the same sizes."""
    replacements: Replacements = {}
    for value in node.outputs:
        fact = edit.fact(value)
        if not is_known(fact) or node.op_type == "Constant" or not is_read(value):
            continue
        if fact.ints is not None:
            dtype = helper.tensor_dtype_to_np_dtype(fact.dtype)
            replacements[value] = edit.store(np.reshape(fact.ints, fact.fixed_shape), dtype)
            continue
        earlier = edit.remembered(("values", fact.dtype, fact.dims, fact.values), [])
        if earlier and edit.is_live(earlier[0].producer()):
            replacements[value] = earlier[0]
        else:
            earlier[:] = [value]
    return replacements or None


def constant_target(edit: Edit, source: tuple[Size, ...], result: tuple[Size, ...]) -> list[int] | None:
    """A Reshape target of constants that gives `result` from `source` at every size, if there is one."""
    target = []
    for axis, size in enumerate(result):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if edit.same(source[axis : axis + 1], [size]) else -1)
    # A -1 is ambiguous where another size is 0.
    beside = [size for size, entry in zip(result, target) if entry != -1]
    sound = -1 not in target or (target.count(-1) == 1 and edit.at_least_one(*beside))
    return target if sound else None


@rule("ReshapeTarget", "Reshape")
def reshape_target(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Give a Reshape a constant target shape, with 0 and -1 for the sizes that vary."""
    if len(node.inputs) < 2 or edit.is_constant(node.inputs[1]):
        return None
    target = constant_target(edit, edit.fact(node.inputs[0]).shape, edit.fact(node.outputs[0]).shape)
    return None if target is None else edit.add("Reshape", node.inputs[0], target)


@rule("ExpandTarget", "Expand")
def expand_target(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Give an Expand a constant target shape, with 1 for each axis that it does not expand."""
    if edit.is_constant(node.inputs[1]):
        return None
    return constant_expand(edit, node.inputs[0], edit.fact(node.outputs[0]).shape)


def constant_expand(edit: Edit, x: ir.Value | None, result: tuple[Size, ...]) -> ir.Value | None:
    """An Expand of x to this shape with a target of constants, if there is one."""
    padded = at_rank(edit.fact(x).shape, len(result))
    target = [1 if edit.same([before], [after]) else after for before, after in zip(padded, result)]
    return None if Dim in map(type, target) else edit.add("Expand", x, np.array(target, np.int64))


@rule("SliceBounds", "Slice")
def slice_bounds(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Give a Slice constant bounds, where they are a fixed distance from an end of the axis."""
    if len(node.inputs) < 3 or all(map(edit.is_constant, node.inputs[1:3])):
        return None
    starts, ends = (edit.fact(value) for value in node.inputs[1:3])
    axes, steps = edit.ints(node, "axes", 3, range(len(starts.elements))), edit.ints(node, "steps", 4, ())
    if axes is None or steps is None or min(steps, default=1) < 1 or not is_known(starts) or not is_known(ends):
        return None
    shape, dtype = edit.fact(node.inputs[0]).shape, helper.tensor_dtype_to_np_dtype(starts.dtype)

    def fixed(bound: Size, axis: int) -> int | None:
        if isinstance(bound, int):
            return bound
        if edit.holds(ge(bound, shape[axis])):
            return int(np.iinfo(dtype).max)
        return gap if isinstance(gap := bound - shape[axis], int) and edit.holds(ge(bound, 0)) else None

    bounds = [list(map(fixed, fact.elements, axes)) for fact in (starts, ends)]
    if any(None in each for each in bounds):
        return None
    return edit.add("Slice", node.inputs[0], *(np.array(each, dtype) for each in bounds), *node.inputs[3:])

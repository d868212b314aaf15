"""Chains of arithmetic with constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.fusion.norms import ends_norm
from shapewise.rewrite.rules.operands import (
    ANY_FLOAT,
    WIDE_FLOATS,
    Operation,
    clip_bounds,
    data,
    is_own_weight,
    number,
    operation,
    store_as,
    store_factor,
)

_SPREAD = 1024  # terms further apart than this lose digits to each other


def _pair(edit: Edit, node: ir.Node, *op_types: str) -> tuple[Operation, Operation] | None:
    """Two operations in a row, whose constants combine into one no larger than what then goes."""
    second = operation(edit, node)
    first = second and operation(edit, edit.maker(second.x, *op_types))
    if first is None or second is None:
        return None
    constants = (first.constant, second.constant)
    size = math.prod(np.broadcast_shapes(*(edit.fact(each).fixed_shape for each in constants)))
    fits = any(edit.fact(each).size == size and is_own_weight(edit, each) for each in constants)
    return (first, second) if fits else None


@rule("NeutralWeight", "Mul", "Div", "Add", "Sub")
def neutral_weight(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Mul by a weight of ones, and an Add of a weight of zeros."""
    step = operation(edit, node)
    if step is None or not edit.same(edit.fact(step.x).shape, edit.fact(node.outputs[0]).shape):
        return None
    is_neutral = (np.asarray(edit.constant(step.constant)) == int(step.scales)).all()
    is_safe = is_neutral and (step.scales or edit.may_flip_zero(node.outputs[0]))  # -0+0 is 0
    return step.x if is_safe and not ends_norm(edit, node) else None


@rule("MulMul", "Mul", "Div", rounds=True)
def mul_mul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge a chain of Mul and Div by constants."""
    if (pair := _pair(edit, node, "Mul", "Div")) is None:
        return None
    first, second = pair
    if first.op_type == second.op_type:
        both = data(edit, first.constant) * data(edit, second.constant)
        return edit.add(first.op_type, first.x, store_factor(edit, both, first.constant))
    return edit.add("Mul", first.x, store_factor(edit, first.amount(edit) * second.amount(edit), first.constant))


@rule("ReciprocalMul", "Mul", rounds=True)
def reciprocal_mul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Divide, instead of multiplying by a reciprocal."""
    for x, other in (node.inputs, node.inputs[::-1]):
        inverse = edit.maker(other, "Reciprocal", "Div")
        if inverse is None or x is other or edit.opset < 7 or edit.fact(other).dtype not in WIDE_FLOATS:
            continue
        divisor = inverse.inputs[-1]
        is_inverse = inverse.op_type == "Reciprocal" or number(edit, inverse.inputs[0]) == 1
        if is_inverse and edit.fact(divisor).rank == edit.fact(other).rank:
            return edit.add("Div", x, divisor)
    return None


def _add_up_safely(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Not (x-1)+1e-12, which keeps a result from 0, nor (x+2**23)-2**23, which rounds it."""
    if first.dtype.kind != "f":
        return True
    small, large = np.minimum(abs(first), abs(second)), np.maximum(abs(first), abs(second))
    return bool(((small == 0) | ((large <= _SPREAD) & (large <= small * _SPREAD))).all())


@rule("AddAdd", "Add", "Sub", rounds=True)
def add_add(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge a chain of Add and Sub of constants."""
    if (pair := _pair(edit, node, "Add", "Sub")) is None:
        return None
    first, second = (each.amount(edit) for each in pair)
    if not _add_up_safely(first, second):
        return None
    return edit.add("Add", pair[0].x, store_as(edit, np.add(first, second), pair[0].constant))


@rule("ReluClip", "Relu", "Clip")
def relu_clip(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge a chain of Relu and Clip."""
    inner = edit.maker(node.inputs[0], "Relu", "Clip")
    if inner is None or edit.fact(x := inner.inputs[0]).dtype not in ANY_FLOAT:
        return None
    if inner.op_type == node.op_type == "Relu":
        return node.inputs[0]
    first, second = clip_bounds(edit, inner), clip_bounds(edit, node)
    if first is None or second is None or not edit.may_flip_zero(node.outputs[0]):
        return None
    low, high = (None if math.isinf(bound) else float(bound) for bound in np.clip(first, *second))
    if edit.opset < 11:
        return edit.add("Clip", x, min=low, max=high)
    return edit.add("Clip", x, *(None if bound is None else store_as(edit, bound, x) for bound in (low, high)))

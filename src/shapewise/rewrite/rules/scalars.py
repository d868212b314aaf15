"""Chains of arithmetic with constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.opkit.tensor import Shape
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import Pattern, const, op, var
from shapewise.rewrite.rules.arithmetic import Operation, as_operation, as_scaling, operation, store_factor
from shapewise.rewrite.rules.operands import ANY_FLOAT, WIDE_FLOATS, at_rank, clip_bounds, data, is_own_weight, store_as

_SPREAD = 1024  # terms further apart than this lose digits to each other


def _twice(*op_types: str) -> Pattern:
    return op(*op_types)(op(*op_types)(...).as_node("inner"), const("constant"))


def _pair(edit: Edit, inner: ir.Node, outer: ir.Node) -> tuple[Operation, Operation]:
    """Two operations in a row, if the combined constant is no larger than one that it replaces."""
    first, second = as_operation(edit, inner), as_operation(edit, outer)
    constants = (first.constant, second.constant)
    size = math.prod(np.broadcast_shapes(*(edit.fact(each).fixed_shape for each in constants)))
    if not any(edit.fact(each).size == size and is_own_weight(edit, each) for each in constants):
        raise Mismatch("the combined constant would take more room")
    return first, second


@rule("NeutralWeight", "Mul", "Div", "Add", "Sub")
def neutral_weight(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Mul by a weight of ones, and an Add of a weight of zeros."""
    step = operation(edit, node)
    if step is None or not edit.same_shape(step.x, node.outputs[0]):
        return None
    is_neutral = (np.asarray(edit.constant(step.constant)) == int(step.scales)).all()
    is_safe = is_neutral and (step.scales or edit.may_flip_zero(node.outputs[0]))  # -0+0 is 0
    return step.x if is_safe else None


@rule("MulMul", _twice("Mul", "Div"), rounds=True)
def mul_mul(edit: Edit, node: ir.Node, inner: ir.Node) -> ir.Value:
    """Merge a chain of Mul and Div by constants."""
    first, second = _pair(edit, inner, node)
    if first.op_type == second.op_type:
        both = data(edit, first.constant) * data(edit, second.constant)
        return edit.add(first.op_type, first.x, store_factor(edit, both, first.constant))
    return edit.add("Mul", first.x, store_factor(edit, first.amount(edit) * second.amount(edit), first.constant))


_SCALE = op("Mul", "Div")


@rule("GatherScales", _SCALE(_SCALE(...).as_node("first"), _SCALE(...).as_node("second")), rounds=True, default=False)
def gather_scales(edit: Edit, node: ir.Node, first: ir.Node, second: ir.Node) -> ir.Value:
    """Turn (2*x)*(3*y) into 6*(x*y), and likewise for Div. The result may overflow sooner."""
    left, right = as_scaling(edit, first), as_scaling(edit, second)
    if first is second or edit.fact(left.x).dtype not in WIDE_FLOATS or not right.amount(edit).all():
        raise Mismatch("it is a square, in neither float nor double, or scaled by 0")
    factor = left.amount(edit) * (right.amount(edit) if node.op_type == "Mul" else 1 / right.amount(edit))
    unscaled = edit.add(node.op_type, left.x, right.x)
    return edit.add("Mul", unscaled, store_factor(edit, factor.reshape(()), left.constant))


@rule("SmallOperandsFirst", "Add", "Mul", trades=True, rounds=True, default=False)
def small_operands_first(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Turn (big + a) + b into big + (a + b), where a and b are broadcast. Likewise for Mul."""
    for value, last in (node.inputs, node.inputs[::-1]):
        inner = edit.producer(value, node.op_type) if value is not last and edit.opset >= 7 else None
        for large, small in (inner.inputs, inner.inputs[::-1]) if inner else ():
            whole = edit.fact(node.outputs[0]).shape
            if edit.same(edit.fact(large).shape, whole) and _leave_an_axis_out(edit, whole, small, last):
                return edit.add(node.op_type, large, edit.add(node.op_type, small, last))
    return None


def _leave_an_axis_out(edit: Edit, whole: Shape, *operands: ir.Value | None) -> bool:
    """Whether they all have size 1 on some axis that `whole` has, so that their result is smaller."""
    padded = [at_rank(edit.fact(each).shape, len(whole)) for each in operands]
    return any(size != 1 and all(each == 1 for each in own) for size, *own in zip(whole, *padded))


@rule("ReciprocalMul", var("x") * (1 / var("divisor")), rounds=True)
def reciprocal_mul(edit: Edit, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """Divide, instead of multiplying by a reciprocal."""
    if edit.opset < 7 or edit.fact(divisor).dtype not in WIDE_FLOATS:
        raise Mismatch("it is in neither float nor double, or older than opset 7")
    return edit.add("Div", x, divisor)


def _add_up_safely(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two terms may be merged. In (x-1)+1e-12 the second avoids a 0, and (x+2**23)-2**23 rounds on purpose."""
    if first.dtype.kind != "f":
        return True
    small, large = np.minimum(abs(first), abs(second)), np.maximum(abs(first), abs(second))
    return bool(((small == 0) | ((large <= _SPREAD) & (large <= small * _SPREAD))).all())


@rule("AddAdd", _twice("Add", "Sub"), rounds=True)
def add_add(edit: Edit, node: ir.Node, inner: ir.Node) -> ir.Value:
    """Merge a chain of Add and Sub of constants."""
    first, second = _pair(edit, inner, node)
    terms = first.amount(edit), second.amount(edit)
    if not _add_up_safely(*terms):
        raise Mismatch("one of its terms would lose digits to the other")
    return edit.add("Add", first.x, store_as(edit, np.add(*terms), first.constant))


@rule("ReluClip", op("Relu", "Clip")(op("Relu", "Clip")(var("x"), ...).as_node("inner"), ...))
def relu_clip(edit: Edit, node: ir.Node, inner: ir.Node, x: ir.Value) -> ir.Value | None:
    """Merge a chain of Relu and Clip."""
    if edit.fact(x).dtype not in ANY_FLOAT:
        raise Mismatch("it is not in floats")
    if inner.op_type == node.op_type == "Relu":
        return node.inputs[0]
    first, second = clip_bounds(edit, inner), clip_bounds(edit, node)
    if first is None or second is None or not edit.may_flip_zero(node.outputs[0]):
        raise Mismatch("its bounds are not fixed, or the sign of a zero matters")
    low, high = (None if math.isinf(bound) else float(bound) for bound in np.clip(first, *second))
    if edit.opset < 11:
        return edit.add("Clip", x, min=low, max=high)
    return edit.add("Clip", x, *(None if bound is None else store_as(edit, bound, x) for bound in (low, high)))

"""Nodes that one simpler node can stand for."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import const, op, var
from shapewise.rewrite.rules.input_forms import is_zero
from shapewise.rewrite.rules.layout.views import RESHAPES
from shapewise.rewrite.rules.operands import ANY_FLOAT, data, number, rebuilt

_X = var("x")
_KINDS = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
_REDUCTIONS = [f"Reduce{kind}" for kind in _KINDS]


def _require_any_zero(edit: Edit, node: ir.Node) -> None:
    if not edit.may_flip_zero(node.outputs[0]):
        raise Mismatch("it could change the sign of a zero, and here that matters")


@rule("MaxRelu", op.Max(_X, 0))
def max_relu(edit: Edit, node: ir.Node, x: ir.Value) -> ir.Value:
    """Use Relu for a Max with 0."""
    _require_any_zero(edit, node)
    if edit.fact(x).dtype not in ANY_FLOAT or edit.opset < 8:
        raise Mismatch("it is not in floats")
    return edit.add("Relu", x)


_SLOPED = _X * const("slope")
_ABOVE, _BELOW = op("Greater", "GreaterOrEqual")(_X, 0), op("Less", "LessOrEqual")(_X, 0)


@rule("LeakyRelu", op.Where(_ABOVE, _X, _SLOPED) | op.Where(_BELOW, _SLOPED, _X))
def leaky_relu(edit: Edit, node: ir.Node, x: ir.Value, slope: ir.Value) -> ir.Value:
    """Fuse Where(x > 0, x, a*x) into LeakyRelu."""
    _require_any_zero(edit, node)
    alpha = number(edit, slope)
    if edit.fact(x).dtype not in (FLOAT, FLOAT16) or edit.fact(slope).rank > edit.fact(x).rank:
        raise Mismatch("it is in neither float nor float16, or its slope adds axes")
    if alpha is None or not np.isfinite(alpha):
        raise Mismatch("its slope is not one finite number")
    return edit.add("LeakyRelu", x, alpha=alpha)


@rule("ZeroBias", op("Conv", "ConvTranspose")(_X, var("weight"), const("bias")))
def zero_bias(edit: Edit, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value | None:
    """Leave out a convolution's bias of zeros."""
    _require_any_zero(edit, node)
    return None if data(edit, bias).any() else rebuilt(edit, node, x, weight)


_STATISTICS = map(const, ("gain", "bias", "mean", "variance"))


@rule("NeutralBatchNormalization", op.BatchNormalization(_X, *_STATISTICS, epsilon=var("epsilon")), rounds=True)
def neutral_batch_normalization(edit: Edit, node: ir.Node, x: ir.Value, epsilon: float) -> ir.Value | None:
    """Remove a BatchNormalization that changes nothing."""
    if len(node.outputs) > 1 or node.attributes.get_int("training_mode") or edit.opset < 7:
        return None
    gain, bias, mean, variance = (data(edit, each) for each in node.inputs[1:5])
    keeps_scale = (gain > 0).all() and (gain**2 == variance + epsilon).all()
    return x if keeps_scale and not bias.any() and not mean.any() else None


@rule("ReduceSqueeze", op(*RESHAPES)(op(*_REDUCTIONS)(_X, ..., keepdims=1).as_node("reduction"), ...))
def reduce_squeeze(edit: Edit, node: ir.Node, reduction: ir.Node, x: ir.Value) -> ir.Value:
    """Set keepdims=0 on a reduction, instead of dropping the reduced axes with a view."""
    shape, axes = edit.fact(x).shape, edit.ints(reduction, "axes", 1)
    kept = [size for axis, size in enumerate(shape) if axes and axis not in axes and axis - len(shape) not in axes]
    # onnxruntime keeps the axes of an empty input, whatever it is told.
    if not axes or not edit.same(kept, edit.fact(node.outputs[0]).shape) or not edit.at_least_one(edit.fact(x).size):
        raise Mismatch("its view does not drop just the reduced axes, or its input may be empty")
    return rebuilt(edit, reduction, *reduction.inputs, keepdims=0)


@rule("OuterProduct", op.MatMul(var("x", [..., "rows", 1]), var("y", [..., 1, "columns"])))
def outer_product(edit: Edit, node: ir.Node, x: ir.Value, y: ir.Value) -> ir.Value:
    """Use Mul for a MatMul whose inner dimension is 1."""
    _require_any_zero(edit, node)
    if edit.fact(x).dtype not in (FLOAT, DOUBLE) or edit.opset < 7:
        raise Mismatch("it is in neither float nor double")
    return edit.add("Mul", x, y)


_JOINED = op.Concat(..., axis=var("axis"))


@rule("PaddedSum", _JOINED.as_node("first") + _JOINED.as_node("second"))
def padded_sum(edit: Edit, node: ir.Node, first: ir.Node, second: ir.Node, axis: int) -> ir.Value:
    """Turn Concat(a, zeros) + Concat(zeros, b) into Concat(a, b)."""
    _require_any_zero(edit, node)
    pairs = list(zip(first.inputs, second.inputs))
    if len(first.inputs) != len(second.inputs) or not all(edit.same_shape(*pair) for pair in pairs):
        raise Mismatch("their parts do not line up")
    parts = [left if is_zero(edit, right) else right if is_zero(edit, left) else None for left, right in pairs]
    if None in parts:
        raise Mismatch("at some place neither part is zeros")
    return edit.add("Concat", *parts, axis=axis)

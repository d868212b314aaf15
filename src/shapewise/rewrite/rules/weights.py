"""Scales and shifts by channel, folded into the weights of the layer next to them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import Pattern, const, op, optional, var
from shapewise.rewrite.rules.arithmetic import as_operation, as_scaling, operation, scaling
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import WIDE_FLOATS, at_rank, data, input_at, is_own_weight, rebuilt, store_as

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_MAX_SHIFT = 16  # a larger shift, such as the mean of an image, may cancel most digits of the sum


def _is_fixed_norm(edit: Edit, node: ir.Node) -> bool:
    """Whether a BatchNormalization uses its stored statistics, which are constants with an entry for each channel."""
    trains = len(node.outputs) > 1 or node.attributes.get_int("training_mode") or edit.opset < 7
    return not trains and all(edit.is_constant(each) and edit.fact(each).rank == 1 for each in node.inputs[1:])


def _can_absorb(edit: Edit, layer: ir.Node, *, scales: bool) -> bool:
    weight, bias = layer.inputs[1], input_at(layer, 2)
    if edit.fact(weight).dtype not in WIDE_FLOATS or not edit.is_constant(weight):
        return False
    if layer.op_type == "BatchNormalization":
        return _is_fixed_norm(edit, layer)
    if bias is not None and not (edit.is_constant(bias) and edit.fact(bias).shape[:-1] in ((), (1,))):
        return False
    return edit.fact(weight).rank > 1 and (not scales or is_own_weight(edit, weight))


def _varies_only_along(edit: Edit, constant: ir.Value, axis: int, x: ir.Value) -> bool:
    """Whether a constant that is broadcast to x holds one number, or one for each index along this axis."""
    shape, target = edit.fact(constant).shape, edit.fact(x).shape
    if len(shape) > len(target):
        return False
    sizes = enumerate(at_rank(shape, len(target)))
    return all(size == 1 or (at == axis % len(target) and size == target[at]) for at, size in sizes)


def _channels(edit: Edit, layer: ir.Node) -> int:
    shape = edit.fact(layer.inputs[1]).fixed_shape
    if layer.op_type == "ConvTranspose":
        return shape[1] * layer.attributes.get_int("group", 1)
    return shape[0] if layer.op_type == "Conv" or layer.attributes.get_int("transB") else shape[-1]


def _scaled_weight(edit: Edit, layer: ir.Node, scale: NDArray[Any]) -> ir.Value:
    """The weight that gives each output channel times its scale."""
    weight = np.asarray(edit.constant(layer.inputs[1]))
    scale = np.broadcast_to(scale, _channels(edit, layer)).astype(weight.dtype)
    if layer.op_type == "ConvTranspose":  # laid out as [groups*inputs, outputs, ...]
        groups = layer.attributes.get_int("group", 1)
        scale = scale.reshape(groups, -1).repeat(len(weight) // groups, axis=0)
    if layer.op_type in _CONVOLUTIONS or layer.attributes.get_int("transB"):
        scale = scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))
    return store_as(edit, weight * scale, layer.inputs[1])


def _absorbed(edit: Edit, layer: ir.Node, scale: NDArray[Any] | None, shift: NDArray[Any] | None) -> ir.Value:
    """A layer that gives this one's result times `scale` plus `shift`. Each is one number, or one for each channel."""
    weight, bias = layer.inputs[1], input_at(layer, 2)
    with np.errstate(all="ignore"):  # what is not finite is refused when it is stored
        if bias is not None or shift is not None:
            terms = np.zeros(_channels(edit, layer))
            terms += 0 if bias is None else data(edit, bias).ravel() * layer.attributes.get_float("beta", 1.0)
            terms = terms * (1 if scale is None else scale) + (0 if shift is None else shift)
            bias = store_as(edit, terms, weight)
        if scale is not None:
            weight = _scaled_weight(edit, layer, scale)
    return rebuilt(edit, layer, layer.inputs[0], weight, bias, *layer.inputs[3:], beta=None)


def _require_absorbing(edit: Edit, layer: ir.Node, *, scales: bool) -> None:
    if not _can_absorb(edit, layer, scales=scales):
        raise Mismatch(f"the weights of its {layer.op_type} are not constants in float or double, or are shared")


def _scale_and_shift(edit: Edit, norm: ir.Node, layer: ir.Node) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of a BatchNormalization that the layer can take in."""
    if not _is_fixed_norm(edit, norm):
        raise Mismatch("its statistics are not constants")
    _require_absorbing(edit, layer, scales=True)
    gain, bias, mean, variance = (data(edit, value) for value in norm.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        return scale, bias - mean * scale


def _fold_norm(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    return _absorbed(edit, layer, *_scale_and_shift(edit, node, layer))


def _fold_arithmetic(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    step = as_operation(edit, node)
    _require_absorbing(edit, layer, scales=step.scales)
    if edit.fact(step.x).rank < 2 or not _varies_only_along(edit, step.constant, 1, step.x):
        raise Mismatch("its constant does not go by channel")
    amount = step.amount(edit).ravel()
    return _absorbed(edit, layer, amount, None) if step.scales else _absorbed(edit, layer, None, amount)


def _layer(*op_types: str) -> Pattern:
    return op(*op_types)(...).as_node("layer")


@rule("ConvBatchNormalization", op.BatchNormalization(_layer(*_CONVOLUTIONS), ...), rounds=True)
def conv_batch_normalization(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    """Fold a BatchNormalization into the Conv or ConvTranspose before it."""
    return _fold_norm(edit, node, layer)


_LINEAR = _layer("Gemm") | _layer("MatMul") + const("bias")


@rule("GemmBatchNormalization", op.BatchNormalization(_LINEAR, ...), rounds=True)
def gemm_batch_normalization(edit: Edit, node: ir.Node, layer: ir.Node, bias: ir.Value | None) -> ir.Value:
    """Fold a BatchNormalization into the Gemm, or the MatMul and Add, before it."""
    if bias is None:
        return _fold_norm(edit, node, layer)
    product = layer.outputs[0]
    if edit.fact(product).rank != 2 or not _varies_only_along(edit, bias, -1, product):
        raise Mismatch("its product is no matrix, or its bias does not go by column")
    scale, shift = _scale_and_shift(edit, node, layer)
    with np.errstate(all="ignore"):
        new_bias = store_as(edit, data(edit, bias).ravel() * scale + shift, bias)
    return edit.add("Add", _absorbed(edit, layer, scale, None), new_bias)


@rule("ConvMul", op("Mul", "Div")(_layer(*_CONVOLUTIONS), const("c")), rounds=True)
def conv_mul(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    """Fold a Mul or Div by channel into the Conv or ConvTranspose before it."""
    return _fold_arithmetic(edit, node, layer)


@rule("ConvAdd", op("Add", "Sub")(_layer(*_CONVOLUTIONS), const("c")), rounds=True)
def conv_add(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    """Fold an Add or Sub by channel into the bias of the Conv or ConvTranspose before it."""
    return _fold_arithmetic(edit, node, layer)


@rule("BatchNormalizationMulAdd", op("Mul", "Div", "Add", "Sub")(_layer("BatchNormalization"), const("c")), rounds=True)
def batch_normalization_mul_add(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    """Fold a Mul, Div, Add or Sub by channel into the BatchNormalization before it."""
    return _fold_arithmetic(edit, node, layer)


@rule("GemmBias", op("Add", "Sub")(_layer("Gemm"), const("c")), rounds=True)
def gemm_bias(edit: Edit, node: ir.Node, layer: ir.Node) -> ir.Value:
    """Fold an Add or Sub by column into the bias of the Gemm before it."""
    return _fold_arithmetic(edit, node, layer)


@rule("MatMulMul", "Mul", "Div", rounds=True)
def matmul_mul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Mul or Div by column into the MatMul or Gemm before it, and a scalar one across views too."""
    step = operation(edit, node)
    if step is None:
        return None
    x, moves = step.x, []
    while scaling(edit, node) and (move := edit.producer(x, *MOVES)) and move.inputs[0] is not None:
        x = move.inputs[0]
        moves.append(move)
    bias = operation(edit, edit.producer(x, "Add"))
    layer = edit.producer(bias.x if bias else x, "MatMul", "Gemm")
    if layer is None or not _can_absorb(edit, layer, scales=True):
        return None
    product = layer.outputs[0]
    scales_columns = moves or _varies_only_along(edit, step.constant, -1, product)
    if not scales_columns or (bias and not _varies_only_along(edit, bias.constant, -1, product)):
        return None
    scale = step.amount(edit).ravel()
    result = _absorbed(edit, layer, scale, None)
    if bias:
        result = edit.add("Add", result, store_as(edit, bias.amount(edit) * scale, bias.constant))
    for move in reversed(moves):
        result = rebuilt(edit, move, result, *move.inputs[1:])
    return result


_SCALED_INPUT = op("MatMul", "Gemm", *_CONVOLUTIONS)(op("Mul", "Div")(...).as_node("scaled"), const("weight"), ...)


@rule("MulIntoWeight", _SCALED_INPUT, rounds=True)
def mul_into_weight(edit: Edit, node: ir.Node, scaled: ir.Node, weight: ir.Value) -> ir.Value:
    """Fold a scalar Mul or Div into the weight of the MatMul, Gemm or Conv after it."""
    if not is_own_weight(edit, weight) or edit.fact(weight).dtype not in WIDE_FLOATS or edit.fact(weight).rank < 2:
        raise Mismatch("its weight is shared, a vector, or in neither float nor double")
    step = as_scaling(edit, scaled)
    with np.errstate(all="ignore"):
        return rebuilt(edit, node, step.x, _scaled_weight(edit, node, step.amount(edit).ravel()), *node.inputs[2:])


@rule("AddIntoBias", op.Conv(op("Add", "Sub")(...).as_node("shifted"), ...), rounds=True)
def add_into_bias(edit: Edit, node: ir.Node, shifted: ir.Node) -> ir.Value:
    """Fold a scalar Add or Sub into the bias of the Conv after it, if that does not pad."""
    step = as_operation(edit, shifted)
    if any(node.attributes.get_ints("pads") or ()) or node.attributes.get_string("auto_pad", "").startswith("SAME"):
        raise Mismatch("its Conv pads, and the padding is not shifted")
    _require_absorbing(edit, node, scales=False)
    shift = edit.fact(step.constant)
    if shift.size != 1 or shift.rank > edit.fact(step.x).rank:
        raise Mismatch("its shift is not one number")
    if not abs(amount := step.amount(edit).item()) <= _MAX_SHIFT:
        raise Mismatch("its shift is so large that the sum would lose digits")
    weight, bias = data(edit, node.inputs[1]), input_at(node, 2)
    terms = amount * weight.sum(axis=tuple(range(1, weight.ndim))) + (0 if bias is None else data(edit, bias))
    return rebuilt(edit, node, step.x, node.inputs[1], store_as(edit, terms, step.constant))


_NORM = op("LayerNormalization", "RMSNormalization")(var("x"), const("scale"), optional(const("bias"))).as_node("norm")


@rule("NormMulAdd", op("Mul", "Div", "Add", "Sub")(_NORM, const("constant")), rounds=True)
def norm_mul_add(
    edit: Edit, node: ir.Node, norm: ir.Node, x: ir.Value, scale: ir.Value, bias: ir.Value | None
) -> ir.Value:
    """Fold a Mul, Div, Add or Sub into the scale and bias of the LayerNormalization or RMSNormalization before it."""
    step, sizes = as_operation(edit, node), edit.fact(x).shape[norm.attributes.get_int("axis", -1) :]
    if not step.scales and norm.op_type != "LayerNormalization":
        raise Mismatch("an RMSNormalization has no bias")
    own = edit.fact(step.constant).shape
    padded = at_rank(sizes, edit.fact(x).rank)
    fits = len(own) <= len(padded) and all(size in (1, wanted) for size, wanted in zip(own[::-1], padded[::-1]))
    if not fits or not all(edit.fact(each).shape == sizes for each in (scale, bias) if each is not None):
        raise Mismatch("its constant or the norm's weights do not go by the normalised axes")
    shape = edit.fact(scale).fixed_shape
    amount = np.broadcast_to(step.amount(edit), tuple(map(int, padded))).reshape(shape)
    if not step.scales:
        return rebuilt(edit, norm, x, scale, store_as(edit, amount + (0 if bias is None else data(edit, bias)), scale))
    scaled = (each and store_as(edit, data(edit, each) * amount, scale) for each in (scale, bias))
    return rebuilt(edit, norm, x, *scaled)

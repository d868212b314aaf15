"""Scales and shifts by channel, folded into the weights of the layer next to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.fusion.activations import ends_gelu
from shapewise.rewrite.rules.operands import (
    WIDE_FLOATS,
    data,
    input_at,
    is_own_weight,
    operation,
    rebuilt,
    scaling,
    store_as,
    varies_only_along,
)

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_MAX_SHIFT = 16  # a larger one, such as the mean of an image, may cancel most digits of the sum
_MOVES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


class _Affine(NamedTuple):
    """x*scale+shift. Each holds one number, or one for each channel, and is None where it changes nothing."""

    scale: NDArray[Any] | None
    shift: NDArray[Any] | None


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


def _absorbed(edit: Edit, layer: ir.Node, step: _Affine) -> ir.Value:
    """The layer with the step that follows it built in."""
    weight, bias = layer.inputs[1], input_at(layer, 2)
    with np.errstate(all="ignore"):  # what is not finite is refused when it is stored
        if bias is not None or step.shift is not None:
            terms = np.zeros(_channels(edit, layer))
            terms += 0 if bias is None else data(edit, bias).ravel() * layer.attributes.get_float("beta", 1.0)
            terms = terms * (1 if step.scale is None else step.scale) + (0 if step.shift is None else step.shift)
            bias = store_as(edit, terms, weight)
        if step.scale is not None:
            weight = _scaled_weight(edit, layer, step.scale)
    return rebuilt(edit, layer, layer.inputs[0], weight, bias, *layer.inputs[3:], beta=None)


def _fold_norm(edit: Edit, node: ir.Node, *layers: str) -> ir.Value | None:
    layer = edit.maker(node.inputs[0], *layers)
    if layer is None or not _is_fixed_norm(edit, node) or not _can_absorb(edit, layer, scales=True):
        return None
    gain, bias, mean, variance = (data(edit, value) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return _absorbed(edit, layer, _Affine(scale, bias - mean * scale))


def _fold_arithmetic(edit: Edit, node: ir.Node, *layers: str) -> ir.Value | None:
    step = operation(edit, node)
    layer = step and edit.maker(step.x, *layers)
    if step is None or layer is None or not _can_absorb(edit, layer, scales=step.scales):
        return None
    if layer.op_type == "BatchNormalization" and edit.fact(step.x).rank < 2:  # it has no axis of channels
        return None
    if not varies_only_along(edit, step.constant, -1 if layer.op_type == "MatMul" else 1, step.x):
        return None
    amount = step.amount(edit).ravel()
    return _absorbed(edit, layer, _Affine(amount, None) if step.scales else _Affine(None, amount))


@rule("ConvBatchNormalization", "BatchNormalization", rounds=True)
def conv_batch_normalization(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a BatchNormalization into the Conv or ConvTranspose before it."""
    return _fold_norm(edit, node, *_CONVOLUTIONS)


@rule("GemmBatchNormalization", "BatchNormalization", rounds=True)
def gemm_batch_normalization(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a BatchNormalization into the Gemm before it."""
    return _fold_norm(edit, node, "Gemm")


@rule("ConvMul", "Mul", "Div", rounds=True)
def conv_mul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Mul or Div by channel into the Conv or ConvTranspose before it."""
    return _fold_arithmetic(edit, node, *_CONVOLUTIONS)


@rule("ConvAdd", "Add", "Sub", rounds=True)
def conv_add(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold an Add or Sub by channel into the bias of the Conv or ConvTranspose before it."""
    return _fold_arithmetic(edit, node, *_CONVOLUTIONS)


@rule("BatchNormalizationMulAdd", "Mul", "Div", "Add", "Sub", rounds=True)
def batch_normalization_mul_add(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Mul, Div, Add or Sub by channel into the BatchNormalization before it."""
    return _fold_arithmetic(edit, node, "BatchNormalization")


@rule("GemmBias", "Add", "Sub", rounds=True)
def gemm_bias(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold an Add or Sub by column into the bias of the Gemm before it."""
    return _fold_arithmetic(edit, node, "Gemm")


@rule("MatMulMul", "Mul", "Div", rounds=True)
def matmul_mul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Mul or Div by column into the MatMul or Gemm before it, and a scalar one across views too."""
    step = operation(edit, node)
    if step is None:
        return None
    x, moves = step.x, []
    while scaling(edit, node) and (move := edit.maker(x, *_MOVES)) and move.inputs[0] is not None:
        x = move.inputs[0]
        moves.append(move)
    bias = operation(edit, edit.maker(x, "Add"))
    layer = edit.maker(bias.x if bias else x, "MatMul", "Gemm")
    if layer is None or not _can_absorb(edit, layer, scales=True):
        return None
    product = layer.outputs[0]
    if not (moves or varies_only_along(edit, step.constant, -1, product)):
        return None
    if bias and not varies_only_along(edit, bias.constant, -1, product):
        return None
    scale = step.amount(edit).ravel()
    result = _absorbed(edit, layer, _Affine(scale, None))
    if bias:
        result = edit.add("Add", result, store_as(edit, bias.amount(edit) * scale, bias.constant))
    for move in reversed(moves):
        result = rebuilt(edit, move, result, *move.inputs[1:])
    return result


@rule("MulIntoWeight", "MatMul", "Gemm", *_CONVOLUTIONS, rounds=True)
def mul_into_weight(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a scalar Mul or Div into the weight of the MatMul, Gemm or Conv after it."""
    if not is_own_weight(edit, weight := node.inputs[1]) or edit.fact(weight).dtype not in WIDE_FLOATS:
        return None
    scaled = edit.maker(node.inputs[0], "Mul", "Div")
    step = scaling(edit, scaled)
    if scaled is None or step is None or edit.fact(weight).rank < 2 or ends_gelu(edit, scaled):
        return None
    with np.errstate(all="ignore"):
        return rebuilt(edit, node, step.x, _scaled_weight(edit, node, step.amount(edit).ravel()), *node.inputs[2:])


@rule("AddIntoBias", "Conv", rounds=True)
def add_into_bias(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a scalar Add or Sub into the bias of the Conv after it, if that does not pad."""
    step = operation(edit, edit.maker(node.inputs[0], "Add", "Sub"))
    if step is None or any(node.attributes.get_ints("pads") or ()) or not _can_absorb(edit, node, scales=False):
        return None
    shift = edit.fact(step.constant)
    if node.attributes.get_string("auto_pad", "").startswith("SAME") or shift.size != 1:
        return None
    if shift.rank > edit.fact(step.x).rank or not abs(amount := step.amount(edit).item()) <= _MAX_SHIFT:
        return None
    weight, bias = data(edit, node.inputs[1]), input_at(node, 2)
    terms = amount * weight.sum(axis=tuple(range(1, weight.ndim))) + (0 if bias is None else data(edit, bias))
    return rebuilt(edit, node, step.x, node.inputs[1], store_as(edit, terms, step.constant))

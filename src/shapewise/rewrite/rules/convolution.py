"""Padding that a Conv or an AveragePool can do itself."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.passes.opset_kernels import UNEVEN_AVERAGES
from shapewise.rewrite.pattern.terms import op, var
from shapewise.rewrite.rules.operands import input_at, number, rebuilt

_PAD = op.Pad(var("x"), ...).as_node("pad")


def _spatial_zeros(edit: Edit, pad: ir.Node) -> list[int] | None:
    """A Pad's amounts as a Conv lists them, if it only adds zeros, and only to the spatial axes."""
    fill = pad.attributes.get_float("value", 0.0) if input_at(pad, 2) is None else number(edit, pad.inputs[2])
    rank = edit.fact(pad.inputs[0]).rank
    amounts, axes = edit.ints(pad, "pads", 1), edit.ints(pad, "axes", 3, range(rank))
    if amounts is None or axes is None or fill != 0 or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    before, after = [0] * rank, [0] * rank
    for axis, start, end in zip(axes, amounts, amounts[len(axes) :]):
        before[axis], after[axis] = start, end
    return None if min(amounts, default=0) < 0 or any(before[:2] + after[:2]) else before[2:] + after[2:]


def _both_paddings(edit: Edit, pad: ir.Node, node: ir.Node) -> list[int]:
    if (added := _spatial_zeros(edit, pad)) is None:
        raise Mismatch("its Pad does more than add a fixed number of zeros to the spatial axes")
    if node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Mismatch("its own padding depends on the input's size")
    own = node.attributes.get_ints("pads") or [0] * len(added)
    return [a + b for a, b in zip(added, own)]


@rule("PadConv", op.Conv(_PAD, ...), rounds=True)
def pad_conv(edit: Edit, node: ir.Node, pad: ir.Node, x: ir.Value) -> ir.Value:
    """Fold a Pad with zeros into the Conv after it."""
    return rebuilt(edit, node, x, *node.inputs[1:], pads=_both_paddings(edit, pad, node), auto_pad=None)


@rule("PadAveragePool", op.AveragePool(_PAD), rounds=True)
def pad_average_pool(edit: Edit, node: ir.Node, pad: ir.Node, x: ir.Value) -> ir.Value:
    """Fold a Pad with zeros into the AveragePool after it."""
    attributes = node.attributes
    skips_padding = any(attributes.get_ints("pads") or ()) and not attributes.get_int("count_include_pad")
    if edit.opset < 7 or skips_padding or attributes.get_int("ceil_mode"):
        raise Mismatch("its averages leave out some of the padding")
    pads = _both_paddings(edit, pad, node)
    if any(amount >= size for amount, size in zip(pads, [*attributes["kernel_shape"].as_ints()] * 2)):
        raise Mismatch("onnxruntime pools no window that is all padding")
    if len(set(pads)) > 1 and UNEVEN_AVERAGES.is_open(edit.opset, edit.options):
        raise Mismatch("older releases of onnxruntime miscount uneven padding at this opset")
    if not edit.at_least_one(*edit.fact(x).shape[2:]):
        raise Mismatch("onnxruntime pools no empty image")
    return rebuilt(edit, node, x, pads=pads, auto_pad=None, count_include_pad=1)

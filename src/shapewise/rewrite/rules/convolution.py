"""Padding that a Conv or an AveragePool can do itself."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.dims import ge
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.operands import input_at, number, rebuilt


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


def _unpadded(edit: Edit, node: ir.Node) -> tuple[ir.Value | None, list[int]] | None:
    """The input of the Pad before a node, and the padding of both together."""
    pad = edit.maker(node.inputs[0], "Pad")
    if pad is None or node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    added = _spatial_zeros(edit, pad)
    if added is None:
        return None
    own = node.attributes.get_ints("pads") or [0] * len(added)
    return pad.inputs[0], [a + b for a, b in zip(added, own)]


@rule("PadConv", "Conv", rounds=True)
def pad_conv(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Pad with zeros into the Conv after it."""
    if (found := _unpadded(edit, node)) is None:
        return None
    x, pads = found
    return rebuilt(edit, node, x, *node.inputs[1:], pads=pads, auto_pad=None)


@rule("PadAveragePool", "AveragePool", rounds=True)
def pad_average_pool(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Pad with zeros into the AveragePool after it."""
    attributes = node.attributes
    skips_padding = any(attributes.get_ints("pads") or ()) and not attributes.get_int("count_include_pad")
    if edit.opset < 7 or skips_padding or attributes.get_int("ceil_mode") or not (found := _unpadded(edit, node)):
        return None
    x, pads = found
    # onnxruntime pools no empty image, and no window that is all padding.
    if any(amount >= size for amount, size in zip(pads, [*attributes["kernel_shape"].as_ints()] * 2)):
        return None
    if not all(edit.holds(ge(size, 1)) for size in edit.fact(x).shape[2:]):
        return None
    return rebuilt(edit, node, x, pads=pads, auto_pad=None, count_include_pad=1)

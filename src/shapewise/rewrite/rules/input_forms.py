"""Inputs that an operator also takes in a form that needs fewer nodes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.rewrite.edit import Edit, title_of
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.operands import data, filler, input_at, rebuilt
from shapewise.rewrite.surgery import Replacements

_STATES = (5, 6)
_TOTAL_LENGTH = 6
_KEEP_ELEMENTS = ("Expand", "Tile", "Slice", "Split", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Transpose")


def _with_inputs(edit: Edit, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Replacements:
    replacements: Replacements = {}
    for old, new in zip(
        node.outputs, edit.add_node(title_of(node), inputs, node.attributes, len(node.outputs)).outputs
    ):
        if old.name:
            replacements[old] = new
        else:
            new.name = ""  # an output that is left out stays so
    return replacements


def _is_zero(edit: Edit, value: ir.Value | None) -> bool:
    while source := edit.maker(value, *_KEEP_ELEMENTS, shared=True):
        value = source.inputs[0]
    if filled := edit.maker(value, "ConstantOfShape", shared=True):
        return not filler(filled)
    return edit.is_constant(value) and not data(edit, value).any()


@rule("ZeroState", "LSTM", "GRU", "RNN")
def zero_state(edit: Edit, node: ir.Node) -> Replacements | None:
    """Leave out an initial state of zeros, which is the default."""
    zeros = [at for at in _STATES if _is_zero(edit, input_at(node, at))]
    if not zeros:
        return None
    return _with_inputs(edit, node, [None if at in zeros else value for at, value in enumerate(node.inputs)])


@rule("AttentionLength", "com.microsoft.GroupQueryAttention")
def attention_length(edit: Edit, node: ir.Node) -> Replacements | None:
    """Give GroupQueryAttention its total length straight from a Shape, without a Gather."""
    cast = edit.maker(input_at(node, _TOTAL_LENGTH), "Cast", shared=True)
    gather = cast and edit.maker(cast.inputs[0], "Gather")
    shape = gather and edit.maker(gather.inputs[0], "Shape")
    if cast is None or gather is None or shape is None or shape.attributes or edit.opset < 15:
        return None
    index, rank = edit.fact(gather.inputs[1]).item, edit.fact(shape.inputs[0]).rank
    if (
        not isinstance(index, int)
        or not rank
        or any(use.node.op_type != node.op_type for use in cast.outputs[0].uses())
    ):
        return None
    inputs, axis = list(node.inputs), index % rank
    inputs[_TOTAL_LENGTH] = rebuilt(edit, cast, edit.add("Shape", shape.inputs[0], start=axis, end=axis + 1))
    return _with_inputs(edit, node, inputs)

"""Inputs that an operator also takes in a form that needs fewer nodes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit, Mismatch, qualified_name
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.pattern.terms import op, optional, var
from shapewise.rewrite.rules.operands import data, filler, input_at, rebuilt

_STATES = (5, 6)
_TOTAL_LENGTH = 6
_KEEP_ELEMENTS = ("Expand", "Tile", "Slice", "Split", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Transpose")


def _with_inputs(edit: Edit, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Replacements:
    """As `rebuilt`, for a node of several outputs."""
    outputs = edit.add_node(qualified_name(node), inputs, node.attributes, len(node.outputs)).outputs
    for old, new in zip(node.outputs, outputs):
        if not old.name:
            new.name = ""  # an output that is left out stays so
    return {old: new for old, new in zip(node.outputs, outputs) if old.name}


def is_zero(edit: Edit, value: ir.Value | None) -> bool:
    while source := edit.producer(value, *_KEEP_ELEMENTS, shared=True):
        value = source.inputs[0]
    if filled := edit.producer(value, "ConstantOfShape", shared=True):
        return not filler(filled)
    return edit.is_constant(value) and not data(edit, value).any()


@rule("ZeroState", "LSTM", "GRU", "RNN")
def zero_state(edit: Edit, node: ir.Node) -> Replacements | None:
    """Leave out an LSTM's, GRU's or RNN's initial state of zeros, which is the default."""
    zeros = [at for at in _STATES if is_zero(edit, input_at(node, at))]
    if not zeros:
        return None
    return _with_inputs(edit, node, [None if at in zeros else value for at, value in enumerate(node.inputs)])


_AXIS_LENGTH = op.Cast(op.Gather(op.Shape(var("x")).as_node("shape"), var("index"))).shared().as_node("cast")
_EARLIER_INPUTS = [optional(var(f"input{at}")) for at in range(_TOTAL_LENGTH)]


@rule("AttentionLength", op("com.microsoft.GroupQueryAttention")(*_EARLIER_INPUTS, _AXIS_LENGTH, ...))
def attention_length(
    edit: Edit, node: ir.Node, cast: ir.Node, shape: ir.Node, x: ir.Value, index: ir.Value
) -> Replacements:
    """Give GroupQueryAttention its total length straight from a Shape, without a Gather."""
    position, rank = edit.fact(index).item, edit.fact(x).rank
    if shape.attributes or edit.opset < 15 or not isinstance(position, int) or not rank:
        raise Mismatch("it needs opset 15, and a fixed axis of a whole shape")
    if any(consumer.op_type != node.op_type for consumer in cast.outputs[0].consumers()):
        raise Mismatch("another operator reads the length too")
    inputs, axis = list(node.inputs), position % rank
    inputs[_TOTAL_LENGTH] = rebuilt(edit, cast, edit.add("Shape", x, start=axis, end=axis + 1))
    return _with_inputs(edit, node, inputs)

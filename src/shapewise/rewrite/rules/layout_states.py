"""Tensors of zeros that are built only to start a recurrent layer, which starts from zero anyway."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.layout_views import RESHAPES
from shapewise.rewrite.surgery import Replacements

_MOVES = (*RESHAPES, "Expand", "Tile", "Transpose", "Slice", "Split", "Gather")
_STATES = slice(5, 7)  # initial_h, and an LSTM's initial_c


def _is_zero(edit: Edit, value: ir.Value | None) -> bool:
    while (move := edit.maker(value, *_MOVES, shared=True)) is not None:
        value = move.inputs[0]
    if (filled := edit.maker(value, "ConstantOfShape", shared=True)) is not None:
        fill = filled.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    return (array := edit.constant(value)) is not None and not array.any()


@rule("ZeroState", "RNN", "GRU", "LSTM")
def zero_state(edit: Edit, node: ir.Node) -> Replacements | None:
    """Leave out a recurrent layer's initial state where it is all zeros."""
    zeros = {at: state for at, state in list(enumerate(node.inputs))[_STATES] if state and _is_zero(edit, state)}
    for at in zeros:  # in place, because a new node would compute the outputs that this one leaves out
        node.replace_input_with(at, None)
    return dict.fromkeys(zeros.values()) or None

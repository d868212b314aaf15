"""Casts in a row, and negations that cancel or that the next node can absorb."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INTEGERS, integer_range
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.layout.views import operand
from shapewise.rewrite.surgery import Replacements

_FLOAT_BITS = {FLOAT16: (11, 5), BFLOAT16: (8, 8), FLOAT: (24, 8), DOUBLE: (53, 11)}  # significand, exponent
_RANGES = {BOOL: (0, 1)} | {dtype: integer_range(dtype) for dtype in INTEGERS if dtype < BFLOAT16}


def _holds_every_value(wide: int, narrow: int) -> bool:
    if narrow in _FLOAT_BITS:
        return wide in _FLOAT_BITS and all(a >= b for a, b in zip(_FLOAT_BITS[wide], _FLOAT_BITS[narrow]))
    low, high = _RANGES[narrow]
    if wide in _FLOAT_BITS:
        return max(-low, high) <= 1 << _FLOAT_BITS[wide][0]
    return _RANGES[wide][0] <= low and high <= _RANGES[wide][1]


@rule("CastChain", "Cast")
def cast_chain(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge two Casts in a row, where the type between them holds every value of the first."""
    first = edit.maker(node.inputs[0], "Cast", shared=True)
    if first is None:
        return None
    x = operand(first)
    types = source, middle, target = [edit.fact(value).dtype for value in (x, first.outputs[0], node.outputs[0])]
    if not all(dtype in _RANGES or dtype in _FLOAT_BITS for dtype in types) or not _holds_every_value(middle, source):
        return None
    overflows = source in _RANGES and target in INTEGERS and not _holds_every_value(target, source)
    if overflows and middle in _FLOAT_BITS:  # an integer wraps round, and a float need not
        return None
    return x if source == target else edit.add("Cast", x, to=target)


@rule("DoubleNegation", "Not", "Neg")
def double_negation(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Not of a Not, and a Neg of a Neg."""
    first = edit.maker(node.inputs[0], node.op_type, shared=True)
    return None if first is None else first.inputs[0]


@rule("NotWhere", "Where")
def not_where(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Swap the choices of a Where instead of negating its condition."""
    negation = edit.maker(node.inputs[0], "Not", shared=True)
    if negation is None or not edit.may_flip_zero(node.outputs[0]):  # onnxruntime loses a -0 of the first choice
        return None
    return edit.add("Where", negation.inputs[0], node.inputs[2], node.inputs[1])


@rule("NotIf", "If")
def not_if(edit: Edit, node: ir.Node) -> Replacements | None:
    """Swap the branches of an If instead of negating its condition."""
    negation = edit.maker(node.inputs[0], "Not")
    if negation is None or len(negation.outputs[0].uses()) > 1:
        return None
    # In place, because removing the old If would take its branches apart.
    names = ("then_branch", "else_branch")
    for name, branch in zip(names, [node.attributes[name].as_graph() for name in names[::-1]]):
        node.attributes[name] = ir.AttrGraph(name, branch)
    node.replace_input_with(0, negation.inputs[0])
    return {negation.outputs[0]: None}

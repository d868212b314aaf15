"""Casts in a row, and negations that cancel or that the next node can absorb."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INTEGERS, integer_range
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.pattern.terms import op, variables
from shapewise.rewrite.rules.operands import data, rebuilt, store_as

_X, _C, _A, _B = variables("x c a b")
_FLOAT_BITS = {FLOAT16: (11, 5), BFLOAT16: (8, 8), FLOAT: (24, 8), DOUBLE: (53, 11)}  # significand, exponent
_RANGES = {BOOL: (0, 1)} | {dtype: integer_range(dtype) for dtype in INTEGERS if dtype < BFLOAT16}


def _holds_every_value(wide: int, narrow: int) -> bool:
    if narrow in _FLOAT_BITS:
        return wide in _FLOAT_BITS and all(a >= b for a, b in zip(_FLOAT_BITS[wide], _FLOAT_BITS[narrow]))
    low, high = _RANGES[narrow]
    if wide in _FLOAT_BITS:
        return max(-low, high) <= 1 << _FLOAT_BITS[wide][0]
    return _RANGES[wide][0] <= low and high <= _RANGES[wide][1]


@rule("CastChain", op.Cast(op.Cast(_X).shared().named("between")))
def cast_chain(edit: Edit, node: ir.Node, x: ir.Value, between: ir.Value) -> ir.Value:
    """Merge two Casts in a row, where the type between them holds every value of the first."""
    types = source, middle, target = [edit.fact(value).dtype for value in (x, between, node.outputs[0])]
    if not all(dtype in _RANGES or dtype in _FLOAT_BITS for dtype in types) or not _holds_every_value(middle, source):
        raise Mismatch("the type between them may lose values")
    overflows = source in _RANGES and target in INTEGERS and not _holds_every_value(target, source)
    if overflows and middle in _FLOAT_BITS:
        raise Mismatch("an integer that is too large wraps round, and a float need not")
    return x if source == target else edit.add("Cast", x, to=target)


@rule("DoubleNegation", op.Not(op.Not(_X).shared()) | op.Neg(op.Neg(_X).shared()))
def double_negation(edit: Edit, x: ir.Value) -> ir.Value:
    """Remove a Not of a Not, and a Neg of a Neg."""
    return x


@rule("NotWhere", op.Where(op.Not(_C).shared(), _A, _B))
def not_where(edit: Edit, node: ir.Node, c: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Swap the choices of a Where instead of negating its condition."""
    if not edit.may_flip_zero(node.outputs[0]):
        raise Mismatch("onnxruntime loses a -0 of the first choice, and here that matters")
    return edit.add("Where", c, b, a)


@rule("NotIf", op.If(op.Not(_C).as_node("negation")))
def not_if(edit: Edit, node: ir.Node, negation: ir.Node) -> Replacements:
    """Swap the branches of an If instead of negating its condition."""
    first, second = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
    edit.rewire(node, {0: negation.inputs[0]}, then_branch=second, else_branch=first)
    return {negation.outputs[0]: None}


_WIDENED = ("Add", "Sub", "Mul", "Div", "Neg", "Sigmoid", "Tanh", "Exp", "Sqrt", "Softmax", "ReduceSum", "ReduceMean")
_WIDE_NODE = op(*_WIDENED, "LayerNormalization", "RMSNormalization")(...).as_node("inner")


@rule("NarrowArithmetic", op.Cast(_WIDE_NODE), rounds=True, default=False)
def narrow_arithmetic(edit: Edit, node: ir.Node, inner: ir.Node) -> ir.Value:
    """Compute in the narrower float type, without the Casts up and down around an operator."""
    narrow, wide = edit.fact(node.outputs[0]).dtype, edit.fact(inner.outputs[0]).dtype
    casts = {each: edit.producer(each, "Cast", shared=True) for each in inner.inputs if edit.fact(each).dtype == wide}
    sources = {x: cast.inputs[0] for x, cast in casts.items() if cast and edit.fact(cast.inputs[0]).dtype == narrow}
    is_wider = narrow in (FLOAT16, FLOAT) and wide != narrow and _holds_every_value(wide, narrow)
    if not is_wider or not sources or not all(each in sources or edit.is_constant(each) for each in casts):
        raise Mismatch("its inputs are not all constants, or cast up from the type of its result")
    narrowed = {each: sources.get(each) or store_as(edit, data(edit, each), node.outputs[0]) for each in casts}
    return rebuilt(edit, inner, *(narrowed.get(each, each) for each in inner.inputs))

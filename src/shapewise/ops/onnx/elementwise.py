"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from shapewise.dims import Size, eq, ge, gt, le, lt, ne
from shapewise.graph.dtypes import BOOL, INT32, INT64, NAMES, UNDEFINED
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Element, Tensor
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.shapes import require_one_element
from shapewise.ops.common.spans import (
    clamped_span,
    combined_columns,
    combined_span,
    negated_span,
    quotient_span,
    span_of,
    stored_span,
    uniform_span,
)
from shapewise.ops.common.values import ElementRule

_UNARY_VALUES: dict[str, ElementRule] = {
    "Abs": arithmetic.absolute,
    "Neg": arithmetic.negate,
    "Not": lambda value: 1 - value,
    "Reciprocal": arithmetic.reciprocal,
    "Relu": lambda value: arithmetic.larger(value, 0),
    "Sign": arithmetic.sign,
    "Sqrt": arithmetic.square_root,
}
_ROUNDINGS = {"Ceil": arithmetic.CEIL, "Floor": arithmetic.FLOOR, "Round": arithmetic.TO_EVEN}
_BINARY_VALUES: dict[str, ElementRule] = {
    "Add": arithmetic.add,
    "Sub": arithmetic.subtract,
    "Mul": arithmetic.multiply,
    "Div": arithmetic.divide,
    "Pow": arithmetic.power,
    "And": arithmetic.smaller,
    "Or": arithmetic.larger,
    "Xor": arithmetic.lifted(lambda left, right: abs(left - right), None, None),
    "BitwiseAnd": arithmetic.lifted(python.and_, None, None),
    "BitwiseOr": arithmetic.lifted(python.or_, None, None),
    "BitwiseXor": arithmetic.lifted(python.xor, None, None),
}
_COMPARISONS = {"Equal": eq, "Less": lt, "LessOrEqual": le, "Greater": gt, "GreaterOrEqual": ge}
_FOLDS = {"Sum": arithmetic.add, "Max": arithmetic.larger, "Min": arithmetic.smaller}


def broadcast_all(op: Op, dtype: int, *inputs: Tensor) -> Tensor:
    shapes = [tensor.dims for tensor in inputs if tensor.dims is not None]
    return Tensor(dtype, op.broadcast(*shapes) if len(shapes) == len(inputs) else None)


def _aligned(inputs: Sequence[Tensor], result: Tensor) -> list[Sequence[Element]]:
    """Each input's elements, repeated to match the result's."""
    return [
        x.elements if x.dims == result.dims else np.broadcast_to(x.array(), result.fixed_shape).ravel().tolist()
        for x in inputs
    ]


def _combined(op: Op, dtype: int, function: ElementRule | None, *inputs: Tensor) -> Tensor:
    result = broadcast_all(op, dtype, *inputs)
    if function is None or any(x.values is None for x in inputs) or not result.is_small:
        return result
    rows = zip(*_aligned(inputs, result))
    return Tensor(
        dtype,
        result.dims,
        [None if None in row else arithmetic.held_by(op, dtype, function(*row)) for row in rows],
    )


def _dtype_of(*inputs: Tensor) -> int:
    return next((x.dtype for x in inputs if x.dtype != UNDEFINED), UNDEFINED)


@operator(
    *_UNARY_VALUES,
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"),
    *("Erf", "Exp", "Expm1", "Log", "Log1p", "BitwiseNot"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Selu", "Shrink"),
    *("Softplus", "Softsign", "Swish", "ThresholdedRelu"),
    flops=1,
    inplace=True,
    index_map="unary",
)
def unary(op: Op, x: Tensor) -> Tensor:
    result = _combined(op, x.dtype, _UNARY_VALUES.get(op.op_type), x)
    if x.span and op.op_type == "Neg":
        result.span = negated_span(op, x)
    return result


@operator(*_ROUNDINGS, flops=1, inplace=True, index_map="unary")
def rounding(op: Op, x: Tensor) -> Tensor:
    return _combined(op, x.dtype, partial(arithmetic.made_whole, op, _ROUNDINGS[op.op_type]), x)


@operator("Sigmoid", flops=3, inplace=True, index_map="unary")
def sigmoid(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("IsInf", "IsNaN", flops=1, inplace=True, index_map="unary")
def classify(op: Op, x: Tensor) -> Tensor:
    return x.blank(BOOL)


@operator(*_BINARY_VALUES, "BitShift", since=7, flops=1, inplace=True, index_map="elementwise")
def binary(op: Op, a: Tensor, b: Tensor) -> Tensor:
    function: ElementRule | None = _BINARY_VALUES.get(op.op_type)
    if op.op_type.startswith("Bitwise") and (a.ints is None or b.ints is None):
        function = None
    if op.op_type == "Div" and a.dtype in (INT32, INT64):
        function = partial(_divide_sizes, op)
    result = _combined(op, a.dtype if op.op_type == "Pow" else _dtype_of(a, b), function, a, b)
    if op.op_type == "Pow" and a.dtype != b.dtype and a.dtype not in arithmetic.EXACT_FLOATS:
        return result.blank()
    if op.op_type in ("Add", "Sub", "Mul") and result.values is None:
        result.span, result.columns = combined_span(op, a, b), combined_columns(op, a, b, result)
    if op.op_type == "Div" and a.span and result.values is None:
        result.span = quotient_span(op, a, b)
    return result


def _divide_sizes(op: Op, left: Size, right: Size) -> Element:
    if right != 0 and op.decide(ge(left, 0)) and op.decide(ge(right, 0)):
        return left // right
    return arithmetic.divide(left, right)


@operator("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", flops=1, inplace=[0], index_map="elementwise")
def binary_before_broadcasting(op: Op, a: Tensor, b: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is not None:  # b does not line up with a from the last axis
        op.opaque()
    return a.blank()


@operator("Mod", flops=1, inplace=True, index_map="elementwise")
def modulo(op: Op, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _combined(op, _dtype_of(a, b), arithmetic.truncating_modulo if fmod else arithmetic.floor_modulo, a, b)


@operator(*_COMPARISONS, flops=1, inplace=True, index_map="elementwise")
def comparison(op: Op, a: Tensor, b: Tensor, *, broadcast: int = 0) -> Tensor:
    if broadcast:  # before opset 7, b is fitted to a
        return binary_before_broadcasting(op, a, b, axis=op.attribute("axis")).blank(BOOL)
    result = _combined(op, BOOL, partial(arithmetic.compare, op, _COMPARISONS[op.op_type]), a, b)
    if result.values is None and op.op_type != "Equal" and (left := span_of(op, a)) and (right := span_of(op, b)):
        answers = {op.decide(_COMPARISONS[op.op_type](*ends)) for ends in zip(left, right[::-1])}
        result.span = uniform_span(int(bool(answers.pop()))) if answers in ({True}, {False}) else None
    return result


@operator(
    *_FOLDS, "Mean", inplace=[0, 1], index_map="elementwise"
)  # a kernel adds up in its output, so a third input would be lost
def variadic(op: Op, *inputs: Tensor) -> Tensor:
    fold = _FOLDS.get(op.op_type)
    dtype = _dtype_of(*inputs)
    result = _combined(op, dtype, fold and (lambda *row: _fold(fold, dtype, row)), *inputs)
    if op.op_type in ("Max", "Min") and len(inputs) == 2 and result.values is None and any(x.span for x in inputs):
        pick = op.maximum if op.op_type == "Max" else op.minimum
        result.span = clamped_span(op, inputs[0], inputs[1], pick) or clamped_span(op, inputs[1], inputs[0], pick)
    op.flops(len(inputs) - (op.op_type != "Mean"), result)
    return result


def _fold(function: ElementRule, dtype: int, row: Sequence[Element]) -> Element:
    return reduce(lambda left, right: arithmetic.stored_as(dtype, function(left, right)), row)


@operator("PRelu", flops=1, inplace=[0], index_map="elementwise")
def prelu(op: Op, x: Tensor, slope: Tensor) -> Tensor:
    # onnxruntime broadcasts both ways, where the text allows only the slope to grow.
    if op.opset >= 7:
        return broadcast_all(op, x.dtype, x, slope)
    op.opaque()  # runtimes differ on which axis the slope follows
    return x.blank()


@operator("Clip", flops=1, inplace=[0], index_map="unary")
def clip(op: Op, x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    for limit, function, pick in ((min, arithmetic.larger, op.maximum), (max, arithmetic.smaller, op.minimum)):
        if limit is None:
            continue
        require_one_element(op, limit)
        if x.values is not None and limit.item is not None:
            x = _combined(op, x.dtype, function, x, Tensor(x.dtype, (), limit.values))
        else:
            x = Tensor(x.dtype, x.dims, span=x.span and clamped_span(op, x, limit, pick))
    return x


@operator("Where", flops=1, inplace=True, index_map="elementwise")
def where(op: Op, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    result = broadcast_all(op, _dtype_of(x, y), condition, x, y)
    if condition.values is None or not all(tensor.is_small for tensor in (result, x, y)):
        return result
    rows = zip(*_aligned([condition, x, y], result))
    return Tensor(
        result.dtype,
        result.dims,
        [arithmetic.stored_as(result.dtype, arithmetic.select(*row)) for row in rows],
    )


@operator("Cast", inplace=True, index_map="unary")
def cast(op: Op, x: Tensor, *, to: int | str) -> Tensor:
    if isinstance(to, str):  # before opset 6
        to = next(number for number, name in NAMES.items() if name == to.lower())
    if to == x.dtype:
        return x
    values = None if x.values is None else [arithmetic.cast(op, value, to) for value in x.values]
    span = stored_span(op, to, x.span) if x.span and to in (INT32, INT64) else None
    if to == BOOL and x.span and x.span[0] == x.span[1] and (known := op.decide(ne(x.span[0], 0))) is not None:
        span = int(known), int(known)
    if to in arithmetic.EXACT_FLOATS and x.span and isinstance(x.span[0], int) and x.span[0] == x.span[1]:
        span = uniform_span(float(x.span[0]))
    columns = x.columns if to in (INT32, INT64) else None
    return Tensor(to, x.dims, values, span, columns and tuple(each and stored_span(op, to, each) for each in columns))


@operator("CastLike", inplace=[0], index_map="unary")
def cast_like(op: Op, x: Tensor, like: Tensor) -> Tensor:
    op.reads(1, 0)
    return cast(op, x, to=like.dtype)


@operator("BitCast", inplace=True, index_map="unary")
def bit_cast(op: Op, x: Tensor, *, to: int) -> Tensor:
    return x.blank(to)


@operator("GeGLU", "SwiGLU", flops=2, inplace=True, index_map="stated")
def gated_linear_unit(op: Op, gate: Tensor, value: Tensor) -> Tensor:
    op.link_all_but(inputs=None, broadcasts=False)
    return gate.with_shape(op.require_same_shape(gate.shape, value.shape))

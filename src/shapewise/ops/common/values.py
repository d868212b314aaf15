"""Arithmetic on the elements of small tensors, exactly as a kernel would do it, or else None."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from types import NoneType
from typing import TypeAlias

import numpy as np
from onnx import helper

from shapewise.dims import Dim, Ratio, Relation, Size, at_least, maximum, minimum, ne
from shapewise.graph.dtypes import BITS, BOOL, DOUBLE, FLOAT, FLOAT16, INTEGERS, integer_range
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Element
from shapewise.ops.common.float16 import AmbiguousFloat, for_each_outcome, in_float16, is_exact_in_float16
from shapewise.ops.common.wrapping import wrapped

ElementRule: TypeAlias = Callable[..., Element]

EXACT_FLOATS = (FLOAT, DOUBLE, FLOAT16)  # the types whose rounding we reproduce
_FLOAT_ASSUMPTION = "float arithmetic on sizes is exact, as it is only up to some size"


def assume_exact_floats(op: Op) -> None:
    op.assume(_FLOAT_ASSUMPTION)
    op.provisional()


def rounded_to(dtype: int, value: float) -> float:
    with np.errstate(over="ignore"):
        return float(helper.tensor_dtype_to_np_dtype(dtype).type(value))


@lru_cache(256)
def as_fraction(value: float) -> Fraction:
    """The simplest fraction that rounds to this float: a scale of 1/300 means 1/300."""
    exact = Fraction(value)
    stored = next(dtype for dtype in (FLOAT, DOUBLE) if rounded_to(dtype, value) == value)
    for digits in range(8):
        if rounded_to(stored, float(simple := exact.limit_denominator(10**digits))) == value:
            return simple
    return exact


def as_ratio(value: Element) -> Ratio | None:
    """Any finite element as an exact fraction."""
    if isinstance(value, float):
        return Ratio(*as_fraction(value).as_integer_ratio()) if math.isfinite(value) else None
    return value if value is None or isinstance(value, Ratio) else Ratio(value)


def stored_as(dtype: int, value: Element) -> Element:
    """A result as its tensor holds it: wrapped round, or rounded."""
    if value is None or dtype == BOOL:
        return value
    if dtype in INTEGERS:
        low, high = integer_range(dtype)
        if not isinstance(value, Dim):
            return (value - low) % (high - low + 1) + low
        # A narrow or an unsigned type may wrap at any size. `held_by` deals with the wide ones.
        fits = (low < 0 or at_least(value, 0)) and (
            BITS[dtype] >= 32 or (at_least(value, low) and at_least(high, value))
        )
        return value if fits else None
    if dtype not in EXACT_FLOATS:
        return None
    if isinstance(value, AmbiguousFloat):
        return for_each_outcome(partial(stored_as, dtype), value)
    if isinstance(value, Ratio):
        if isinstance(value.numerator, Dim) or isinstance(value.denominator, Dim) or value.drifts:
            return value if dtype != FLOAT16 or is_exact_in_float16(value) else None
        value = value.numerator / value.denominator
    return in_float16(value) if dtype == FLOAT16 else rounded_to(dtype, value)


def held_by(op: Op, dtype: int, value: Element) -> Element:
    """As `stored_as`, for the result of arithmetic, which may be a formula that wraps round."""
    stored = stored_as(dtype, value)
    return wrapped(op, dtype, stored) if isinstance(stored, Dim) and dtype in INTEGERS and BITS[dtype] >= 32 else stored


def cast(op: Op, value: Element, dtype: int) -> Element:
    if value is None:
        return None
    if isinstance(value, AmbiguousFloat):
        return for_each_outcome(lambda outcome: cast(op, outcome, dtype), value)
    if dtype == BOOL:
        return compare(op, ne, value, 0)
    if dtype not in INTEGERS:
        return stored_as(dtype, value if isinstance(value, float) else as_ratio(value))
    if isinstance(value, Ratio) and value.drifts:
        return op.approximately(value.truncated()) if at_least(value.numerator, 0) and BITS[dtype] >= 32 else None
    if isinstance(value, Ratio):
        assume_exact_floats(op)
        return held_by(op, dtype, value.truncated())
    if isinstance(value, float):  # out of range, C++ leaves the result undefined
        low, high = integer_range(dtype)
        return int(value) if low <= value <= high and BITS[dtype] >= 8 else None
    return held_by(op, dtype, value)


def lifted(
    on_sizes: ElementRule | None,
    on_floats: ElementRule | None,
    on_ratios: ElementRule | None,
    *,
    computes: bool = False,
) -> ElementRule:
    """Combine the functions for sizes, floats and ratios into one that takes any elements."""

    def apply(*values: Element) -> Element:
        kinds = set(map(type, values))
        if NoneType in kinds:
            return None
        if AmbiguousFloat in kinds:
            return for_each_outcome(apply, *values)
        if Ratio in kinds or (float in kinds and Dim in kinds):
            ratios = list(map(as_ratio, values))
            if on_ratios is None or None in ratios:
                return None
            result = on_ratios(*ratios)
            # Picking or rounding a quotient loses nothing. Computing with one does: 49*(1/49) is below 1.
            drifts = any(each and (each.drifts or (each.is_rounded and computes)) for each in ratios)
            return replace(result, drifts=True) if drifts and isinstance(result, Ratio) else result
        function = on_floats if float in kinds else on_sizes
        try:
            return function(*values) if function else None
        except (ArithmeticError, ValueError):
            return None

    return apply


def truncating_divide(left: Size, right: Size) -> Size | None:
    if at_least(right, 0) is False:
        left, right = -left, -right
    return Ratio(left, right).truncated() if at_least(right, 0) else None


def truncating_remainder(left: Size, right: Size) -> Size | None:
    quotient = truncating_divide(left, right)
    return None if quotient is None else left - right * quotient


def _power(base: Size, exponent: Size) -> Size | None:
    return base**exponent if isinstance(exponent, int) and 0 <= exponent <= 16 else None


def _ratio_power(base: Ratio, exponent: Ratio) -> Ratio | None:
    top, bottom = (_power(part, exponent.numerator) for part in (base.numerator, base.denominator))
    return None if exponent.denominator != 1 or top is None or bottom is None else Ratio(top, bottom)


def _float_extreme(pick: Callable[[float, float], float]) -> ElementRule:
    return lambda left, right: None if math.isnan(left + right) else pick(left, right)


def _whole(on_floats: Callable[[float], int], on_ratios: Callable[[Ratio], Size]) -> ElementRule:
    return lifted(operator.pos, lambda value: float(on_floats(value)), lambda value: Ratio(on_ratios(value)))


add = lifted(operator.add, operator.add, operator.add, computes=True)
subtract = lifted(operator.sub, operator.sub, operator.sub, computes=True)
multiply = lifted(operator.mul, operator.mul, operator.mul, computes=True)
divide = lifted(truncating_divide, operator.truediv, Ratio.divided_by, computes=True)
floor_modulo = lifted(operator.mod, None, None)
truncating_modulo = lifted(truncating_remainder, math.fmod, None)
power = lifted(_power, math.pow, _ratio_power, computes=True)
larger = lifted(maximum, _float_extreme(max), Ratio.maximum)
smaller = lifted(minimum, _float_extreme(min), Ratio.minimum)
negate = lifted(operator.neg, operator.neg, operator.neg)
absolute = lifted(abs, abs, lambda value: value.maximum(-value))
sign = lifted(lambda value: maximum(-1, minimum(1, value)), lambda value: float(np.sign(value)), None)
reciprocal = lifted(None, lambda value: 1 / value, Ratio(1).divided_by, computes=True)
square_root = lifted(None, math.sqrt, None)
floor = _whole(math.floor, Ratio.floor)
ceil = _whole(math.ceil, Ratio.ceil)
round_to_even = _whole(round, Ratio.rounded)


def compare(op: Op, relation: Callable[[Size, Size], Relation], left: Element, right: Element) -> Size | None:
    """1 or 0, or a formula that is one of the two."""
    if isinstance(left, AmbiguousFloat) or isinstance(right, AmbiguousFloat):
        answer: Size | None = for_each_outcome(partial(compare, op, relation), left, right)
        return answer
    if isinstance(left, float | int) and isinstance(right, float | int):
        return (
            None if math.isnan(left) or math.isnan(right) else relation((left > right) - (left < right), 0).indicator()
        )
    if not isinstance(left, int | Dim) or not isinstance(right, int | Dim):
        ratios = as_ratio(left), as_ratio(right)
        if ratios[0] is None or ratios[1] is None or ratios[0].drifts or ratios[1].drifts:
            return None
        assume_exact_floats(op)
        left, right = (ratios[0] - ratios[1]).numerator, 0
    known = op.decide(relation(left, right))
    return relation(left, right).indicator() if known is None else int(known)


def select(condition: Element, chosen: Element, other: Element) -> Element:
    if condition in (0, 1) or chosen == other:
        return other if condition == 0 else chosen
    if None in (condition, chosen, other):
        return None
    if isinstance(chosen, int | Dim) and isinstance(other, int | Dim):  # Where(a > b, a, b) -> max(a,b)
        for extreme, gain in ((maximum, chosen - other), (minimum, other - chosen)):
            if any(condition == minimum(1, maximum(0, gain + tie)) for tie in (0, 1)):
                return extreme(chosen, other)
    return add(other, multiply(condition, subtract(chosen, other)))

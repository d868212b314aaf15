"""Arithmetic on the elements of small tensors, exactly as a kernel would do it, or else None."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, partial
from types import NoneType
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import helper

from shapewise.dims import Dim, Ratio, Relation, Size, at_least, maximum, minimum, ne
from shapewise.graph.dtypes import BITS, BOOL, DOUBLE, FLOAT, FLOAT16, INTEGERS, integer_range
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Element
from shapewise.ops.common.float16 import AmbiguousFloat, for_each_outcome, in_float16, is_exact_in_float16
from shapewise.ops.common.rounding import OnArrays, computed, difference, may_cancel, picked, rounded, verdict_on
from shapewise.ops.common.wrapping import wrapped

ElementRule: TypeAlias = Callable[..., Element]

EXACT_FLOATS = (FLOAT, DOUBLE, FLOAT16)  # the types whose rounding we reproduce
_FLOAT_ASSUMPTION = "float arithmetic on sizes is exact, as it is only up to some size"
_NAMED = "named"  # the history of an unknown that is whatever a float holds, and so needs no assumption


class Rounding(NamedTuple):
    """One way to make a whole number of a float."""

    on_arrays: OnArrays
    on_ratios: Callable[[Ratio], Size]


FLOOR, CEIL = Rounding(np.floor, Ratio.floor), Rounding(np.ceil, Ratio.ceil)
TO_EVEN, TOWARD_ZERO = Rounding(np.rint, Ratio.rounded), Rounding(np.trunc, Ratio.truncated)


def assume_exact_floats(op: Op) -> None:
    op.assume(_FLOAT_ASSUMPTION)
    op.provisional()


def rounded_to(dtype: int, value: float) -> float:
    with np.errstate(over="ignore"):
        return float(helper.tensor_dtype_to_np_dtype(dtype).type(value))


@lru_cache(256)
def _simplest_ratio(value: float) -> Ratio:
    """The simplest fraction that rounds to this float: a scale of 1/300 means 1/300."""
    exact = Fraction(value)
    stored = next(dtype for dtype in (FLOAT, DOUBLE) if rounded_to(dtype, value) == value)
    for digits in range(8):
        if rounded_to(stored, float(simple := exact.limit_denominator(10**digits))) == value:
            return rounded(stored, Ratio(*simple.as_integer_ratio()))
    return Ratio(*exact.as_integer_ratio())


def as_ratio(value: Element) -> Ratio | None:
    """Any finite element as an exact fraction."""
    if isinstance(value, float):
        return _simplest_ratio(value) if math.isfinite(value) else None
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
            if dtype == FLOAT16:
                return value if is_exact_in_float16(value) else None
            return rounded(dtype, value)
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
    if isinstance(value, Ratio):
        whole = made_whole(op, TOWARD_ZERO, value)
        if whole is None:
            return None
        if whole.history != _NAMED:
            assume_exact_floats(op)
        return held_by(op, dtype, whole.numerator)
    if isinstance(value, float):  # out of range, C++ leaves the result undefined
        low, high = integer_range(dtype)
        return int(value) if low <= value <= high and BITS[dtype] >= 8 else None
    return held_by(op, dtype, value)


def made_whole(op: Op, rounding: Rounding, value: Element) -> Element:
    """Where the floats and the fraction can round to different numbers, the result gets a name of its own."""
    if isinstance(value, AmbiguousFloat):
        return for_each_outcome(partial(made_whole, op, rounding), value)
    if isinstance(value, float):
        return float(rounding.on_arrays(value)) if math.isfinite(value) else None
    if not isinstance(value, Ratio) or value.history == _NAMED:
        return value
    fraction, is_near = verdict_on(rounding.on_arrays, value)
    if fraction is not None:
        return Ratio(rounding.on_ratios(fraction))
    if is_near and _is_never_negative(value, rounding):
        same_as = value.history and (FLOOR if rounding is TOWARD_ZERO else rounding, value)
        return Ratio(op.approximately(rounding.on_ratios(value), same_as=same_as), history=_NAMED)
    op.provisional()
    return None


def _is_never_negative(value: Ratio, rounding: Rounding) -> bool:
    """Once it is whole. A difference that should be 0 may fall just short, and its floor is then -1."""
    if rounding is FLOOR and may_cancel(value):
        return at_least(value.numerator, 1) is True
    return at_least(value.numerator, 0) is True


def lifted(
    on_sizes: ElementRule | None,
    on_floats: ElementRule | None,
    on_ratios: ElementRule | None,
    on_arrays: OnArrays | None = None,
    *,
    picks: bool = False,
) -> ElementRule:
    """Combine the functions for sizes, floats and ratios into one that takes any elements.

    `on_arrays` replays it for a ratio's history. One that `picks` gives an operand, or its negative.
    """

    def apply(*values: Element) -> Element:
        kinds = set(map(type, values))
        if NoneType in kinds:
            return None
        if AmbiguousFloat in kinds:
            return for_each_outcome(apply, *values)
        if Ratio in kinds or (float in kinds and Dim in kinds):
            ratios = [ratio for ratio in map(as_ratio, values) if ratio is not None]
            result = on_ratios(*ratios) if on_ratios and len(ratios) == len(values) else None
            return result and (picked if picks else computed)(result, on_arrays, ratios)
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


add = lifted(operator.add, operator.add, operator.add, np.add)
subtract = lifted(operator.sub, operator.sub, operator.sub, np.subtract)
multiply = lifted(operator.mul, operator.mul, operator.mul, np.multiply)
divide = lifted(truncating_divide, operator.truediv, Ratio.divided_by, np.divide)
floor_modulo = lifted(operator.mod, None, None)
truncating_modulo = lifted(truncating_remainder, math.fmod, None)
power = lifted(_power, math.pow, _ratio_power)  # kernels differ in its last digit, so it is not replayed
larger = lifted(maximum, _float_extreme(max), Ratio.maximum, np.maximum, picks=True)
smaller = lifted(minimum, _float_extreme(min), Ratio.minimum, np.minimum, picks=True)
negate = lifted(operator.neg, operator.neg, operator.neg, np.negative, picks=True)
absolute = lifted(abs, abs, lambda value: value.maximum(-value), np.abs, picks=True)
sign = lifted(lambda value: maximum(-1, minimum(1, value)), lambda value: float(np.sign(value)), None)
reciprocal = lifted(None, lambda value: 1 / value, Ratio(1).divided_by, np.reciprocal)
square_root = lifted(None, math.sqrt, None)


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
        if ratios[0] is None or ratios[1] is None:
            return None
        if (gap := difference(ratios[0], ratios[1])) is None:
            op.provisional()
            return None
        assume_exact_floats(op)
        left, right = gap.numerator, 0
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
        return other + condition * (chosen - other)
    return add(multiply(condition, chosen), multiply(1 - condition, other))  # in which no float has to round

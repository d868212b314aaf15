"""Whether the fraction that float arithmetic on a size stands for gives the same whole number as the floats do.

In float32, 10*0.7 is 7 and 30*2.1 is below 63. No short rule tells such cases apart, so a `Ratio` that drifts keeps the
operations that made it, and they are replayed at every ordinary size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapewise.dims import Dim, Ratio, Size, Substitution, symbol
from shapewise.dims.expr.core import CACHE_SIZE, bounds, symbols_of, terms_of
from shapewise.graph.dtypes import DOUBLE, FLOAT

Floats: TypeAlias = NDArray[np.float64]
OnArrays: TypeAlias = Callable[..., Floats]

_ORDINARY_SIZE = 2**16
_ORDINARY_FACTOR = 2**10  # for each symbol of a product
_MOST_TRIED = 2**20
_MOST_OPERATIONS = 32
_PRECISION = {FLOAT: 24, DOUBLE: 53}
_SAFE_IN_DOUBLE = 2**46  # a few roundings move a number below this by far less than a half
_IN_RANGE = 2**100  # neither this nor its reciprocal overflows a float32


def _to_float(values: Floats) -> Floats:
    return values.astype(np.float32).astype(np.float64)


def _to_double(values: Floats) -> Floats:
    return values


_ROUNDINGS = {FLOAT: _to_float, DOUBLE: _to_double}


class Operation(NamedTuple):
    """The `history` of a Ratio: what the kernel did last, and to which numbers."""

    function: OnArrays
    operands: tuple[Ratio, ...]
    length: int  # of the whole history


class Verdict(NamedTuple):
    """What the floats give, beside the fraction."""

    fraction: Ratio | None  # one that gives the same at every ordinary size
    is_near: bool = True  # they are never more than 1 apart


class _Line(NamedTuple):
    """(slope*x + offset) / denominator"""

    slope: int
    offset: int
    denominator: int


_Program: TypeAlias = _Line | tuple[Any, ...]  # a function, followed by the programs of its operands


def computed(result: Ratio, function: OnArrays | None, operands: Sequence[Ratio]) -> Ratio:
    """`result` with its history, before it is rounded. Without a `function`, the operation cannot be replayed."""
    if not any(each.drifts for each in operands):
        return Ratio(result.numerator, result.denominator)
    length = 1 + sum(map(_length_of, operands))
    history = Operation(function, tuple(operands), length) if function and length <= _MOST_OPERATIONS else None
    return replace(result, drifts=True, history=history)


def picked(result: Ratio, function: OnArrays | None, operands: Sequence[Ratio]) -> Ratio:
    """As `computed`, for min, max, neg and abs. To round their operands is the same as to round their result."""
    dtype = _rounded_once_to(operands)
    if dtype is None or all(isinstance(each.denominator, int) for each in operands):
        return computed(result, function, operands)
    return rounded(dtype, Ratio(result.numerator, result.denominator))


def rounded(dtype: int, value: Ratio) -> Ratio:
    """The value as a float32 or a double holds it."""
    if not value.drifts and _is_held_exactly(value, dtype):
        return value
    if isinstance(value.history, Operation) and value.history.function in (_to_float, _ROUNDINGS[dtype]):
        return value
    length = 1 + _length_of(value)
    history = Operation(_ROUNDINGS[dtype], (value,), length) if length <= _MOST_OPERATIONS else None
    return replace(value, drifts=True, history=history)


def verdict_on(function: OnArrays, value: Ratio) -> Verdict:
    """Compare the floats with the fraction, once `function` has made a whole number of each."""
    if not value.drifts or (isinstance(value.denominator, Dim) and _rounded_once_to([value])):
        return Verdict(value)  # rounding h/w never carries it to a whole number
    variables: set[Dim] = set()
    program = _program_of(value, variables)
    if program is None or len(variables) > 1 or isinstance(value.denominator, Dim):
        return Verdict(None)
    low, high = _ordinary_values(variables.pop()) if variables else (0, 0)
    nudge, is_near = _replay(program, value.denominator, function, low, high)
    if nudge is None:
        return Verdict(None, is_near)
    return Verdict(Ratio(4 * value.numerator + nudge, 4 * value.denominator) if nudge else value)


def difference(left: Ratio, right: Ratio) -> Ratio | None:
    """A fraction that has the sign of the difference of the floats, if there is one."""
    if _rounded_once_to([left, right]):  # rounding keeps their order, and they are too far apart to merge
        return left - right
    return verdict_on(np.sign, computed(left - right, np.subtract, [left, right])).fraction


def may_cancel(value: Ratio) -> bool:
    """Whether a sum or a difference of rounded numbers may have gone into it."""
    if not isinstance(history := value.history, Operation):
        return value.drifts
    return history.function in (np.add, np.subtract) or any(map(may_cancel, history.operands))


def _length_of(value: Ratio) -> int:
    if isinstance(value.history, Operation):
        return value.history.length
    return _MOST_OPERATIONS if value.drifts else 0


def _rounded_once_to(values: Sequence[Ratio]) -> int | None:
    """The type, if each of them is a quotient of ordinary whole numbers, and all that drift were rounded just to it."""
    functions = set()
    for value in values:
        if isinstance(value.denominator, int) and value.denominator > _ORDINARY_FACTOR:
            return None
        if value.drifts:
            history = value.history
            if not isinstance(history, Operation) or history.length > 1:
                return None
            functions.add(history.function)
        if not _is_held_exactly(Ratio(value.numerator), FLOAT):
            return None
    return next((dtype for dtype, function in _ROUNDINGS.items() if functions == {function}), None)


def _is_held_exactly(value: Ratio, dtype: int) -> bool:
    """At all ordinary sizes: n/2 and 5*n/4, but neither n/3 nor, in float32, 441*n."""
    if isinstance(value.denominator, Dim) or value.denominator.bit_count() != 1:
        return False
    slope, variable, offset = _split(value.numerator)
    largest = abs(offset) + (0 if variable is None else abs(slope) * max(map(abs, _ordinary_values(variable))))
    factor = gcd(slope, offset) or 1
    power_of_two = factor & -factor  # which goes into the exponent
    return largest <= power_of_two << _PRECISION[dtype] and max(largest, value.denominator) <= _IN_RANGE


@lru_cache(CACHE_SIZE)
def _split(size: Size) -> tuple[int, Dim | None, int]:
    """As slope*variable + offset: 6*h*w+2 is (6, h*w, 2)."""
    if not isinstance(size, Dim):
        return 0, None, size
    offset = terms_of(size).get((), 0)
    counts = terms_of(size - offset).values()
    slope = gcd(*counts) * (-1 if max(counts) < 0 else 1)
    variable = (size - offset) // slope
    assert isinstance(variable, Dim)
    return slope, variable, offset


@lru_cache(CACHE_SIZE)
def _ordinary_values(variable: Dim) -> tuple[int, int]:
    """Its least and its greatest value while the symbols have ordinary sizes."""
    most = _ORDINARY_SIZE if max(map(len, terms_of(variable))) == 1 else _ORDINARY_FACTOR
    ordinary = bounds(Substitution({name: symbol(name, 0, most) for name in symbols_of(variable)})(variable))
    low = max(ordinary[0], bounds(variable)[0], -_MOST_TRIED)
    high = min(ordinary[1], bounds(variable)[1], _MOST_TRIED)
    return int(low), int(max(low, high))


def _program_of(value: Ratio, variables: set[Dim]) -> _Program | None:
    """Its history without the variable's name, so that a height and a width share one replay. Adds to `variables`."""
    if isinstance(value.history, Operation):
        operands = [_program_of(each, variables) for each in value.history.operands]
        return None if None in operands else (value.history.function, *operands)
    if value.drifts or isinstance(value.denominator, Dim):
        return None
    slope, variable, offset = _split(value.numerator)
    if variable is not None:
        variables.add(variable)
    line = _Line(slope, offset, value.denominator)
    return line if max(map(abs, line)) <= _IN_RANGE else None


@lru_cache(CACHE_SIZE)
def _replay(program: _Program, denominator: int, function: OnArrays, low: int, high: int) -> tuple[int | None, bool]:
    """The quarters to add to the fraction's numerator so that it always agrees, and whether it is always near.

    Floats that always fall just short still have a formula: 0.7 from a float32, times n in double, is (7*n-1)//10.
    """
    sizes = np.arange(low, high + 1, dtype=np.float64)

    def run(part: _Program) -> tuple[Floats, Floats, float]:
        """With rounding, and without; and the largest number on the way."""
        if isinstance(part, _Line):
            real = (float(part.slope) * (sizes if part.slope else sizes[:1]) + part.offset) / part.denominator
            return real, real, max(abs(real[0]), abs(real[-1]))
        reals, ideals, largest = zip(*map(run, part[1:]))
        if part[0] in _ROUNDINGS.values():
            return part[0](*reals), ideals[0], largest[0]
        ideal = part[0](*ideals)
        return part[0](*reals), ideal, max(*largest, ideal.max(), -ideal.min())

    with np.errstate(all="ignore"):
        real, ideal, largest = run(program)
        whole = function(real)
        if denominator < _SAFE_IN_DOUBLE / max(largest, 1):  # or the numerators could not be recovered
            numerators = np.rint(ideal * denominator)
            for nudge in (0, -1, 1):
                if np.array_equal(whole, function((numerators + nudge / 4) / denominator)):
                    return nudge, True
        return None, bool(largest < _SAFE_IN_DOUBLE and np.abs(real - ideal).max() <= 1)

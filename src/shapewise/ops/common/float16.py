"""Sizes that pass through float16, which a runtime may or may not round.

onnxruntime's CPU provider computes float16 nodes in float32, and drops the Casts between them. Which ones it drops
depends on the neighbouring nodes and on its optimisation level. A value is known only where that makes no difference.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import product
from math import gcd

import numpy as np

from shapewise.dims import Dim, Ratio, Substitution, symbol
from shapewise.dims.expr.core import bounds, symbols_of, terms_of
from shapewise.opkit.tensor import Element

_LARGEST_WHOLE = 2048  # float16 holds every integer up to here
_LARGEST = 65504
_FINEST = 2**14  # 1 over this is its least normal number
_ORDINARY_SIZE = 1024
_MOST_OUTCOMES = 64


class AmbiguousFloat(float):
    """A float that may be any of `outcomes`. As a number, it is the one that rounding at every node gives."""

    outcomes: tuple[float, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AmbiguousFloat) and self.outcomes == other.outcomes

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.outcomes)


def one_of(outcomes: Iterable[Element]) -> Element:
    """The element that may be any of these. Where integers or truths differ, it is unknown."""
    distinct = tuple(dict.fromkeys(each for outcome in outcomes for each in _outcomes_of(outcome)))
    if len(distinct) == 1:
        return distinct[0]
    if len(distinct) > _MOST_OUTCOMES or not all(isinstance(each, float) for each in distinct):
        return None
    value = AmbiguousFloat(distinct[0])
    value.outcomes = distinct
    return value


def _outcomes_of(value: Element) -> tuple[Element, ...]:
    return value.outcomes if isinstance(value, AmbiguousFloat) else (value,)


def for_each_outcome(function: Callable[..., Element], *values: Element) -> Element:
    return one_of(function(*row) for row in product(*map(_outcomes_of, values)))


def in_float16(value: float) -> Element:
    """Rounded to float16, directly or by way of float32, or only to float32."""
    with np.errstate(over="ignore"):
        return one_of([float(np.float16(value)), float(np.float16(np.float32(value))), float(np.float32(value))])


def is_exact_in_float16(value: Ratio) -> bool:
    """Whether float16 holds this formula at all ordinary sizes: n/2 and 2*n, but neither n/3 nor 3*n."""
    numerator, denominator = value.numerator, value.denominator
    if value.drifts or isinstance(denominator, Dim) or denominator.bit_count() != 1 or denominator > _FINEST:
        return False
    ordinary = Substitution({name: symbol(name, 0, _ORDINARY_SIZE) for name in symbols_of(numerator)})
    largest = max(map(abs, bounds(ordinary(numerator))))
    factor = gcd(*terms_of(numerator).values())
    power_of_two = factor & -factor  # which goes into the exponent
    return largest <= min(_LARGEST_WHOLE * power_of_two, _LARGEST * denominator)

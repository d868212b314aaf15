"""Exact fractions of sizes: what float arithmetic on a shape stands for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from math import gcd

from shapewise.dims.expr.core import Size, terms_of
from shapewise.dims.expr.division import ceil_divide, exact_quotient
from shapewise.dims.expr.extremes import maximum, minimum
from shapewise.dims.expr.order import never_negative


@dataclass(frozen=True, slots=True)
class Ratio:
    """numerator/denominator. The denominator is positive wherever the model runs."""

    numerator: Size
    denominator: Size = 1
    drifts: bool = False  # a float had to round on the way to it, and so may be a little off
    history: Hashable = None  # how the float was computed, where that is known

    @staticmethod
    def reduced(numerator: Size, denominator: Size) -> Ratio:
        if denominator == 1:
            return Ratio(numerator)
        if (whole := exact_quotient(numerator, denominator)) is not None:
            return Ratio(whole)
        common = gcd(*terms_of(numerator).values(), *terms_of(denominator).values())
        return Ratio(numerator // common, denominator // common)

    def __add__(self, other: Ratio) -> Ratio:
        mine, theirs, denominator = self._over_one_denominator(other)
        return Ratio.reduced(mine + theirs, denominator)

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio.reduced(self.numerator * other.numerator, self.denominator * other.denominator)

    def divided_by(self, other: Ratio) -> Ratio | None:
        """None where the divisor may be 0, or its sign is open."""
        for sign in (1, -1):
            if never_negative(sign * other.numerator - 1):
                return self * Ratio(sign * other.denominator, sign * other.numerator)
        return None

    def maximum(self, other: Ratio) -> Ratio:
        mine, theirs, denominator = self._over_one_denominator(other)
        return Ratio.reduced(maximum(mine, theirs), denominator)

    def minimum(self, other: Ratio) -> Ratio:
        mine, theirs, denominator = self._over_one_denominator(other)
        return Ratio.reduced(minimum(mine, theirs), denominator)

    def floor(self) -> Size:
        return self.numerator // self.denominator

    def ceil(self) -> Size:
        return ceil_divide(self.numerator, self.denominator)

    def truncated(self) -> Size:
        """Rounded toward zero, as a cast to an integer does."""
        if self.denominator == 1 or never_negative(self.numerator):
            return self.floor()
        return maximum(self.floor(), 0) + minimum(self.ceil(), 0)

    def rounded(self) -> Size:
        """To the nearest integer, a half going to the even one."""
        twice, denominator = 2 * self.numerator + self.denominator, 2 * self.denominator
        if self.denominator == 1:
            return self.numerator
        # Rounding up overshoots exactly where value + 1/2 is an odd integer.
        return twice // denominator - 1 + minimum(1, (twice - denominator) % (2 * denominator))

    def _over_one_denominator(self, other: Ratio) -> tuple[Size, Size, Size]:
        if self.denominator == other.denominator:
            return self.numerator, other.numerator, self.denominator
        mine, theirs = self.numerator * other.denominator, other.numerator * self.denominator
        return mine, theirs, self.denominator * other.denominator

"""Statements about sizes, such as `seq <= 512`, which may be true, false or open."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from shapewise.dims.expr.core import Dim, Size
from shapewise.dims.expr.extremes import maximum, minimum
from shapewise.dims.expr.order import at_least, equal
from shapewise.dims.expr.printer import as_remainder, formula, remainder_of


class Relation(NamedTuple):
    left: Size
    sign: Literal["==", "!=", "<="]
    right: Size

    @property
    def gap(self) -> Size:
        """right - left: the relation says that this is 0, is not 0, or is at least 0."""
        return self.right - self.left

    @property
    def tests_remainder(self) -> bool:
        """Whether a side is a remainder, as in `n % 8 == 0`."""
        return remainder_of(self.left) is not None or remainder_of(self.right) is not None

    def decide(self) -> bool | None:
        left, sign, right = self
        if type(left) is int and type(right) is int:
            return left <= right if sign == "<=" else (left == right) == (sign == "==")
        if self.sign == "<=":
            return at_least(self.right, self.left)
        same = equal(self.left, self.right)
        return same if same is None or self.sign == "==" else not same

    def negated(self) -> Relation:
        if self.sign == "<=":
            return lt(self.right, self.left)
        return Relation(self.left, "!=" if self.sign == "==" else "==", self.right)

    def map(self, change: Callable[[Size], Size]) -> Relation:
        return Relation(change(self.left), self.sign, change(self.right))

    def indicator(self) -> Size:
        """1 where it holds and 0 where it does not, so that booleans take part in arithmetic."""
        if (known := self.decide()) is not None:
            return int(known)
        if self.sign == "<=":
            return minimum(1, maximum(0, self.right - self.left + 1))
        differs = minimum(1, abs(self.left - self.right))
        return differs if self.sign == "!=" else 1 - differs

    def __str__(self) -> str:
        left, right = (as_remainder(side) or formula(side) for side in (self.left, self.right))
        if isinstance(self.right, Dim) and not isinstance(self.left, Dim):
            return f"{right} {self.sign.replace('<', '>')} {left}"
        return f"{left} {self.sign} {right}"


def eq(left: Size, right: Size) -> Relation:
    return Relation(left, "==", right)


def ne(left: Size, right: Size) -> Relation:
    return Relation(left, "!=", right)


def le(left: Size, right: Size) -> Relation:
    return Relation(left, "<=", right)


def lt(left: Size, right: Size) -> Relation:
    return le(left, right - 1) if isinstance(left, Dim) else le(left + 1, right)


def ge(left: Size, right: Size) -> Relation:
    return le(right, left)


def gt(left: Size, right: Size) -> Relation:
    return lt(right, left)

"""The largest size at which a model fits in a given amount of memory."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from fractions import Fraction
from numbers import Real

from shapewise.cost.placeholders import known_part
from shapewise.dims import Condition, Size, Substitution, nearest, symbols_of
from shapewise.errors import UsageError
from shapewise.ops.trace import Clause

_AMOUNT = re.compile(
    r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgtp])(i?))?(b|bytes?)?", re.ASCII
)
_ENDLESS = 2**62
_LOOK_AHEAD = 64  # padding to a multiple can make a slightly larger size need less


def read_bytes(amount: object) -> int:
    """`8GB` is decimal, and `8GiB` binary, as is a bare letter such as `512m`."""
    if isinstance(amount, Real) and not isinstance(amount, bool) and 0 <= float(amount) < 2**80:
        return int(amount)  # type: ignore[call-overload, no-any-return]
    match = (
        _AMOUNT.fullmatch(" ".join(amount.lower().split())) if isinstance(amount, str) and len(amount) < 60 else None
    )
    if match is None:
        raise UsageError(f"{amount!r} is not an amount of memory, such as 8GiB, 8GB or 512m")
    digits, exponent, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    scale = base ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return int(Fraction(re.sub("[,_]", "", digits) + (exponent or "")) * scale)


def require_settled(figure: Size, purpose: str, but_for: str | None = None) -> None:
    if known_part(figure) != figure:
        raise UsageError(f"{purpose} needs the size of every tensor, and some are unknown: see the gaps")
    if free := sorted(symbols_of(figure) - {but_for}):
        raise UsageError(f"{purpose} needs sizes for the symbols that are still free: {', '.join(free)}")


def largest_size(
    name: str, needed: Size, limit: int, clauses: Sequence[Clause], confirm: Callable[[int], bool]
) -> int | None:
    """The largest size of `name`, the only symbol in `needed`. None where there is no limit, and -1 where none fits.

    The formula finds the size, and `confirm` has the last word on it.
    """

    def too_much(size: int) -> bool:
        try:
            return Substitution({name: size})(needed) > limit
        except ZeroDivisionError:
            return False

    def allowed(size: int, step: int) -> int | None:
        """The nearest size that meets the requirements, from this one on in one direction."""
        if not any(Condition(clause).map(Substitution({name: size})).decide() is False for clause in clauses):
            return size
        return next((near[name] for near in nearest(clauses, {name: size}) if (near[name] - size) * step > 0), None)

    size: int | None = bisect_left(range(1, _ENDLESS + 1), True, key=too_much)
    if size == _ENDLESS and allowed(size, 1) is not None:
        return None
    size = (size or 0) + _LOOK_AHEAD
    for _ in range(4 * _LOOK_AHEAD):
        if size < 1 or (size := allowed(size, -1)) is None:
            break
        if not too_much(size) and confirm(size):
            return size
        size -= 1
    return 0 if confirm(0) else -1

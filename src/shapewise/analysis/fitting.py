"""The largest size at which a model fits in a given amount of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from shapewise.cost.placeholders import excess_in_range, has_quantized_bytes, known_part
from shapewise.dims import Condition, Size, Substitution, at_least, nearest, symbol, symbols_of
from shapewise.errors import UndecidedError, UsageError
from shapewise.opkit.trace import Clause

_ENDLESS = 2**62
_STRIDES = 32, 8, 4, 2, 1  # a size that they divide may need less than its neighbours
_MOST_STEPS, _MOST_REFUSALS = 100_000, 256


def require_settled(figure: Size, purpose: str, but_for: str | None = None) -> None:
    if has_quantized_bytes(figure):
        unknown = "the bytes of the weights, and the quantization_config is not understood"
        raise UsageError(f"{purpose} needs {unknown}: put the safetensors files beside it, or use llm with --weights")
    if str(excess_in_range()) in symbols_of(figure):
        unknown = "the worst case, and the model computes a size that no formula bounds"
        raise UsageError(f"{purpose} needs {unknown}: give a range so short that each size can be tried")
    if known_part(figure) != figure:
        raise UsageError(f"{purpose} needs the size of every tensor: strings, gaps or inputs of no shape hide some")
    if free := sorted(symbols_of(figure) - {but_for}):
        raise UsageError(f"{purpose} needs sizes for the symbols that are still free: {', '.join(free)}")


def largest_by_trial(
    name: str,
    roughly: Size,
    guide: Size,
    limit: int,
    clauses: Sequence[Clause],
    runs: Callable[[int], bool],
    fits: Callable[[int], bool],
) -> int | None:
    """As `largest_size`, where the formula gives only a first guess, and `fits` judges each size.

    What a size needs mostly grows with `guide`. The answer fits. The next size does not, nor the next multiples of
    the usual strides, nor the largest size at which the guide is no higher.
    """
    guess = largest_size(name, roughly, limit, clauses, runs)
    if guess is None:
        return None
    runs, fits = cache(runs), cache(fits)
    top = largest_size(name, 0, limit, clauses, runs)
    ceiling = _ENDLESS if top is None else top + 1

    def allowed_up_to(bound: int) -> int:
        return bound if runs(bound) else largest_size(name, symbol(name), bound, clauses, runs) or 0

    def is_within(bound: int) -> bool:
        return bound < ceiling and ((size := allowed_up_to(bound)) <= 0 or fits(size))

    def last_within(start: int, stride: int, leap: int) -> int:
        """Among the multiples of `stride` above `start`, by doubling the leap and then by bisection."""
        low = start // stride
        while is_within(stride * (low + leap)):
            low, leap = low + leap, 2 * leap
        high = low + leap
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_within(stride * middle) else (low, middle)
        return max(start, stride * low)

    def no_higher_than(bound: int) -> int:
        if (size := allowed_up_to(bound)) > 0 and isinstance(level := Substitution({name: size})(guide), int):
            with suppress(UndecidedError):
                if (far := largest_size(name, guide, level, clauses, runs) or 0) > bound and fits(far):
                    return far
        return bound

    best, before = last_within(0, 1, max(guess, 1)), -1
    while best != before:
        best = no_higher_than(before := best)
        for stride in _STRIDES:
            best = last_within(best, stride, 1)
    size = allowed_up_to(best)
    return size if size > 0 or (size == 0 and fits(0)) else -1


def largest_size(
    name: str, needed: Size, limit: int, clauses: Sequence[Clause], confirm: Callable[[int], bool]
) -> int | None:
    """The largest size of `name`, the only symbol in `needed`. None where there is no limit, and -1 where none fits.

    The formulas propose a size, and `confirm` checks it. Padding can make a larger size need less memory, so the search
    comes down from the top, and skips only those ranges that provably hold no answer.
    """
    clauses = list(dict.fromkeys(clauses))

    def is_too_much(sizes: Substitution) -> bool:
        return at_least(sizes(needed), limit + 1) is True

    def is_refused(sizes: Substitution) -> bool:
        return any(Condition(clause).map(sizes).decide() is False for clause in clauses)

    def throughout(test: Callable[[Substitution], bool], low: int, high: int) -> bool:
        try:
            return test(Substitution({name: high if low == high else symbol(name, low, high)}))
        except ZeroDivisionError:
            return False

    ranges, refusals, can_leap = [(1, _ENDLESS)], 0, True
    top = _ENDLESS  # no larger size is an answer
    for _ in range(_MOST_STEPS):
        if not ranges:
            return 0 if confirm(0) else -1
        low, high = ranges.pop()
        if low > (high := min(high, top)) or throughout(is_too_much, low, high) or throughout(is_refused, low, high):
            continue
        if not throughout(is_too_much, high, high):
            if not throughout(is_refused, high, high):
                if high > _ENDLESS // 2:
                    return None
                if confirm(high):
                    return high
                if (refusals := refusals + 1) == _MOST_REFUSALS:
                    break
            elif can_leap:  # solving the requirements is quicker than halving, but gives up on long periods
                below = [near[name] for near in nearest(clauses, {name: high}) if near[name] < high]
                top, can_leap = (below[0], True) if below else (top, False)
        middle = (low + high) // 2
        ranges += [(low, min(middle, high - 1)), (middle + 1, high - 1)]
    raise UndecidedError(f"the search for the largest {name} gave up near {high:,}: try sizes one at a time")

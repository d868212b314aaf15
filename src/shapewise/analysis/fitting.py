"""The largest size at which a model fits in a given amount of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from shapewise.analysis.replayed import samples_below
from shapewise.cost.placeholders import excess_in_range, has_quantized_bytes, known_part
from shapewise.dims import Condition, Size, Substitution, at_least, nearest, symbol, symbols_of
from shapewise.errors import UndecidedError, UsageError
from shapewise.opkit.trace import Clause

_ENDLESS = 2**62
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
    limit: int,
    clauses: Sequence[Clause],
    runs: Callable[[int], bool],
    fits: Callable[[int], bool],
) -> int | None:
    """As `largest_size`, where the formula gives only a first guess, and `fits` judges each size.

    The answer fits, and so do the samples below it by which a range would be judged.
    """
    guess = largest_size(name, roughly, limit, clauses, runs)
    if guess is None:
        return None
    runs, fits = cache(runs), cache(fits)

    def allowed_up_to(bound: int) -> int:
        return bound if runs(bound) else largest_size(name, symbol(name), bound, clauses, runs) or 0

    def is_within(bound: int) -> bool:
        return (size := allowed_up_to(bound)) <= 0 or fits(size)

    def first_misfit_below(bound: int) -> int | None:
        size = allowed_up_to(bound)
        samples = samples_below(range(1, size + 1), size) if size > 0 else []
        return next((each for each in samples if not is_within(each)), None)

    def last_within(low: int, high: int) -> int:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_within(middle) else (low, middle)
        return low

    top = largest_size(name, 0, limit, clauses, runs)
    ceiling = _ENDLESS if top is None else top + 1
    low, high = 0, max(guess, 1)
    while high < ceiling and is_within(high):
        low, high = high, min(2 * high, ceiling)
    low = last_within(low, high)
    while misfit := first_misfit_below(low):
        low = last_within(0, misfit)
    size = allowed_up_to(low)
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

"""The largest size at which a model fits in a given amount of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from shapewise.cost.placeholders import has_quantized_bytes, known_part
from shapewise.dims import Condition, Size, Substitution, at_least, nearest, symbol, symbols_of
from shapewise.errors import UndecidedError, UsageError
from shapewise.opkit.trace import Clause

_ENDLESS = 2**62
_MOST_STEPS, _MOST_REFUSALS = 100_000, 256


def require_settled(figure: Size, purpose: str, but_for: str | None = None) -> None:
    if has_quantized_bytes(figure):
        unknown = "the bytes of the weights, and the quantization_config is not understood"
        raise UsageError(f"{purpose} needs {unknown}: put the safetensors files beside it, or use llm with --weights")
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
    """As `largest_size`, where the formula is only a guide, and `fits` says what each size needs."""
    guess = largest_size(name, roughly, limit, clauses, runs)
    if guess is None:
        return None
    runs, fits = cache(runs), cache(fits)

    def allowed_up_to(bound: int) -> int:
        return bound if runs(bound) else largest_size(name, symbol(name), bound, clauses, runs) or 0

    def is_within(bound: int) -> bool:
        return (size := allowed_up_to(bound)) <= 0 or fits(size)

    top = largest_size(name, 0, limit, clauses, runs)
    low, high = 0, max(guess, 1)
    while is_within(high):
        if top is not None and high >= top:
            return top
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_within(middle) else (low, middle)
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

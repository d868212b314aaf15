"""The largest size of one symbol at which a model fits throughout the ranges of others."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from shapewise.analysis.fitting import require_settled
from shapewise.analysis.model import SizedModel
from shapewise.analysis.replayed import Replayed
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size
from shapewise.dims.solver.boxes import top_of
from shapewise.errors import ShapeError, UndecidedError

_AS_GOOD_AS_ENDLESS = 2**40
_MOST_WITNESSES = 64


def largest_throughout(model: SizedModel, name: str, limit: int, count: Callable[[SizedModel], Size]) -> int | None:
    """One size in the ranges, the witness, proposes its own largest. Where that fails, the failing size is the next.

    So every larger size is ruled out by some witness.
    """
    witness, most = model.unranged.at(top_of(model.ranges)), _AS_GOOD_AS_ENDLESS
    at_one_size = count.throughout(model) if isinstance(count, Replayed) else count
    is_endless = witness.largest(name, limit, at_one_size) is None
    for _ in range(_MOST_WITNESSES):
        size = _proposed(witness, name, limit, at_one_size, most)
        try:
            worst = model.at({name: size}).worst(count)
        except ShapeError as error:
            failing = error.sizes or top_of(model.ranges)
        else:
            require_settled(worst.value, f"the largest {name}")
            if worst.value <= limit:
                return None if is_endless and size > _AS_GOOD_AS_ENDLESS // 2 else size
            failing = worst.sizes
            if at_one_size(model.unranged.at({**failing, name: size})) <= limit:
                return _by_the_bound(model, witness, name, limit, count, size)
        witness, most = model.unranged.at(failing), size - 1
    raise UndecidedError(f"the search for the largest {name} gave up near {most:,}: try sizes one at a time")


def _proposed(witness: SizedModel, name: str, limit: int, count: Callable[[SizedModel], Size], most: int) -> int:
    if most < 0:
        raise ShapeError(f"no {name} fits in {limit:,} bytes at {spelt(witness.sizes)}")
    size = witness.largest(name, limit, count, at_most=most)
    return most if size is None else min(size, most)


def _by_the_bound(
    model: SizedModel, witness: SizedModel, name: str, limit: int, count: Callable[[SizedModel], Size], too_large: int
) -> int:
    """Where the worst case is only an upper bound, no witness rules a size out. Bisect for one that provably fits."""
    low, high, best = -1, too_large, None
    while high - low > 1:
        middle, size = (low + high) // 2, None
        with suppress(ShapeError):
            size = _proposed(witness, name, limit, count, middle)
        if size is None or size == best or model.fits({name: size}, limit, count):
            low, best = middle, best if size is None else size
        else:
            high = size
    if best is None:
        raise ShapeError(f"no {name} can be shown to fit in {limit:,} bytes throughout {spelt(model.ranges)}")
    return best

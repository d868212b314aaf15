"""The safe answer where the arena's rounding decides.

Regions are powers of two. Whether a later run's block fits in one that is already touched can double what is resident,
and a smaller input may then take more than a larger. So the requests are replayed at many roundings.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from math import ceil, frexp, inf
from typing import NamedTuple

from shapewise.memory.onnxruntime.arena import ALWAYS_MAPPED, Arena, Request

_ROUNDINGS = 12  # spread over a factor of two
_LARGEST = 4  # requests, at which a region that fits exactly is tried, and one a little larger and smaller
_TOLERANCE = 1.1  # a request that is this much larger than we count still gets its own rounding


class Replays(NamedTuple):
    """What is resident after one list of requests, by the scale of the regions."""

    spread: dict[float, int]
    critical: dict[float, int]
    mapped_upwards: int  # as on Linux with an unlimited stack

    def safe_bytes(self, allowance: float) -> int:
        """No less than what is resident at these sizes, or at smaller ones. `allowance` is a factor.

        A rounding that is bad for a quarter of all sizes counts at every size, since a small difference in the order
        of the requests would move it. A rarer one counts from just below the size at which it falls.
        """
        common = sorted(self.spread.values())[-(_ROUNDINGS // 4)] if self.spread else 0
        # A scale below 1 stands for requests that are larger than we count, which is itself an allowance.
        every = self.spread | self.critical
        reached = (nbytes / scale * (allowance if scale >= 1 else 1) for scale, nbytes in every.items())
        return max(common, self.mapped_upwards, ceil(max(reached, default=0)))

    def worst_bytes(self, allowance: float) -> int:
        """No less than what is resident at any rounding."""
        most = max([*self.spread.values(), *self.critical.values(), self.mapped_upwards])
        return ceil(max(allowance, _TOLERANCE) * most)


@lru_cache(4)  # a verdict and its explanation ask about the same sizes
def replays_of(*orders: tuple[Request, ...]) -> list[Replays]:
    """For the same buffers, freed in several orders. The requests that they all start with are served only once.

    The scales follow the requests, so that the figures grow in step with the sizes.
    """
    largest = sorted({nbytes for _, nbytes in orders[0] if nbytes})[-_LARGEST:]
    if not largest:
        return [Replays({}, {}, 0) for _ in orders]
    spread = [largest[-1] * 2 ** ((step + 0.5) / _ROUNDINGS) for step in range(_ROUNDINGS)]
    exact = [1.0, *largest]  # sizes that are powers of two fill a region exactly, which is a case of its own
    tighter, looser = [0.9999 * each for each in largest], [1.0001 * each for each in exact]
    shared = [alike[0] for alike in takewhile(lambda alike: len(set(alike)) == 1, zip(*orders))]

    def resident(scale: float, ascends_below: float) -> list[int]:
        start = Arena(scale, ascends_below).serve(shared)
        return [start.copy().serve(order[len(shared) :]).resident for order in orders]

    def replayed(regions: Iterable[float], ascends_below: int = 0) -> dict[float, list[int]]:
        return {scale: resident(scale, ascends_below) for scale in set(map(_scale_with, regions))}

    # Half of the replays take small regions from the heap.
    usual = replayed(spread[::2]) | replayed(spread[1::2], ALWAYS_MAPPED)
    critical = replayed([*exact, *tighter]) | replayed(looser, ALWAYS_MAPPED)
    return [
        Replays({x: each[at] for x, each in usual.items()}, {x: each[at] for x, each in critical.items()}, upwards)
        for at, upwards in enumerate(resident(1, inf))
    ]


def _scale_with(region: float) -> float:
    """The scale at which some region has this size. It is at least 1 / _TOLERANCE, and less than twice that."""
    mantissa, _ = frexp(region)
    return mantissa if mantissa >= 1 / _TOLERANCE else 2 * mantissa

"""The safe answer where the arena's rounding decides.

Regions are powers of two. Whether a later run's block fits in one that is already touched can double what is resident,
and a smaller input may then take more than a larger. So the requests are replayed at many roundings.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import ceil, frexp, inf

from shapewise.memory.onnxruntime.arena import ALWAYS_MAPPED, Request, resident_bytes

_ROUNDINGS = 12  # spread over a factor of two
_LARGEST = 4  # requests, at which a region that fits exactly is tried, and one a little larger and smaller
_TOLERANCE = 1.1  # a request that is this much larger than we count still gets its own rounding


def safe_bytes(requests: Sequence[Request], allowance: float) -> int:
    """No less than what is resident at these sizes, or at smaller ones. `allowance` is a factor.

    A rounding that is bad for a quarter of all sizes counts at every size, since a small difference in the order of
    the requests would move it. A rarer one counts from just below the size at which it falls.
    """
    spread, critical = _replays(requests)
    common = sorted(spread.values())[-(_ROUNDINGS // 4)] if spread else 0
    # A scale below 1 stands for requests that are larger than we count, which is itself an allowance.
    reached = (nbytes / scale * (allowance if scale >= 1 else 1) for scale, nbytes in (spread | critical).items())
    mapped_upwards = resident_bytes(requests, ascends_below=inf)  # as on Linux with an unlimited stack
    return max(common, mapped_upwards, ceil(max(reached, default=0)))


def worst_bytes(requests: Sequence[Request], allowance: float) -> int:
    """No less than what is resident at any rounding."""
    spread, critical = _replays(requests)
    most = max([*spread.values(), *critical.values(), resident_bytes(requests, ascends_below=inf)])
    return ceil(max(allowance, _TOLERANCE) * most)


def _replays(requests: Sequence[Request]) -> tuple[dict[float, int], dict[float, int]]:
    """By the scale of the regions. The scales follow the requests, so that the figures grow in step with the sizes."""
    largest = sorted({nbytes for _, nbytes in requests if nbytes})[-_LARGEST:]
    if not largest:
        return {}, {}
    spread = [largest[-1] * 2 ** ((step + 0.5) / _ROUNDINGS) for step in range(_ROUNDINGS)]
    exact = [1.0, *largest]  # sizes that are powers of two fill a region exactly, which is a case of its own
    tighter, looser = [0.9999 * each for each in largest], [1.0001 * each for each in exact]

    def replayed(regions: Iterable[float], ascends_below: int = 0) -> dict[float, int]:
        scales = set(map(_scale_with, regions))
        return {scale: resident_bytes(requests, scale, ascends_below=ascends_below) for scale in scales}

    # Half of the replays take small regions from the heap.
    return (
        replayed(spread[::2]) | replayed(spread[1::2], ALWAYS_MAPPED),
        replayed([*exact, *tighter]) | replayed(looser, ALWAYS_MAPPED),
    )


def _scale_with(region: float) -> float:
    """The scale at which some region has this size. It is at least 1 / _TOLERANCE, and less than twice that."""
    mantissa, _ = frexp(region)
    return mantissa if mantissa >= 1 / _TOLERANCE else 2 * mantissa

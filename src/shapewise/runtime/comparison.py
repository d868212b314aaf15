"""Whether two outputs are the same, up to rounding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# By the bytes in a float: the error allowed, relative to an element's magnitude plus the tensor's typical one.
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_TYPICAL = 90  # a percentile, since the greatest element may be a mask's
_MASKED = 1e30
_ROUNDINGS = 8  # the rounding errors that a sum which should cancel to 0 may leave


class Comparison(NamedTuple):
    difference: str | None = None
    error: float = 0  # the greatest, in the tolerance's unit


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    """The parts of a tensor, a sequence, a map or an optional."""
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, dict):
        yield np.array(list(value))
        yield np.array(list(value.values()), np.float32 if float in map(type, value.values()) else None)
    elif value is not None:
        yield np.asarray(value)


def count_finite(value: Any) -> int:
    return sum(int(np.isfinite(x).sum()) if x.dtype.kind in "fc" else x.size for x in arrays_in(value))


def compare(expected: Any, actual: Any, least_tolerance: float = 0) -> Comparison:
    """Integers, booleans and strings must be equal, and NaNs and infinities in the same places."""
    old, new = list(arrays_in(expected)), list(arrays_in(actual))
    if len(old) != len(new):
        return Comparison(f"has {len(new)} tensors instead of {len(old)}")
    parts = [_compare_arrays(*pair, least_tolerance) for pair in zip(old, new)]
    return max(parts, key=lambda part: (part.difference is not None, part.error), default=Comparison())


def _compare_arrays(old: NDArray[Any], new: NDArray[Any], least_tolerance: float) -> Comparison:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return Comparison(f"is {new.dtype}{list(new.shape)} instead of {old.dtype}{list(old.shape)}")
    wrong, error = old != new, 0.0
    if old.dtype.kind == "f" and wrong.any():
        tolerance = max(TOLERANCES[old.itemsize], least_tolerance)
        sizes = np.abs(old, dtype=float)
        ordinary = sizes[sizes < _MASKED]
        typical = np.percentile(ordinary, _TYPICAL) if ordinary.size else 0
        floor = _ROUNDINGS * float(np.finfo(old.dtype).eps) / TOLERANCES[old.itemsize]
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.abs(np.subtract(new, old, dtype=float)) / (sizes + typical + floor)
        wrong = wrong & ~(errors <= tolerance) & ~(np.isnan(old) & np.isnan(new))
        error = float(np.max(errors, initial=0, where=np.isfinite(errors)))
    if not wrong.any():
        return Comparison(None, error)
    first = tuple(map(int, np.argwhere(wrong)[0]))
    counted = f"differs in {int(wrong.sum()):,} of {old.size:,} elements"
    return Comparison(f"{counted}, first at {list(first)}: {new[first]!s} instead of {old[first]!s}", error)

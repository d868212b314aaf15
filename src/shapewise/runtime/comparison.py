"""Whether two outputs are the same, up to rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# By the bytes in a float: the error allowed, relative to an element's magnitude plus the tensor's typical one.
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
ACROSS_RUNTIMES = 5e-4  # two runtimes share no kernel, so they differ by more than two graphs in one do
_TYPICAL = 90  # a percentile, since the greatest elements may be outliers
MASKED = 1e30
_LEAST_MASK = 5e3
_GAP = 32  # sizes that are this many times apart are of different things
_LEAST_CHANNEL = 8  # elements. Fewer may all be small by chance
_ROUNDINGS = 8  # the rounding errors that a sum which should cancel to 0 may leave
NOISE_FACTOR = 3  # a value may be this many times as far off as the original is from itself


class Comparison(NamedTuple):
    difference: str | None = None
    error: float = 0  # the greatest, in the tolerance's unit
    noise: float = 0  # the same of the original against itself, where the tolerance alone was not met
    is_gross: bool = False  # no tolerance would do: types, shapes, integers or NaNs differ
    is_unsteady: bool = False  # the difference is gross, but so is one of the original against itself

    @property
    def distance(self) -> float:
        return inf if self.is_gross else self.error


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


def is_blank(value: Any) -> bool:
    """Whether a fault would hardly show in it: it is empty, or has no finite float that can be told from 0."""

    def shows(x: NDArray[Any]) -> bool:
        return bool((np.isfinite(x) & (np.abs(x) > _faint(x) * _GAP)).any()) if x.dtype.kind == "f" else x.size > 0

    return not any(map(shows, arrays_in(value)))


def compare(
    expected: Any,
    actual: Any,
    least_tolerance: float = 0,
    *,
    tolerance: float | None = None,
    noise: Sequence[Any] = (),
    factor: float = NOISE_FACTOR,
) -> Comparison:
    """Integers, booleans and strings must be equal, and NaNs and infinities in the same places.

    Floats have their type's tolerance, or `least_tolerance` if that is more. `tolerance`, the user's, replaces both.
    `noise` has other values that the original gives for the same inputs. A float may be `factor` times as far
    off as those are, at worst and on average.
    """
    old, new = list(arrays_in(expected)), list(arrays_in(actual))
    if len(old) == len(new):
        others = [each for each in (list(arrays_in(value)) for value in noise) if len(each) == len(old)]
        parts = []
        for one, two, *again in zip(old, new, *others):
            usual = max(TOLERANCES.get(one.itemsize, 0), least_tolerance)
            parts.append(_compare_arrays(one, two, usual, usual if tolerance is None else tolerance, again, factor))
        found = max(parts, key=lambda part: (part.difference is not None, part.distance), default=Comparison())
    else:
        found = Comparison(f"has {len(new)} tensors instead of {len(old)}", is_gross=True)
    return found._replace(is_unsteady=found.is_gross and any(compare(expected, each).is_gross for each in noise))


def _compare_arrays(
    old: NDArray[Any], new: NDArray[Any], usual: float, tolerance: float, noise: list[NDArray[Any]], factor: float
) -> Comparison:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return Comparison(f"is {new.dtype}{list(new.shape)} instead of {old.dtype}{list(old.shape)}", is_gross=True)
    wrong, error, worst_noise, is_gross = old != new, 0.0, 0.0, True
    if old.dtype.kind == "f" and wrong.any():
        units = _units(old, usual)
        errors = _errors(old, new, units)
        wrong = wrong & ~(errors <= tolerance) & ~(np.isnan(old) & np.isnan(new))
        is_gross = not np.isfinite(errors[wrong]).all()
        error, mean = _worst_and_mean(errors)
        levels = [_worst_and_mean(_errors(old, x, units)) for x in noise if x.shape == old.shape and wrong.any()]
        if levels:
            worst_noise, mean_noise = map(max, zip(*levels))
            if mean <= max(factor * mean_noise, tolerance):
                wrong = wrong & ~(errors <= factor * worst_noise)
    if not wrong.any():
        return Comparison(None, error, worst_noise)
    first = tuple(map(int, np.argwhere(wrong)[0]))
    counted = f"differs in {int(wrong.sum()):,} of {old.size:,} elements"
    return Comparison(
        f"{counted}, first at {list(first)}: {new[first]!s} instead of {old[first]!s}", error, worst_noise, is_gross
    )


def _errors(old: NDArray[Any], new: NDArray[Any], units: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.abs(np.subtract(new, old, dtype=float)) / units)


def _units(old: NDArray[Any], usual: float) -> NDArray[Any]:
    """What each element's difference is divided by: its own size, its tensor's typical size, and a floor."""
    sizes = np.abs(old, dtype=float)
    ordinary = _without_masks(sizes)
    typical = float(np.percentile(ordinary, _TYPICAL)) if ordinary.size else 0
    # The roundings of a number near 1 would hide all of a float16 tensor of probabilities, so they shrink with it.
    floor = _ROUNDINGS * float(np.finfo(old.dtype).eps) / TOLERANCES[old.itemsize]
    floor = max(min(floor, ordinary.max(initial=0) or floor), _faint(old) / usual)
    return np.asarray(sizes + _by_channel(sizes, typical) + floor)


def _faint(values: NDArray[Any]) -> float:
    """A difference that rounding alone may leave at any size, as in a sigmoid's tail. Kernels compute in float32."""
    return _ROUNDINGS * float(np.finfo(np.promote_types(values.dtype, np.float32)).eps)


def _without_masks(sizes: NDArray[Any]) -> NDArray[Any]:
    """A mask's -1e4 or -1e9 is told from data by the gap below it."""
    finite = sizes[sizes < MASKED]
    is_large = finite >= _LEAST_MASK
    if is_large.all() or not is_large.any():
        return np.asarray(finite)
    rest = finite[~is_large]
    return np.asarray(rest if finite[is_large].min() > _GAP * rest.max() else finite)


def _by_channel(sizes: NDArray[Any], typical: float) -> Any:
    """A channel that is far smaller than the rest, as scores are beside boxes in pixels, has a size of its own."""
    found: Any = typical
    for axis, length in enumerate(sizes.shape if typical > _GAP else ()):
        if sizes.size >= _LEAST_CHANNEL * length:
            others = tuple(each for each in range(sizes.ndim) if each != axis)
            own = sizes.max(others, keepdims=True, initial=1)
            found = np.minimum(found, np.where(own * _GAP < typical, own, typical))
    return found


def _worst_and_mean(errors: NDArray[Any]) -> tuple[float, float]:
    finite = errors[np.isfinite(errors)]
    return (float(finite.max()), float(finite.mean())) if finite.size else (0.0, 0.0)

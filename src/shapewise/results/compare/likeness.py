"""How near two tensors are, whatever their shapes and the order of their axes. This only chooses what to compare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, permutations
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapewise.graph.recording import Recorded
from shapewise.runtime.comparison import arrays_in

Layout: TypeAlias = tuple[int, ...] | None  # an order for the axes that are longer than 1, or None to keep theirs

FAR = 0.5  # from this distance on, nothing shows that two tensors are related
_RELATED = 0.9  # a correlation
_SAMPLES = 192
_LARGEST = 1e4  # a mask's values must not drown the others
_DISTINCT = 4  # a tensor with fewer different values may equal another by chance
_NEIGHBOURS = 96  # on each side, by norm
_TRANSPOSED_NEIGHBOURS = 3
_MOST_LAYOUTS, _MOST_AXES = 24, 6


class Sketch(NamedTuple):
    norm: float
    greatest: float
    samples: NDArray[np.float64]
    is_distinctive: bool
    is_float: bool


class Match(NamedTuple):
    distance: float
    tensor: Recorded
    layout: Layout = None


def size_of(tensor: Recorded) -> int | None:
    return None if tensor.shape is None else prod(tensor.shape)


def _tamed(array: NDArray[Any]) -> NDArray[np.float64]:
    tamed: NDArray[np.float64] = np.array(array.real, float, ndmin=1, order="C")
    np.clip(tamed, -_LARGEST, _LARGEST, out=tamed)
    tamed[np.isnan(tamed)] = 2 * _LARGEST
    return tamed


def _distances(rows: NDArray[np.float64], one: NDArray[np.float64]) -> Any:
    scale = np.maximum(np.linalg.norm(rows, axis=-1), np.linalg.norm(one))
    return np.linalg.norm(rows - one, axis=-1) / np.maximum(scale, np.finfo(float).tiny)


def distance(one: Any, other: Any) -> float:
    """From 0 to 2, between whole values of any kind."""
    firsts, seconds = list(arrays_in(one)), list(arrays_in(other))
    if [each.shape for each in firsts] != [each.shape for each in seconds]:
        return 2.0
    parts = (
        _distances(_tamed(a).ravel(), _tamed(b).ravel()) if _is_numeric(a) and _is_numeric(b) else np.mean(a != b)
        for a, b in zip(firsts, seconds)
        if a.size
    )
    return float(max(parts, default=0))


def _is_numeric(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biufc"


@lru_cache(256)
def _places(size: int) -> NDArray[np.int64]:
    return np.arange(size) if size <= _SAMPLES else np.sort(np.random.default_rng(0).integers(0, size, _SAMPLES))


def laid_out(array: NDArray[Any], layout: Layout) -> NDArray[Any]:
    return array if layout is None else array.squeeze().transpose(layout)


def _layouts(shape: Iterable[int], wanted: Iterable[int]) -> Iterator[Layout]:
    own, other = [size for size in shape if size != 1], [size for size in wanted if size != 1]
    if len(own) <= _MOST_AXES and sorted(own) == sorted(other):
        orders = islice(permutations(range(len(own))), 1, None)
        yield from islice((each for each in orders if [own[at] for at in each] == other), _MOST_LAYOUTS)


class Likeness:
    """Finds the nearest of one model's tensors to any other. It looks at a fixed number, so no search is quadratic."""

    def __init__(self, tensors: Iterable[Recorded]) -> None:
        self._by_size: dict[int | None, list[Recorded]] = defaultdict(list)
        for each in tensors:
            self._by_size[size_of(each)].append(each)
        self._sketches: dict[Recorded, Sketch | None] = {}
        self._tables: dict[int | None, tuple[list[Recorded], NDArray[np.float64], NDArray[np.float64]]] = {}

    def sketch(self, tensor: Recorded) -> Sketch | None:
        """None unless it is an array of numbers."""
        if tensor not in self._sketches:
            self._sketches[tensor] = None
            if tensor.shape is not None and _is_numeric(array := tensor.value):
                flat = _tamed(array).ravel()
                samples = flat[_places(flat.size)]
                is_distinctive = flat.size > 2 * _DISTINCT and len(np.unique(samples)) >= _DISTINCT
                self._sketches[tensor] = Sketch(
                    float(np.linalg.norm(flat)),
                    flat.max(initial=-np.inf),
                    samples,
                    is_distinctive,
                    array.dtype.kind == "f",
                )
        return self._sketches[tensor]

    def is_distinctive(self, tensor: Recorded) -> bool:
        sketch = self.sketch(tensor)
        return sketch is not None and sketch.is_distinctive

    def match(self, own: Recorded, other: Recorded, *, as_it_lies: bool = False) -> Match:
        """With the layout that brings `own` nearest, unless it is to be taken as it lies."""
        first, second = self.sketch(own), self.sketch(other)
        if first is None or second is None or size_of(own) != size_of(other):
            return Match(distance(own.value, other.value), own)
        best = Match(float(_distances(first.samples, second.samples)), own)
        may_turn = best.distance > FAR / 4 and first.is_distinctive and not as_it_lies
        if may_turn and (layouts := list(_layouts(own.shape or (), other.shape or ()))):
            array = own.value
            for layout in layouts:
                samples = _tamed(laid_out(array, layout).flat[_places(array.size)])
                if (found := float(_distances(samples, second.samples))) < min(best.distance / 2, FAR):
                    best = Match(found, own, layout)
        return best

    def are_related(self, own: Recorded, other: Recorded) -> bool:
        """Whether one is nearly the other times a factor plus a number."""
        first, second = self.sketch(own), self.sketch(other)
        if not (first and second and first.is_distinctive and second.is_distinctive):
            return False
        return size_of(own) == size_of(other) and bool(abs(np.corrcoef(first.samples, second.samples)[0, 1]) > _RELATED)

    def nearest(self, other: Recorded, count: int) -> list[Match]:
        """The nearest first. Of equally near ones, those with the same operator and shape, and then the earliest."""
        sketch = self.sketch(other)
        if sketch is None:
            return []
        tensors, norms, samples = self._table(size_of(other))
        if not tensors:
            return []
        middle = int(np.searchsorted(norms, sketch.norm))
        start, stop = max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS
        gaps = np.abs(norms[start:stop] - sketch.norm) / np.maximum(norms[start:stop], max(sketch.norm, 1e-300))
        distances = np.maximum(_distances(samples[start:stop], sketch.samples), gaps)
        found = [
            Match(float(distances[at]), tensors[start + at]) for at in np.argsort(distances, kind="stable")[:count]
        ]
        if found[0].distance > FAR / 4:
            alike = (tensors[start + at] for at in np.argsort(gaps, kind="stable"))
            turned = (each for each in alike if any(_layouts(each.shape or (), other.shape or ())))
            found += [self.match(each, other) for each in islice(turned, _TRANSPOSED_NEIGHBOURS)]
        return sorted(
            found, key=lambda x: (x.distance, x.tensor.op_type != other.op_type, x.tensor.shape != other.shape)
        )

    def _table(self, size: int | None) -> tuple[list[Recorded], NDArray[np.float64], NDArray[np.float64]]:
        if size not in self._tables:
            rows = [(each, sketch) for each in self._by_size[size] if (sketch := self.sketch(each))]
            rows.sort(key=lambda row: row[1].norm)
            norms, samples = np.array([x.norm for _, x in rows]), np.array([x.samples for _, x in rows])
            self._tables[size] = [each for each, _ in rows], norms, samples
        return self._tables[size]

"""The two ways to tile, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache

from shapewise.rewrite.memory.editing import places_to_try
from shapewise.rewrite.memory.strips.frames import spatial_axes
from shapewise.rewrite.memory.strips.tiler import StripTiler
from shapewise.rewrite.memory.tiled import Tiled
from shapewise.rewrite.memory.tiling import Tiler


class Tilers:
    """Tiles without halos come first, since they compute nothing twice. Then come strips, and then both together."""

    def __init__(self, whole: Tiled) -> None:
        self._whole, self._plain = whole, Tiler(whole)
        self._after_strips = lru_cache(1)(Tiler)

    def within(self, limit: int) -> Tiled:
        """A `TileWithin`."""
        found = []
        for tiled in self._attempts(limit):
            if tiled.peak <= limit and tiled.has_low_loop_overhead:
                return tiled
            found.append(tiled)
        return min(found, key=lambda tiled: (max(tiled.peak, limit), sum(each.pieces for each in tiled.regions)))

    @cached_property
    def _strips(self) -> list[tuple[StripTiler, StripTiler]]:
        return [
            (StripTiler(self._whole, places), StripTiler(self._whole, places, leaving_others=True))
            for places in places_to_try(self._whole)
            if any(spatial_axes(place.flow, node) for place in places for node in place.flow.nodes)
        ]

    def _attempts(self, limit: int) -> Iterator[Tiled]:
        yield self._plain.within(limit)
        for alone, first in self._strips:
            if alone.least <= max(limit, first.least):
                yield alone.within(limit)
            elif (strips := first.within(limit)).regions:
                yield self._after_strips(strips).within(limit)

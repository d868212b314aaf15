"""Keeping the live tensors within a limit: which regions are tiled, and how large the tiles are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.dims import ceil_divide
from shapewise.results.optimization import TiledRegion
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import DroppedChecks, Rejected
from shapewise.rewrite.memory.editing import bar, finished, length_of, places_to_try
from shapewise.rewrite.memory.places import Place
from shapewise.rewrite.memory.regions import Finder, Region
from shapewise.rewrite.memory.runs import runs_in
from shapewise.rewrite.memory.tiled import Tiled
from shapewise.rewrite.memory.tiles import add_loop

_THRESHOLD_STEP = 1.25  # tensors that differ less in size are tiled together
_NEGLIGIBLE = 1024  # a tensor this many times smaller than the largest is never tiled
_PATIENCE, _PROGRESS = 3, 0.95  # smaller tensors are left once so many tilings in a row fail to lower the peak so far
_SMALL_TILE = 16  # a tile that takes this many times less than the limit adds little to it
_ROWS_TO_VERIFY = 2  # at the small sizes of verification, the real tiles would hold everything


class Site(NamedTuple):
    """A region, and the graph that it lies in."""

    place: Place
    region: Region

    @property
    def length(self) -> int:
        name, axis = self.region.axis
        return self.place.shapes[name][axis]

    def count(self, longest: int) -> int:
        return int(ceil_divide(self.length, longest))

    def even(self, longest: int) -> int:
        """The rows in a tile, for the fewest tiles that have at most so many and are as even as can be."""
        return int(ceil_divide(self.length, self.count(max(longest, 1)))) if self.length else 1


@dataclass(frozen=True)
class Tiling:
    """Some regions to tile. `longest` gives the most rows in a tile of each."""

    whole: Tiled
    main: Place
    longest: Mapping[Site, int]

    def write(self) -> tuple[Tiled, dict[str, Site]]:
        """The tiled model, and the region of each Loop."""
        if not self.longest:
            return self.whole, {}
        editor = Editor(self.whole.model, self.main.flow.trace)
        loops = {add_loop(editor, *site, rows): site for site, rows in self.longest.items()}
        edited = [site.place for site in self.longest]
        return finished(editor, self.whole, self.main, edited, self._report(), self._with_small_tiles), loops

    def _report(self) -> Iterator[TiledRegion]:
        for site, rows in self.longest.items():
            place, region = site
            along = length_of(self.whole.model, place, *region.axis)
            yield TiledRegion(region.outputs[0][0], along, len(region.members), rows, site.count(rows))

    def _with_small_tiles(self) -> SizedModel:
        return replace(self, longest=dict.fromkeys(self.longest, _ROWS_TO_VERIFY)).write()[0].model


class Room(NamedTuple):
    """The bytes at a region's Loop, with tiles of one row."""

    live: int
    for_a_row: int


class Finest(NamedTuple):
    """A tiling with one row a tile, and its figures. Its model is not kept, since that may hold the weights."""

    tiling: Tiling
    peak: int
    rooms: Mapping[Site, Room]


class Tiler:
    """Tiles without halos. `within` is a `TileWithin`, and later calls of it reuse the work of earlier ones."""

    def __init__(self, whole: Tiled) -> None:
        self._whole = self._least = whole  # `_least` has the lowest peak of all that were tried
        self._tried: list[Finest] = []
        self._untried = (finest for places in places_to_try(whole) for finest in self._finest_tilings(places))
        self._peaks: dict[object, int] = {}
        self._last: tuple[Tiling, Tiled] | None = None

    def within(self, limit: int) -> Tiled:
        """The tiling with the fewest regions whose peak is at most `limit`, or else one near the lowest peak."""
        if self._whole.peak <= limit:
            return self._whole
        found = []
        for finest in (each for each in self._all_finest() if each.peak <= limit):
            try:
                tiling = self._coarsest(finest, limit)
            except Rejected:
                tiling = finest.tiling
            if (tiled := self._written(tiling)).has_low_loop_overhead:
                return tiled
            found.append(tiling)
        if not found:
            return self._near_the_least(limit)
        return self._written(min(found, key=lambda each: sum(site.count(rows) for site, rows in each.longest.items())))

    def _near_the_least(self, limit: int) -> Tiled:
        """A runtime may still fit it, so its tiles are only small beside the limit, and need not be single rows."""
        if self._whole.reserves_outputs and self._least is not self._whole:
            finest, spare = min(self._tried, key=lambda each: each.peak), limit // _SMALL_TILE
            longest = {site: site.even(spare // room.for_a_row) for site, room in finest.rooms.items()}
            if any(rows > 1 for rows in longest.values()):
                with suppress(Rejected):
                    return self._written(replace(finest.tiling, longest=longest))
        return self._least

    def _all_finest(self) -> Iterator[Finest]:
        yield from list(self._tried)
        for finest in self._untried:
            self._tried.append(finest)
            yield finest

    def _written(self, tiling: Tiling) -> Tiled:
        if self._last is None or self._last[0] != tiling:
            if not isinstance((tiled := tiling.write()[0]).sized.peak_memory, int):
                raise Rejected("its peak is unknown")
            self._last = tiling, tiled
        return self._last[1]

    def _peak(self, tiling: Tiling) -> int:
        if (key := tuple(tiling.longest.items())) not in self._peaks:
            self._peaks[key] = self._written(tiling).peak
        return self._peaks[key]

    def _finest_tilings(self, places: Sequence[Place]) -> Iterator[Finest]:
        """First of the largest tensors only, and then of smaller and smaller ones."""
        sizes = [size for place in places for name, size in place.nbytes.items() if name not in place.flow.fixed]
        tried, peaks = set[object](), [self._whole.peak]
        for threshold in _thresholds(sizes):
            if len(peaks) > _PATIENCE and min(peaks[-_PATIENCE:]) > _PROGRESS * min(peaks[:-_PATIENCE]):
                return
            while sites := [Site(place, region) for place in places for region in Finder(place, threshold).regions()]:
                key = tuple((place, tuple(region.inputs), tuple(region.outputs)) for place, region in sites)
                if key in tried:
                    break
                tried.add(key)
                tiling = Tiling(self._whole, places[0], dict.fromkeys(sites, 1))
                try:
                    tiled, loops = tiling.write()
                    peak = tiled.sized.peak_memory
                except DroppedChecks as refusal:
                    bar(places, refusal.nodes)
                except Rejected:
                    break
                else:
                    if isinstance(peak, int):
                        self._least = min(self._least, tiled, key=lambda each: each.peak)
                        peaks.append(tiled.peak)
                        yield Finest(tiling, tiled.peak, _rooms(tiled, loops))
                    break

    def _coarsest(self, finest: Finest, limit: int) -> Tiling:
        """Make the tiles as long as the limit allows: a Loop's memory grows with the rows of a tile."""
        longest = {site: site.even(1 + (limit - room.live) // room.for_a_row) for site, room in finest.rooms.items()}
        needed = {site: rows for site, rows in longest.items() if rows < site.length}
        if needed != longest and self._peak(fewer := replace(finest.tiling, longest=needed)) <= limit:
            return fewer
        # Filling up the last tile takes some room too.
        while self._peak(tiling := replace(finest.tiling, longest=longest)) > limit:
            if max(longest.values(), default=1) == 1:
                return finest.tiling
            longest = {site: max(1, rows * 7 // 8) for site, rows in longest.items()}
        return tiling


def _rooms(finest: Tiled, loops: Mapping[str, Site]) -> dict[Site, Room]:
    """A region has none where its Loop is gone, since other regions make all its outputs again."""
    rooms: dict[Site, Room] = {}
    for run in runs_in(finest.sized, loops):
        for at, inside in run.profile.inside.items():
            if site := loops.get(run.trace.graph.nodes[at].name):
                live, for_a_row = rooms.get(site, (0, 1))
                reserved = run.unmade(at) if finest.reserves_outputs else 0
                rooms[site] = Room(max(live, run.live[at] + reserved), max(for_a_row, run.largest(inside)))
    return {site: rooms[site] for site in loops.values() if site in rooms}


def _thresholds(sizes: Sequence[int]) -> Iterator[int]:
    largest = limit = max(sizes, default=0)
    for size in sorted(set(sizes), reverse=True):
        if size <= limit and size * _NEGLIGIBLE > largest:
            limit = int(size / _THRESHOLD_STEP)
            yield limit

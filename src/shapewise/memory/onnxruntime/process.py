"""A session of one model: what loading it takes, and what its runs allocate on each kind of CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from shapewise.dims import Size, maximum, total
from shapewise.io.source import Source
from shapewise.memory.lifetimes import Buffer
from shapewise.memory.onnxruntime.blocked import BLOCKS
from shapewise.memory.onnxruntime.lowering import Lowering
from shapewise.memory.onnxruntime.planner import Allocation, Planner, Schedule, Subgraph
from shapewise.memory.onnxruntime.shapes import Names
from shapewise.memory.onnxruntime.weights import loaded
from shapewise.memory.peak import Peak
from shapewise.opkit.trace import Trace

# Measured on models without weights: the pages of the library that a session touches, its threads, and its graph.
_RUNTIME_BYTES, _NODE_BYTES = 14 * 2**20, 4 * 2**10


class Load(NamedTuple):
    resident: Size
    peak: Size
    stored: Size  # the bytes of the file's weights that these account for


class Process:
    def __init__(self, source: Source, trace: Trace, inputs: Collection[str], planned: Mapping[str, Names]) -> None:
        sizes = [trace.facts[name].nbytes for name in inputs]
        self.input_bytes = total(each for each in sizes if each is not None)
        self._is_complete = None not in sizes
        self.schedules: list[Schedule] = []
        loads, planner = [], Planner()
        for block in BLOCKS:
            lowering = Lowering(source, planned, block)
            graph = lowering.graph(trace, inputs)
            loads.append(loaded(graph))
            self.schedules.append(planner.schedule(graph))
            if not lowering.has_partial_blocks:
                break
        self._is_complete &= planner.is_complete
        self.tables = planner.heap
        own = _RUNTIME_BYTES + _NODE_BYTES * lowering.nodes
        resident, peak = (own + maximum(*each) for each in zip(*loads))
        self.load = Load(resident, peak, total(value.nbytes for value in lowering.stored.values()))

    @cached_property
    def sizes(self) -> set[Size] | None:
        """Of all that is allocated, or None if some are unknown."""
        entries = (each for schedule in self.schedules for each in _flattened(schedule))
        return {each.nbytes for each in entries} | self.tables if self._is_complete else None

    @cached_property
    def live(self) -> Peak:
        """The most that is allocated at once in the first run."""
        return self._peak(list(_flattened(self.schedules[0])))

    @cached_property
    def live_in_patterns(self) -> Peak:
        """The part of that for which later runs take blocks."""
        return self._peak([each for each in _flattened(self.schedules[0]) if each.is_in_pattern])

    def _peak(self, entries: list[Allocation]) -> Peak:
        buffers: dict[Allocation, Buffer] = {}
        for at, entry in enumerate(entries):
            if entry in buffers:
                buffers[entry].last = at - 1
            else:
                buffers[entry] = Buffer([], entry.nbytes, at, len(entries))
        return Peak(list(buffers.values()), len(entries), is_incomplete=not self._is_complete)


def _flattened(schedule: Schedule) -> Iterator[Allocation]:
    """With one iteration for each body, which frees its outputs at its end."""
    for entry in schedule:
        if isinstance(entry, Subgraph):
            yield from entry.gathered.values()
            outputs: set[Allocation] = set()
            for inner in _flattened(entry.schedule):
                outputs ^= {inner}
                yield inner
            yield from outputs
        else:
            yield entry

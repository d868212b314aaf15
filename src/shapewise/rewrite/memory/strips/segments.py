"""What it takes to run a stretch of the schedule in strips. These are estimates, which only guide the choice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from shapewise.graph.dtypes import BITS
from shapewise.rewrite.memory.strips.halos import Halo, Spoilage
from shapewise.rewrite.memory.strips.schedule import Key, Schedule
from shapewise.rewrite.memory.strips.stacks import stacked_type

# Work is counted in FLOPs, and these are the rough prices of everything else on a CPU.
_FOR_A_BYTE = 8
_FOR_A_SCATTERED_BYTE = 128  # Gather copies the last axis element by element
_FOR_AN_UNBLOCKED_BYTE = 64  # onnxruntime resizes quickly only in the layout that a convolution leaves
_FOR_A_NODE = 500_000
_COPIES = 2  # a window is gathered and transposed, and so is a result
_NEGLIGIBLE, _MOST_SHORTENING = 0.01, 4  # for this share of the work, strips may be so many times shorter than fit


class Amount(NamedTuple):
    """Bytes or work for the whole axis, and how much less it is for each unit of pitch that a strip leaves out."""

    whole: float = 0
    slope: float = 0

    def plus(self, other: Amount, times: float = 1) -> Amount:
        return Amount(self.whole + times * other.whole, self.slope + times * other.slope)

    def without(self, length: int) -> float:
        return self.whole - self.slope * length


class Strips(NamedTuple):
    """A segment, with the length of its strips."""

    segment: Segment
    length: int  # the units that each gives
    count: int  # type: ignore[assignment]
    extra_work: float


@dataclass(frozen=True)
class Segment:
    """Steps that run together on each strip. Only what they read, and what is read after them, is stored."""

    start: int
    stop: int
    result: str  # one of the tensors that it makes, or folds
    halo: Halo
    shortest: int  # the whole units in the shortest result
    longest: int  # the units, with a partial one, in the longest
    stored: int  # bytes
    partial: int  # the bytes that each strip adds to those, as its share of a reduction
    joining: int  # the bytes that are live while its largest output is put together, if that must be done
    must_join: bool
    memory: Amount  # of a strip
    work: Amount  # of a strip, in all the passes
    nodes: int
    plain_work: float  # of the same steps without tiling

    def within(self, limit: int) -> Strips | None:
        """Even strips that fit, with nearly the least work. None where none do."""
        if self.must_join and self.joining > limit:
            return None
        halo, count = self.halo, 0
        while True:  # more strips leave more partial results, and so less room
            length = self._longest_within(limit - self.stored - count * self.partial)
            if length < halo.least:
                return None
            if length * count >= self.longest:
                break
            count = ceil(self.longest / length)
        # A runtime's memory is the sum of what different segments leave, so room that saves next to no work stays free.
        cheap = int(_NEGLIGIBLE * self.plain_work / self._work_of(0))
        length = max(ceil(self.longest / min(count + cheap, _MOST_SHORTENING * count)), halo.least)
        count = ceil(self.longest / length)
        return Strips(self, length, count, count * self._work_of(length) - self.plain_work)

    def _longest_within(self, room: int) -> int:
        if (excess := self.memory.whole - room) <= 0:
            return max(self.longest, self.halo.least)
        return self.shortest - ceil(excess / (self.memory.slope * self.halo.unit)) - self.halo.both

    def _work_of(self, length: int) -> float:
        left_out = max(self.shortest - length - self.halo.both, 0) * self.halo.unit
        return max(self.work.without(left_out), 0) + self.nodes * _FOR_A_NODE


class Prices:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, frames = schedule, schedule.frames
        self._extents = {
            key: max(schedule.rows(key), 1) * frames.pitch[key.name]
            for key in schedule.last
            if key.name in frames.parts and (key in schedule.made or frames.parts[key.name].is_whole)
        }
        self._bytes = {key: self._spread(max(schedule.nbytes(key), 1), key) for key in self._extents}

    def _spread(self, amount: float, over: Key) -> Amount:
        return Amount(amount, amount / self._extents[over])

    def _price_to_read(self, key: Key) -> int:
        return _COPIES * _FOR_A_BYTE if self._schedule.has_long_rows(key.name) else _FOR_A_SCATTERED_BYTE

    def _stacked_bytes(self, key: Key) -> int:
        flow, nbytes = self._schedule.flow, self._schedule.nbytes(key)
        own, stacked = flow.tensor(key.name).dtype, stacked_type(flow, key.name)
        return nbytes if stacked == own else nbytes * BITS[stacked] // BITS[own]

    def _joining_bytes(self, key: Key) -> int:
        """Short rows are joined in two steps. The first may not use the room that is reserved for an output."""
        is_reserved = key.name in self._schedule.sizes.reserved
        return self._stacked_bytes(key) * (2 if is_reserved and not self._schedule.has_long_rows(key.name) else 1)

    def segments(self) -> Iterator[Segment]:
        for start in self._schedule.cuts[:-1]:
            yield from self._starting_at(start)

    def _starting_at(self, start: int) -> Iterator[Segment]:
        schedule, cuts = self._schedule, set(self._schedule.cuts)
        spoilage, stored = Spoilage(schedule.frames.pitch), schedule.live[start]
        held: dict[Key, bool] = {}  # the live strips, each with whether the segment makes it
        folded: list[Key] = []
        unblocked: set[Key] = set()  # stored tensors, and what is made of them without a convolution
        memory = peak = work = passes = Amount()
        nodes, nodes_in_passes, partial, plain_work = 0, 0, 0, 0.0
        for at, step in enumerate(schedule.steps[start:], start):
            sources = [key for key in dict.fromkeys(step.takes.values()) if key not in held]
            if any(map(held.get, step.wholes)) or not all(map(schedule.is_storable, sources)):
                return
            if step.stencil is None:
                stored += schedule.new_bytes(at)
            else:
                spoilage.add(step)
                made = [step.makes[place] for place in step.stencil.outputs]
                for key in sources:
                    memory, work = memory.plus(self._bytes[key]), work.plus(self._bytes[key], self._price_to_read(key))
                if step.takes_a_pass:
                    folded.append(step.takes[0])
                    partial = max(partial, 0 if made else schedule.new_bytes(at))
                    peak = max(peak, memory.plus(self._bytes[step.takes[0]], _COPIES))
                    passes, nodes_in_passes = passes.plus(work), nodes_in_passes + nodes + 1
                own = schedule.sizes.flops[step.node] + _FOR_A_BYTE * schedule.new_bytes(at)
                unblocked.update(key for key in sources if key in schedule.made)
                if step.node.op_type != "Conv" and not unblocked.isdisjoint(step.takes.values()):
                    unblocked.update(made)
                    for key in made if step.node.op_type == "Resize" else ():
                        work = work.plus(self._bytes[key], _FOR_AN_UNBLOCKED_BYTE)
                work, nodes = work.plus(self._spread(own, (made or folded)[-1])), nodes + 1
                plain_work += 0 if step.is_copy else own
                held |= dict.fromkeys(sources, False) | dict.fromkeys(made, True)
                before = memory
                for key in made:
                    memory = memory.plus(self._bytes[key])
                peak = max(peak, memory if schedule.new_bytes(at) else before)
                for key in {key for key in (*step.takes.values(), *made) if schedule.last[key] == at}:
                    memory = memory.plus(self._bytes[key], -1)
                    del held[key]
            outputs = [key for key, is_made in held.items() if is_made] if at + 1 in cuts else []
            if at + 1 not in cuts or not (outputs or folded) or not all(map(schedule.is_storable, outputs)):
                continue
            halo, extents = spoilage.halo, [self._extents[key] for key in (*outputs, *folded)]
            if halo.both * halo.unit > max(extents):
                return  # a strip would be the whole
            results, sizes = Amount(), list(map(self._stacked_bytes, outputs))
            for key in outputs:
                results = results.plus(self._bytes[key])
            yield Segment(
                start,
                at + 1,
                (outputs or folded)[-1].name,
                halo,
                shortest=min(extents) // halo.unit,
                longest=ceil(max(extents) / halo.unit),
                stored=stored + sum(sizes),
                partial=partial,
                joining=schedule.live[at + 1] + max(map(self._joining_bytes, outputs), default=0),
                must_join=any(key.name in schedule.flow.outputs for key in outputs),
                memory=max(peak, memory.plus(results)),
                work=work.plus(passes).plus(results, 2 * _COPIES * _FOR_A_BYTE),
                nodes=nodes + nodes_in_passes,
                plain_work=plain_work,
            )

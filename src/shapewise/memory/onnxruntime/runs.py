"""What repeated runs ask of the arena, at concrete sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, lru_cache

from shapewise.dims import Size, Substitution
from shapewise.memory.onnxruntime.arena import GRAIN, Request, pattern_bytes
from shapewise.memory.onnxruntime.planner import Allocation, Schedule, Subgraph

Key = int | None  # of a buffer in the requests, unless it is empty
Iteration = tuple[str, int] | None  # the counter of a loop whose tensors grow, and its value

_RUNS = 3  # the arena has settled by then
_ITERATIONS = 4  # of a loop, which stand for all
_RUNGS, _STEP = 12, 2**0.5  # where its tensors grow, so many earlier iterations are replayed too, at this ratio


def requests_of(
    schedule: Schedule, evaluate: Callable[[Size], int], has_pattern: bool = True, keeps_outputs: bool = False
) -> list[Request]:
    """With `keeps_outputs`, the caller holds one run's outputs until the next has ended."""
    runs = _Runs(cache(evaluate), has_pattern)
    held: list[Key] = []
    for _ in range(_RUNS):
        outputs = list(runs.run(schedule).values())
        runs.free(held if keeps_outputs else outputs)
        held = outputs
    return runs.requests


class _Runs:
    """A graph's first run allocates tensor by tensor. Each later one takes a block for them, and so does each body."""

    def __init__(self, evaluate: Callable[[Size], int], has_pattern: bool) -> None:
        self._evaluate, self._has_pattern = evaluate, has_pattern
        self._blocks: dict[Hashable, int] = {}  # by the schedule's identity, and by the iteration where sizes grow
        self._late: dict[
            Allocation, tuple[dict[Allocation, Key], int]
        ] = {}  # each with its run's buffers, and its bytes
        self.requests: list[Request] = []

    def _take(self, nbytes: int) -> Key:
        """Even the smallest request counts: where no chunk is free, it adds a region as large as the last."""
        if nbytes == 0:
            return None
        self.requests.append((key := len(self.requests), _rounded(nbytes)))
        return key

    def free(self, keys: list[Key]) -> None:
        self.requests += [(key, 0) for key in keys if key is not None]

    def _bytes(self, allocation: Allocation, iteration: Iteration) -> int:
        if iteration is None or allocation.growing is None:
            return self._evaluate(allocation.nbytes)
        return self._evaluate(_in_iteration(allocation.growing, *iteration))

    def run(self, schedule: Schedule, iteration: Iteration = None) -> dict[Allocation, Key]:
        """Gives what is still allocated at the end."""
        is_planned = (key := (id(schedule), iteration)) in self._blocks
        block = self._take(self._blocks.get(key, 0))
        live: dict[Allocation, Key] = {}
        pieces: dict[Allocation, list[Key]] = {}
        for entry in schedule:
            if isinstance(entry, Subgraph):
                pieces |= self._iterate(entry)
            elif entry in pieces:
                self.free(pieces.pop(entry))
            elif entry in live:
                self.free([live.pop(entry)])
            elif entry.part_of and entry.part_of in self._late:
                holder, nbytes = self._late.pop(entry.part_of)
                holder[entry.part_of], live[entry] = self._take(nbytes), None
            elif is_planned and entry.is_in_pattern:
                continue
            elif entry.is_late:
                live[entry], self._late[entry] = None, (live, self._bytes(entry, iteration))
            else:
                live[entry] = self._take(self._bytes(entry, iteration))
        self.free([block, *(each for keys in pieces.values() for each in keys)])
        if self._has_pattern and not is_planned:
            planned = (each for each in schedule if isinstance(each, Allocation) and each.is_in_pattern)
            sized = ((each, self._bytes(each, iteration)) for each in planned)
            self._blocks[key] = pattern_bytes(each for each in sized if each[1] > 0)
        return live

    def _iterate(self, subgraph: Subgraph) -> dict[Allocation, list[Key]]:
        times = max(self._evaluate(subgraph.times), 1)
        counts = _ladder(times) if subgraph.counter else range(min(times, _ITERATIONS))
        replayed = len(counts)
        pieces: dict[Allocation, list[Key]] = {whole: [] for whole in subgraph.gathered.values()}
        states: list[list[Key]] = []
        # Growing in small steps, states leave gaps of about their own size. Holding one more stands for those.
        held = 2 if subgraph.counter else 1
        for at, count in enumerate(counts):
            outputs = self.run(subgraph.schedule, (subgraph.counter, count) if subgraph.counter else None)
            for piece, whole in subgraph.gathered.items():
                pieces[whole].append(outputs.pop(piece, None))
                # The outputs of the iterations that are skipped, in at most so many pieces.
                skipped = len(range(replayed + at, times, replayed))
                parts = min(skipped, _ITERATIONS**2)
                nbytes = _rounded(self._evaluate(piece.nbytes))
                pieces[whole] += [self._take(nbytes * skipped // parts) for _ in range(parts)]
            if len(states) == held:
                self.free(states.pop(0))
            states.append(list(outputs.values()))
        self.free([key for state in states for key in state])
        return pieces


def _ladder(times: int) -> list[int]:
    """A tensor that grows fits in no gap that it has left, so it touches every region on its way."""
    rungs = {int(times / _STEP**rung) for rung in range(1, _RUNGS + 1)}
    return sorted(rungs.union(range(times)[-_ITERATIONS:]))


@lru_cache(4096)
def _in_iteration(nbytes: Size, counter: str, count: int) -> Size:
    return Substitution({counter: count})(nbytes)


def _rounded(nbytes: int) -> int:
    return -(-nbytes // GRAIN) * GRAIN

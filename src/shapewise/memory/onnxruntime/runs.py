"""What repeated runs ask of the arena, at concrete sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from shapewise.dims import Size
from shapewise.memory.onnxruntime.arena import Request, pattern_bytes
from shapewise.memory.onnxruntime.planner import Allocation, Schedule, Subgraph

Key = int | None  # of a buffer in the requests, unless it is empty

_RUNS = 3  # the arena has settled by then
_ITERATIONS = 4  # of a loop, which stand for all
_GRAIN = 256  # bytes, to which the arena rounds a request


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
        self._blocks: dict[int, int] = {}  # by the schedule's identity
        self.requests: list[Request] = []

    def _take(self, nbytes: int) -> Key:
        """Even the smallest request counts: where no chunk is free, it adds a region as large as the last."""
        if nbytes == 0:
            return None
        self.requests.append((key := len(self.requests), -(-nbytes // _GRAIN) * _GRAIN))
        return key

    def free(self, keys: list[Key]) -> None:
        self.requests += [(key, 0) for key in keys if key is not None]

    def run(self, schedule: Schedule) -> dict[Allocation, Key]:
        """Gives what is still allocated at the end."""
        is_planned = id(schedule) in self._blocks
        block = self._take(self._blocks.get(id(schedule), 0))
        live: dict[Allocation, Key] = {}
        pieces: dict[Allocation, list[Key]] = {}
        for entry in schedule:
            if isinstance(entry, Subgraph):
                pieces |= self._iterate(entry)
            elif entry in pieces:
                self.free(pieces.pop(entry))
            elif entry in live:
                self.free([live.pop(entry)])
            elif not (is_planned and entry.is_in_pattern):
                live[entry] = self._take(self._evaluate(entry.nbytes))
        self.free([block, *(key for keys in pieces.values() for key in keys)])
        if self._has_pattern and not is_planned:
            planned = (each for each in schedule if isinstance(each, Allocation) and each.is_in_pattern)
            sized = ((each, self._evaluate(each.nbytes)) for each in planned)
            self._blocks[id(schedule)] = pattern_bytes(each for each in sized if each[1] > 0)
        return live

    def _iterate(self, subgraph: Subgraph) -> dict[Allocation, list[Key]]:
        times = max(self._evaluate(subgraph.times), 1)
        replayed = min(times, _ITERATIONS)
        pieces: dict[Allocation, list[Key]] = {whole: [] for whole in subgraph.gathered.values()}
        state: list[Key] = []
        for iteration in range(replayed):
            outputs = self.run(subgraph.schedule)
            for piece, whole in subgraph.gathered.items():
                pieces[whole].append(outputs.pop(piece, None))
                # The outputs of the iterations that are skipped, in at most so many pieces.
                skipped = len(range(replayed + iteration, times, replayed))
                parts = min(skipped, _ITERATIONS**2)
                pieces[whole] += [self._take(self._evaluate(piece.nbytes) * skipped // parts) for _ in range(parts)]
            self.free(state)
            state = list(outputs.values())
        self.free(state)
        return pieces

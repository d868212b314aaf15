"""onnxruntime's two allocators at concrete sizes: the arena, and the planner of a memory pattern."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from copy import copy

Request = tuple[Hashable, int]  # a buffer and its bytes. The second request for a buffer frees it

FIRST_REGION = 2**20
GRAIN = 256  # bytes, to which a request is rounded up
ALWAYS_MAPPED = 2**25  # bytes. glibc maps and unmaps a block of this size, and may keep a smaller one in its heap
_MOST_PADDING = 2**27  # a chunk is split where more than this, or than half of it, would be left over
_BYTES_PER_HANDLE = 32  # a region has a table of 8 bytes for every 256, which is filled at once
_SPACING = 2**80  # between the addresses of regions, which never merge
_HEAP = -(_SPACING**2)  # below all that is mapped


class _FreeChunks:
    def __init__(self) -> None:
        self.in_order: list[tuple[int, int]] = []  # the length and the address of each
        self.length_at: dict[int, int] = {}  # by their start
        self.start_of: dict[int, int] = {}  # by their end

    def copy(self) -> _FreeChunks:
        other = _FreeChunks()
        other.in_order, other.length_at, other.start_of = [*self.in_order], {**self.length_at}, {**self.start_of}
        return other

    def release(self, start: int, length: int) -> None:
        """It merges with the free chunks on both sides."""
        in_order, length_at, start_of, end = self.in_order, self.length_at, self.start_of, start + length
        if end in length_at:
            after = length_at.pop(end)
            del in_order[bisect_left(in_order, (after, end))]
            end += after
        if start in start_of:
            start = start_of.pop(start)
            del in_order[bisect_left(in_order, (length_at[start], start))]
        length_at[start], start_of[end] = end - start, start
        insort(in_order, (end - start, start))

    def claim_tightest(self, nbytes: int) -> tuple[int, int] | None:
        """Take the lowest of the shortest chunks that hold so many bytes, and give its length and start."""
        if (best := bisect_left(self.in_order, (nbytes,))) == len(self.in_order):
            return None
        length, start = chunk = self.in_order.pop(best)
        del self.length_at[start], self.start_of[start + length]
        return chunk


class Arena:
    """It takes the smallest free chunk that fits, or else adds a region of the next power of two.

    With a `scale`, regions are so many times as large, which is how the rounding falls for a model that is that much
    smaller. Of equal chunks it takes the lowest. A new region lies below the last if it is mapped, and above it if it
    comes from the heap, as one of less than `ascends_below` bytes does.
    """

    def __init__(self, scale: float = 1, ascends_below: float = 0) -> None:
        self._scale, self._ascends_below = scale, ascends_below
        self._next_region, self._reserved, self._regions = FIRST_REGION * scale, 0, 0
        self.free = _FreeChunks()
        self.used: dict[Hashable, tuple[int, int]] = {}
        self.touched: set[tuple[int, int]] = set()

    def copy(self) -> Arena:
        other = copy(self)
        other.free, other.used, other.touched = self.free.copy(), {**self.used}, {*self.touched}
        return other

    @property
    def resident(self) -> int:
        """The pages that it has touched. It never gives any back."""
        return _covered(self.touched) + self._reserved // _BYTES_PER_HANDLE

    def serve(self, requests: Iterable[Request]) -> Arena:
        used, touch, release, claim = self.used, self.touched.add, self.free.release, self.free.claim_tightest
        most_padding = _MOST_PADDING * self._scale
        for buffer, nbytes in requests:
            if buffer in used:
                start, length = used.pop(buffer)
                release(start, length)
                continue
            length, start = claim(nbytes) or self._new_region(nbytes)
            if length >= 2 * nbytes or length - nbytes >= most_padding:
                release(start + nbytes, length - nbytes)
                length = nbytes
            used[buffer] = start, length
            touch((start, start + nbytes))
        return self

    def _new_region(self, nbytes: int) -> tuple[int, int]:
        region = self._next_region
        while region < nbytes:
            region *= 2
        length, self._next_region = int(region), region if region > self._next_region else 2 * region
        self._regions, self._reserved = self._regions + 1, self._reserved + length
        offset = self._regions * _SPACING
        return length, _HEAP + offset if length < self._ascends_below * self._scale else -offset


def resident_bytes(requests: Iterable[Request], scale: float = 1, *, ascends_below: float = 0) -> int:
    return Arena(scale, ascends_below).serve(requests).resident


def _covered(spans: set[tuple[int, int]]) -> int:
    total, reached = 0, min(spans, default=(0, 0))[0]
    for start, end in sorted(spans):
        if end > reached:
            total += end - (start if start > reached else reached)
            reached = end
    return total


def live_bytes(requests: Iterable[Request]) -> int:
    """The most that is allocated at once."""
    used: dict[Hashable, int] = {}
    now = most = 0
    for buffer, nbytes in requests:
        now += -used.pop(buffer) if buffer in used else used.setdefault(buffer, nbytes)
        most = max(most, now)
    return most


def pattern_bytes(requests: Iterable[Request]) -> int:
    """The size of the block in which each buffer has the tightest gap that there is when it is made."""
    placed: dict[Hashable, tuple[int, int]] = {}
    free, size = _FreeChunks(), 0
    for buffer, nbytes in requests:
        if buffer in placed:
            free.release(*placed.pop(buffer))
            continue
        if not (chunk := free.claim_tightest(nbytes)):  # the block grows, so that it fits after the last live buffer
            more = nbytes - (size - free.start_of.get(size, size))
            free.release(size, more)
            size, chunk = size + more, free.claim_tightest(nbytes)
        assert chunk is not None
        length, start = chunk
        if length > nbytes:
            free.release(start + nbytes, length - nbytes)
        placed[buffer] = start, nbytes
    return size

"""onnxruntime's two allocators at concrete sizes: the arena, and the planner of a memory pattern."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable

Request = tuple[Hashable, int]  # a buffer and its bytes. The second request for a buffer frees it

FIRST_REGION = 2**20
GRAIN = 256  # bytes, to which a request is rounded up
ALWAYS_MAPPED = 2**25  # bytes. glibc maps and unmaps a block of this size, and may keep a smaller one in its heap
_MOST_PADDING = 2**27  # a chunk is split where more than this, or than half of it, would be left over
_BYTES_PER_HANDLE = 32  # a region has a table of 8 bytes for every 256, which is filled at once
_SPACING = 2**80  # between the addresses of regions, which never merge
_HEAP = -(_SPACING**2)  # below all that is mapped


def resident_bytes(requests: Iterable[Request], scale: float = 1, *, ascends_below: float = 0) -> int:
    """The pages that an arena has touched after these requests. It never gives any back.

    It takes the smallest free chunk that fits, or else adds a region of the next power of two. With a `scale`, regions
    are so many times as large, which is how the rounding falls for a model that is that much smaller.
    Of equal chunks it takes the lowest. A new region lies below the last if it is mapped, and above it if it comes from
    the heap, as one of less than `ascends_below` bytes does.
    """
    free: list[tuple[int, int]] = []  # the length and address of each chunk, in order
    length_at: dict[int, int] = {}  # of the free chunks, by their start
    start_of: dict[int, int] = {}  # and by their end
    used: dict[Hashable, tuple[int, int]] = {}
    touched: set[tuple[int, int]] = set()
    next_region, reserved, regions = FIRST_REGION * scale, 0, 0

    def release(start: int, length: int) -> None:
        insort(free, (length, start))
        length_at[start], start_of[start + length] = length, start

    def claim(start: int) -> int:
        length = length_at.pop(start)
        del start_of[start + length], free[bisect_left(free, (length, start))]
        return length

    for buffer, nbytes in requests:
        if buffer in used:
            start, length = used.pop(buffer)
            if start + length in length_at:
                length += claim(start + length)
            if start in start_of:
                start = start_of[start]
                length += claim(start)
            release(start, length)
            continue
        if (best := bisect_left(free, (nbytes,))) < len(free):
            start = free[best][1]
            length = claim(start)
        else:
            region = next_region
            while region < nbytes:
                region *= 2
            length, next_region = int(region), region if region > next_region else 2 * region
            regions, reserved = regions + 1, reserved + length
            start = _HEAP + regions * _SPACING if length < ascends_below * scale else -regions * _SPACING
        if length >= 2 * nbytes or length - nbytes >= _MOST_PADDING * scale:
            release(start + nbytes, length - nbytes)
            length = nbytes
        used[buffer] = start, length
        touched.add((start, start + nbytes))
    return _covered(touched) + reserved // _BYTES_PER_HANDLE


def _covered(spans: set[tuple[int, int]]) -> int:
    total, reached = 0, min(spans, default=(0, 0))[0]
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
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
    spans: list[tuple[int, int]] = []
    size = 0
    for buffer, nbytes in requests:
        if buffer in placed:
            spans.remove(placed.pop(buffer))
            continue
        gaps, end = [], 0
        for start, stop in (*spans, (size, size)):
            if start - end >= nbytes:
                gaps.append((start - end, end))
            last, end = end, stop
        offset = min(gaps)[1] if gaps else last
        placed[buffer] = offset, offset + nbytes
        insort(spans, placed[buffer])
        size = max(size, offset + nbytes)
    return size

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


class _FreeChunks:
    def __init__(self) -> None:
        self._in_order: list[tuple[int, int]] = []  # the length and the address of each
        self._length_at: dict[int, int] = {}  # by their start
        self.start_of: dict[int, int] = {}  # by their end

    def release(self, start: int, length: int) -> None:
        """It merges with the free chunks on both sides."""
        if start + length in self._length_at:
            length += self.claim(start + length)
        if start in self.start_of:
            start = self.start_of[start]
            length += self.claim(start)
        insort(self._in_order, (length, start))
        self._length_at[start], self.start_of[start + length] = length, start

    def claim(self, start: int) -> int:
        """Take the chunk that starts here, and give its length."""
        length = self._length_at.pop(start)
        del self.start_of[start + length], self._in_order[bisect_left(self._in_order, (length, start))]
        return length

    def claim_tightest(self, nbytes: int) -> tuple[int, int] | None:
        """Take the lowest of the shortest chunks that hold so many bytes, and give its length and start."""
        if (best := bisect_left(self._in_order, (nbytes,))) == len(self._in_order):
            return None
        length, start = chunk = self._in_order.pop(best)
        del self._length_at[start], self.start_of[start + length]
        return chunk


def resident_bytes(requests: Iterable[Request], scale: float = 1, *, ascends_below: float = 0) -> int:
    """The pages that an arena has touched after these requests. It never gives any back.

    It takes the smallest free chunk that fits, or else adds a region of the next power of two. With a `scale`, regions
    are so many times as large, which is how the rounding falls for a model that is that much smaller.
    Of equal chunks it takes the lowest. A new region lies below the last if it is mapped, and above it if it comes from
    the heap, as one of less than `ascends_below` bytes does.
    """
    free = _FreeChunks()
    used: dict[Hashable, tuple[int, int]] = {}
    touched: set[tuple[int, int]] = set()
    next_region, reserved, regions = FIRST_REGION * scale, 0, 0

    for buffer, nbytes in requests:
        if buffer in used:
            free.release(*used.pop(buffer))
            continue
        if chunk := free.claim_tightest(nbytes):
            length, start = chunk
        else:
            region = next_region
            while region < nbytes:
                region *= 2
            length, next_region = int(region), region if region > next_region else 2 * region
            regions, reserved = regions + 1, reserved + length
            start = _HEAP + regions * _SPACING if length < ascends_below * scale else -regions * _SPACING
        if length >= 2 * nbytes or length - nbytes >= _MOST_PADDING * scale:
            free.release(start + nbytes, length - nbytes)
            length = nbytes
        used[buffer] = start, length
        touched.add((start, start + nbytes))
    return _covered(touched) + reserved // _BYTES_PER_HANDLE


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
        if chunk := free.claim_tightest(nbytes):
            length, start = chunk
            if length > nbytes:
                free.release(start + nbytes, length - nbytes)
        else:  # it goes after the last live buffer, and the block grows
            start = size - free.claim(free.start_of[size]) if size in free.start_of else size
            size = start + nbytes
        placed[buffer] = start, nbytes
    return size

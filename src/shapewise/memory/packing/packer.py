"""Greedy packing."""

from collections.abc import Sequence

from shapewise.memory.packing.spans import Span


def pack(spans: Sequence[Span], alignment: int = 1) -> list[int]:
    """An aligned offset for each span, such that no two that are live together overlap."""
    offsets = [0] * len(spans)
    placed: list[tuple[int, int, int, int]] = []
    for index in sorted(range(len(spans)), key=lambda i: -spans[i].size):
        start, stop, size = spans[index]
        size += -size % alignment
        offset = 0
        for low, high in sorted((low, high) for a, b, low, high in placed if a < stop and start < b):
            if low - offset >= size:
                break
            offset = max(offset, high)
        offsets[index] = offset
        placed.append((start, stop, offset, offset + size))
    return offsets

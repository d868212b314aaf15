"""Which axis of a Reshape's result takes each size that now varies."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shapewise.dims import Size, Substitution, exact_quotient, product


class Factor(NamedTuple):
    old: Size
    new: Size

    @property
    def varies(self) -> bool:
        return self.old != self.new


class Factors:
    """It remembers what each merged axis was made of, so that a later Reshape can take it apart again."""

    def __init__(self) -> None:
        self._parts: dict[Size, tuple[Factor, ...] | None] = {}  # None where it has been merged in two orders

    def substitute(self, change: Substitution) -> None:
        for size in [each for each in self._parts if change(each) != each]:
            parts = self._parts.pop(size)
            self._parts.setdefault(change(size), parts and tuple(Factor(each.old, change(each.new)) for each in parts))

    def regrouped(self, old: Sequence[Size], new: Sequence[Size], result: Sequence[Size]) -> list[list[Factor]] | None:
        """The factors of each axis of `result`, in old sizes. None where a size that varies would be split."""
        pending = deque(
            part
            for whole in map(Factor, old, new)
            for part in (self._parts.get(whole.new) if whole.varies else None) or [whole]
            if part != (1, 1)
        )
        if any(each.old == 1 for each in pending):  # a 1 could stand anywhere
            return None
        axes: list[list[Factor]] = []
        for size in result:
            axes.append(parts := [])
            while size != 1:
                if not pending:
                    return None
                factor = pending.popleft()
                while not factor.varies and pending and not pending[0].varies:
                    factor = Factor(*[factor.old * pending.popleft().old] * 2)
                if (rest := exact_quotient(size, factor.old)) is not None:
                    parts.append(factor)
                    size = rest
                elif not factor.varies and (left := exact_quotient(factor.old, size)) is not None:
                    parts.append(Factor(size, size))
                    pending.appendleft(Factor(left, left))
                    size = 1
                else:
                    return None
        for parts in (each for each in axes if len(each) > 1 and any(part.varies for part in each)):
            whole_size = product(each.new for each in parts)
            known = self._parts.setdefault(whole_size, tuple(parts))
            is_same = known is not None and [each for each in known if each.varies] == [
                each for each in parts if each.varies
            ]
            self._parts[whole_size] = tuple(parts) if is_same else None
        return None if pending else axes

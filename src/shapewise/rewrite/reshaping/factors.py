"""Which axis of a Reshape's result takes each size that now varies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shapewise.dims import Size, Substitution, product
from shapewise.opkit.indexing import overlaps


class Factor(NamedTuple):
    old: Size
    new: Size

    @property
    def varies(self) -> bool:
        return self.old != self.new


def merged(factors: Sequence[Factor]) -> Factor:
    return Factor(product(each.old for each in factors), product(each.new for each in factors))


def regrouped(factors: Sequence[Factor], result: Sequence[Size]) -> list[list[Factor]] | None:
    """The factors of each axis of `result`, in old sizes. None where a size that varies would be split."""
    factors = [each for each in factors if each != (1, 1)]
    olds = [each.old for each in factors]
    if 1 in olds or (found := overlaps(olds, result)) is None:  # a 1 could stand anywhere
        return None
    axes: list[list[Factor]] = [[] for _ in result]
    for source, axis, size in found:
        if not any(factors[at].varies for at in source):
            axes[axis].append(Factor(size, size))
        elif len(source) == 1 and size == olds[source.start]:
            axes[axis].append(factors[source.start])
        else:
            return None
    return axes


class Factors:
    """Remembers what each merged axis was made of, so that a later Reshape can take it apart again."""

    def __init__(self) -> None:
        self._parts: dict[Size, tuple[Factor, ...] | None] = {}  # None where it has been merged in two orders

    def substitute(self, change: Substitution) -> None:
        for size in [each for each in self._parts if change(each) != each]:
            parts = self._parts.pop(size)
            self._parts.setdefault(change(size), parts and tuple(Factor(each.old, change(each.new)) for each in parts))

    def regrouped(self, old: Sequence[Size], new: Sequence[Size], result: Sequence[Size]) -> list[list[Factor]] | None:
        """As the function, for a tensor whose axes may have been merged before."""
        factors = [
            part
            for whole in map(Factor, old, new)
            for part in (self._parts.get(whole.new) if whole.varies else None) or [whole]
        ]
        axes = regrouped(factors, result)
        for parts in axes or ():
            self._remember(parts)
        return axes

    def _remember(self, parts: Sequence[Factor]) -> None:
        varying = [each for each in parts if each.varies]
        if len(parts) > 1 and varying:
            size = product(each.new for each in parts)
            known = self._parts.setdefault(size, tuple(parts))
            is_same_order = known is not None and [each for each in known if each.varies] == varying
            self._parts[size] = tuple(parts) if is_same_order else None

"""Names in their order, with a set's speed at telling what is among them."""

from __future__ import annotations

from functools import cached_property


class NameList(tuple[str, ...]):
    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.members

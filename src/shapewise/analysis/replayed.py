"""Figures that are worked out anew at each size, and where to look for a size at which one is greater."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shapewise.dims import Size

_Model = TypeVar("_Model")

_NEIGHBOURS = 3  # strides round a size, so a figure may have a short period
_SHARES_BELOW = 0.97, 0.93, 0.87, 0.8, 0.7, 0.5, 0


@dataclass(frozen=True)
class Replayed(Generic[_Model]):
    """A figure whose number at given sizes is no value of its formula. It mostly grows with `guide`, which is exact."""

    figure: Callable[[_Model], Size]
    guide: Callable[[_Model], Size]
    # Given the model at one size and that over ranges: the figure where one process runs at their other sizes too.
    in_one_session: Callable[[_Model, _Model], Size] | None = None

    def __call__(self, model: _Model) -> Size:
        return self.figure(model)

    def throughout(self, ranged: _Model) -> Replayed[_Model]:
        """What one size needs as a part of these ranges."""
        if (in_one_session := self.in_one_session) is None:
            return self
        return Replayed(lambda model: in_one_session(model, ranged), self.guide)


def samples_below(sizes: range, size: int) -> list[int]:
    """The next few smaller of these sizes, and then some at ever greater distances, down to the first."""
    at = sizes.index(size)
    places = dict.fromkeys((*range(at - 1, at - 1 - _NEIGHBOURS, -1), *(int(at * share) for share in _SHARES_BELOW)))
    return [sizes[place] for place in places if 0 <= place < at]

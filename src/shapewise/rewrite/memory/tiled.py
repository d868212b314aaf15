"""What a tiler gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.fitting import require_settled
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.results.optimization import TiledRegion
from shapewise.rewrite.memory.runs import peak_with_outputs_reserved

_FEW_TILES, _LONG_TILE = 16, 32  # with more tiles and shorter ones, the Loop itself starts to cost time


@dataclass(frozen=True, eq=False)
class Tiled:
    """A model with some regions tiled, or none."""

    model: SizedModel  # with every symbol free
    sizes: Mapping[str, Size]  # those of the budget
    regions: tuple[TiledRegion, ...] = ()
    nonempty: tuple[str, ...] = ()  # symbols that must be at least 1
    variants: tuple[Callable[[], SizedModel], ...] = ()  # with tiles so small that verification sees several
    # A runtime may keep the outputs apart from its other tensors. A smaller tensor then saves it memory even where an
    # output is what sets the peak, as logits often do. With this, `peak` counts the outputs as live from the start.
    reserves_outputs: bool = field(default=False, kw_only=True)

    @cached_property
    def sized(self) -> SizedModel:
        own = {name: size for name, size in self.sizes.items() if name in self.model.free}
        return at_larger_branches(self.model.at(own))

    @cached_property
    def peak(self) -> int:
        require_settled(peak := self.sized.peak_memory, "a memory budget")
        return max(int(peak), peak_with_outputs_reserved(self.sized)) if self.reserves_outputs else int(peak)

    @property
    def has_halos(self) -> bool:
        return any(each.halo for each in self.regions)

    def work_beyond(self, other: Tiled) -> float:
        """The FLOPs that it adds to the other's, as a share of those. Only the nodes that are understood count."""
        old, new = (known_part(each.sized.flops) for each in (other, self))
        return new / old - 1 if isinstance(old, int) and isinstance(new, int) and old else 0

    @property
    def has_low_loop_overhead(self) -> bool:
        """Strips are not judged so: their choice has counted that cost already."""
        return all(each.pieces <= _FEW_TILES or each.longest >= _LONG_TILE or each.halo for each in self.regions)


# Given a limit on the peak, the cheapest tiling within it. Where the limit is out of reach it gives one that comes
# near, and for a limit of 0 the one with the lowest peak.
TileWithin: TypeAlias = Callable[[int], Tiled]

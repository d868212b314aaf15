"""The pass behind `--memory`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from shapewise.analysis import SizedModel
from shapewise.cost.placeholders import known_part
from shapewise.dims import symbols_of
from shapewise.memory.budget import ARENA, Budget
from shapewise.progress import working_on
from shapewise.results.optimization import TiledRegion
from shapewise.results.pass_report import Report, Section, grouped, nonempty_notes
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.memory.pattern import has_memory_pattern, without_memory_pattern
from shapewise.rewrite.request import Done, Request
from shapewise.units import counted, in_bytes

_COLUMNS: Final = (
    ("Region of", "name"),
    ("", "aside"),
    ("Along", "formula"),
    ("Tiles", "number"),
    ("Of at most", "number"),
    ("Halo", "number"),
)
_NO_PATTERN = "The nodes now lie in an If. There onnxruntime has no memory pattern, which would hold the tensors twice."


def tile_to_budget(model: SizedModel, request: Request) -> Done | None:
    """Raises BudgetError where tiling is not enough."""
    if (budget := request.budget) is None:
        return None
    from shapewise.rewrite.memory.search import cheapest_that_fits  # these take long to import
    from shapewise.rewrite.memory.tiled import Tiled

    whole = Tiled(named_as(request.before, model), request.sizes, reserves_outputs=budget.runtime != ARENA)
    with working_on("Tiling to meet the memory budget"):
        tiled, needed, _ = cheapest_that_fits(whole, budget, request.asked)
    extra_work = tiled.work_beyond(whole) if isinstance(known_part(whole.sized.flops), int) else None
    report = TilingReport(budget, needed, tiled.regions, tiled.nonempty, extra_work, has_memory_pattern(tiled.model))
    long = {name for region in tiled.regions if region.halo for name in symbols_of(region.along)}
    return Done(tiled.model, report, variants=tiled.variants, long=long)


def keep_pattern_off(model: SizedModel, request: Request) -> Done | None:
    """The rules inline the If of an earlier result, which would then exceed the budget that it was made for."""
    if not has_memory_pattern(request.before) and has_memory_pattern(model):
        return Done(without_memory_pattern(model), Report())
    return None


@dataclass(frozen=True)
class TilingReport(Report):
    """How a memory budget was met."""

    budget: Budget
    needed: int  # bytes, at the given sizes
    regions: tuple[TiledRegion, ...]
    nonempty: tuple[str, ...]  # symbols that must be at least 1
    extra_work: float | None  # the FLOPs that the tiles add at the given sizes, as a share of those without them
    memory_pattern: bool  # false where the nodes have moved into an If, in which onnxruntime has none

    @property
    def runtime(self) -> str:
        return self.budget.runtime

    def entries(self, after: SizedModel) -> dict[str, object]:
        keys = "runtime", "needed", "regions", "nonempty", "extra_work", "memory_pattern"
        found = {key: getattr(self, key) for key in keys}
        return {"splitting": self.budget.to_dict() | found}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        how = f"with {counted(len(self.regions), 'region')} tiled" if self.regions else "with nothing tiled"
        has_halos = any(each.halo for each in self.regions)
        alike = grouped(
            (x.tensor, (str(x.along), f"{x.pieces:,}", f"{x.longest:,}", *([f"{x.halo:,}"] if has_halos else [])))
            for x in self.regions
        )
        work = (
            [f"Extra work: {self.extra_work:.1%} more FLOPs, for what is computed more than once."]
            if has_halos and self.extra_work
            else []
        )
        yield Section(
            f"It fits in {in_bytes(self.budget.usable)}",
            f"{how}, {self._what_it_takes}",
            _COLUMNS if has_halos else _COLUMNS[:-1],
            [(first, more, *cells) for first, more, cells in alike],
            [*work, *([] if self.memory_pattern else [_NO_PATTERN]), *nonempty_notes(self.nonempty)],
        )

    @property
    def _what_it_takes(self) -> str:
        needed, weights = in_bytes(self.needed), self.budget.weights
        if self.runtime == ARENA:
            return f"weights and arena take {needed}" if weights else f"the arena takes {needed}"
        return f"{self.runtime} takes at most {needed}" + ("" if weights else " beside the weights")

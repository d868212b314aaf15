"""The pass behind `--memory`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from shapewise.analysis import SizedModel
from shapewise.memory.budget import Budget
from shapewise.results.optimization import TiledRegion
from shapewise.results.pass_report import Report, Section, grouped, nonempty_notes
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.memory.tiling import Tiler
from shapewise.rewrite.request import Done, Request
from shapewise.units import counted, in_bytes

_ROWS_TO_VERIFY = 2  # at the small sizes of verification, the real tiles would hold everything
_COLUMNS: Final = (
    ("Region of", "name"),
    ("", "aside"),
    ("Along", "formula"),
    ("Tiles", "number"),
    ("Of at most", "number"),
)


def tile_to_budget(model: SizedModel, request: Request) -> Done | None:
    """Raises BudgetError where tiling is not enough."""
    if (budget := request.budget) is None:
        return None
    tiling = Tiler(named_as(request.before, model), request.sizes, budget).best()
    nonempty = sorted(tiling.flow.nonempty) if tiling.flow and tiling.longest else []
    report = TilingReport(budget, tiling.needed, tiling.report, tuple(nonempty))
    small = replace(tiling, longest=dict.fromkeys(tiling.longest, _ROWS_TO_VERIFY))
    return Done(tiling.general, report, variant=(lambda: small.general) if tiling.longest else None)


@dataclass(frozen=True)
class TilingReport(Report):
    """How a memory budget was met."""

    budget: Budget
    needed: int  # bytes, at the given sizes
    regions: tuple[TiledRegion, ...]
    nonempty: tuple[str, ...]  # symbols that must be at least 1

    def entries(self, after: SizedModel) -> dict[str, object]:
        found = {"needed": self.needed, "regions": self.regions, "nonempty": self.nonempty}
        return {"splitting": self.budget.to_dict() | found}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        how = f"with {counted(len(self.regions), 'region')} tiled" if self.regions else "with nothing tiled"
        what = "weights and peak take" if self.budget.weights else "the peak takes"
        alike = grouped((x.tensor, (str(x.along), f"{x.pieces:,}", f"{x.longest:,}")) for x in self.regions)
        yield Section(
            f"It fits in {in_bytes(self.budget.usable)}",
            f"{how}, {what} {in_bytes(self.needed)}",
            _COLUMNS,
            [(first, more, *cells) for first, more, cells in alike],
            nonempty_notes(self.nonempty),
        )

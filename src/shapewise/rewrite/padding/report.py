"""What the optimiser says about padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.results.pass_report import Report, Section, nonempty_notes
from shapewise.units import counted

RULE = "SkipPadding"


@dataclass(frozen=True)
class PaddingReport(Report):
    """Where `nodes` is 0, nothing was changed, `reason` says why, and the other fields are for `option`."""

    nodes: int = 0  # that run on the real tokens alone
    tokens: str | None = None  # the name of their number
    saved_flops: Size | None = None  # in those nodes, as a formula in that name
    saving_at_half: float | None = None  # their share of all FLOPs, with half the tokens padding
    zeroed: tuple[str, ...] = ()  # outputs that are 0 at padded positions
    changes_ranges: bool = False  # of dynamic quantisation
    nonempty: tuple[str, ...] = ()  # symbols that must be at least 1
    reason: str | None = None
    option: str | None = None  # that would skip it

    @cached_property
    def applied(self) -> Mapping[str, int]:
        return {RULE: 1} if self.nodes else {}

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"padding": self}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        saving = f"{self.saving_at_half or 0:.0%} of the FLOPs where half the tokens are padding"
        if not self.nodes:
            advice = [f"{self.option} would save {saving}."] if self.option else []
            yield Section("Padding", f"is still computed: {self.reason}", notes=[*advice, *self._changes("would")])
            return
        notes = [f"That saves {saving}.", *nonempty_notes(self.nonempty)]
        remark = f"{counted(self.nodes, 'node')} run on the real tokens alone, whose number is `{self.tokens}`"
        yield Section("Padding", remark, notes=notes, warnings=self._changes("will"))

    def _changes(self, will: str) -> list[str]:
        changes = [f"{' and '.join(self.zeroed)} {will} be 0 at padded positions."] if self.zeroed else []
        ranges = f"Dynamic quantisation {will} take its ranges from the real tokens, which moves the outputs a little."
        return [*changes, ranges] if self.changes_ranges else changes

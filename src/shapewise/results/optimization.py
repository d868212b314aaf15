"""What the optimiser did, and what that saves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from shapewise.analysis import SizedModel
from shapewise.analysis.named_sizes import named_bounds, without_padding
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, symbols_of
from shapewise.io.source import Source
from shapewise.results.diff.changes import figure_of
from shapewise.results.documents import document, interface_of
from shapewise.results.pass_report import Report, Section, Tally
from shapewise.results.unknown_names import named_as
from shapewise.runtime.verification import Verification

Stages: TypeAlias = dict[str, dict[str, Size | None]]  # before, after and saved, each by figure

SAVED = ("nodes", "flops", "traffic", "peak_memory", "weight_bytes")
_Report = TypeVar("_Report", bound=Report)
# The released keys that every document has, whichever passes ran. A new pass adds nothing here.
_UNLESS_REPORTED = {
    "corrected": {},
    "attention": {"fused": 0, "left": [], "nonempty": [], "all_ones": []},
    "target": "onnx",
    "no_padding": False,
    **dict.fromkeys(("last_token", "token_axis", "splitting")),
}


@dataclass(frozen=True)
class Miss:
    """A place where a rule did not apply."""

    tensor: str  # the output of the node at which it was tried
    matched: int  # the nodes of its pattern that were found
    reason: str


@dataclass(frozen=True)
class RulesReport(Tally):
    corrected: Mapping[str, str] = field(default_factory=dict)  # by output, how its declared shape was wrong
    misses: Mapping[str, list[Miss]] = field(default_factory=dict)  # for the rules to explain, the nearest first
    own_entries: Mapping[str, object] = field(default_factory=dict)  # from the rules that report for themselves
    own_sections: Sequence[Section] = ()

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"corrected": self.corrected, **self.own_entries, **({"misses": self.misses} if self.misses else {})}

    def sections(self, after: SizedModel) -> Sequence[Section]:
        return self.own_sections


@dataclass(frozen=True)
class TiledRegion:
    """Nodes that a Loop computes tile by tile."""

    tensor: str  # its first output
    along: Size  # the length of the axis
    nodes: int
    longest: int  # the most rows in a tile, at any size
    pieces: int  # the number of tiles, at the given sizes
    halo: int = 0  # the rows that are computed beyond each tile, on both sides together


@dataclass(frozen=True)
class Repair:
    """A constant that stood for an old size."""

    node: str
    op_type: str
    change: str


@dataclass(frozen=True)
class Settled:
    """A doubt, and what the user chose."""

    node: str
    op_type: str
    constant: str
    choice: str  # "keep" or "follow"
    outcome: str


@dataclass(frozen=True)
class Reshaping(Report):
    repairs: tuple[Repair, ...]
    notes: tuple[str, ...]
    settled: tuple[Settled, ...]

    @cached_property
    def applied(self) -> Mapping[str, int]:
        return Counter(each.op_type for each in self.repairs)

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"reshaping": self, **interface_of(after)}


@dataclass
class Optimization:
    before: SizedModel
    model: SizedModel  # as the last pass left it
    reports: Sequence[Report]
    sizes: Mapping[str, Size | range] = field(default_factory=dict)  # at which `Pricing` judged the rewrites
    verification: Verification | None = None

    @property
    def source(self) -> Source:
        return self.model.source

    @cached_property
    def after(self) -> SizedModel:
        return named_as(self.before, self.model)

    @cached_property
    def applied(self) -> dict[str, int]:
        return dict(sum((Counter(each.applied) for each in self.reports), Counter[str]()))

    @cached_property
    def skipped(self) -> dict[str, str]:
        return dict(sorted(item for each in self.reports for item in each.skipped.items()))

    def report(self, kind: type[_Report]) -> _Report | None:
        return next((each for each in self.reports if isinstance(each, kind)), None)

    def stages(self, *, sized: bool) -> Stages:
        """The figures before and after, and the saving. That is None where an unknown size or cost hides it.

        Where the result skips padding, its formulas have the number of real tokens, and its numbers are for no padding.
        """
        models = map(without_padding, (self.before, self.after)) if sized else (self.before, self.after)
        before, after = (_figures(model, self.sizes if sized else {}) for model in models)
        shared = {*self.before.free, *named_bounds(self.after)}
        known = {key for key in SAVED if known_part(before[key]) == before[key] and symbols_of(after[key]) <= shared}
        saved = {key: before[key] - after[key] if key in known else None for key in SAVED}
        return {"before": {**before}, "after": {**after}, "saved": saved}

    def to_dict(self) -> dict[str, Any]:
        return document(
            {
                "model": self.before.source.name,
                "symbols": self.before.symbols,
                **{key: getattr(self, key) for key in ("sizes", "applied", "skipped")},
                **_UNLESS_REPORTED,
                **{key: value for each in self.reports for key, value in each.entries(self.after).items()},
                **self.stages(sized=False),
                "at": self.stages(sized=True) if self.sizes else None,
                "gaps": self.before.gaps,
                "verification": self.verification,
            }
        )


def _figures(model: SizedModel, sizes: Mapping[str, Size | range]) -> dict[str, Size]:
    sized = model.at({name: size for name, size in sizes.items() if name in model.free}) if sizes else model
    return {key: figure_of(sized, key) for key in SAVED}

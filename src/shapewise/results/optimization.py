"""What the optimiser did, and what that saves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from shapewise.analysis import SizedModel, model_of
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, symbols_of
from shapewise.io.source import Source
from shapewise.memory.budget import Budget
from shapewise.results.diff.changes import figure_of
from shapewise.results.documents import document, interface_of
from shapewise.results.unknown_names import named_as
from shapewise.runtime.verification import Verification

Stages: TypeAlias = dict[str, dict[str, Size | None]]  # before, after and saved, each by figure

SAVED = ("nodes", "flops", "traffic", "peak_memory", "weight_bytes")


@dataclass(frozen=True)
class Miss:
    """A place where a rule did not apply."""

    tensor: str  # the output of the node at which it was tried
    matched: int  # the nodes of its pattern that were found
    reason: str


@dataclass(frozen=True)
class Unfused:
    node: str  # the block's Softmax
    reason: str


@dataclass(frozen=True)
class AttentionReport:
    fused: int  # blocks
    left: tuple[Unfused, ...]
    nonempty: tuple[str, ...] = ()  # symbols that must be at least 1
    all_ones: tuple[str, ...] = ()  # the masks to which `no_padding` applies


@dataclass(frozen=True)
class SplitRegion:
    """Nodes that a Loop computes piece by piece."""

    tensor: str  # its first output
    along: Size  # the length of the axis
    nodes: int
    longest: int  # piece, at any size
    pieces: int  # at the given sizes


@dataclass(frozen=True)
class Splitting:
    """How a memory budget was met."""

    budget: Budget
    needed: int  # bytes, at the given sizes
    regions: tuple[SplitRegion, ...]
    nonempty: tuple[str, ...]  # symbols that must be at least 1

    def to_dict(self) -> dict[str, Any]:
        return {**self.budget.to_dict(), "needed": self.needed, "regions": self.regions, "nonempty": self.nonempty}


@dataclass(frozen=True)
class Repair:
    """A constant that stood for an old size."""

    node: str
    op_type: str
    change: str


@dataclass(frozen=True)
class Settled:
    """A doubt, and the user's word on it."""

    node: str
    op_type: str
    constant: str
    choice: str  # "keep" or "follow"
    outcome: str


@dataclass(frozen=True)
class Reshaping:
    repairs: tuple[Repair, ...]
    notes: tuple[str, ...]
    settled: tuple[Settled, ...]


@dataclass
class Optimization:
    before: SizedModel
    source: Source  # of the result
    sizes: Mapping[str, Size]  # at which trades were judged
    applied: dict[str, int]
    skipped: dict[str, str]
    corrected: dict[str, str]
    misses: dict[str, list[Miss]]  # for the rules to explain, the nearest first
    attention: AttentionReport
    options: Mapping[str, object]
    last_token: str | None = None  # the output that keeps only its last position
    token_axis: int | None = None  # of that output
    splitting: Splitting | None = None
    reshaping: Reshaping | None = None
    verification: Verification | None = None
    analysed: SizedModel | None = None  # the result, where it has been analysed already

    @cached_property
    def after(self) -> SizedModel:
        return named_as(self.before, self.analysed or model_of(self.source))

    def stages(self, *, sized: bool) -> Stages:
        """What is saved is None where the result has an unknown of its own, as every unknown cost is."""
        before, after = (_figures(model, self.sizes if sized else {}) for model in (self.before, self.after))
        shared = set(self.before.free)
        known = {key for key in SAVED if known_part(before[key]) == before[key] and symbols_of(after[key]) <= shared}
        saved = {key: before[key] - after[key] if key in known else None for key in SAVED}
        return {"before": {**before}, "after": {**after}, "saved": saved}

    def to_dict(self) -> dict[str, Any]:
        return document(
            {
                "model": self.before.source.name,
                "symbols": self.before.symbols,
                **{key: getattr(self, key) for key in ("sizes", "applied", "skipped", "corrected", "attention")},
                **self.options,
                "last_token": self.last_token,
                "token_axis": self.token_axis,
                "splitting": self.splitting and self.splitting.to_dict(),
                **self.stages(sized=False),
                "at": self.stages(sized=True) if self.sizes else None,
                "gaps": self.before.gaps,
                "verification": self.verification,
                **({"reshaping": self.reshaping, **interface_of(self.after)} if self.reshaping else {}),
                **({"misses": self.misses} if self.misses else {}),
            }
        )


def _figures(model: SizedModel, sizes: Mapping[str, Size]) -> dict[str, Size]:
    sized = model.at({name: size for name, size in sizes.items() if name in model.free}) if sizes else model
    return {key: figure_of(sized, key) for key in SAVED}

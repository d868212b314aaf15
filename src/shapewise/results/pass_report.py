"""What one pass says of its work: its counts, its keys in the JSON document and its part of the screen."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from shapewise.analysis import SizedModel

Kind: TypeAlias = Literal["name", "aside", "number", "formula", "prose"]
_Key = TypeVar("_Key", bound=Hashable)


class Section(NamedTuple):
    """A heading with a remark beside it, a table, and some sentences."""

    title: str
    remark: str = ""
    columns: Sequence[tuple[str, Kind]] = ()  # each with its title, which may be empty
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    is_warning: bool = False  # of the heading


class Report:
    """A pass's record overrides the parts in which it has something to say."""

    @cached_property
    def applied(self) -> Mapping[str, int]:
        """The number of rewrites, by name."""
        return {}

    @cached_property
    def skipped(self) -> Mapping[str, str]:
        """By name, why something was not done."""
        return {}

    def entries(self, after: SizedModel) -> Mapping[str, object]:
        """Its keys in the JSON document. A dataclass stands for its fields. `after` is the result of all passes."""
        return {}

    def sections(self, after: SizedModel) -> Iterable[Section]:
        return ()


@dataclass(frozen=True)
class Tally(Report):
    """For a pass that only adds rows to the tables "Applied" and "Skipped"."""

    applied: Mapping[str, int] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)


def grouped(places: Iterable[tuple[str, _Key]]) -> Iterator[tuple[str, str, _Key]]:
    """Places with one key share a row: the first place, "+2" for the others, and the key."""
    alike: dict[_Key, list[str]] = {}
    for place, key in places:
        alike.setdefault(key, []).append(place)
    return ((first, f"+{len(others):,}" if others else "", key) for key, (first, *others) in alike.items())


def nonempty_notes(symbols: Sequence[str]) -> list[str]:
    return [f"The result needs {' and '.join(symbols)} to be at least 1."] if symbols else []

"""One set of names for the symbols of two models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import as_typed
from shapewise.dims import Condition, Size, Substitution, symbol
from shapewise.infer.inputs import fresh_name

STAGES = ("before", "after")

_Member: TypeAlias = tuple[int, str]  # a model's place in STAGES, and one of its symbols


@dataclass(frozen=True)
class Side:
    """One of the two models. `names` gives the shared name of each of its input symbols."""

    general: SizedModel
    sized: SizedModel
    names: Mapping[str, str]

    @property
    def title(self) -> str:
        return self.general.source.name

    @cached_property
    def shared(self) -> Substitution:
        """Rewrites a formula in the shared names."""
        return Substitution({own: symbol(name) for own, name in self.names.items() if own != name})

    @property
    def sizes(self) -> dict[str, Size | range]:
        """The sizes that it was given, by their shared names."""
        sizes = {own: x if isinstance(x, range) else self.shared(x) for own, x in self.sized.asked.items()}
        return {self.names.get(own, own): size for own, size in sizes.items()}

    def at(self, sizes: Mapping[str, Size | range]) -> Side:
        """With those of these numbers or ranges, by shared name, that its free input symbols take."""
        own = {name: sizes[shared] for name in self.sized.symbols if (shared := self.names.get(name, name)) in sizes}
        return self.with_sized(self.sized.at(own)) if own else self

    def with_sized(self, sized: SizedModel) -> Side:
        """A module's formulas are those of the trace that holds at its sizes."""
        return replace(self, sized=sized, general=sized.general if sized.traced_region else self.general)

    @property
    def region(self) -> list[Condition]:
        """Where its general formulas hold, in the shared names."""
        return [condition.map(self.shared) for condition, _ in self.general.borders]


class Pair(NamedTuple):
    before: Side
    after: Side

    @property
    def symbols(self) -> tuple[str, ...]:
        """The shared names that are still free in either model."""
        return tuple(dict.fromkeys(side.names.get(own, own) for side in self for own in side.sized.symbols))

    @property
    def renamed(self) -> dict[str, dict[str, str]]:
        """For each model, the symbols that go by another name here."""
        return {
            stage: {own: name for own, name in side.names.items() if own != name} for stage, side in zip(STAGES, self)
        }

    def given(self) -> str:
        """`batch=1, seq=128`. A symbol that has another size in each model shows both."""
        before, after = self.before.sizes, self.after.sizes
        return ", ".join(
            f"{name}=" + " -> ".join(map(as_typed, dict.fromkeys((before.get(name, size), size))))
            for name, size in (before | after).items()
        )


def paired(*sized: SizedModel) -> Pair:
    """Symbols on the same axis of the same input are one. Where no axis says otherwise, so are those of one name."""
    before, after = (model.general for model in sized)
    members = [(at, name) for at, each in enumerate((before, after)) for name in each.symbols]
    leaders = {member: member for member in members}

    def join(old: str, new: str) -> None:
        first, second = sorted((leaders[0, old], leaders[1, new]), key=members.index)
        leaders.update({member: first for member, leader in leaders.items() if leader == second})

    facing = dict.fromkeys(_on_same_axes(before, after))
    placed: set[_Member] = {member for old, new in facing for member in ((0, old), (1, new))}
    for old, new in facing:
        join(old, new)
    for name in before.symbols:
        if name in after.symbols and placed.isdisjoint({(0, name), (1, name)}):
            join(name, name)
    taken = {*before.free, *after.free}
    titles: dict[_Member, str] = {}
    for at, name in dict.fromkeys(leaders.values()):
        titles[at, name] = fresh_name(f"{name}_after", taken) if at and name in before.free else name
        taken.add(titles[at, name])

    def side(at: int, analysis: SizedModel) -> Side:
        return Side(analysis, sized[at], {name: titles[leaders[at, name]] for name in analysis.symbols})

    return Pair(side(0, before), side(1, after))


def _on_same_axes(before: SizedModel, after: SizedModel) -> Iterator[tuple[str, str]]:
    olds, news = ({each.free[name]: name for name in each.symbols} for each in (before, after))
    for name in before.inputs:
        if name in after.inputs and len(old := before.shape(name) or ()) == len(new := after.shape(name) or ()):
            yield from ((olds[a], news[b]) for a, b in zip(old, new) if a in olds and b in news)

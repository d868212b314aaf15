"""What differs between two models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

from shapewise.analysis import Requirement, SizedModel
from shapewise.analysis.requirements import merged
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, symbols_of
from shapewise.graph.records import Graph
from shapewise.results.diff.pairing import Pair, Side
from shapewise.results.documents import SUMMED

COMPARED = ("nodes", *SUMMED, "peak_memory")

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Change(Generic[_Value]):
    """None stands for the model that lacks it."""

    name: str
    before: _Value | None
    after: _Value | None


class Total(NamedTuple):
    """One figure of both models, in the shared names."""

    before: Size
    after: Size
    change: Size | None  # None where either has an unknown size or cost, which cannot be matched

    def growth(self) -> str:
        """`+5.0%`, where both are numbers."""
        if self.change == 0:
            return "same"
        if not (isinstance(self.before, int) and isinstance(self.after, int)):
            return ""
        return growth(self.before, self.after)


def growth(before: int, after: int) -> str:
    if before == after:
        return "same"
    if before == 0:
        return "new"
    if after >= 10 * before:
        return f"{after // before:,}x"
    percent = 100 * (after - before) / before
    return f"{percent:+.1f}%" if abs(percent) >= 0.1 else f"{Decimal(f'{percent:.1g}'):+f}%"


def operator_counts(graph: Graph) -> Counter[str]:
    """With the nodes of subgraphs. A Constant is a weight, and is left out."""
    counts = Counter(
        node.signature.qualified_name for node in graph.nodes if node.signature.qualified_name != "Constant"
    )
    for node in graph.nodes:
        for body in node.signature.bodies.values():
            counts.update(operator_counts(body))
    return counts


def figure_of(analysis: SizedModel, key: str) -> Size:
    return operator_counts(analysis.program.graph).total() if key == "nodes" else getattr(analysis, key)


def totals(pair: Pair, *, sized: bool) -> dict[str, Total]:
    analyses = [side.sized if sized else side.general for side in pair]

    def total(key: str) -> Total:
        sizes = [figure_of(analysis, key) for analysis in analyses]
        before, after = (side.shared(size) for side, size in zip(pair, sizes))
        settled = all(
            known_part(size) == size and symbols_of(size) <= analysis.symbols.members
            for size, analysis in zip(sizes, analyses)
        )
        return Total(before, after, after - before if settled else None)

    return {key: total(key) for key in COMPARED}


class Changes:
    """All but the totals. These compare the models as they are written, whatever sizes were given."""

    def __init__(self, pair: Pair) -> None:
        self.inputs = _changed(pair, lambda side: _types(side, side.general.inputs))
        self.outputs = _changed(pair, lambda side: _types(side, side.general.outputs))
        self.reordered = [kind for kind in ("inputs", "outputs") if _is_reordered(pair, kind)]
        self.opsets = _changed(pair, lambda side: side.general.program.opsets)
        operators = _changed(pair, lambda side: operator_counts(side.general.program.graph))
        counts = [Change(each.name, each.before or 0, each.after or 0) for each in operators]
        self.operators = sorted(counts, key=lambda each: (-abs(added(each)), each.name))
        before, after = map(_requirements, pair)
        self.requirements = {
            "removed": [each for each in before if each not in after],
            "added": [each for each in after if each not in before],
        }


def added(count: Change[int]) -> int:
    return (count.after or 0) - (count.before or 0)


def _changed(pair: Pair, read: Callable[[Side], Mapping[str, _Value]]) -> list[Change[_Value]]:
    before, after = map(read, pair)
    changes = (Change(name, before.get(name), after.get(name)) for name in {**before, **after})
    return [each for each in changes if each.before != each.after]


def _types(side: Side, names: tuple[str, ...]) -> dict[str, str]:
    return {name: repr(side.general.fact(name).map(side.shared)) for name in names}


def _is_reordered(pair: Pair, kind: str) -> bool:
    """It matters to a caller that passes tensors by position."""
    before, after = (getattr(side.general, kind) for side in pair)
    return [name for name in before if name in after] != [name for name in after if name in before]


def _requirements(side: Side) -> list[str]:
    general = side.general
    found = merged([need._replace(clause=each.relations) for each, need in general.needs], side.shared)
    return [str(Requirement(condition, need.node.name, need.branch)) for condition, need in found]

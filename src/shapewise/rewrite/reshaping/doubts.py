"""Doubts: constants that may or may not stand for an old size. The user chooses to keep or to follow each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shapewise.errors import Doubt, DoubtError, UsageError, not_found
from shapewise.graph.records import Node
from shapewise.results.optimization import Settled
from shapewise.rewrite.reshaping.readings import Nearness, Reading, in_order

ALL = "all"
_READINGS_SHOWN = _OBSTACLES_SHOWN = 3


@dataclass(frozen=True)
class Choices:
    """The nodes given to --keep and --follow, or `ALL`. A node's name in one overrides `ALL` in the other."""

    keep: frozenset[str] = frozenset()
    follow: frozenset[str] = frozenset()
    formulas: frozenset[tuple[str, str]] = frozenset()  # (node, formula), from --follow NODE=FORMULA

    @staticmethod
    def of(keep: object, follow: object, nodes: Collection[str]) -> Choices:
        kept, followed, formulas = _listed(keep, "keep"), set[str](), set[tuple[str, str]]()
        for text in _listed(follow, "follow"):
            name, _, formula = (text, "", "") if text in nodes or "=" not in text else text.rpartition("=")
            followed.add(name)
            formulas.update([(name, formula.replace(" ", ""))] if formula else [])
        for name in sorted((kept | followed) - {ALL}):
            if name not in nodes:
                raise not_found("node", name, nodes)
        if both := kept & followed:
            raise UsageError(f"{min(both)!r} is given both to keep and to follow")
        return Choices(frozenset(kept), frozenset(followed), frozenset(formulas))

    @property
    def named(self) -> frozenset[str]:
        return (self.keep | self.follow) - {ALL}

    def formulas_for(self, node: str) -> set[str]:
        return {text for name, text in self.formulas if name in (node, ALL)}

    def keeps(self, node: str) -> bool:
        return node in self.keep or (ALL in self.keep and node not in self.follow)

    def follows(self, node: str) -> bool:
        return node in self.follow or (ALL in self.follow and node not in self.keep)


def _listed(names: object, option: str) -> set[str]:
    listed = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(each, str) for each in listed):
        raise UsageError(f"{option} takes the names of nodes, or {ALL!r}, not {names!r}")
    return set(map(str, listed))


class Entry(NamedTuple):
    node: Node
    place: tuple[int, int] | None  # the input and its element, for a constant that states a size
    doubt: Doubt
    settled: Settled | None  # None while it is open


@dataclass
class Doubts:
    choices: Choices
    entries: list[Entry] = field(default_factory=list)

    def pick(
        self, node: Node, constant: str, kept: object, readings: Sequence[Reading], place: tuple[int, int] | None = None
    ) -> Reading | None:
        """Record a doubt, and return the reading that the user follows. None where the constant keeps its value."""
        readings = in_order(readings)
        best = [each for each in readings if each.nearness == readings[0].nearness]
        # Formulas near one size mostly agree, and the first is the likeliest. Between any others we cannot choose.
        is_tied = len({each if each.nearness >= Nearness.FAR else each.symbols for each in best}) > 1
        named = self.choices.formulas_for(node.name)
        picked = [each for each in readings if str(each).replace(" ", "") in named]
        picked = picked if named or is_tied else best
        chosen = picked[0] if picked and self.choices.follows(node.name) else None
        formulas = tuple(map(str, readings[: max(_READINGS_SHOWN, len(best))]))
        follow = f"it becomes {' or '.join(map(str, best)) if is_tied else formulas[0]}" if readings else None
        doubt = Doubt(node.name, node.op_type, constant, f"it stays {kept}", follow, formulas, is_tied or bool(named))
        self._enter(node, place, doubt, f"it becomes {chosen}" if chosen else None)
        return chosen

    def choose(
        self, node: Node, constant: str, keep: str, ways: Mapping[str, str], *, is_tied: bool = False
    ) -> str | None:
        """Record a doubt with several `ways` to follow it, by name and the likeliest first. Return the user's."""
        named = self.choices.formulas_for(node.name)
        picked = [each for each in ways if each in named or not (named or is_tied)]
        chosen = picked[0] if picked and self.choices.follows(node.name) else None
        follow = ", or ".join(ways.values()) if is_tied else next(iter(ways.values()))
        doubt = Doubt(node.name, node.op_type, constant, keep, follow, tuple(ways), is_tied or bool(named))
        self._enter(node, None, doubt, ways[chosen] if chosen else None)
        return chosen

    def follows(self, node: Node, constant: str, keep: str, follow: str | None = None) -> bool:
        """Record a doubt that has no formula, and say if the user follows it. `follow` is None if we cannot."""
        is_followed = follow is not None and self.choices.follows(node.name)
        self._enter(node, None, Doubt(node.name, node.op_type, constant, keep, follow), follow if is_followed else None)
        return is_followed

    def _enter(self, node: Node, place: tuple[int, int] | None, doubt: Doubt, followed: str | None) -> None:
        choice, outcome = ("keep", doubt.keep) if self.choices.keeps(node.name) else ("follow", followed)
        word = Settled(node.name, node.op_type, doubt.constant, choice, outcome) if outcome else None
        self.entries.append(Entry(node, place, doubt, word))


def settled(entries: Iterable[Entry]) -> tuple[Settled, ...]:
    return tuple(dict.fromkeys(each.settled for each in entries if each.settled))


def still_open(entries: Iterable[Entry]) -> list[Doubt]:
    return list(dict.fromkeys(each.doubt for each in entries if each.settled is None))


def refusal(goal: str, doubts: Sequence[Doubt], obstacles: Sequence[object] = ()) -> DoubtError:
    """The error that lists the open doubts. Nodes with the same doubt are listed together."""
    alike: dict[Doubt, list[str]] = {}
    for doubt in doubts:
        alike.setdefault(doubt._replace(node=""), []).append(repr(doubt.node))
    count = len({each.node for each in doubts})
    subject = f"{count:,} nodes hold" if count > 1 else "a node holds"
    lines = [f"cannot {goal}: {subject} what may or may not stand for an old size"]
    for doubt, nodes in alike.items():
        lines.append(f"  {'each of' if nodes[1:] else 'node'} {', '.join(nodes)} ({doubt.op_type}) {doubt.constant}")
        lines += [f"    keep:    {doubt.keep}", f"    follow:  {_following(doubt)}"]
    lines.append(f"Settle each with --keep NODE or --follow NODE (keep= and follow= in Python), or give {ALL!r}.")
    if listed := list(dict.fromkeys(map(str, obstacles))):
        lines.append("With those constants as they are, these stand in the way too:")
        lines += [f"  {each}" for each in listed[:_OBSTACLES_SHOWN]]
        lines += [f"  and {len(listed) - _OBSTACLES_SHOWN:,} more"] if listed[_OBSTACLES_SHOWN:] else []
    return DoubtError("\n".join(lines), doubts=doubts)


def _following(doubt: Doubt) -> str:
    if doubt.follow is None:
        return "it changes with the size, which cannot be written here: export again with that size dynamic"
    if doubt.needs_formula:
        return f"give --follow NODE=FORMULA, with one of {', '.join(doubt.formulas)}"
    return doubt.follow + (f" (or, as NODE=FORMULA: {', '.join(doubt.formulas[1:])})" if doubt.formulas[1:] else "")

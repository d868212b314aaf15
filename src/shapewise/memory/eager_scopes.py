"""Until which node Python keeps each tensor of a torch program. A variable often outlives its last use."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise, takewhile

from shapewise.cost.modules import module_of
from shapewise.graph.metadata import read_entry
from shapewise.graph.records import Graph

HELD_KEY = "shapewise.held_until"  # of a node: the last node during which the trace saw Python hold one of its results

Path = Sequence[str]  # of a module, as in ["layers", "0", "attention"]


def held_until(graph: Graph) -> dict[str, int]:
    """For each tensor that a node makes, a position. It is as the trace saw it, or else as the module calls allow."""
    nodes, calls = graph.nodes, _Calls(graph)
    positions = {node.name: at for at, node in enumerate(nodes)}
    last_read = {name: at for at, node in enumerate(nodes) for name in node.reads}
    held = {}
    for at, node in enumerate(nodes):
        seen = positions.get(read_entry(node.proto, HELD_KEY))
        for name in filter(None, node.outputs):
            read = last_read.get(name, at)
            held[name] = calls.release(at, read) if seen is None else max(seen, read)
    return held | dict.fromkeys(graph.outputs, len(nodes))


class _Calls:
    """The calls of modules. One is a run of nodes whose paths start alike."""

    def __init__(self, graph: Graph) -> None:
        self._paths: list[Path] = []
        for node in graph.nodes:  # a guard is in no module, and interrupts none
            is_guard = not node.outputs and bool(self._paths)
            self._paths.append(self._paths[-1] if is_guard else list(filter(None, module_of(node).split("."))))
        self._shared = [_shared_depth(*pair) for pair in pairwise(self._paths)]  # with the next node
        self._members: dict[tuple[int, int], list[tuple[int, Path]]] = {}

    def release(self, made: int, read: int) -> int:
        """The innermost call that spans a tensor's uses may name it until it returns, unless a loop rebinds it."""
        depth = min(self._shared[made:read], default=len(self._paths[made]))
        first, last = self._span(made, depth)
        rebound = self._end_of_next_turn(made, depth, first, last)
        return last if rebound is None or rebound < read else rebound

    def _span(self, at: int, depth: int) -> tuple[int, int]:
        """The first and last nodes of the call, `depth` modules down, that the node is in."""
        first, last = (at, at) if depth else (0, len(self._shared))
        while first and self._shared[first - 1] >= depth:
            first -= 1
        while last < len(self._shared) and self._shared[last] >= depth:
            last += 1
        return first, last

    def _end_of_next_turn(self, made: int, depth: int, first: int, last: int) -> int | None:
        """Calls of `layers.0`, `layers.1` and so on begin the turns of a loop, and each turn reuses the variables."""
        if (depth, first) not in self._members:
            self._members[depth, first] = self._member_calls(depth, first, last)
        members = self._members[depth, first]
        if not (begun := bisect_right(members, made, key=lambda member: member[0])):
            return None
        later = [start for start, container in members[begun:] if container == members[begun - 1][1]]
        return later[1] - 1 if len(later) > 1 else None

    def _member_calls(self, depth: int, first: int, last: int) -> list[tuple[int, Path]]:
        """Where a call calls a numbered member of itself or of a list that it holds, and that container's path."""
        found = []
        for at in range(first, last + 1):
            path = self._paths[at]
            level = next((level for level in range(depth, len(path))[:2] if path[level].isdigit()), None)
            if level is not None and (at == first or self._shared[at - 1] <= level):
                found.append((at, path[:level]))
        return found


def _shared_depth(one: Path, other: Path) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one, other))))

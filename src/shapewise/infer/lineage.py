"""Which nodes lie downstream of some others."""

from __future__ import annotations

from shapewise.graph.records import Graph, Node


class Lineage:
    """Nodes are marked and asked about in running order. Until one is marked, nothing is worked out."""

    def __init__(self, graph: Graph) -> None:
        self._unvisited = iter(graph.nodes)
        self._reached: set[str] = set()
        self._last: Node | None = None

    def __bool__(self) -> bool:
        return bool(self._reached)

    def mark(self, *tensors: str) -> None:
        self._reached.update(filter(None, tensors))

    def reaches(self, node: Node) -> bool:
        """Whether the node makes a marked tensor, or reads what depends on one."""
        while self._reached and self._last is not node:
            self._last = next(self._unvisited)
            if not self._reached.isdisjoint(self._last.reads):
                self.mark(*self._last.outputs)
        return bool(self._reached) and not self._reached.isdisjoint(node.outputs)

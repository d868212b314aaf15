"""The names of a model's values and nodes, and fresh ones that clash with none of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx import FunctionProto, GraphProto, ModelProto

from shapewise.graph.metadata import subgraphs


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, then its subgraphs at every depth."""
    yield graph
    for node in graph.node:
        for _, body in subgraphs(node.attribute):
            yield from graphs_in(body)


def defined_in(graph: GraphProto | FunctionProto) -> set[str]:
    """The values that the graph itself defines."""
    if isinstance(graph, FunctionProto):
        given = set(graph.input)
    else:
        given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        given.update(sparse.values.name for sparse in graph.sparse_initializer)
    return given.union(*(node.output for node in graph.node))


class Names:
    def __init__(self, names: Iterable[str | None]) -> None:
        self._uses = Counter(names)
        self._suffixes: Counter[str] = Counter()

    @classmethod
    def of(cls, model: ModelProto) -> Names:
        bodies = (body for each in model.functions for node in each.node for _, body in subgraphs(node.attribute))
        graphs = [graph for top in (model.graph, *bodies) for graph in graphs_in(top)]
        holders: list[GraphProto | FunctionProto] = [*graphs, *model.functions]
        return cls(name for each in holders for name in (*defined_in(each), *(node.name for node in each.node)))

    def fresh(self, hint: str) -> str:
        """A name that no value or node of any graph has."""
        name = hint
        while name in self._uses:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._uses[name] = 1
        return name

    def release(self, name: str | None) -> None:
        del self._uses[name]

    def is_ambiguous(self, name: str) -> bool:
        """Whether several graphs use it."""
        return self._uses[name] > 1

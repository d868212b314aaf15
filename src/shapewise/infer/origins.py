"""Tells when two data-dependent sizes are the same, because they are computed alike from the same tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property

from shapewise.graph.dtypes import BOOL, INT32, INT64
from shapewise.graph.records import Graph, Node
from shapewise.opkit.registry import find_operator
from shapewise.opkit.tensor import Fact, Tensor

_RESHAPING = frozenset(["Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"])
_KEEPING_ELEMENTS = _RESHAPING | {"Transpose", "Cast"}


class Origins:
    """Value numbering, as in a compiler. It is lazy, since few models need it."""

    def __init__(self, graph: Graph, facts: Mapping[str, Fact], opsets: Mapping[str, int]) -> None:
        self._graph, self._facts, self._opsets = graph, facts, opsets
        self._unnumbered = iter(graph.nodes)
        self._numbers: dict[Hashable, int] = {}
        self._of_node: dict[Node, int] = {}
        self._of_tensor: dict[str, Hashable] = {}

    def of_node(self, wanted: Node) -> int:
        """The same number for two nodes that give the same outputs."""
        while wanted not in self._of_node:
            node = next(self._unnumbered)
            signature = node.signature
            operator = find_operator(signature.domain, signature.op_type, self._opsets.get(signature.domain, 1))
            inputs = tuple(map(self._of, node.inputs))
            repeatable = operator is not None and not operator.random and not signature.bodies
            key = (signature, inputs) if repeatable else node
            number = self._of_node[node] = self._numbers.setdefault(key, len(self._numbers))
            for at, name in enumerate(node.outputs):
                if name:
                    self._of_tensor[name] = (
                        inputs[0] if signature.qualified_name == "Identity" and inputs else (number, at)
                    )
        return self._of_node[wanted]

    def _of(self, name: str) -> Hashable:
        fact = self._facts.get(name)
        if fact is not None and fact.values is not None and None not in fact.values:
            return fact
        return self._of_tensor.get(name, name)

    def _numbered(self, name: str) -> Hashable:
        if node := self._producers.get(name):
            self.of_node(node)
        return self._of(name)

    def of_element(self, name: str, element: int) -> Hashable:
        name, element = self._first_holder(name, element)
        return self._numbered(name), element

    def _first_holder(self, name: str, element: int) -> tuple[str, int]:
        """Follows one element of a small tensor back through the nodes that only pass it on."""
        while (node := self._producers.get(name)) and (source := self._source(node, element)):
            name, element = source
        return name, element

    def of_count(self, name: str) -> Hashable:
        """A key that is equal for two tensors with the same count of nonzero elements."""
        while (node := self._producers.get(name)) and node.signature.qualified_name in _KEEPING_ELEMENTS:
            if node.op_type == "Cast" and BOOL not in (self._facts[name].dtype, self._facts[node.inputs[0]].dtype):
                break
            name = node.inputs[0]
        return "count", self._numbered(name)

    def counted_mask(self, name: str, element: int) -> str | None:
        """The boolean tensor whose true elements this element counts, if it does."""
        name, _ = self._first_holder(name, element)
        node, total = self._producers.get(name), self._facts.get(name)
        if not node or node.signature.qualified_name != "ReduceSum" or total is None:
            return None
        if total.dtype not in (INT32, INT64) or total.dims is None or set(total.dims) - {1}:
            return None
        name = node.inputs[0]
        while self._facts[name].dtype != BOOL:
            if not (node := self._producers.get(name)) or node.signature.qualified_name not in _KEEPING_ELEMENTS:
                return None
            name = node.inputs[0]
        return name

    def _source(self, node: Node, element: int) -> tuple[str, int] | None:
        operator = node.signature.qualified_name
        if operator in _RESHAPING:
            return node.inputs[0], element
        inputs = [fact for name in node.inputs if isinstance(fact := self._facts.get(name), Tensor)]
        if len(inputs) != len(node.inputs) or not inputs or not all(fact.is_small for fact in inputs):
            return None
        if operator == "Cast" and inputs[0].dtype in (INT32, INT64) and self._facts[node.outputs[0]].dtype == INT64:
            return node.inputs[0], element
        if operator == "Gather" and inputs[0].rank == 1 and (indices := inputs[1].ints):
            return node.inputs[0], indices[element] % len(inputs[0].elements)
        if operator == "Concat" and inputs[0].rank == 1:
            for name, part in zip(node.inputs, inputs):
                if element < len(part.elements):
                    return name, element
                element -= len(part.elements)
        return None

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._graph.nodes for name in node.outputs if name}

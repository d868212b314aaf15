"""A decoder's matrix products that apply a weight, and how they are connected."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple, TypeGuard

from shapewise.analysis import SizedModel
from shapewise.cost.devices import kind_of
from shapewise.cost.weights import is_constant
from shapewise.dims import Size, product, total
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor

_SIZES_ONLY = ("Shape", "Size")
_VIEWS = ("slice", "select", "view", "t", "numpy_T", "transpose")


class Product(NamedTuple):
    node: Node
    macs: Size
    parameters: int  # of its largest weight
    weights: tuple[str, ...]  # the stored tensors that it reads, directly or through load-time nodes
    inner: Size  # the width of an input row
    outer: Size  # the width of an output row
    is_head: bool
    whole: tuple[str, int]  # that weight's name and parameters, or its whole stack's if it is an expert


class Products:
    def __init__(self, model: SizedModel) -> None:
        self._model, self._fixed = model, model.derivation.work.fixed
        nodes = model.trace.graph.nodes
        self._makers = {name: node for node in nodes for name in node.outputs}
        sheet, figure = model.derivation.work, cache(model.figure)
        self._macs = {node: figure(work[0]) for node, work in zip(nodes, sheet.by_node) if not sheet.is_load_time(node)}
        self._heads = self._making(model.roles.logits) if model.roles.logits else []
        self.by_node = {each.node: each for each in self._weighted()}

    def __iter__(self) -> Iterator[Product]:
        return iter(self.by_node.values())

    @property
    def head_macs(self) -> Size:
        return total([self._macs[node] for node in self._heads])

    @cached_property
    def narrow_types(self) -> set[str]:
        """The types below 16 bits in which the graph stores their weights, by the names of a device's rates."""
        facts = self._model.trace.facts
        return {kind_of(facts[name].dtype) for each in self for name in each.weights} - {"float16", "float32"}

    def _making(self, logits: str) -> list[Node]:
        """The head is a sum of several products where it has an adapter, or outlier channels that stay in float."""

        def width(name: str) -> tuple[Size, ...]:
            return tuple(self._model.walked(name).dims or ())[-1:]

        summed = list(self._nearest([logits], lambda name: width(name) == width(logits)))
        return summed or list(islice(self._nearest([logits]), 1))

    def _weighted(self) -> Iterator[Product]:
        model = self._model
        for node, step in zip(model.trace.graph.nodes, model.trace.steps):
            # A kernel that only attends may read stored rotary tables, which are no weights of a product.
            if self._macs.get(node, 0) == 0 or (is_attention(node) and len(step.contractions) == 1):
                continue
            tensors = [(at, name, x) for at, (name, x) in enumerate(zip(node.inputs, step.inputs)) if _has_axes(x)]
            stored = {name: (step.packed or {}).get(at, x.size) for at, name, x in tensors if name in self._fixed}
            stored = {name: size for name, size in stored.items() if isinstance(size, int)}  # not those broadcast
            if stored:
                rows = next((x for _, name, x in tensors if name not in stored), None)
                inner, outer = (x.shape[-1] if _has_axes(x) else 0 for x in (rows, step.outputs[0]))
                count, weights = max(map(int, stored.values())), tuple(self._stored_behind(stored))
                whole = self._whole(max(stored, key=lambda name: int(stored[name])), count)
                yield Product(node, self._macs[node], count, weights, inner, outer, node in self._heads, whole)

    def _whole(self, name: str, count: int) -> tuple[str, int]:
        """The whole tensor behind a weight, and its parameters: a traced model slices experts out of a stack."""
        while (node := self._makers.get(name)) and node.op_type in _VIEWS:
            name = node.inputs[0]
            count = max(count, int(product(self._model.walked(name).dims or ())))
        return name, count

    def _stored_behind(self, names: Iterable[str]) -> Iterator[str]:
        pending, seen = list(names), {""}
        for name in (each for each in pending if each not in seen):
            seen.add(name)
            if name not in self._makers or is_constant(self._makers[name]):
                yield name
            else:
                pending += self._makers[name].reads

    def _nearest(self, names: Iterable[str], is_passable: Callable[[str], bool] = bool) -> Iterator[Node]:
        """The last nodes with MACs on the ways to these tensors, the nearest first."""
        pending, seen = list(names), set[Node]()
        for node in (self._makers[name] for name in pending if name in self._makers and is_passable(name)):
            if node not in seen and node in self._macs and node.op_type not in _SIZES_ONLY:
                seen.add(node)
                if self._macs[node] != 0:
                    yield node
                else:
                    pending += node.reads

    def projecting(self, cache: str) -> Iterator[Product]:
        """The projections that make the new entries of this KV cache output, which a kernel may append itself."""
        maker = self._makers.get(cache)
        return (self.by_node[node] for node in self._nearest(maker.reads if maker else ()) if node in self.by_node)

    def following(self, first: Product) -> Iterator[Product]:
        """Those that read its result with no other MACs between."""
        pending, seen = list(first.node.outputs), set[Node]()
        for node in (node for name in pending for node in self._readers.get(name, ())):
            if node not in seen and node.op_type not in _SIZES_ONLY:
                seen.add(node)
                if node in self.by_node:
                    yield self.by_node[node]
                elif self._macs.get(node, 0) == 0:
                    pending += node.outputs

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self._macs:
            for name in filter(None, node.reads):
                readers.setdefault(name, []).append(node)
        return readers


def is_attention(node: Node) -> bool:
    return "attention" in node.op_type.lower()


def _has_axes(fact: object) -> TypeGuard[Tensor]:
    return isinstance(fact, Tensor) and bool(fact.dims)

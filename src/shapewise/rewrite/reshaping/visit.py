"""One node with its inputs at the new sizes: the context of each rule that looks for old sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, symbols_of
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Element, Fact, Tensor
from shapewise.opkit.walked import WalkedNode
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.doubts import Doubts
from shapewise.rewrite.reshaping.factors import Factor
from shapewise.rewrite.reshaping.readings import OldSizes
from shapewise.rewrite.reshaping.repairs import Change

_REPEATING = ("Cast", "CastLike", "Expand", "Identity", "Tile")


def is_known(*facts: Fact) -> bool:
    """Whether every element of these tensors is known, as those of a shape are."""
    return all(each.values is not None and None not in each.values for each in facts)


def varying_axes(old: Fact, new: Fact, freed: Collection[str]) -> dict[int, Factor]:
    both = enumerate(map(Factor, old.dims or (), new.dims or ()))
    return {axis: each for axis, each in both if not symbols_of(each.new).isdisjoint(freed)}


@dataclass
class Visit:
    """A rule that rewrites an input updates `inputs` and `facts`, both keyed by the input's position."""

    node: Node
    flow: Flow  # of the old model
    editor: Editor
    scalar: Callable[[Size], ir.Value]  # adds the nodes that compute a size
    doubts: Doubts
    changes: list[Change]
    sizes: OldSizes
    freed: Collection[str]
    stored: Callable[[str], NDArray[Any] | None]  # a tensor's array, where the file holds it
    inputs: dict[int, str | ir.Value]  # a name until the input is rewritten
    facts: dict[int, Fact]

    @property
    def old(self) -> WalkedNode:
        return WalkedNode(self.node, self.flow.steps[self.node], self.flow.opset)

    def old_fact(self, at: int) -> Fact:
        return self.flow.trace.facts[self.node.inputs[at]]

    def varying(self, at: int = 0) -> Mapping[int, Factor]:
        return varying_axes(self.old_fact(at), self.facts[at], self.freed)

    def rank(self, at: int = 0) -> int:
        return len(self.old_fact(at).dims or ())

    def values(self, at: int) -> tuple[Element, ...]:
        """The input's elements. Empty where the input is omitted, or its values are not known."""
        return (self.facts[at].values or ()) if at in self.facts else ()

    def is_fixed(self, at: int) -> bool:
        return at in self.inputs and self.node.inputs[at] in self.flow.fixed

    def is_uniform(self, at: int) -> bool:
        """Whether a stored input holds one value, as zeros do."""
        name = self.node.inputs[at]
        while (node := self.flow.producer.get(name)) and (self.flow.is_view(node) or node.op_type in _REPEATING):
            name = node.inputs[0]
        array = self.stored(name)
        return array is not None and bool((array == array.flat[0]).all())

    def follows(self, constant: str, keep: str, follow: str | None = None) -> bool:
        """Raise a doubt about this node. True where the user has chosen to follow the new size."""
        return self.doubts.follows(self.node, constant, keep, follow)

    def replace(self, at: int, value: str | ir.Value, fact: Fact) -> None:
        self.inputs[at], self.facts[at] = value, fact

    def restate(self, at: int, element: int, size: Size, value: ir.Value | None = None) -> None:
        """One element of an input becomes this size. `value` computes it, where its formula alone would not do."""
        fact, values = self.facts[at], list(self.values(at))
        self.changes.append(Change(self.node, f"{values[element]} is now {size}", (self.node.inputs[at], element)))
        value, values[element] = self.editor.add("Cast", value or self.scalar(size), to=fact.dtype), size
        if fact.dims:
            chosen = (np.arange(len(values)) == element).reshape(list(map(int, fact.dims)))
            value = self.editor.add("Where", chosen, value, self.inputs[at])
        self.replace(at, value, Tensor(fact.dtype, fact.dims, values))

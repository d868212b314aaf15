"""One node with its inputs at the new sizes: the context of each rule that looks for old sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import InitVar, dataclass, field
from math import lcm
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, Substitution, symbols_of
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Element, Fact, Shape, Tensor
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.doubts import Doubts
from shapewise.rewrite.reshaping.factors import Factor
from shapewise.rewrite.reshaping.layouts import Layouts
from shapewise.rewrite.reshaping.readings import OldSizes
from shapewise.rewrite.reshaping.repairs import Change


def is_known(*facts: Fact) -> bool:
    """Whether every element of these tensors is known, as those of a shape are."""
    return all(each.values is not None and None not in each.values for each in facts)


def varying_axes(old: Fact, new: Fact, freed: Collection[str]) -> dict[int, Factor]:
    both = enumerate(map(Factor, old.dims or (), new.dims or ()))
    return {axis: each for axis, each in both if not symbols_of(each.new).isdisjoint(freed)}


@dataclass
class Grids:
    """What the grids that were made again have shown."""

    at_the_end: Substitution  # the fixed sizes that were asked for: readings that agree there leave no doubt
    strides: set[int] = field(default_factory=set)  # of their levels
    readers: set[Node] = field(default_factory=set)  # of those that count in cells
    constant_strides: set[int] = field(default_factory=set)  # factors that the source may have got from two sizes

    def notes(self) -> Iterator[str]:
        if strides := sorted(self.constant_strides):
            yield (
                f"the strides of the grids stay {', '.join(map(str, strides))}. If the source divided the image's size "
                f"by the cells instead, the two agree only at multiples of {lcm(*strides)}"
            )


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
    layouts: Layouts
    grids: Grids
    tensors: InitVar[Mapping[str, Fact]]
    checked: set[str] = field(default_factory=set)  # the grids that were made again for it, number by number
    places: Shape = ()  # while its indices are made again, the axes that they point into

    def __post_init__(self, tensors: Mapping[str, Fact]) -> None:
        names = {at: name for at, name in enumerate(self.node.inputs) if name}
        self.inputs: dict[int, str | ir.Value] = dict(names)  # a name until the input is rewritten
        self.facts = {at: tensors[name] for at, name in names.items()}

    @property
    def rewritten(self) -> dict[int, ir.Value]:
        return {at: value for at, value in self.inputs.items() if not isinstance(value, str)}

    @property
    def axis(self) -> int:
        """Its `axis` attribute, which is 0 by default, counted from the front."""
        return int(self.node.attribute("axis", 0)) % self.rank()

    def old_fact(self, at: int) -> Fact:
        return self.flow.facts[self.node.inputs[at]]

    def varying(self, at: int = 0) -> Mapping[int, Factor]:
        return varying_axes(self.old_fact(at), self.facts[at], self.freed)

    def dims(self, at: int = 0) -> Shape:
        return self.facts[at].dims or ()

    def rank(self, at: int = 0) -> int:
        return len(self.old_fact(at).dims or ())

    def values(self, at: int) -> tuple[Element, ...]:
        """The input's elements. Empty where the input is omitted, or its values are not known."""
        return (self.facts[at].values or ()) if at in self.facts else ()

    def is_fixed(self, at: int) -> bool:
        return at in self.inputs and self.node.inputs[at] in self.flow.fixed

    def origin(self, at: int, *op_types: str) -> str:
        """The tensor that an input comes from, through views, Casts, Identities and these operators."""
        name, passed = self.node.inputs[at], ("Cast", "Identity", *op_types)
        while (node := self.flow.producer.get(name)) and (self.flow.node_map(node).is_view or node.op_type in passed):
            name = node.inputs[0]
        return name

    def follows(self, constant: str, keep: str, follow: str | None = None) -> bool:
        """Raise a doubt about this node. True where the user has chosen to follow the new size."""
        return self.doubts.follows(self.node, constant, keep, follow)

    def restate(self, at: int, element: int, size: Size, value: ir.Value | None = None) -> None:
        """One element of an input becomes this size. `value` computes it, where its formula alone would not do."""
        fact, values = self.facts[at], list(self.values(at))
        value = self.editor.add("Cast", value or self.scalar(size), to=fact.dtype)
        self.write(at, element, value, f"{values[element]} is now {size}")
        values[element] = size
        self.facts[at] = Tensor(fact.dtype, fact.dims, values)

    def write(self, at: int, element: int, value: ir.Value, what: str) -> None:
        """Put a scalar into one element of an input, and report that as `what`."""
        self.changes.append(Change(self.node, what, (self.node.inputs[at], element)))
        if shape := tuple(map(int, self.dims(at))):
            chosen = np.arange(np.prod(shape)).reshape(shape) == element
            value = self.editor.add("Where", chosen, value, self.inputs[at])
        self.inputs[at] = value

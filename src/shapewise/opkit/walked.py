"""A node together with what the walk found of it, for code that reads its operands afterwards."""

from __future__ import annotations

from shapewise.graph.records import Node
from shapewise.opkit.tensor import Shape, Tensor, Undetermined
from shapewise.opkit.trace import Step


class WalkedNode:
    def __init__(self, node: Node, step: Step) -> None:
        self.node, self.step = node, step

    @property
    def given(self) -> list[int]:
        """The places of the inputs that are not left out."""
        return [at for at, name in enumerate(self.node.inputs) if name]

    @property
    def made(self) -> list[int]:
        return [at for at, name in enumerate(self.node.outputs) if name]

    def input(self, at: int) -> Tensor:
        if at not in self.given or not isinstance(fact := self.step.inputs[at], Tensor):
            raise Undetermined("an input is no tensor")
        return fact

    def output(self, at: int = 0) -> Shape:
        if not isinstance(fact := self.step.outputs[at], Tensor):
            raise Undetermined("an output is no tensor")
        return fact.shape

    @property
    def rank(self) -> int:
        return len(self.output())

    def ints(self, name: str, at: int) -> tuple[int, ...] | None:
        """A list that is an attribute in older opsets and an input in newer ones. None where it is left out."""
        if at not in self.given:
            return None if (listed := self.node.attribute(name)) is None else tuple(listed)
        if (known := self.input(at).ints) is None:
            raise Undetermined(f"its {name} are not fixed")
        return known

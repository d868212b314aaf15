"""The graph as the analysis sees it: plain records, read from the protobuf once."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper


@dataclass(eq=False, slots=True)
class Signature:
    """An operator with its attributes. Nodes that differ only in their tensors' names share one."""

    op_type: str
    domain: str = ""
    wanted: tuple[bool, ...] = (True,)  # for each output, whether the node names it
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    bodies: Mapping[str, Graph] = field(default_factory=dict)
    captures: tuple[str, ...] = ()  # the outer tensors that its bodies read
    overload: str = ""

    @property
    def qualified_name(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(eq=False, slots=True)
class Node:
    signature: Signature
    inputs: Sequence[str]  # "" stands for an optional one that is left out
    outputs: Sequence[str]
    index: int  # its place in the file, which need not be its place in the run
    proto: NodeProto

    @property
    def op_type(self) -> str:
        return self.signature.op_type

    @property
    def own_name(self) -> str:
        name: str | bytes = self.proto.name  # bytes where it is not valid UTF-8
        return name if isinstance(name, str) else name.decode(errors="replace")

    @property
    def name(self) -> str:
        """Its own name, or else that of its first output."""
        return self.own_name or next(filter(None, self.outputs), f"#{self.index}")

    @property
    def reads(self) -> list[str]:
        """Every tensor that it needs, those that its bodies capture included."""
        return [name for name in (*self.inputs, *self.signature.captures) if name]

    def attribute(self, name: str, default: Any = None) -> Any:
        proto = self.signature.attributes.get(name)
        return default if proto is None else helper.get_attribute_value(proto)


@dataclass(eq=False, slots=True)
class Graph:
    nodes: Sequence[Node]  # in an order in which they can run
    inputs: Sequence[str]
    outputs: Sequence[str]
    initializers: Mapping[str, TensorProto | SparseTensorProto]
    captures: tuple[str, ...]
    proto: GraphProto | FunctionProto
    _ranks: dict[Node, int] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_sorted(self) -> bool:
        """Whether the file lists the nodes in an order in which they can run."""
        return all(node.index == at for at, node in enumerate(self.nodes))

    def label_of(self, node: Node) -> str:
        """A label such as `nonzero2`, for the second NonZero.

        Nodes are counted in the order of their outputs' names, so reordering the graph changes no label.
        """
        if node not in self._ranks:
            alike = [each for each in self.nodes if each.op_type == node.op_type]
            alike.sort(key=lambda each: _in_natural_order("".join(each.outputs)))
            self._ranks.update({each: rank for rank, each in enumerate(alike, 1)})
        return f"{node.op_type.lower()}{self._ranks[node]}"

    def live_nodes(self) -> list[Node]:
        """The nodes that some graph output depends on."""
        needed, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                live.append(node)
        return live[::-1]


def _in_natural_order(name: str) -> list[tuple[int, str]]:
    """A key that puts x9 before x10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split("([0-9]+)", name)]

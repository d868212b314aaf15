"""Replacing nodes in a copy of a model that is only to be run, and never written.

This does without the rewriter's editor, since the rewriter is what such a copy is there to test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from shapewise.graph.build import standard
from shapewise.graph.metadata import subgraphs


class StandIn:
    """The nodes that take one node's place."""

    def __init__(self, node: NodeProto) -> None:
        self._node = node
        self.nodes: list[NodeProto] = []

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Each input is a tensor's name or an array. Returns the output's name."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = f"{self._node.output[0]}/shapewise.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def like(self, *inputs: Any) -> str:
        """The same operator with the same attributes, on other inputs."""
        output = self.add(self._node.op_type, *inputs, domain=self._node.domain)
        self.nodes[-1].attribute.extend(self._node.attribute)
        return output

    def itself(self) -> str:
        """The node as it was, but with a new name for its first output."""
        output = self.like(*self._node.input)
        self.nodes[-1].output.extend(self._node.output[1:])
        return output

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def giving(self, *values: str) -> StandIn:
        """Ends it, with a value for each of the node's outputs."""
        pairs = zip(values, self._node.output)
        self.nodes += [helper.make_node("Identity", [value], [output]) for value, output in pairs if output]
        return self


def replace_nodes(graph: GraphProto, stand_in: Callable[[NodeProto], StandIn | None]) -> None:
    """Asks about each of the graph's own nodes, in order."""
    found = [(at, new) for at, node in enumerate(graph.node) if (new := stand_in(node))]
    for at, new in reversed(found):
        del graph.node[at]
        for node in reversed(new.nodes):
            graph.node.insert(at, node)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, each after those in its bodies."""
    for node in nodes:
        for _, body in subgraphs(node.attribute):
            yield from all_nodes(body.node)
        yield node


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    """It, and every body in it."""
    return [graph, *(body for node in all_nodes(graph.node) for _, body in subgraphs(node.attribute))]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def opset_in(proto: ModelProto) -> int:
    return max((each.version for each in proto.opset_import if not standard(each.domain)), default=0)


def copy_of(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy

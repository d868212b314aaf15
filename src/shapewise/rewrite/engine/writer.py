"""New nodes as protobufs, for the rewrites that work on a whole model and not through an Edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from shapewise.analysis.flow import Flow
from shapewise.dims import Size
from shapewise.dims.expr.atoms import Extreme, Quotient
from shapewise.dims.expr.core import atom_of, from_atom, terms_of
from shapewise.graph.build import build_graph
from shapewise.graph.records import Node
from shapewise.io.source import Source
from shapewise.rewrite.engine.names import Names

FIRST_OPSET = 11  # of Range and GatherND


class Writer:
    """Adds nodes to one list. An input that is no name is a constant."""

    def __init__(self, names: Names, opset: int, stem: str) -> None:
        self.names, self.opset, self.stem = names, opset, stem
        self.nodes: list[NodeProto] = []

    def add(self, op_type: str, *inputs: object, output: str | None = None, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = self.names.fresh(f"{self.stem}/{op_type}")
        self.nodes.append(helper.make_node(op_type, names, [output or name], name, **attributes))
        return output or name

    def constant(self, value: object) -> str:
        """An array keeps its type, and Python's integers become int64."""
        array = value if isinstance(value, np.ndarray) else np.asarray(value, np.int64)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def real(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def copy(self, node: Node, inputs: Mapping[int, str], outputs: Sequence[str] | None = None) -> None:
        """The node with some of its inputs replaced. With other outputs, it is a second node beside the first."""
        self.nodes.append(copy := NodeProto())
        copy.CopyFrom(node.proto)
        given = dict(enumerate(node.inputs)) | dict(inputs)
        copy.input[:] = [given.get(at, "") for at in range(max(given, default=-1) + 1)]
        if outputs is not None:
            copy.output[:], copy.name = outputs, self.names.fresh(node.own_name) if node.own_name else ""

    def with_element(self, vector: str, length: int, at: int, element: object) -> str:
        return self.add("Where", np.arange(length) == at, element, vector)

    def reshaped(self, x: str, shape: str) -> str:
        return self.add("Reshape", x, shape, allowzero=1) if self.opset >= 14 else self.add("Reshape", x, shape)

    def unsqueezed(self, x: str, axis: int) -> str:
        return self.add("Unsqueeze", x, [axis]) if self.opset >= 13 else self.add("Unsqueeze", x, axes=[axis])

    def last(self, x: str, axis: int, output: str | None = None) -> str:
        end = np.iinfo(np.int64).max
        if self.opset >= 10:
            return self.add("Slice", x, [-1], [end], [axis], output=output)
        return self.add("Slice", x, output=output, starts=[-1], ends=[end], axes=[axis])

    def size(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), axis)

    def formula(self, size: Size, homes: Mapping[Size, tuple[str, int]]) -> str:
        """A size as a scalar. `homes` has a tensor and an axis for the size, or else for each of its symbols."""
        if size in homes:
            return self.size(*homes[size])
        if isinstance(size, int):
            return self.constant(size)
        if (atom := atom_of(size)) is None:
            terms = []
            for atoms, count in terms_of(size).items():
                factors = [self.formula(from_atom(each), homes) for each in atoms]
                terms.append(reduce(partial(self.add, "Mul"), factors, self.constant(count)))
            return reduce(partial(self.add, "Add"), terms)
        operands = [self.formula(each, homes) for each in atom.operands]
        if isinstance(atom, Quotient):  # Div truncates, and Mod floors
            return self.add("Div", self.add("Sub", operands[0], self.add("Mod", *operands)), operands[1])
        if isinstance(atom, Extreme):
            is_first = "Greater" if atom.sign > 0 else "Less"
            return reduce(lambda a, b: self.add("Where", self.add(is_first, a, b), a, b), operands)
        raise KeyError(size)

    def reduced(self, op_type: str, x: str, axes: Sequence[int]) -> str:
        return self.add(op_type, x, axes) if self.opset >= 18 else self.add(op_type, x, axes=axes)

    def at_least_one(self, size: str) -> str:
        if self.opset >= 12:
            return self.add("Max", size, 1)
        return self.add("Where", self.add("Less", size, 1), 1, size)

    def ceiling(self, size: str, divisor: str | int) -> str:
        return self.add("Div", self.add("Sub", self.add("Add", size, divisor), 1), divisor)


def with_nodes(source: Source, flow: Flow, changes: Mapping[Node, Sequence[NodeProto]]) -> Source:
    """A copy with these nodes in the place of others, and without what only those needed."""
    proto = ModelProto()
    proto.CopyFrom(source.proto)
    graph = proto.graph
    nodes = [each for node in flow.nodes for each in changes.get(node, [node.proto])]
    del graph.node[:]
    graph.node.extend(nodes)
    idle = set(flow.nodes) - set(flow.trace.graph.live_nodes())  # a caller's choice of rules may have kept them
    needed = {*flow.outputs, *(name for node in idle for name in node.outputs)}
    live = {node.index for node in replace(build_graph(graph), outputs=list(needed)).live_nodes()}
    for at in reversed(range(len(graph.node))):
        if at not in live:
            del graph.node[at]
    made = {name for node in graph.node for name in node.output}
    gone = flow.producer.keys() - made
    for at in reversed(range(len(graph.value_info))):
        if graph.value_info[at].name in gone:
            del graph.value_info[at]
    return replace(source, proto=proto)

"""The nodes that compute a region for one piece, and the Loop that does so for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapewise.graph.build import build_graph
from shapewise.graph.records import Node
from shapewise.io.source import Source
from shapewise.rewrite.engine.names import Names
from shapewise.rewrite.memory.flow import Cut, Flow, Member
from shapewise.rewrite.memory.regions import Piece, Region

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
        array = np.asarray(value)
        return self.add("Constant", value=numpy_helper.from_array(array if array.dtype == bool else array.astype("i8")))

    def unsqueezed(self, x: str, axis: int) -> str:
        return self.add("Unsqueeze", x, [axis]) if self.opset >= 13 else self.add("Unsqueeze", x, axes=[axis])

    def last(self, x: str, axis: int, output: str | None = None) -> str:
        end = np.iinfo(np.int64).max
        if self.opset >= 10:
            return self.add("Slice", x, [-1], [end], [axis], output=output)
        return self.add("Slice", x, output=output, starts=[-1], ends=[end], axes=[axis])

    def size(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), axis)

    def at_least_one(self, size: str) -> str:
        if self.opset >= 12:
            return self.add("Max", size, 1)
        return self.add("Where", self.add("Less", size, 1), 1, size)

    def ceiling(self, size: str, divisor: str | int) -> str:
        return self.add("Div", self.add("Sub", self.add("Add", size, divisor), 1), divisor)


class Span(NamedTuple):
    """Scalars that say where a piece lies."""

    whole: str  # the axis's length, or 1 if that is 0
    start: str
    length: str


def write_piece(writer: Writer, flow: Flow, region: Region, span: Span, cut: Callable[[str, int], str]) -> list[str]:
    """Gives the pieces of the region's outputs. `cut` takes a piece of a whole tensor along an axis."""
    pieces: dict[Piece, str] = {}

    def piece_of(name: str, along: Cut) -> str:
        if (name, along) not in pieces:
            pieces[name, along] = cut(name, along.axis)
        return pieces[name, along]

    for member in region.members:
        node = member.node
        inputs = {at: piece_of(name, member.inputs[at]) for at, name in enumerate(node.inputs) if at in member.inputs}
        inputs = dict(enumerate(node.inputs)) | inputs | _adjusted(writer, flow, member, span)
        pieces.update({piece: writer.names.fresh(f"{piece[0]}/piece") for piece in member.makes})
        copy = NodeProto()
        copy.CopyFrom(node.proto)
        copy.name = writer.names.fresh(node.own_name) if node.own_name else ""
        copy.input[:] = [inputs[at] for at in sorted(inputs)]
        copy.output[:] = [name and pieces[name, member.outputs[at]] for at, name in enumerate(node.outputs)]
        writer.nodes.append(copy)
    return [piece_of(*piece) for piece in region.outputs]


def _adjusted(writer: Writer, flow: Flow, member: Member, span: Span) -> dict[int, str]:
    """The inputs that tell the node a size or a position on the axis."""
    inputs, link = member.node.inputs, member.link
    if link.stated is not None:
        at, element = link.stated
        size = span.length
        if not member.outputs[0].is_plain:
            size = writer.add("Mul", writer.add("Div", writer.add("Gather", inputs[at], element), span.whole), size)
        places = np.arange(int((flow.shape(inputs[at]) or ())[0]))
        return {at: writer.add("Where", places == element, size, inputs[at])}
    if link.shifted is not None:
        at, sign = link.shifted
        return {at: writer.add("Add" if sign > 0 else "Sub", "".join(inputs[at : at + 1]) or 0, span.start)}
    return {}


def loop_over(flow: Flow, region: Region, names: Names, longest: int) -> tuple[list[NodeProto], str]:
    """The nodes that take the region's place, and the name of their Loop.

    A Loop stacks only pieces of one size. So they are as even as can be, and the last one is filled up with rows
    from the start, which are dropped afterwards.
    """
    outer, body = (Writer(names, flow.opset, f"{region.outputs[0][0]}/{part}") for part in ("pieces", "piece"))
    total = outer.size(region.inputs[0][0], region.inputs[0][1].axis)
    whole = outer.at_least_one(total)
    count = outer.ceiling(whole, longest)
    length = outer.ceiling(total, count)
    number, go_on = names.fresh(f"{body.stem}/number"), names.fresh(f"{body.stem}/go_on")
    start = body.add("Mul", number, length)
    rows = body.add("Mod", body.add("Add", outer.add("Range", 0, length, 1), start), whole)
    pieces = write_piece(
        body, flow, region, Span(whole, start, length), lambda x, a: body.add("Gather", x, rows, axis=a)
    )

    results = [helper.make_tensor_value_info(body.add("Identity", go_on), TensorProto.BOOL, [])]
    orders = [[cut.axis, *np.delete(range(len(flow.shape(name) or ())), cut.axis)] for name, cut in region.outputs]
    for piece, order, (name, cut) in zip(pieces, orders, region.outputs):
        leading = body.add("Transpose", piece, perm=list(map(int, order))) if cut.axis else piece
        results.append(helper.make_tensor_value_info(leading, flow.trace.facts[name].dtype, [None] * len(order)))
    state = [(number, TensorProto.INT64), (go_on, TensorProto.BOOL)]
    graph = helper.make_graph(body.nodes, body.stem, [helper.make_tensor_value_info(*x, []) for x in state], results)
    stacks, loop = [names.fresh(f"{name}/stacked") for name, _ in region.outputs], names.fresh(f"{outer.stem}/Loop")
    outer.nodes.append(helper.make_node("Loop", [count, ""], stacks, loop, body=graph))

    places, step = outer.unsqueezed(outer.add("Range", 0, total, 1), 1), outer.at_least_one(length)
    pairs = outer.add("Concat", outer.add("Div", places, step), outer.add("Mod", places, step), axis=1)
    for stack, order, (name, cut) in zip(stacks, orders, region.outputs):
        joined = outer.add("GatherND", stack, pairs, output=None if cut.axis else name)
        if cut.axis:
            outer.add("Transpose", joined, output=name, perm=np.argsort(order).tolist())
    return outer.nodes, loop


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

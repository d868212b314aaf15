"""The nodes that compute a region for one piece, and the Loop that does so for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shapewise.analysis.flow import Flow, Member
from shapewise.opkit.indexing import Part
from shapewise.rewrite.engine.names import Names
from shapewise.rewrite.engine.writer import Writer
from shapewise.rewrite.memory.regions import Piece, Region


class Span(NamedTuple):
    """Scalars that say where a piece lies."""

    whole: str  # the axis's length, or 1 if that is 0
    start: str
    length: str


def write_piece(writer: Writer, flow: Flow, region: Region, span: Span, cut: Callable[[str, int], str]) -> list[str]:
    """Gives the pieces of the region's outputs. `cut` takes a piece of a whole tensor along an axis."""
    pieces: dict[Piece, str] = {}

    def piece_of(name: str, along: Part) -> str:
        if (name, along) not in pieces:
            pieces[name, along] = cut(name, along.axis)
        return pieces[name, along]

    for member in region.members:
        node = member.node
        inputs = {at: piece_of(node.inputs[at], along) for at, along in member.inputs.items()}
        inputs |= _adjusted(writer, flow, member, span)
        pieces.update({piece: writer.names.fresh(f"{piece[0]}/piece") for piece in member.makes})
        writer.copy(node, inputs, [name and pieces[name, member.outputs[at]] for at, name in enumerate(node.outputs)])
    return [piece_of(*piece) for piece in region.outputs]


def _adjusted(writer: Writer, flow: Flow, member: Member, span: Span) -> dict[int, str]:
    """The inputs that tell the node a size or a position on the axis."""
    inputs, link = member.node.inputs, member.link
    if link.stated is not None:
        at, element = link.stated
        size = span.length
        if not member.outputs[0].is_whole:
            size = writer.add("Mul", writer.add("Div", writer.add("Gather", inputs[at], element), span.whole), size)
        return {at: writer.with_element(inputs[at], int((flow.shape(inputs[at]) or ())[0]), element, size)}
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

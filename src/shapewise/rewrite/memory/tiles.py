"""The nodes that compute a region for one tile, and the Loop that does so for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from shapewise.analysis.flow import Flow, Member
from shapewise.dims import symbols_of
from shapewise.opkit.indexing import Part
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import axis_size, ceil_divided, extreme, with_element
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.memory.editing import kept_in_its_type
from shapewise.rewrite.memory.places import Place
from shapewise.rewrite.memory.regions import Region, Tile


class Span(NamedTuple):
    """Scalars that say where a tile lies."""

    whole: Operand  # the axis's length, or 1 if that is 0
    start: Operand
    length: Operand


def add_tile(
    editor: Editor, flow: Flow, region: Region, span: Span, slice_tile: Callable[[str, Part], ir.Value]
) -> list[ir.Value]:
    """Add the nodes for one tile, and return the tiles of the outputs. `slice_tile` cuts one from a tensor."""
    made: dict[Tile, ir.Value] = {}

    def value_of(tile: Tile) -> ir.Value:
        if tile not in made:
            made[tile] = slice_tile(*tile)
        return made[tile]

    for member in region.members:
        inputs: dict[int, Operand] = dict(zip(member.inputs, map(value_of, member.takes)))
        outputs = editor.copy(member.node, inputs | _adjusted(editor, flow, member, span))
        made.update(zip(member.makes, (outputs[at] for at in member.outputs)))
    return list(map(value_of, region.outputs))


def _adjusted(editor: Editor, flow: Flow, member: Member, span: Span) -> dict[int, Operand]:
    """The inputs that tell the node a size or a position on the axis."""
    inputs, link = member.node.inputs, member.link
    if link.stated is not None:
        at, element = link.stated
        size, part = span.length, member.outputs[0]
        if isinstance(size, int) and isinstance(count := part.outer * size * part.inner, int):
            size = count
            if (target := flow.tensor(inputs[at]).ints) is not None:
                return {at: [*target[:element], count, *target[element + 1 :]]}
        elif not part.is_whole:
            size = editor.add("Mul", editor.add("Div", editor.add("Gather", inputs[at], element), span.whole), size)
        return {at: with_element(editor, inputs[at], int((flow.shape(inputs[at]) or ())[0]), element, size)}
    if link.shifted is not None:
        at, sign = link.shifted
        offset = inputs[at] if any(inputs[at : at + 1]) else 0
        return {at: editor.add("Add" if sign > 0 else "Sub", offset, span.start)}
    return {}


def add_loop(editor: Editor, place: Place, region: Region, longest: int) -> str:
    """Put a Loop over the tiles in the region's place. Gives the Loop's name.

    A Loop stacks only tiles of one size. So they are as even as can be, and the last one is filled up with rows
    from the start, which are dropped afterwards.
    """
    flow = place.flow
    editor.go_to(region.replaced[-1], f"{region.outputs[0][0]}/tiles")
    total = axis_size(editor, *region.axis)
    whole = extreme(editor, "Max", total, 1)
    count = ceil_divided(editor, whole, longest)
    if place.counters.isdisjoint(symbols_of(region.inputs[0][1].length)):
        length = ceil_divided(editor, total, count)
    else:  # even tiles would grow and shrink from one iteration to the next, so that no iteration is the largest
        length = extreme(editor, "Min", total, longest)
    offsets = editor.add("Range", 0, length, 1)
    facts = [Tensor(flow.facts[name].dtype, flow.dims(name)) for name, _ in region.outputs]
    # The tiled axis comes first in each stack, so that one GatherND joins the tiles.
    orders = [sorted(range(x.rank), key=lambda axis: axis != part.axis) for x, (_, part) in zip(facts, region.outputs)]

    def transposed(x: ir.Value, order: list[int]) -> ir.Value:
        return x if order == sorted(order) else editor.add("Transpose", x, perm=order)

    def body(iteration: ir.Value) -> list[ir.Value]:
        span = Span(whole, editor.add("Mul", iteration, length), length)
        rows = editor.add("Mod", editor.add("Add", offsets, span.start), whole)

        def gathered(name: str, part: Part) -> ir.Value:
            return kept_in_its_type(editor, editor.add("Gather", name, rows, axis=part.axis), flow.tensor(name))

        return list(map(transposed, add_tile(editor, flow, region, span, gathered), orders))

    loop = editor.loop(count, body, facts)
    places = editor.add_with_axes("Unsqueeze", editor.add("Range", 0, total, 1), [1])
    step = extreme(editor, "Max", length, 1)
    pairs = editor.add("Concat", editor.add("Div", places, step), editor.add("Mod", places, step), axis=1)
    for stack, order, (name, _) in zip(loop.outputs, orders, region.outputs):
        editor.replace(name, transposed(editor.add("GatherND", stack, pairs), np.argsort(order).tolist()))
    return loop.name or ""

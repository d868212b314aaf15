"""The nodes that take the place of a cut's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from shapewise.analysis.flow import Flow
from shapewise.dims import ge
from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.engine.building import axis_size, extreme
from shapewise.rewrite.engine.edit import Operand, Refusal
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.engine.workspace import SMALL_BYTES
from shapewise.rewrite.memory.tiles import Span, add_tile
from shapewise.rewrite.rules.input_sizes import replace_measures
from shapewise.rewrite.rules.layout.slices import Cut as Bounds
from shapewise.rewrite.rules.layout.slices import sliced
from shapewise.rewrite.unread.cuts import Cut
from shapewise.rewrite.unread.picks import Pick, Rows


def write(editor: Editor, flow: Flow, cuts: Sequence[Cut], measures: Mapping[str, Sequence[Node]]) -> None:
    """`measures` are the Shape nodes, by the tensor that they read, whose values can be had from the inputs."""
    editor.go_to(flow.trace.graph, "unread/sizes")
    replaced = (name for cut in cuts for node in cut.region.replaced for name in node.outputs)
    replace_measures(editor, SizeBuilder(editor), flow, (each for name in replaced for each in measures.get(name, ())))
    for cut in cuts:
        editor.go_to(flow.trace.graph, f"{cut.picks[0].output}/rows")
        tiles = add_tile(editor, flow, cut.region, _span(editor, flow, cut), partial(_rows_of, editor, flow, cut))
        made = dict(zip(cut.region.outputs, tiles))
        for pick in cut.picks:
            editor.replace(pick.output, _picked(editor, flow, pick, made[pick.tensor, pick.part], cut.rows))


def _span(editor: Editor, flow: Flow, cut: Cut) -> Span:
    """Those of its nodes that no member reads go when the edit is finished."""
    rows, length = cut.rows, cut.picks[0].part.length
    if isinstance(length, int):
        return Span(length, rows.start, rows.most)
    total = axis_size(editor, *cut.region.axis)
    # That the axis has several rows may be known only from the pick, which must go on refusing a shorter one.
    is_one_row = rows.most == 1 and flow.trace.decide(ge(length, 1))
    count: Operand = 1 if is_one_row else extreme(editor, "Min", total, rows.most)
    return Span(extreme(editor, "Max", total, 1), editor.add("Sub", total, count) if rows.start < 0 else 0, count)


def _rows_of(editor: Editor, flow: Flow, cut: Cut, name: str, part: Part) -> ir.Value:
    """A weight is stored cut, unless the file must keep the whole one too."""
    whole, (start, stop) = editor.value(name), cut.rows
    if part.is_whole and not editor.is_constant(whole):
        return sliced(editor, whole, {part.axis: Bounds(start, stop)})
    places = np.arange(int(part.axis_size)).reshape(int(part.outer), -1, int(part.inner))[:, start:stop].ravel()
    is_own = name not in flow.outputs and set(cut.region.replaced).issuperset(flow.consumers[name])
    if is_own or int(flow.tensor(name).size) * BITS[flow.facts[name].dtype] <= 8 * SMALL_BYTES:
        with suppress(Refusal):  # the weights' file is missing
            if (array := editor.constant(whole)) is not None:
                return editor.store(array.take(places, part.axis))
    if part.outer == 1:
        return sliced(editor, whole, {part.axis: Bounds(int(places[0]), int(places[-1]) + 1)})
    return editor.add("Gather", whole, places, axis=part.axis)


def _picked(editor: Editor, flow: Flow, pick: Pick, tile: ir.Value, rows: Rows) -> ir.Value:
    """What a pick gave, from a tensor that has only these rows."""
    axis, offset = pick.part.axis, max(rows.start, 0)
    if pick.indices:
        indices = np.reshape(pick.indices, flow.tensor(pick.node.inputs[1]).fixed_shape) - offset
        return editor.copy(pick.node, {0: tile, 1: np.asarray(indices, np.int64)})[0]
    bounds, own = dict(pick.bounds), pick.bounds[axis]
    if own == Bounds(*rows):
        del bounds[axis]
    else:
        bounds[axis] = Bounds(own.start - offset, own.end - offset, own.step)
    return sliced(editor, tile, bounds) if bounds else tile

"""A Resize to any size, in strips. Each row of its output blends a few rows of its input, and which ones varies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Final

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import converted, with_element
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.memory.strips.windows import Strip, along

_SCALES, _SIZES = 2, 3  # the inputs of Resize
_TAPS: Final = {b"nearest": 1, b"linear": 2, b"cubic": 4}


def _has_sizes(flow: Flow, node: Node) -> bool:
    return any(node.inputs[_SIZES:]) and flow.dims(node.inputs[_SIZES]) != (0,)


def can_resample(flow: Flow, node: Node) -> bool:
    if node.signature.qualified_name != "Resize" or len(node.inputs) <= _SCALES or node.attribute("antialias"):
        return False
    if node.attribute("coordinate_transformation_mode", b"").startswith(b"tf_"):
        return False
    taps = _TAPS.get(node.attribute("mode", b"nearest"))
    if not taps or (taps > 1 and flow.facts[node.inputs[0]].dtype not in (FLOAT, TensorProto.FLOAT16)):
        return False
    if _has_sizes(flow, node):
        return node.attribute("keep_aspect_ratio_policy") in (None, b"stretch")
    # A scale just above 1 leaves a short axis as long as it was. onnxruntime then copies, if the others stay so too.
    scales = flow.facts[node.inputs[_SCALES]].values or [None]
    return all(type(scale) is float and not 1 < scale < 1.5 for scale in scales)


class Resampler:
    """The rows and weights come from the Resize itself, run on a probe, so they are the runtime's own in every mode.

    Column `m` of the probe marks the rows whose number is `m` modulo the taps. A row of the output reads one of those
    at most, so the resized mark is its weight, and the resized product of mark and number tells which row it was.
    """

    def __init__(self, editor: Editor, sizes: SizeBuilder, flow: Flow, node: Node, axis: int) -> None:
        self._flow, self._node, self._axis = flow, node, axis
        add, rank = editor.add, len(flow.dims(node.inputs[0]))
        self._element = [each % rank for each in node.attribute("axes") or range(rank)].index(axis)
        count, length = _TAPS[node.attribute("mode", b"nearest")], flow.dims(node.inputs[0])[axis]
        numbers = along(editor, add("Range", 0, sizes.scalar(length), 1), 0, 2)
        marks = add("Cast", add("Equal", add("Mod", numbers, count), np.arange(count)), to=FLOAT)
        weights = self._resized(editor, sizes, marks, count)
        products = self._resized(editor, sizes, add("Mul", marks, add("Cast", numbers, to=FLOAT)), count)
        is_unused = add("Equal", weights, np.float32(0))
        rows = add("Round", add("Div", products, add("Where", is_unused, np.float32(1), weights)))
        # A tap without weight reads a row that is read anyway, or it would spread a NaN from far away.
        rows = add("Where", is_unused, editor.add_with_axes("ReduceMax", rows, [1]), rows)
        rows = add("Cast", add("Clip", rows, np.float32(0), add("Cast", sizes.scalar(length - 1), to=FLOAT)), to=INT64)
        self._taps = [[add("Gather", each, tap, axis=1) for each in (rows, weights)] for tap in range(count)]

    def _resized(self, editor: Editor, sizes: SizeBuilder, probe: ir.Value, width: int) -> ir.Value:
        node, nothing = self._node, np.zeros(0, np.float32)
        operands: list[Operand]
        if _has_sizes(self._flow, node):
            operands = [nothing, sizes.tensor(Tensor.vector([self._flow.dims(node.outputs[0])[self._axis], width]))]
        else:
            operands = [np.array([self._scales[self._element], 1], np.float32)]
        return editor.copy(node, dict(enumerate([probe, nothing, *operands])), without="axes")[0]

    @property
    def _scales(self) -> list[float]:
        return list(self._flow.tensor(self._node.inputs[_SCALES]).elements)

    def window(self, strip: Strip, read: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """The output's window. `read` gives rows of the input. The other axes are left to a copy of the node."""
        editor, node, x = strip.editor, self._node, self._flow.tensor(self._node.inputs[0])
        wanted = strip.window_rows(node.outputs[0])
        taps = [[editor.add("Gather", each, wanted) for each in tap] for tap in self._taps]
        if len(taps) == 1:
            return self._across(strip, read(taps[0][0]))
        terms = (
            editor.add("Mul", converted(editor, read(rows), x.dtype, FLOAT), along(editor, weights, self._axis, x.rank))
            for rows, weights in taps
        )
        return converted(editor, self._across(strip, reduce(partial(editor.add, "Add"), terms)), FLOAT, x.dtype)

    def _across(self, strip: Strip, rows: ir.Value) -> ir.Value:
        editor, node = strip.editor, self._node
        if not _has_sizes(self._flow, node):
            scales = np.array(self._scales, np.float32)
            scales[self._element] = 1
            return editor.copy(node, {0: rows, _SCALES: scales})[0]
        given, length = node.inputs[_SIZES], strip.sizes.scalar(strip.layout.window(node.outputs[0]))
        sizes = with_element(editor, given, int(self._flow.dims(given)[0]), self._element, length)
        return editor.copy(node, {0: rows, _SIZES: sizes})[0]

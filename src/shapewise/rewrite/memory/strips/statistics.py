"""Statistics of a whole axis, put together from those of its strips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.analysis.flow import Flow
from shapewise.dims import ge, product
from shapewise.graph.dtypes import FLOAT
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import converted, reshaped
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.memory.strips.windows import Layout, Strip, along

_MEANS = ("ReduceMean", "GlobalAveragePool")
_COMBINED_BY: Final = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceSumSquare", *_MEANS), "ReduceSum"),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), "ReduceMax"),
    "ReduceMin": "ReduceMin",
    "ReduceL2": "ReduceL2",
}
_FLOATS = (FLOAT, TensorProto.FLOAT16)
MOMENTS: Final = [Tensor(FLOAT, [1] * 5)] * 3  # the types and ranks of what `strip_moments` gives


def _has_floats(flow: Flow, node: Node) -> bool:
    """Whether the first input holds floats, and each of its samples has some."""
    x = flow.facts[node.inputs[0]]
    return x.dtype in _FLOATS and all(flow.trace.decide(ge(size, 1)) for size in (x.dims or ())[1:])


# Reductions


def can_reduce(flow: Flow, node: Node, part: Part) -> bool:
    return node.signature.qualified_name in _COMBINED_BY and part.axis > 0 and _has_floats(flow, node)


def without_copies(strip: Strip, node: Node, window: ir.Value) -> ir.Value:
    """The node's input for one strip. A row that is repeated would count twice in a sum, so it becomes 0."""
    name, frames = node.inputs[0], strip.layout.frames
    axis, x = frames.parts[name].axis, frames.flow.facts[name]
    rows = strip.cropped(name, window, axis)
    if _COMBINED_BY[node.op_type] in ("ReduceMax", "ReduceMin"):
        return rows
    return strip.editor.add("Mul", rows, strip.real_rows(name, x.dtype, axis, len(x.dims or ())))


def combined(editor: Editor, sizes: SizeBuilder, layout: Layout, node: Node, partial: ir.Value) -> ir.Value:
    """The node's output, from its outputs for each strip."""
    if node.op_type in _MEANS:
        name = node.inputs[0]
        length = editor.add("Cast", sizes.scalar(layout.whole(name)), to=FLOAT)
        share = editor.add("Div", np.float32(layout.step(name)), length)
        partial = editor.add("Mul", partial, converted(editor, share, FLOAT, layout.frames.flow.facts[name].dtype))
    return editor.add_with_axes("Squeeze", editor.add_with_axes(_COMBINED_BY[node.op_type], partial, [0]), [0])


# Normalisations


def can_normalize(flow: Flow, node: Node, part: Part) -> bool:
    is_norm = node.signature.qualified_name in ("InstanceNormalization", "GroupNormalization")
    return is_norm and part.axis >= 2 and isinstance(flow.dims(node.inputs[0])[1], int) and _has_floats(flow, node)


def _channels_and_groups(flow: Flow, node: Node) -> tuple[int, int]:
    channels = int(flow.dims(node.inputs[0])[1])
    return channels, node.attribute("num_groups", channels)


def strip_moments(strip: Strip, node: Node, window: ir.Value) -> list[ir.Value]:
    """For each group of one strip: the number of elements, their mean, and the sum of their squared deviations."""
    editor, frames, name = strip.editor, strip.layout.frames, node.inputs[0]
    add, reduce = editor.add, editor.add_with_axes
    part, shape = frames.parts[name], frames.flow.dims(name)
    channels, groups = _channels_and_groups(frames.flow, node)
    outer = channels // groups * product(shape[2 : part.axis]) * part.outer
    inner = part.inner * product(shape[part.axis + 1 :])
    grouped = strip.sizes.tensor(Tensor.vector([shape[0], groups, outer, strip.layout.window(name), inner]))
    x = converted(
        editor, strip.cropped(name, reshaped(editor, window, grouped), 3), frames.flow.facts[name].dtype, FLOAT
    )
    is_real = strip.real_rows(name, FLOAT, 3, 5)

    def summed(op_type: str, values: ir.Value) -> ir.Value:
        return reduce("ReduceSum", add("Mul", reduce(op_type, values, [4]), is_real), [2, 3])

    count = add("Mul", reduce("ReduceSum", is_real, [3]), add("Cast", strip.sizes.scalar(outer * inner), to=FLOAT))
    mean = add("Div", summed("ReduceSum", x), count)
    return [count, mean, summed("ReduceSumSquare", add("Sub", x, mean))]


class Affine(NamedTuple):
    """What a normalisation does to each channel, once its statistics are known."""

    mean: ir.Value
    gain: ir.Value
    bias: ir.Value

    @staticmethod
    def of(editor: Editor, flow: Flow, node: Node, moments: Sequence[ir.Value]) -> Affine:
        """The variance is that within the strips and that between them, so no two large sums are subtracted."""
        add, (counts, means, squares) = editor.add, moments
        (channels, groups), rank = _channels_and_groups(flow, node), len(flow.dims(node.inputs[0]))
        group_of = np.arange(channels) // (channels // groups)

        def averaged(sums: ir.Value) -> ir.Value:
            return add("Div", *(editor.add_with_axes("ReduceSum", each, [0]) for each in (sums, counts)))

        def by_channel(statistic: ir.Value) -> ir.Value:
            each = add("Gather", editor.add_with_axes("Squeeze", statistic, [0, 3, 4, 5]), group_of, axis=1)
            return editor.add_with_axes("Unsqueeze", each, range(2, rank))

        def parameter(name: str) -> ir.Value:
            is_by_group = node.op_type == "GroupNormalization" and editor.opset < 21
            values = converted(editor, editor.value(name), flow.facts[name].dtype, FLOAT)
            return along(editor, add("Gather", values, group_of) if is_by_group else values, 1, rank)

        mean = averaged(add("Mul", counts, means))
        gaps = add("Sub", means, mean)
        variance = averaged(add("Add", squares, add("Mul", counts, add("Mul", gaps, gaps))))
        spread = add("Sqrt", add("Add", variance, np.float32(node.attribute("epsilon", 1e-5))))
        scale, bias = map(parameter, node.inputs[1:])
        return Affine(by_channel(mean), add("Div", scale, by_channel(spread)), bias)

    def applied(self, editor: Editor, x: ir.Value, dtype: int) -> ir.Value:
        centred = editor.add("Sub", converted(editor, x, dtype, FLOAT), self.mean)
        return converted(editor, editor.add("Add", editor.add("Mul", centred, self.gain), self.bias), FLOAT, dtype)

"""A result as its Scan leaves it. Later strips read it in that form, so it exists only once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.analysis.flow import Flow
from shapewise.dims import Size
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.memory.strips.windows import along


def stacked_type(flow: Flow, name: str) -> int:
    """The labels that an ArgMax picks among a few classes are stacked as bytes."""
    node = flow.producer[name]
    if node.signature.qualified_name in ("ArgMax", "ArgMin"):
        classes = flow.dims(node.inputs[0])[node.attribute("axis", 0)]
        if isinstance(classes, int) and classes <= 256:
            return TensorProto.UINT8
    return flow.tensor(name).dtype


def rows_first(editor: Editor, x: ir.Value, axis: int, rank: int) -> ir.Value:
    """A strip in the layout of a stack."""
    return editor.add("Transpose", x, perm=_order(axis, rank)) if axis else x


def _order(axis: int, rank: int) -> list[int]:
    return sorted(range(rank), key=lambda each: each != axis)


class Stack(NamedTuple):
    """`value` has an axis for the strips, one for their rows, and then the tensor's other axes."""

    value: ir.Value
    shape: Shape
    axis: int
    step: int  # rows in each strip

    def rows(self, editor: Editor, rows: ir.Value) -> ir.Value:
        """These rows, in the tensor's own layout."""
        places = editor.add("Concat", *self._places(editor, along(editor, rows, 0, 2)), axis=1)
        return self._restored(editor, editor.add("GatherND", self.value, places))

    def joined_by_rows(self, editor: Editor, sizes: SizeBuilder) -> ir.Value:
        """The whole tensor in one copy. It takes an index for each row, so it suits long rows."""
        lengths, rank = self.shape[: self.axis + 1], self.axis + 2
        *outer, rows = (
            along(editor, editor.add("Range", 0, sizes.scalar(length), 1), axis, rank)
            for axis, length in enumerate(lengths)
        )
        grid = sizes.tensor(Tensor.vector([*lengths, 1]))
        places = [editor.add("Expand", each, grid) for each in (*self._places(editor, rows), *outer)]
        return editor.add("GatherND", self.value, editor.add("Concat", *places, axis=-1))

    def joined_in_bulk(self, editor: Editor, sizes: SizeBuilder, count: Size) -> ir.Value:
        """The whole tensor in two copies, without indices. It must have a row."""
        # Each 0 copies a size, which is right for an empty tensor too.
        # onnxruntime would put -1 in a target that Concat makes, and that fails for an empty tensor.
        others = [0] * (len(self.shape) - 1)
        target = editor.add("Add", editor.add("Mul", sizes.scalar(count), [0, self.step, *others]), [1, 0, *others])
        rows = editor.add_with_axes("Squeeze", editor.add("Reshape", self.value, target), [0])
        end = sizes.tensor(Tensor.vector([self.shape[self.axis]]))
        return self._restored(editor, editor.add("Slice", rows, [0], end))

    def _places(self, editor: Editor, rows: ir.Value) -> tuple[ir.Value, ir.Value]:
        return editor.add("Div", rows, self.step), editor.add("Mod", rows, self.step)

    def _restored(self, editor: Editor, x: ir.Value) -> ir.Value:
        back = np.argsort(_order(self.axis, len(self.shape))).tolist()
        return editor.add("Transpose", x, perm=back) if self.axis else x

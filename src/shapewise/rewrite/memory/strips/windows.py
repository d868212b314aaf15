"""Where each strip lies: as formulas for the lengths, and as nodes for the rows of one iteration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import onnx_ir as ir

from shapewise.dims import Size, ceil_divide, ge, maximum, minimum
from shapewise.rewrite.engine.building import extreme
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder

if TYPE_CHECKING:
    from shapewise.rewrite.memory.strips.frames import Frames
    from shapewise.rewrite.memory.strips.halos import Halo


@dataclass(frozen=True)
class Layout:
    """The strips of one pass. All have one shape: each tensor's window lacks the same number of units of the whole.

    Strip `i` gives `length` units of each result, from unit `i * length` on. Its window moves inwards at the borders.
    """

    frames: Frames
    results: Sequence[str]
    halo: Halo
    length: int

    def whole(self, name: str) -> Size:
        return self.frames.parts[name].length

    def rows_in_a_unit(self, name: str) -> int:
        return self.halo.unit // self.frames.pitch[name]

    @cached_property
    def left_out(self) -> Size:
        """The units that a window lacks. An input that is no longer than a window runs as it is."""
        units = minimum(*(self.whole(name) // self.rows_in_a_unit(name) for name in self.results))
        return maximum(0, units - self.length - self.halo.both)

    @property
    def count(self) -> Size:
        return maximum(1, *(ceil_divide(self.whole(name), self.step(name)) for name in self.results))

    def window(self, name: str) -> Size:
        return self.whole(name) - self.left_out * self.rows_in_a_unit(name)

    def step(self, name: str) -> int:
        return self.length * self.rows_in_a_unit(name)

    def given(self, name: str) -> Size:
        """The rows that each strip gives of a result: a step, unless there are none."""
        whole = self.whole(name)
        return self.step(name) * (1 if self.frames.flow.trace.decide(ge(whole, 1)) else minimum(whole, 1))


class Strip:
    """One iteration, inside a Scan's body."""

    def __init__(self, editor: Editor, sizes: SizeBuilder, layout: Layout, number: ir.Value) -> None:
        self.editor, self.sizes, self.layout, self._number = editor, sizes, layout, number
        self._left_out = sizes.scalar(layout.left_out)
        start = editor.add("Sub", editor.add("Mul", number, layout.length), layout.halo.before)
        self._start = extreme(editor, "Min", extreme(editor, "Max", start, 0), self._left_out)

    def _range(self, length: Size) -> ir.Value:
        return self.editor.add("Range", 0, self.sizes.scalar(length), 1)

    def window_rows(self, name: str) -> ir.Value:
        """The rows of the whole tensor that make up its window."""
        add, layout, halo = self.editor.add, self.layout, self.layout.halo
        rows, scale = self._range(layout.window(name)), layout.rows_in_a_unit(name)
        start: Operand = self._start
        if halo.ends:
            tail = layout.length + halo.both - halo.ends
            start = add("Where", add("Less", rows, tail * scale), start, self._left_out)
            start = add("Where", add("Less", rows, halo.ends * scale), 0, start)
        return add("Add", rows, add("Mul", start, scale))

    def _given_rows(self, name: str) -> ir.Value:
        first = self.editor.add("Mul", self._number, self.layout.step(name))
        return self.editor.add("Add", self._range(self.layout.given(name)), first)

    def cropped(self, name: str, window: ir.Value, axis: int) -> ir.Value:
        """A result without its halo. The last strip is filled up with copies of the last row."""
        add, layout = self.editor.add, self.layout
        rows = extreme(self.editor, "Min", self._given_rows(name), self.sizes.scalar(layout.whole(name) - 1))
        return add("Gather", window, add("Sub", rows, add("Mul", self._start, layout.rows_in_a_unit(name))), axis=axis)

    def real_rows(self, name: str, dtype: int, axis: int, rank: int) -> ir.Value:
        """A mask for a cropped result, which is 0 for those copies."""
        is_real = self.editor.add("Less", self._given_rows(name), self.sizes.scalar(self.layout.whole(name)))
        return along(self.editor, self.editor.add("Cast", is_real, to=dtype), axis, rank)


def along(editor: Editor, vector: Operand, axis: int, rank: int) -> ir.Value:
    """A vector as one axis of a tensor, whose other axes have size 1."""
    others = [each for each in range(rank) if each != axis]
    return editor.add_with_axes("Unsqueeze", vector, others) if others else editor.value(vector)  # type: ignore[arg-type]

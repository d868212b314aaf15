"""The lengths of a step, computed from the mask's, and the guards that hold the mask and the buffers to them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from shapewise.analysis.roles.masks import HIDING
from shapewise.analysis.roles.record import ADDITIVE
from shapewise.dims import Size
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.opkit.tensor import MAX_SIZE
from shapewise.rewrite.engine.building import converted
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.shared_cache.decoder import LENGTH_AXIS, Decoder


class Lengths:
    """Layers share its nodes, so call `vector` outside any body."""

    def __init__(self, editor: Editor, decoder: Decoder) -> None:
        self._editor, self._decoder, self.sizes = editor, decoder, SizeBuilder(editor)
        self.total, self.past = self.vector(decoder.total), self.vector(decoder.total - decoder.new)

    def vector(self, *sizes: Size) -> ir.Value:
        return self.sizes.vector(sizes)

    def first(self, buffer: ir.Value, length: ir.Value) -> ir.Value:
        """A copy of its first rows."""
        return self._editor.add("Slice", buffer, [0], length, [LENGTH_AXIS])

    def with_spare_rows(self, present: ir.Value, buffer: ir.Value) -> ir.Value:
        """A present of the tokens alone, made as long as the buffer to which it is bound."""
        spare = self._editor.add("Slice", buffer, self.total, [MAX_SIZE], [LENGTH_AXIS])
        return self._editor.add("Concat", present, spare, axis=LENGTH_AXIS)

    def guard(self, *, is_grouped: bool) -> ir.Value:
        """A float 0 that cannot be computed from bad inputs, as in `rules/attention/guards.py`.

        `is_grouped` says that several tokens may go to GroupQueryAttention, which cannot lengthen a part-filled past.
        """
        return reduce(partial(self._editor.add, "Add"), self._guards(is_grouped))

    def _guards(self, is_grouped: bool) -> Iterator[ir.Value]:
        decoder, edit = self._decoder, self._editor
        total, new, mask = decoder.total, decoder.new, decoder.mask
        yield self._require_below(new - 1, total, f"{mask} must cover the past and the new tokens")
        for capacity in decoder.capacities.values():
            yield self._require_below(total - new, capacity + 1, f"the KV cache must hold the past that {mask} covers")
            if is_grouped and new != 1:
                size = self.vector(capacity)
                is_between = edit.add("And", edit.add("Less", self.past, size), edit.add("Less", size, self.total))
                name = "the KV cache must have room for the new tokens, or be exactly as long as the past"
                # The analysis does not look through a Sqrt, and so keeps the kernel's plainer form of this requirement.
                yield self._require_none(edit.add("Sqrt", edit.add("Cast", is_between, to=FLOAT)), name)
        has_past = edit.add("Cast", edit.add("Greater", self.past, [0]), to=FLOAT)
        rows = edit.add("Mul", _ends_in_padding(edit, decoder), has_past)
        yield self._require_none(rows, f"after a past, no row of {mask} may end in padding")

    def _require_none(self, flags: ir.Value, message: str) -> ir.Value:
        edit = self._editor
        index = edit.add("Add", edit.add("Cast", edit.add("ReduceSum", flags, keepdims=0), to=INT64), 1)
        return edit.add_node("Gather", [edit.store([1, 0], np.float32), index], {}, name=message).outputs[0]

    def _require_below(self, index: Size, size: Size, message: str) -> ir.Value:
        edit = self._editor
        zeros = edit.add("Expand", edit.store([0], np.float32), self.vector(size))
        return edit.add_node("Gather", [zeros, self.sizes.scalar(index)], {}, name=message).outputs[0]


def _ends_in_padding(edit: Editor, decoder: Decoder) -> ir.Value:
    """1 for each row that has a token, but not in the last place.

    Such a mask may be meant to be as long as the buffer, or to give each row its own length. Either would be misread.
    """
    mask = converted(edit, edit.value(decoder.mask), decoder.model.dtype(decoder.mask), FLOAT)
    is_token = edit.add("Cast", _is_token(edit, mask, decoder.padding), to=FLOAT)
    *outer, keys = range(len(shape := decoder.model.shape(decoder.mask) or ()))
    has_batch = shape[0] != decoder.new or shape[0] == decoder.batch
    if inner := outer[1:] if has_batch else outer:  # a key is a token if any head of any query sees it
        is_token = edit.add_with_axes("ReduceMax", is_token, inner)
    has_token = edit.add_with_axes("ReduceMax", is_token, [keys])
    return edit.add("Sub", has_token, edit.add("Gather", is_token, [-1], axis=keys))


def _is_token(edit: Edit, mask: ir.Value, padding: str) -> ir.Value:
    if padding == ADDITIVE:
        return edit.add("Greater", mask, np.float32(HIDING))
    is_zero = edit.add("Equal", mask, np.float32(0))
    return is_zero if padding == "1" else edit.add("Not", is_zero)

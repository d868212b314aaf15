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

    def guard(self) -> ir.Value:
        """A float 0 that cannot be computed from bad inputs, as in `rules/attention/guards.py`."""
        return reduce(partial(self._editor.add, "Add"), self._guards())

    def _guards(self) -> Iterator[ir.Value]:
        decoder, edit = self._decoder, self._editor
        total, new, mask = decoder.total, decoder.new, decoder.mask
        yield self._require_below(new - 1, total, f"{mask} must cover the past and the new tokens")
        for capacity in decoder.capacities.values():
            yield self._require_below(total - new, capacity + 1, f"the KV cache must hold the past that {mask} covers")
        if decoder.padding is not None and len(decoder.model.shape(mask) or ()) == 2:
            has_past = edit.add("Cast", edit.add("Greater", self.past, [0]), to=FLOAT)
            rows = edit.add("ReduceSum", edit.add("Mul", _ends_in_padding(edit, decoder), has_past), keepdims=0)
            index = edit.add("Add", edit.add("Cast", rows, to=INT64), 1)
            name = f"after a past, no row of {mask} may end in padding"
            yield edit.add_node("Gather", [edit.store([1, 0], np.float32), index], {}, name=name).outputs[0]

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
    return edit.add("Sub", edit.add_with_axes("ReduceMax", is_token, [1]), edit.add("Gather", is_token, [-1], axis=1))


def _is_token(edit: Edit, mask: ir.Value, padding: str | None) -> ir.Value:
    if padding == ADDITIVE:
        return edit.add("Greater", mask, np.float32(HIDING))
    is_zero = edit.add("Equal", mask, np.float32(0))
    return is_zero if padding == "1" else edit.add("Not", is_zero)

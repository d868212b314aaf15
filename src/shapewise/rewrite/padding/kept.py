"""The nodes that find, in each run, the positions that must be computed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial, reduce

import onnx_ir as ir

from shapewise.analysis.roles.masks import HIDING
from shapewise.dims import Size
from shapewise.graph.dtypes import BOOL, FLOAT, INT64
from shapewise.graph.metadata import SIZE_NAME
from shapewise.rewrite.engine.building import reshaped
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.padding.demands import Demand, Picked, RowsWith, VisibleKeys, Weighted
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.rules.attention.bias import LOWEST, scalar

# A key whose bias is below the first has no weight beside one whose bias is above the second.
HIDDEN, _VISIBLE = HIDING / 2, HIDING / 10


class Kept:
    """The positions that the demands ask for, row after row. Every row has at least one."""

    def __init__(
        self, editor: Editor, grid: Grid, demands: Iterable[Demand], size_name: str, most: float | None
    ) -> None:
        """`most` is for attention row by row: the greatest share of the positions at which that pays."""
        self._editor, self._grid, self._flow = editor, grid, grid.flow
        self.sizes = SizeBuilder(editor)
        self.shape = self.sizes.vector([grid.batch, grid.seq])
        self._bias = cache(self._bias_of)
        self.flags = self._flags(sorted(demands, key=repr))  # [batch, seq]
        if most is not None:
            self.flags = editor.add("Or", self.flags, self._saves_too_little(most))
        add, flat = editor.add, editor.add("Reshape", self.flags, [-1])
        self.positions = self.named(add("NonZero", flat), size_name)  # [1, tokens], each as row * seq + column
        # A dropped position points at a token of its own row, so that a NaN in one row stays there.
        ones = editor.cast(self.flags, INT64)
        counts = add("CumSum", ones, 1)
        offsets = add("CumSum", editor.add_with_axes("ReduceSum", ones, [1]), 0, exclusive=1)
        self.ranks = add("Sub", counts, editor.cast(add("Greater", counts, 0), INT64))  # [batch, seq]: in the row
        self.numbers = add("Add", self.ranks, offsets)  # and in the batch

    @staticmethod
    def named(value: ir.Value, size_name: str) -> ir.Value:
        """The analysis gives this name to the size that the value's node takes from the data."""
        if node := value.producer():
            node.doc_string = SIZE_NAME + size_name
        return value

    @cached_property
    def all_positions(self) -> ir.Value:
        """[batch, seq]"""
        add = self._editor.add
        numbers = add("Range", 0, self.sizes.scalar(self._grid.batch * self._grid.seq), 1)
        return reshaped(self._editor, numbers, self.shape)

    @cached_property
    def is_all(self) -> ir.Value:
        """Whether nothing is dropped."""
        add = self._editor.add
        return add("Equal", add("Size", self.positions), self.sizes.scalar(self._grid.batch * self._grid.seq))

    @cached_property
    def columns(self) -> ir.Value:
        """[tokens]"""
        add = self._editor.add
        return add("Mod", add("Reshape", self.positions, [-1]), self.sizes.scalar(self._grid.seq))

    def _flags(self, demands: Sequence[Demand]) -> ir.Value:
        editor, add = self._editor, self._editor.add
        asked = (self._asked(each) for each in demands if not isinstance(each, RowsWith))
        wanted = add("Expand", reduce(partial(add, "Or"), asked), self.shape)

        def in_row(flags: ir.Value) -> ir.Value:
            return add("Greater", editor.add_with_axes("ReduceMax", add("Cast", flags, to=FLOAT), [1]), 0.0)

        whole = add("Not", in_row(wanted))
        if spreading := [found for each in demands if (found := self._needing_whole_row(each))]:
            whole = add("Or", whole, in_row(add("And", wanted, reduce(partial(add, "Or"), spreading))))
        return add("Or", wanted, whole)

    def _saves_too_little(self, most: float) -> ir.Value:
        """A call of the kernel for each row costs about as much as one token."""
        editor, add, (batch, seq) = self._editor, self._editor.add, (self._grid.batch, self._grid.seq)
        limit = editor.cast(self.sizes.scalar(batch * seq - batch), FLOAT)
        if most < 1:
            limit = add("Min", limit, add("Mul", editor.cast(self.sizes.scalar(batch * seq), FLOAT), most))
        return add("Greater", add("ReduceSum", editor.cast(self.flags, FLOAT)), limit)

    # Each demand's flags broadcast to [batch, seq].

    def _asked(self, demand: VisibleKeys | Weighted | Picked) -> ir.Value:
        editor = self._editor
        if isinstance(demand, Picked):
            return self._picked(demand)
        if isinstance(demand, VisibleKeys):
            return self._exceeds(self._bias(demand), demand.keys, HIDDEN)
        flags = editor.cast(editor.value(demand.weights), BOOL)
        flags = editor.add("Not", flags) if demand.is_negated else flags
        return self._exceeds(self._of_rank(editor.cast(flags, FLOAT), demand.rank), demand.place, 0.0)

    def _needing_whole_row(self, demand: Demand) -> ir.Value | None:
        editor = self._editor
        if isinstance(demand, RowsWith):
            return self._asked(demand.condition)
        if not isinstance(demand, VisibleKeys):
            return None
        (batch, keys), bias = demand.keys.parts, self._bias(demand)
        if demand.is_causal:
            columns = self._all_columns
            is_later = editor.add("Greater", columns, editor.add_with_axes("Unsqueeze", columns, [1]))
            bias = editor.add("Where", is_later, LOWEST, bias)
        best = editor.add_with_axes("ReduceMax", bias, [keys.axis])
        return self._exceeds(editor.add("Neg", best), Place(batch, demand.queries or keys), -_VISIBLE)

    def _bias_of(self, demand: VisibleKeys) -> ir.Value:
        editor = self._editor
        if isinstance(demand.bias, str):
            bias = self._from_mask(demand.bias) if demand.is_mask else editor.value(demand.bias)
        else:
            first = demand.bias[0]
            bias = scalar(editor, 0, self._flow.facts[first.node.inputs[first.inputs.index("")]].dtype)
            for step in demand.bias:
                (bias,) = editor.copy(step.node, {step.inputs.index(""): bias})
        if editor.fact(bias).dtype == BOOL:
            bias = editor.add("Where", bias, 0.0, LOWEST)
        return self._of_rank(editor.cast(bias, FLOAT), demand.rank)

    def _from_mask(self, name: str) -> ir.Value:
        """[batch, 1, 1, seq]: whether each key is visible."""
        editor, mask = self._editor, self._editor.cast(self._editor.value(name), INT64)
        if len(self._flow.dims(name)) == 2:
            return editor.add("Greater", editor.add_with_axes("Unsqueeze", mask, [1, 2]), 0)
        return editor.add("Greater", editor.add_with_axes("Unsqueeze", mask, [1, 2, 3]), self._all_columns)

    @cached_property
    def _all_columns(self) -> ir.Value:
        return self._editor.add("Range", 0, self.sizes.scalar(self._grid.seq), 1)

    def _picked(self, demand: Picked) -> ir.Value:
        editor, add, (batch, token) = self._editor, self._editor.add, demand.place.parts
        numbers = self.all_positions if is_batch_first(demand.place) else add("Transpose", self.all_positions)
        if batch.axis == token.axis:
            numbers = add("Reshape", numbers, [-1])
        if ones := [axis for axis in range(len(demand.others)) if axis not in (batch.axis, token.axis)]:
            numbers = editor.add_with_axes("Unsqueeze", numbers, ones)
        if set(demand.others) != {1}:
            numbers = add("Expand", numbers, list(map(int, demand.others)))
        taken = add("Reshape", editor.copy(demand.node, {0: numbers})[0], [-1])
        zeros = add("Mul", add("Reshape", self.all_positions, [-1]), 0)
        return reshaped(
            editor, add("Greater", add("ScatterElements", zeros, taken, add("Add", taken, 1)), 0), self.shape
        )

    def _of_rank(self, x: ir.Value, rank: int) -> ir.Value:
        missing = rank - self._editor.fact(x).rank
        return self._editor.add_with_axes("Unsqueeze", x, range(missing)) if missing else x

    def _exceeds(self, x: ir.Value, place: Place, limit: float) -> ir.Value:
        """Whether any element at a position is above the limit."""
        editor, (batch, token) = self._editor, place.parts
        dims: list[Size] = list(editor.fact(x).shape)
        batch_axis, token_axis = batch.axis, token.axis
        if not batch.is_whole and dims[batch_axis] != 1:  # as in [batch * heads, ...]
            dims[batch_axis : batch_axis + 1] = batch.outer, batch.length, batch.inner
            x = reshaped(editor, x, self.sizes.vector(dims))
            batch_axis, token_axis = batch_axis + 1, token_axis + 2 * (token_axis > batch_axis)
        if others := [axis for axis, size in enumerate(dims) if size != 1 and axis not in (batch_axis, token_axis)]:
            x = editor.add_with_axes("ReduceMax", x, others)
        x = editor.add("Flatten", x, axis=max(batch_axis, token_axis)) if len(dims) > 2 else x
        return editor.add("Greater", x if batch_axis < token_axis else editor.add("Transpose", x), limit)


def is_batch_first(place: Place) -> bool:
    """Whether a tensor's positions go row after row, and not column after column."""
    batch, token = place.parts
    return batch.axis < token.axis or (batch.axis == token.axis and batch.outer == 1)

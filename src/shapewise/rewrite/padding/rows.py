"""Self-attention on packed tokens: one row of the batch at a time, each over its own tokens.

The kernels are slower with hidden keys than with visible ones, so leaving those out saves more than their share.
A batch with nothing to drop goes to the kernel whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import reshaped
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.padding.grid import Grid
from shapewise.rewrite.padding.kept import Kept
from shapewise.rewrite.padding.kernels import kernel_of, nan_guard, unrepeated

_Make: TypeAlias = Callable[[], ir.Value]


def most_worth_packing(grid: Grid, node: Node) -> float:
    """As a share of the positions. Gathering a bias by query and key costs what dropping a fifth saves."""
    kernel = kernel_of(grid.flow, node)
    return 0.8 if kernel and grid.flow.dims(unrepeated(grid.flow, node.inputs[kernel.bias]))[2] != 1 else 1


class Operand(NamedTuple):
    """Queries, keys or values."""

    matrix: ir.Value  # [positions, width]
    numbers: ir.Value  # [batch, seq]: each position's row in the matrix
    width: int


class RowAttention:
    def __init__(self, editor: Editor, grid: Grid, kept: Kept, size_name: str) -> None:
        self._editor, self._grid, self._kept, self._size_name = editor, grid, kept, size_name
        self._is_unbiased = cache(self._zero_at_kept)
        self._by_row = cache(self._with_batch_axis)

    def write(self, node: Node, operands: Sequence[Operand]) -> ir.Value:
        """Gives the result, after any NaN guard, as [batch, seq, width], with any numbers at the dropped positions."""
        editor, grid, kept, add = self._editor, self._grid, self._kept, self._editor.add
        kernel = kernel_of(grid.flow, node)
        assert kernel is not None
        bias, result = unrepeated(grid.flow, node.inputs[kernel.bias]), grid.flow.tensor(node.outputs[0])
        is_by_key, guard = grid.flow.dims(bias)[2] == 1, nan_guard(grid.flow, node)
        # All that the bodies share is made first, in the graph around them.
        shapes = [kept.sizes.vector([grid.batch, grid.seq, each.width]) for each in operands]
        count, is_full, ranks, biases = kept.sizes.scalar(grid.batch), kept.is_all, kept.ranks, self._by_row(bias)
        unbiased_batch, unbiased_rows = self._is_unbiased(bias) if is_by_key else (None, None)

        def attention(inputs: list[ir.Value], is_unbiased: ir.Value | None, make_bias: _Make) -> ir.Value:
            """Without a bias the kernel is faster, makes no tensor of scores, and gives no NaNs to guard against."""

            def call(*last: ir.Value) -> ir.Value:
                others = [name or None for name in node.inputs[len(inputs) : kernel.bias]]
                return editor.add_like(node, [*inputs, *others, *last] if last or any(others) else inputs)[0]

            def biased() -> ir.Value:
                y = call(make_bias())
                return add("Where", add("IsNaN", y), guard[1].inputs[1], y) if guard else y

            return biased() if is_unbiased is None else self._choice(is_unbiased, call, biased, result)

        def whole_batch() -> ir.Value:
            inputs = [reshaped(editor, each.matrix, shape) for each, shape in zip(operands, shapes)]
            return attention(inputs, unbiased_batch, lambda: self._repeated(bias, kept.shape, is_by_key=is_by_key))

        def one_row(row: ir.Value) -> list[ir.Value]:
            columns = kept.named(add("NonZero", add("Gather", kept.flags, row)), self._size_name)
            numbers = cache(lambda table: add("Gather", add("Gather", table, row), columns))
            inputs = [add("Gather", each.matrix, numbers(each.numbers)) for each in operands]
            is_unbiased = unbiased_rows and add("Gather", unbiased_rows, row)
            y = attention(inputs, is_unbiased, lambda: self._bias_of_row(bias, biases, row, columns))
            return [add("Gather", editor.add_with_axes("Squeeze", y, [0]), add("Gather", ranks, row))]

        def row_by_row() -> ir.Value:
            return editor.scan(count, one_row, [result.with_shape(result.shape[1:])]).outputs[0]

        return self._choice(is_full, whole_batch, row_by_row, result)

    def _choice(self, condition: ir.Value, then: _Make, otherwise: _Make, like: Tensor) -> ir.Value:
        def body(make: _Make) -> ir.Graph:
            return self._editor.add_body(lambda: [make()], [], [like])

        return self._editor.add("If", condition, then_branch=body(then), else_branch=body(otherwise))

    def _repeated(self, bias: ir.Value | str, shape: ir.Value, *, is_by_key: bool) -> ir.Value:
        """For each query, of which `shape` has the number on its second axis."""
        add = self._editor.add
        return add("Expand", bias, add("Gather", shape, [1, 1])) if is_by_key else self._editor.value(bias)

    def _bias_of_row(self, name: str, biases: ir.Value, row: ir.Value, columns: ir.Value) -> ir.Value:
        add, dims = self._editor.add, self._grid.flow.dims(name)
        bias, listed = biases if dims[0] == 1 else add("Gather", biases, row), add("Reshape", columns, [-1])
        if dims[2] == 1:
            return self._repeated(add("Gather", bias, listed, axis=3), add("Shape", columns), is_by_key=True)
        for _ in "queries", "keys":  # a Gather along the last axis would copy one element at a time
            bias = add("Transpose", add("Gather", bias, listed, axis=2), perm=[0, 1, 3, 2])
        return bias

    def _with_batch_axis(self, bias: str) -> ir.Value:
        """So that a Gather of one row gives a batch of one."""
        editor, is_shared = self._editor, self._grid.flow.dims(bias)[0] == 1
        return editor.value(bias) if is_shared else editor.add_with_axes("Unsqueeze", bias, [1])

    def _zero_at_kept(self, bias: str) -> tuple[ir.Value, ir.Value]:
        """Whether a bias by key is 0 at all the kept positions: of the batch, and of each row."""
        editor, add = self._editor, self._editor.add
        size = add("Abs", editor.cast(editor.value(bias), FLOAT))
        if self._grid.flow.dims(bias)[1] != 1:
            size = editor.add_with_axes("ReduceMax", size, [1])
        by_row = editor.add_with_axes("ReduceMax", add("Where", self._kept.flags, add("Flatten", size), 0.0), [1])
        return add("Equal", add("ReduceMax", by_row, keepdims=0), 0.0), add("Equal", by_row, 0.0)

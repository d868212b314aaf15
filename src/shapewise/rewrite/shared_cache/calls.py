"""The nodes that take a kernel's place: an If between a step of one token and a run of several.

A step is always a GroupQueryAttention, which writes in place. Its one query is the last, so no key is in its future,
and the kernel honours any bias. Several tokens go to the kernel that the Attention rule chose.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx import helper

from shapewise.dims import Size, minimum
from shapewise.graph.dtypes import FLOAT, INT32
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import converted
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.options import Release
from shapewise.rewrite.rules.attention import releases
from shapewise.rewrite.rules.attention.bias import LOWEST
from shapewise.rewrite.rules.attention.by_row import row_by_row
from shapewise.rewrite.rules.operands import operand
from shapewise.rewrite.shared_cache.decoder import Decoder
from shapewise.rewrite.shared_cache.kernels import GROUPED, MULTI_HEAD, Fill, Heads, Kernel
from shapewise.rewrite.shared_cache.lengths import Lengths

_Branch: TypeAlias = Callable[[], Sequence[ir.Value]]  # adds nodes, and gives the result and the two presents
_Form: TypeAlias = Callable[[], _Branch]  # adds the nodes that layers share, and gives its branch

_TESTS = {"Equal": operator.eq, "Greater": operator.gt}
FEWEST_KEYS_TO_STACK = 512  # with fewer, the nodes around the kernel cost what it saves


class Calls:
    """Everything that layers share is made before their bodies are, so that it stands in the main graph."""

    def __init__(
        self, editor: Editor, decoder: Decoder, lengths: Lengths, release: Release, kernel: Kernel, heads: Heads
    ) -> None:
        self._edit, self._decoder, self._lengths, self._kernel = editor, decoder, lengths, kernel
        self._has_query_lengths = release >= releases.QUERY_LENGTHS
        past = editor.fact(kernel.pasts[0])
        self._batch, _, self._capacity, _ = past.shape
        self._groups, self._repeats, self._width, self._is_stacked = heads
        self._heads, self._dtype = self._groups * self._repeats, past.dtype
        self._own_dtype = editor.fact(kernel.call.inputs[0]).dtype
        self._q, self._k, self._v = (operand(kernel.call, at) for at in range(3))
        self._results = [Tensor(self._own_dtype, (1, 1, 1)), past, past]  # of which a body declares types and ranks

    def outputs(self, queries: ir.Value, fill: Fill | None) -> Sequence[ir.Value]:
        """The kernel's result, with its fully masked rows filled in, and the two presents."""
        self._q, new = queries, self._decoder.new
        several = partial(self._several_grouped, fill) if self._kernel.is_grouped else lambda: self._several_copied
        return self._either("Equal", new, 1, self._step, several)()

    # Choices

    def _either(self, test: str, size: Size, number: int, first: _Form, second: _Form) -> _Branch:
        """The first where the size passes this test against the number."""
        if isinstance(size, int):
            return first() if _TESTS[test](size, number) else second()
        edit = self._edit
        condition = self._shared((test, size, number), lambda: edit.add(test, self._size(size), [number]))
        branches = {"then_branch": first(), "else_branch": second()}

        def chosen() -> Sequence[ir.Value]:
            bodies = {name: edit.add_body(branch, [], self._results) for name, branch in branches.items()}
            return edit.add_node("If", [condition], bodies, len(self._results)).outputs

        return chosen

    def _shared(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._edit.memory:
            self._edit.memory[key] = make()
        value: ir.Value = self._edit.memory[key]
        return value

    def _size(self, size: Size) -> ir.Value:
        return self._lengths.vector(size)

    def _int32(self, size: Size) -> ir.Value:
        return self._shared(("int32", size), lambda: self._edit.add("Cast", self._size(size), to=INT32))

    def _for_each_row(self, size: Size) -> ir.Value:
        return self._shared(
            ("rows", size), lambda: self._edit.add("Expand", self._int32(size), self._size(self._batch))
        )

    def _grouped(self, heads: int, keys: Size, bias: ir.Value | None, queries: Size | None) -> Callable[..., Any]:
        """A GroupQueryAttention of q, k and v. `queries` is their number, for a batch that has several."""
        edit, given = self._edit, self._kernel.call.attributes
        # onnxruntime logs a warning on loading where a body reads both a Cast and that Cast's input.
        total = self._shared(("total", keys), lambda: edit.add("Add", self._int32(keys - 1), np.int32(1)))
        inputs = [*self._kernel.pasts, self._for_each_row(keys - 1), total, None, None, None, bias]
        inputs += [] if queries is None else [*[None] * 5, self._for_each_row(queries)]
        while inputs[-1] is None:
            inputs.pop()
        attributes = {name: given[name].value for name in ("scale", "softcap") if name in given}
        attributes |= {"num_heads": heads, "kv_num_heads": self._groups}
        return lambda *qkv: edit.add_node(GROUPED, [*qkv, *inputs], attributes, 3).outputs

    # One token

    def _step(self) -> _Branch:
        if self._repeats == 1 or self._edit.opset < 12:  # from which Min takes sizes
            return self._plain_step()
        total = self._decoder.total
        margins = [total - FEWEST_KEYS_TO_STACK + 1, self._capacity - (total + self._repeats - 1) + 1]
        margins += [] if self._has_query_lengths else [2 - self._batch]
        return self._either("Greater", minimum(*margins), 0, self._stacked_step, self._plain_step)

    def _plain_step(self) -> _Branch:
        call = self._grouped(self._heads, self._decoder.total, self._bias_by_head(), None)

        def branch() -> Sequence[ir.Value]:
            q, k, v = self._in_type_of_cache()
            y, *presents = call(self._unstacked(q) if self._is_stacked else q, k, v)
            return [self._in_own_type(self._stacked(y) if self._is_stacked else y), *presents]

        return branch

    def _stacked_step(self) -> _Branch:
        """The heads that share a key become more queries, so the kernel reads the KV cache once and not for each.

        It needs a new key for each query. So it gets copies, which land in the buffer's spare rows and are masked.
        """
        edit, repeats = self._edit, self._repeats
        queries = repeats if self._has_query_lengths and self._batch != 1 else None
        call = self._grouped(self._groups, self._decoder.total + repeats - 1, self._stacked_bias(), queries)

        def branch() -> Sequence[ir.Value]:
            q, *new = self._in_type_of_cache()
            copies = (edit.add("Expand", each, [1, repeats, 1]) for each in new)
            y, *presents = call(q if self._is_stacked else self._stacked(q), *copies)
            return [self._in_own_type(y if self._is_stacked else self._unstacked(y)), *presents]

        return branch

    def _in_type_of_cache(self) -> list[ir.Value]:
        return [converted(self._edit, each, self._own_dtype, self._dtype) for each in (self._q, self._k, self._v)]

    def _in_own_type(self, y: ir.Value) -> ir.Value:
        return converted(self._edit, y, self._dtype, self._own_dtype)

    def _stacked(self, x: ir.Value) -> ir.Value:
        """[batch, 1, groups*repeats*width] -> [batch, repeats, groups*width]"""
        return self._swapped(x, self._groups, self._repeats, rows=self._repeats)

    def _unstacked(self, x: ir.Value) -> ir.Value:
        return self._swapped(x, self._repeats, self._groups, rows=1)

    def _swapped(self, x: ir.Value, outer: int, inner: int, rows: int) -> ir.Value:
        edit = self._edit
        turned = edit.add("Transpose", edit.add("Reshape", x, [0, outer, inner, self._width]), perm=[0, 2, 1, 3])
        return edit.add("Reshape", turned, [0, rows, self._heads * self._width // rows])

    def _bias_by_head(self) -> ir.Value | None:
        """Of the first token, as [batch or 1, heads or 1, 1, keys]."""
        edit, bias, rows = self._edit, self._kernel.bias, self._repeats if self._is_stacked else 1
        if bias is None:
            return None

        def made() -> ir.Value:
            first = converted(edit, edit.add("Slice", bias, [0], [rows], [2]), self._own_dtype, self._dtype)
            if self._dtype == FLOAT:  # the kernel gives zeros for a row of the lowest float, and not equal weights
                raised = np.nextafter(np.float32(LOWEST), np.float32(0))
                first = edit.add("Where", edit.add("Equal", first, np.float32(LOWEST)), raised, first)
            if rows == 1:
                return first
            return edit.add("Reshape", edit.add("Expand", first, [self._groups, 1, 1]), [0, self._heads, 1, 0])

        return self._shared(("by head", bias, rows, self._groups, self._dtype), made)

    def _stacked_bias(self) -> ir.Value:
        """As [batch or 1, groups or 1, repeats, keys], with the copies of the new key masked."""
        edit, bias, repeats = self._edit, self._bias_by_head(), self._repeats
        dtype = helper.tensor_dtype_to_np_dtype(self._dtype)

        def made() -> ir.Value:
            row = bias or edit.add("Expand", np.zeros((1, 1, 1, 1), dtype), self._lengths.total)
            padded = edit.add("Pad", row, [0] * 7 + [repeats - 1], np.asarray(-np.inf, dtype))
            if bias is not None and (self._is_stacked or edit.fact(self._kernel.bias).shape[1] != 1):
                by_head = edit.add("Expand", padded, [self._heads, 1, 1])
                return edit.add("Reshape", by_head, [0, self._groups, repeats, 0])
            return edit.add("Expand", padded, [repeats, 1])

        return self._shared(("stacked", bias, self._groups, repeats, self._dtype), made)

    # Several tokens

    def _several_grouped(self, fill: Fill | None) -> _Branch:
        edit, kernel, decoder = self._edit, self._kernel, self._decoder
        inputs = [self._q, *kernel.call.inputs[1:]]

        def whole() -> Sequence[ir.Value]:
            return edit.add_node(GROUPED, inputs, kernel.call.attributes, 3).outputs

        def each_row() -> Sequence[ir.Value]:
            return row_by_row(edit, kernel.call, inputs, self._results)

        attend: _Branch = whole
        if kernel.node is not kernel.call:
            other_rows_past = (self._batch - 1) * (decoder.total - decoder.new)
            attend = self._either("Equal", other_rows_past, 0, lambda: whole, lambda: each_row)
        return attend if fill is None else partial(self._filled, attend, self._masked_rows(fill))

    def _masked_rows(self, fill: Fill) -> ir.Value:
        """As [batch or 1, queries, groups or 1, repeats or 1, 1]."""
        edit, bias = self._edit, fill.bias
        heads = (1, 1) if edit.fact(bias).shape[1] == 1 else (self._groups, self._repeats)

        def made() -> ir.Value:
            in_float = converted(edit, bias, self._own_dtype, FLOAT)
            is_masked = edit.add("Equal", edit.add_with_axes("ReduceMax", in_float, [3]), np.float32(fill.masked))
            return edit.add("Reshape", edit.add("Transpose", is_masked, perm=[0, 2, 1, 3]), [0, 0, *heads, 1])

        return self._shared(("masked rows", bias, heads, fill.masked), made)

    def _filled(self, attend: _Branch, masked_rows: ir.Value) -> Sequence[ir.Value]:
        """A fully masked row gets the mean of all values, since a causal kernel leaves out the later ones."""
        edit, (y, keys, values) = self._edit, attend()
        mean = edit.add_with_axes("ReduceMean", self._lengths.first(values, self._lengths.total), [2])
        mean = edit.add("Reshape", mean, [0, 1, self._groups, 1, self._width])
        by_head = edit.add("Reshape", y, [0, 0, self._groups, self._repeats, self._width])
        filled = edit.add("Where", masked_rows, mean, by_head)
        return [edit.add("Reshape", filled, [0, 0, self._heads * self._width]), keys, values]

    def _several_copied(self) -> Sequence[ir.Value]:
        """MultiHeadAttention cannot write in place, so it gets a copy of the past, and its present is copied back."""
        edit, kernel, lengths = self._edit, self._kernel, self._lengths
        pasts = [converted(edit, lengths.first(x, lengths.past), self._dtype, self._own_dtype) for x in kernel.pasts]
        inputs = [self._q, *kernel.call.inputs[1:6], *pasts]
        y, *presents = edit.add_node(MULTI_HEAD, inputs, kernel.call.attributes, 3).outputs
        presents = [converted(edit, each, self._own_dtype, self._dtype) for each in presents]
        return [y, *map(lengths.with_spare_rows, presents, kernel.pasts)]

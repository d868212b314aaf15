"""The nodes that read quantised weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.graph.dtypes import FLOAT
from shapewise.graph.records import Graph
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.quantizing.forms import Form, Quantized, block_size
from shapewise.rewrite.quantizing.sites import Site, Stored

_IN_INT8 = 4  # the `accuracy_level` at which MatMulNBits multiplies integers


class Written(NamedTuple):
    """A quantised weight in the graph."""

    form: Form
    numbers: ir.Value
    scales: ir.Value
    is_by_rows: bool = True  # whether `numbers` has a row for each output


class Writer:
    def __init__(self, editor: Editor, bits: int, tensor_of: Callable[[NDArray[Any]], ir.TensorProtocol]) -> None:
        self._editor, self._bits, self._tensor_of = editor, bits, tensor_of
        self._activations: dict[tuple[Graph, str, bool], list[ir.Value]] = {}

    def store(self, stored: Stored, form: Form, weight: Quantized, *, is_table: bool) -> Written:
        """In the graph that had the float tensor, where all its readers see it."""
        self._editor.go_to(stored.graph)
        is_by_rows = is_table or form is Form.BLOCKS
        arrays = {f"int{self._bits}": weight.numbers if is_by_rows else weight.numbers.T, "scales": weight.scales}
        numbers, scales = (
            self._editor.store_tensor(self._tensor_of(np.ascontiguousarray(array)), stem=f"{stored.name}_{suffix}")
            for suffix, array in arrays.items()
        )
        return Written(form, numbers, scales, is_by_rows)

    def replace(self, site: Site, weight: Written) -> None:
        self._editor.go_to(site.node)
        new = self._lookup(site, weight) if site.is_lookup else self._product(site, weight)
        self._editor.replace(site.node.outputs[0], new)

    def _lookup(self, site: Site, table: Written) -> ir.Value:
        edit, ids, (width, rows) = self._editor, site.node.inputs[1], site.weight.shape
        if table.form is not Form.BLOCKS:
            scales = edit.add_with_axes("Unsqueeze", edit.add("Gather", table.scales, ids), [-1])
            found = edit.add("Mul", edit.add("Cast", edit.add("Gather", table.numbers, ids), to=FLOAT), scales)
            return self._from_float32(site, found)
        block, flat = block_size(width, self._bits), edit.add("Reshape", table.numbers, [rows, -1])
        found = edit.add(
            "com.microsoft.GatherBlockQuantized", flat, ids, table.scales, bits=self._bits, block_size=block
        )
        return edit.add("Slice", found, [0], [width], [-1]) if width % block else found

    def _product(self, site: Site, weight: Written) -> ir.Value:
        edit, node = self._editor, site.node
        multiply = {Form.BLOCKS: self._by_blocks, Form.DYNAMIC: self._by_integers, Form.COLUMNS: self._by_floats}
        product = self._scaled(site, multiply[weight.form](site, weight), "alpha")
        if not any(node.inputs[2:]) or node.attribute("beta") == 0:
            return product
        return edit.add("Add", product, self._scaled(site, edit.value(node.inputs[2]), "beta"))

    def _scaled(self, site: Site, value: ir.Value, attribute: str) -> ir.Value:
        factor, dtype = site.node.attribute(attribute, 1), ir.DataType(site.weight.dtype).numpy()
        return value if factor == 1 else self._editor.add("Mul", value, np.asarray(factor, dtype))

    def _left(self, site: Site) -> ir.Value:
        left = self._editor.value(site.node.inputs[0])
        return self._editor.add("Transpose", left) if site.node.attribute("transA") else left

    def _right(self, weight: Written) -> ir.Value:
        """onnxruntime computes the Transpose as it loads."""
        return self._editor.add("Transpose", weight.numbers) if weight.is_by_rows else weight.numbers

    def _from_float32(self, site: Site, value: ir.Value) -> ir.Value:
        return value if site.weight.dtype == FLOAT else self._editor.add("Cast", value, to=site.weight.dtype)

    def _by_blocks(self, site: Site, weight: Written) -> ir.Value:
        rows, columns = site.weight.shape
        sizes = {"K": rows, "N": columns, "bits": self._bits, "block_size": block_size(rows, self._bits)}
        operands = self._left(site), weight.numbers, weight.scales
        return self._editor.add("com.microsoft.MatMulNBits", *operands, **sizes, accuracy_level=_IN_INT8)

    def _by_floats(self, site: Site, weight: Written) -> ir.Value:
        right = self._editor.add("DequantizeLinear", self._right(weight), weight.scales, axis=1)
        return self._editor.add("MatMul", self._left(site), self._from_float32(site, right))

    def _by_integers(self, site: Site, weight: Written) -> ir.Value:
        """The nodes of `quantize_dynamic`, which onnxruntime fuses into one kernel as it loads."""
        edit, key = self._editor, (site.graph, site.node.inputs[0], bool(site.node.attribute("transA")))
        if key not in self._activations:
            left = self._left(site) if site.weight.dtype == FLOAT else edit.add("Cast", self._left(site), to=FLOAT)
            self._activations[key] = list(edit.add_node("DynamicQuantizeLinear", [left], {}, 3).outputs)
        numbers, scale, zero = self._activations[key]
        sums = edit.add("Cast", edit.add("MatMulInteger", numbers, self._right(weight), zero), to=FLOAT)
        return self._from_float32(site, edit.add("Mul", sums, edit.add("Mul", scale, weight.scales)))

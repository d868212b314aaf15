"""The nodes that read quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.graph.dtypes import FLOAT, INT32
from shapewise.graph.records import Graph
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.quantizing.forms import LEAST_PEAK, Form, Quantized, values_of_bytes
from shapewise.rewrite.quantizing.sites import Site, Stored

_IN_INT8 = 4  # the `accuracy_level` at which MatMulNBits multiplies integers. At any other it is far slower
_SCALES_BY_AXIS_FROM = _SPLIT_BY_INPUT_FROM = 13  # opsets


class OutlierChannels(NamedTuple):
    """Those that have a float product of their own."""

    places: NDArray[Any]
    weights: NDArray[Any]


class _Written(NamedTuple):
    """A quantised weight in the graph."""

    form: Form
    numbers: ir.Value
    scales: ir.Value
    is_table: bool  # then both have a row for each output, as they always do in blocks
    is_own: bool  # one product alone reads it, and in the same graph
    gains: NDArray[Any] | None = None  # for the channels of the activations
    outliers: OutlierChannels | None = None


class _Rounded(NamedTuple):
    """Activations in 8 bits."""

    numbers: ir.Value
    scale: ir.Value
    zero: ir.Value
    peaks: ir.Value | None  # what the rows were divided by, in ROWS


class Writer:
    def __init__(self, editor: Editor, tensor_of: Callable[[NDArray[Any]], ir.TensorProtocol]) -> None:
        self._editor, self._tensor_of = editor, tensor_of
        self._activations: dict[tuple[Graph, str, bool, Form, bool], _Rounded] = {}

    def replace(
        self,
        stored: Stored,
        form: Form,
        weight: Quantized,
        sites: Sequence[Site],
        gains: NDArray[Any] | None = None,
        outliers: OutlierChannels | None = None,
    ) -> None:
        """The weight goes into the graph that had the float one, where all its readers see it."""
        edit, (numbers, scales) = self._editor, weight
        products = [site.graph for site in sites if not site.is_lookup]
        is_table = len(products) < len(sites)
        if not form.has_blocks:
            numbers, scales = (numbers, scales[:, None]) if is_table else (numbers.T, scales)
        edit.go_to(stored.graph)
        written = _Written(
            form,
            *self._store(stored, form, Quantized(numbers, scales)),
            is_table,
            products == [stored.graph],
            gains,
            outliers,
        )
        for site in sites:
            edit.go_to(site.node)
            edit.replace(site.node.outputs[0], (self._lookup if site.is_lookup else self._product)(site, written))

    def replace_together(self, form: Form, products: Sequence[tuple[Site, Quantized]]) -> None:
        """MatMuls of one tensor become one product and a Split. Each keeps its own blocks, so no value changes."""
        edit, (sites, weights) = self._editor, zip(*products)
        first, widths = sites[0], [len(weight.numbers) for weight in weights]
        edit.go_to(first.node)
        whole = Quantized(*map(np.concatenate, zip(*weights)))
        product = self._by_blocks(first, _Written(form, *self._store(first.weight.stored, form, whole), False, True))
        is_input = edit.opset >= _SPLIT_BY_INPUT_FROM
        operands, sizes = ([product, edit.store(widths)], None) if is_input else ([product], widths)
        for site, part in zip(
            sites, edit.add_node("Split", operands, {"axis": -1, "split": sizes}, len(sites)).outputs
        ):
            edit.replace(site.node.outputs[0], part)

    def _store(self, stored: Stored, form: Form, weight: Quantized) -> tuple[ir.Value, ir.Value]:
        numbers, scales = (self._tensor_of(np.ascontiguousarray(each)) for each in weight)
        store = self._editor.store_tensor
        return store(numbers, stem=f"{stored.name}_int{form.bits}"), store(scales, stem=f"{stored.name}_scales")

    def _lookup(self, site: Site, table: _Written) -> ir.Value:
        """GatherBlockQuantized would do, but it takes an id beyond the table without an error."""
        edit, ids, (width, _) = self._editor, site.node.inputs[1], site.weight.shape
        numbers, scales = (edit.add("Gather", each, ids) for each in (table.numbers, table.scales))
        if not table.form.has_blocks:
            return self._from_float32(site, edit.add("Mul", edit.add("Cast", numbers, to=FLOAT), scales))
        meanings = values_of_bytes(table.form.bits).astype(site.weight.numpy_type)
        unpacked = edit.add("Gather", meanings, edit.add("Cast", numbers, to=INT32))  # [..., blocks, bytes, values]
        blocks = edit.add("Mul", unpacked, edit.add_with_axes("Unsqueeze", scales, [-2, -1]))
        padded = width + -width % table.form.block(width)
        rows = edit.add("Reshape", blocks, edit.add("Concat", edit.add("Shape", ids), [padded], axis=0))
        return rows if padded == width else edit.add("Slice", rows, [0], [width], [-1])

    def _product(self, site: Site, weight: _Written) -> ir.Value:
        edit, node, form = self._editor, site.node, weight.form
        multiply = self._by_blocks if form.has_blocks else self._by_integers if form.has_one_range else self._by_floats
        product = multiply(site, weight)
        if weight.outliers:
            channels = edit.add("Gather", self._left(site), weight.outliers.places, axis=-1)
            rest = edit.store_tensor(
                self._tensor_of(weight.outliers.weights), stem=f"{site.weight.stored.name}_outliers"
            )
            product = edit.add("Add", product, edit.add("MatMul", channels, rest))
        product = self._scaled(site, product, "alpha")
        if not any(node.inputs[2:]) or node.attribute("beta") == 0:
            return product
        return edit.add("Add", product, self._scaled(site, edit.value(node.inputs[2]), "beta"))

    def _scaled(self, site: Site, value: ir.Value, attribute: str) -> ir.Value:
        factor = site.node.attribute(attribute, 1)
        return value if factor == 1 else self._editor.add("Mul", value, np.asarray(factor, site.weight.numpy_type))

    def _left(self, site: Site, gains: NDArray[Any] | None = None) -> ir.Value:
        edit, left = self._editor, self._editor.value(site.node.inputs[0])
        left = edit.add("Transpose", left) if site.node.attribute("transA") else left
        return left if gains is None else edit.add("Mul", left, gains.astype(site.weight.numpy_type))

    def _right(self, weight: _Written) -> tuple[ir.Value, ir.Value]:
        """The numbers and the scales, by columns. onnxruntime makes them of a table as it loads."""
        if weight.is_table:
            return self._editor.add("Transpose", weight.numbers), self._editor.add("Reshape", weight.scales, [-1])
        return weight.numbers, weight.scales

    def _from_float32(self, site: Site, value: ir.Value) -> ir.Value:
        return value if site.weight.dtype == FLOAT else self._editor.add("Cast", value, to=site.weight.dtype)

    def _by_blocks(self, site: Site, weight: _Written) -> ir.Value:
        rows, columns = site.weight.shape[0], self._editor.fact(weight.scales).fixed_shape[0]
        sizes = {"K": rows, "N": columns, "bits": weight.form.bits, "block_size": weight.form.block(rows)}
        operands = self._left(site, weight.gains), weight.numbers, weight.scales
        return self._editor.add("com.microsoft.MatMulNBits", *operands, **sizes, accuracy_level=_IN_INT8)

    def _by_floats(self, site: Site, weight: _Written) -> ir.Value:
        """onnxruntime can fuse DequantizeLinear only with a product's own weight. The other form it folds."""
        edit, (numbers, scales) = self._editor, self._right(weight)
        if weight.is_own and site.weight.dtype == FLOAT and edit.opset >= _SCALES_BY_AXIS_FROM:
            right = edit.add("DequantizeLinear", numbers, scales, axis=1)
        else:
            right = edit.add("Mul", edit.add("Cast", numbers, to=FLOAT), scales)
        return edit.add("MatMul", self._left(site, weight.gains), self._from_float32(site, right))

    def _by_integers(self, site: Site, weight: _Written) -> ir.Value:
        """The nodes of `quantize_dynamic`, which onnxruntime fuses into one kernel as it loads."""
        edit, node = self._editor, site.node
        key = site.graph, node.inputs[0], bool(node.attribute("transA")), weight.form, weight.outliers is None
        if key not in self._activations:
            self._activations[key] = self._rounded(site, weight)
        left, (right, scales) = self._activations[key], self._right(weight)
        sums = edit.add("Cast", edit.add("MatMulInteger", left.numbers, right, left.zero), to=FLOAT)
        product = edit.add("Mul", sums, edit.add("Mul", left.scale, scales))
        return self._from_float32(site, product if left.peaks is None else edit.add("Mul", product, left.peaks))

    def _rounded(self, site: Site, weight: _Written) -> _Rounded:
        edit, left, peaks = self._editor, self._left(site, weight.gains), None
        if site.weight.dtype != FLOAT:
            left = edit.add("Cast", left, to=FLOAT)
        if weight.form is Form.ROWS:  # Abs and Div would be shorter, and slower
            last = len(edit.fact(left).dims or ()) - 1  # onnxruntime 1.23 ignores a negative axis of an empty tensor
            high, low = (edit.add_with_axes(each, left, [last]) for each in ("ReduceMax", "ReduceMin"))
            peaks = edit.add("Max", high, edit.add("Neg", low), np.float32(LEAST_PEAK))
            left = edit.add("Mul", left, edit.add("Reciprocal", peaks))
        numbers, scale, zero = edit.add_node("DynamicQuantizeLinear", [left], {}, 3).outputs
        return _Rounded(numbers, scale, zero, peaks)

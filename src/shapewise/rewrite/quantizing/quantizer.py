"""Choosing each weight's form, and putting it in the float one's place."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import opset_of
from shapewise.errors import ModelError
from shapewise.rewrite.engine.edit import MISSING_WEIGHTS
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.options import FIRST_OPSET, ONNXRUNTIME
from shapewise.rewrite.quantizing.forms import Form, by_columns, in_blocks
from shapewise.rewrite.quantizing.outliers import Activations
from shapewise.rewrite.quantizing.sites import Site, Survey, Weight
from shapewise.rewrite.quantizing.spilling import Spill
from shapewise.rewrite.quantizing.writing import Writer
from shapewise.rewrite.request import Request

_SCALES_BY_AXIS_FROM = 13  # the opset, for DequantizeLinear
_MOST_IN_MEMORY = 1 << 28  # bytes of quantised weights


class Quantizer:
    """`products` counts the nodes of each form, `tables` the look-ups, and `tied` the weights that serve both."""

    def __init__(self, model: SizedModel, request: Request, bits: int) -> None:
        self._model, self._request, self._bits = model, request, bits
        roles, graph = request.before.roles, model.program.graph
        survey = Survey(graph, set(graph.inputs) - {*roles.positions, *roles.masks})
        self._sites, self.reasons = survey.sites, survey.reasons
        self.products, self.tables, self.tied = Counter[Form](), 0, 0
        elements = sum(prod(weight.shape) for weight in {site.weight for site in survey.sites})
        spill = Spill() if elements * bits // 8 > _MOST_IN_MEMORY else None
        self.editor = Editor(model)
        self.editor.folders |= spill.folders if spill else {}
        self._writer = Writer(self.editor, bits, spill.tensor_of if spill else ir.tensor)
        # One range for all rows cannot be tiled.
        may_be_dynamic = bits == 8 and request.budget is None and opset_of(model) >= FIRST_OPSET
        self._activations = Activations(self._sites if may_be_dynamic else (), model, request)

    def run(self) -> None:
        for weight, sites in self._by_weight().items():
            matrix = self._matrix(weight)
            form = self._form([site for site in sites if not site.is_lookup], matrix)
            if reason := self._objection(form, sites, matrix):
                self.reasons.update({site.weight.stored: reason for site in sites})
            else:
                self._write(weight, sites, form, matrix)

    def _by_weight(self) -> dict[Weight, list[Site]]:
        """An exporter may store a tied embedding twice, once transposed. The table then serves the product too."""
        readers: dict[Weight, list[Site]] = {}
        for site in self._sites:
            readers.setdefault(site.weight, []).append(site)
        for table in [weight for weight, sites in readers.items() if any(site.is_lookup for site in sites)]:
            for other in [each for each in readers if table in readers and self._is_copy(each, table)]:
                readers[table] += readers.pop(other)
        return readers

    def _is_copy(self, weight: Weight, table: Weight) -> bool:
        is_alike = (weight.shape, weight.dtype) == (table.shape, table.dtype)
        is_seen = table.stored.graph in (weight.stored.graph, self._model.program.graph)
        return weight != table and is_alike and is_seen and np.array_equal(self._matrix(weight), self._matrix(table))

    def _matrix(self, weight: Weight) -> NDArray[Any]:
        if (array := self._model.source.array(weight.stored.tensor)) is None:
            raise ModelError(f"cannot quantise: {MISSING_WEIGHTS}")
        with np.errstate(over="ignore"):
            return (array.T if weight.is_transposed else array).astype(ir.DataType(weight.dtype).numpy(), copy=False)

    def _form(self, products: list[Site], matrix: NDArray[Any]) -> Form:
        if self._bits == 4:
            return Form.BLOCKS
        if not products:
            return Form.COLUMNS
        if all(self._activations.fit_one_range(site, matrix) for site in products):
            return Form.DYNAMIC
        return Form.BLOCKS if self._request.options.runtime == ONNXRUNTIME else Form.COLUMNS

    def _objection(self, form: Form, sites: list[Site], matrix: NDArray[Any]) -> str | None:
        if not np.isfinite(matrix).all():
            return "it holds an infinity or a NaN"
        needed = _SCALES_BY_AXIS_FROM if form is Form.COLUMNS and not all(x.is_lookup for x in sites) else FIRST_OPSET
        return f"its nodes need --opset {needed}" if opset_of(self._model) < needed else None

    def _write(self, weight: Weight, sites: list[Site], form: Form, matrix: NDArray[Any]) -> None:
        lookups = sum(site.is_lookup for site in sites)
        if form is Form.BLOCKS:
            quantized = in_blocks(matrix, self._bits)
        else:
            quantized = by_columns(matrix, meets_integers=form is Form.DYNAMIC)
        written = self._writer.store(weight.stored, form, quantized, is_table=lookups > 0)
        for site in sites:
            self._writer.replace(site, written)
        self.products += Counter({form: len(sites) - lookups})
        self.tables += lookups
        self.tied += 0 < lookups < len(sites)

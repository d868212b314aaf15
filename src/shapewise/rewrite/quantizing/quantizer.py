"""Quantising each weight, and putting it in the float one's place."""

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
from shapewise.graph.records import Graph
from shapewise.io.spill import Spill
from shapewise.rewrite.engine.edit import MISSING_WEIGHTS, Refusal
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.options import FIRST_OPSET
from shapewise.rewrite.quantizing.choosing import Chooser
from shapewise.rewrite.quantizing.forms import Choice, Form, Quantized, quantized
from shapewise.rewrite.quantizing.sites import Site, Survey, Weight
from shapewise.rewrite.quantizing.writing import OutlierChannels, Writer
from shapewise.rewrite.request import Request

_MOST_IN_MEMORY = 1 << 25  # bytes of quantised weights


class Quantizer:
    """`products` counts the nodes of each form, `tables` the embeddings, and `tied` those that a product reads."""

    def __init__(self, model: SizedModel, request: Request) -> None:
        self._model, roles = model, request.before.roles
        survey = Survey(model, set(model.inputs) - {*roles.positions, *roles.masks})
        self._sites, self.reasons = survey.sites, survey.reasons
        self.products, self.tables, self.tied, self.partly_in_float = Counter[Form](), 0, 0, 0
        # A step of generation is short enough for the start of each kernel to count. A Split would cost memory.
        self._joins = bool(roles.cache) and request.budget is None
        self._waiting: dict[tuple[Form, Graph, str], list[tuple[Site, Quantized]]] = {}
        self._chooser, self.editor = Chooser(survey.sites, model, request), Editor(model)
        elements = sum(prod(weight.shape) for weight in {site.weight for site in survey.sites})
        self._spill = Spill() if elements * self._chooser.table_form.bits // 8 > _MOST_IN_MEMORY else None
        self._writer = Writer(self.editor, self._spill.tensor_of if self._spill else ir.tensor)

    def run(self) -> None:
        for weight, sites in self._by_weight().items():
            self._quantize(weight, sites)
        self._write_waiting()
        self.editor.spilled += (self._spill.finish(),) if self._spill else ()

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
            return (array.T if weight.is_transposed else array).astype(weight.numpy_type, copy=False)

    def _quantize(self, weight: Weight, sites: list[Site]) -> None:
        matrix, products = self._matrix(weight), [site for site in sites if not site.is_lookup]
        try:
            choice = self._choice(sites, matrix)
        except Refusal as refusal:
            needed = {site.weight.stored for site in products or sites}
            self.reasons.update(dict.fromkeys(needed, str(refusal)))
            if lookups := [site for site in sites if site.weight.stored not in needed]:  # of another copy
                self._quantize(weight, lookups)
            return
        numbers = quantized(choice.to_round(matrix), choice.form)
        if choice.gains is None:
            self._write(weight, sites, choice.form, numbers)
        else:
            rest = None if choice.in_float is None else OutlierChannels(choice.in_float, matrix[choice.in_float])
            self._writer.replace(weight.stored, choice.form, numbers, sites, choice.gains, rest)
        self.partly_in_float += choice.in_float is not None
        self.products += Counter({choice.form: len(products)})
        self.tables += len(products) < len(sites)
        self.tied += 0 < len(products) < len(sites)

    def _write(self, weight: Weight, sites: list[Site], form: Form, numbers: Quantized) -> None:
        """A MatMul in blocks waits for the next ones of the same tensor."""
        node, graph, _ = site = sites[0]
        if not (self._joins and form.has_blocks and len(sites) == 1 and node.op_type == "MatMul"):
            self._writer.replace(weight.stored, form, numbers, sites)
            return
        if (key := (form, graph, node.inputs[0])) not in self._waiting:
            self._write_waiting()
        self._waiting.setdefault(key, []).append((site, numbers))

    def _write_waiting(self) -> None:
        for (form, *_), products in self._waiting.items():
            (site, numbers), *others = products
            if others:
                self._writer.replace_together(form, products)
            else:
                self._writer.replace(site.weight.stored, form, numbers, [site])
        self._waiting = {}

    def _adds_plain_bias(self, site: Site) -> bool:
        if not any(site.node.inputs[2:]):
            return True
        self.editor.go_to(site.node)
        bias, result = (self.editor.fact(name).dims for name in (site.node.inputs[2], site.node.outputs[0]))
        width = site.weight.shape[1]
        is_same = bias is not None and bias == result and site.node.attribute("beta") != 0
        return is_same or bias in ((), (1,), (width,), (1, 1), (1, width))

    def _choice(self, sites: list[Site], matrix: NDArray[Any]) -> Choice:
        if opset_of(self._model) < FIRST_OPSET:
            raise Refusal(f"its nodes need --opset {FIRST_OPSET}")
        if not np.isfinite(matrix).all():
            raise Refusal("it holds an infinity or a NaN")
        if not all(map(self._adds_plain_bias, sites)):
            raise Refusal("its Gemm checks the shape of what it adds, which an Add would not")
        return self._chooser.choice(sites, matrix)

"""The bounds of index tensors that a model stores, or computes from what it stores.

The operator rules carry bounds through views and simple arithmetic. Where they have none, as after a Mod or for
a table of millions, a tensor that is on its way to be an index is read or computed here.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from functools import cached_property
from math import prod

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from shapewise.dims import Dim
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Graph, Node, Signature
from shapewise.infer.kernels import Array, compute, has_kernel, may_round
from shapewise.infer.stored import index_tensor
from shapewise.io.source import Source
from shapewise.opkit.registry import find_operator
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.ops.common.spans import has_columns

# The rules of these carry bounds from their inputs to their output. Only the first kind does so for floats.
_MOVING = frozenset(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Cast"])
_ARITHMETIC = frozenset(["Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Concat", "Slice"])
_MAX_CHAIN = 200
# The elements that may be computed for one graph: so many, and so many more for each one that is stored.
_FREE_ELEMENTS, _ELEMENTS_PER_STORED = 1 << 24, 16


def index_sources(graph: Graph, opsets: Mapping[str, int]) -> dict[str, bool]:
    """The tensors that lead to an index, each with whether it is only moved on the way."""
    places: dict[Signature, Collection[int]] = {}
    for signature in {node.signature for node in graph.nodes}:
        operator = find_operator(signature.domain, signature.op_type, opsets.get(signature.domain, 1))
        if operator and (operator.indices or signature.bodies):
            places[signature] = operator.indices
    sources: dict[str, bool] = {}
    for node in reversed(graph.nodes) if places else ():
        if node.signature in places:
            for at in places[node.signature]:
                if at < len(node.inputs) and node.inputs[at]:
                    sources[node.inputs[at]] = True
            for body in node.signature.bodies.values():
                sources.update(dict.fromkeys(index_sources(body, opsets).keys() & body.captures, True))
        elif node.outputs and node.outputs[0] in sources:
            if node.op_type in _MOVING and node.inputs:
                sources[node.inputs[0]] = sources[node.outputs[0]] or sources.get(node.inputs[0], False)
            elif node.op_type in _ARITHMETIC:
                for name in filter(None, node.inputs):
                    sources.setdefault(name, False)
    return sources


class StoredIndices:
    """For one graph. It keeps what it computes, for the walks at other sizes."""

    def __init__(self, graph: Graph, opsets: Mapping[str, int], source: Source) -> None:
        self._graph, self._opset, self._source = graph, opsets.get("", 1), source
        self._computed: dict[str, Tensor | None] = {}
        self._allowance = _FREE_ELEMENTS
        self.sources = index_sources(graph, opsets)

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._graph.nodes for name in node.outputs}

    def refined(self, name: str, facts: Mapping[str, Fact], given: Container[str]) -> Fact:
        """The fact about one of `sources`, with its bounds if it is constant. What is `given` is not."""
        fact = facts[name]
        if not isinstance(fact, Tensor) or _has_bounds(fact) or (fact.dtype in FLOATS and not self.sources[name]):
            return fact
        chain: dict[str, None] = {}
        if not self._is_constant(name, facts, given, chain, 0):
            return fact
        if name not in self._computed:
            array = self._evaluate(list(chain), facts)
            self._computed[name] = None if array is None else index_tensor(fact.dtype, array)
        return self._computed[name] or fact

    def _is_constant(
        self, name: str, facts: Mapping[str, Fact], given: Container[str], chain: dict[str, None], depth: int
    ) -> bool:
        """Whether it can be computed exactly. It and all that it needs then join `chain`, in running order."""
        if not name or name in chain:
            return True
        if name in given or depth > _MAX_CHAIN or not _has_fixed_shape(facts.get(name)):
            return False
        node = self._producers.get(name)
        if node is None:
            if not isinstance(self._graph.initializers.get(name), TensorProto):
                return False
        elif node.signature.qualified_name != "Constant":
            inputs_are = (self._is_constant(each, facts, given, chain, depth + 1) for each in node.inputs)
            if not self._is_exact(node, facts) or not all(inputs_are):
                return False
        chain[name] = None
        return True

    def _is_exact(self, node: Node, facts: Mapping[str, Fact]) -> bool:
        inputs, outputs = _tensors(node.inputs, facts), _tensors(node.outputs, facts)
        if node.signature.domain or self._opset < 7 or not inputs or len(outputs) < len(node.outputs):
            return False
        rounds = outputs[0].dtype in FLOATS and may_round(node.op_type, outputs[0])
        return has_kernel(node.op_type, inputs, outputs) and not rounds

    def _evaluate(self, chain: list[str], facts: Mapping[str, Fact]) -> Array | None:
        """The last tensor of the chain. None where a data file is missing, or the work is too much."""
        arrays: dict[str, Array] = {}
        for name in chain:
            if name in arrays:
                continue
            node = self._producers.get(name)
            if node is None or node.op_type == "Constant":
                if (stored := self._stored(name, node)) is None:
                    return None
                arrays[name] = stored
                self._allowance += _ELEMENTS_PER_STORED * stored.size
                continue
            outputs = _tensors(node.outputs, facts)
            needed = sum(prod(output.fixed_shape) for output in outputs)
            if needed > self._allowance:
                return None
            self._allowance -= needed
            results = compute(node.proto, [arrays.get(each) for each in node.inputs], outputs, self._opset)
            if results is None:
                return None
            arrays.update(zip(node.outputs, results))
        return arrays[chain[-1]]

    def _stored(self, name: str, constant: Node | None) -> Array | None:
        if constant is None:
            initializer = self._graph.initializers[name]
            return self._source.array(initializer) if isinstance(initializer, TensorProto) else None
        attribute = next(iter(constant.signature.attributes.values()))
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._source.array(attribute.t)
            case AttributeProto.INT | AttributeProto.INTS:
                return np.array(helper.get_attribute_value(attribute), np.int64)
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                return np.array(helper.get_attribute_value(attribute), np.float32)
        return None


def _tensors(names: Iterable[str], facts: Mapping[str, Fact]) -> list[Tensor]:
    return [fact for name in names if isinstance(fact := facts.get(name), Tensor) and _has_fixed_shape(fact)]


def _has_fixed_shape(fact: Fact | None) -> bool:
    return fact is not None and fact.dims is not None and Dim not in map(type, fact.dims)


def _has_bounds(x: Tensor) -> bool:
    if x.values is not None:
        return None not in x.values
    return x.span is not None and (x.columns is not None or not has_columns(x.dims or ()))

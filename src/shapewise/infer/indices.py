"""The bounds of index tensors that a model stores, or computes from what it stores and from sizes.

The operator rules carry bounds through views and simple arithmetic. Where they have none, as after a Mod or for
a table of millions, a tensor that is on its way to be an index is read or computed here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from shapewise.dims import Dim
from shapewise.graph.dtypes import BOOL, FLOATS, INT32, INT64
from shapewise.graph.records import Graph, Node, Signature
from shapewise.infer.kernels import Array, compute, has_kernel, may_round
from shapewise.infer.stored import index_tensor
from shapewise.io.source import Source
from shapewise.opkit.registry import find_operator
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.ops.common.spans import has_columns

# These operators' rules pass bounds from inputs to output. For floats, only those in _MOVING do.
_MOVING = frozenset(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Cast"])
_ARITHMETIC = frozenset(["Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Concat", "Slice"])
_MAX_CHAIN = 200
# The budget of elements to compute for one graph: a fixed part, and a part for each stored element.
_FREE_ELEMENTS, _ELEMENTS_PER_STORED = 1 << 24, 16
_ELEMENTS_AT_SIZES = 1 << 22  # for one index that depends on sizes, which each walk computes again


@dataclass
class _Allowance:
    elements: int


def index_sources(graph: Graph, opsets: Mapping[str, int]) -> dict[str, bool]:
    """The tensors that an index is computed from. True for one that reaches it through no arithmetic."""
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
        self._allowance = _Allowance(_FREE_ELEMENTS)
        self.sources = index_sources(graph, opsets)

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._graph.nodes for name in node.outputs}

    def refined(self, name: str, facts: Mapping[str, Fact], given: Container[str]) -> Fact | None:
        """The fact about one of `sources`, with bounds added if it does not depend on the data.

        The inputs in `given` count as data, unless their values are known. Returns None where the bounds can be
        computed only once the symbols have sizes.
        """
        fact = facts[name]
        if not isinstance(fact, Tensor) or _has_bounds(fact) or (fact.dtype in FLOATS and not self.sources[name]):
            return fact
        if chain := self._chain(name, facts, given, is_start=lambda _: False):
            if name not in self._computed and all(_has_fixed_shape(facts[each]) for each in chain):
                self._computed[name] = self._evaluate(chain, facts, {}, self._allowance)
            return self._computed.get(name) or fact
        if not self.sources[name] or not (chain := self._chain(name, facts, given, is_start=_has_whole_values)):
            return fact
        starts = {each: facts[each].values or () for each in chain if _has_whole_values(facts[each])}
        is_symbolic = any(Dim in map(type, values) for values in starts.values())
        if is_symbolic or not all(_has_fixed_shape(facts[each]) for each in chain):
            return None
        arrays = {each: _array_of(facts[each]) for each in starts}
        return self._evaluate(chain, facts, arrays, _Allowance(_ELEMENTS_AT_SIZES)) or fact

    def _chain(
        self, name: str, facts: Mapping[str, Fact], given: Container[str], is_start: Callable[[Fact], bool]
    ) -> list[str]:
        """A tensor after all that it needs, in running order, back to stored tensors and those that `is_start` takes.

        Empty unless it can be computed exactly from those.
        """
        chain: dict[str, None] = {}

        def follow(name: str, depth: int) -> bool:
            if not name or name in chain:
                return True
            if depth > _MAX_CHAIN or not isinstance(fact := facts.get(name), Tensor) or fact.dims is None:
                return False
            node = self._producers.get(name)
            if is_start(fact):
                is_known = True
            elif name in given:
                is_known = False
            elif node is None:
                is_known = isinstance(self._graph.initializers.get(name), TensorProto)
            elif node.signature.qualified_name == "Constant":
                is_known = True
            else:
                is_known = self._is_exact(node, facts) and all(follow(each, depth + 1) for each in node.inputs)
            if is_known:
                chain[name] = None
            return is_known

        return list(chain) if follow(name, 0) else []

    def _is_exact(self, node: Node, facts: Mapping[str, Fact]) -> bool:
        inputs, outputs = _tensors(node.inputs, facts), _tensors(node.outputs, facts)
        if node.signature.domain or self._opset < 7 or not inputs or len(outputs) < len(node.outputs):
            return False
        rounds = outputs[0].dtype in FLOATS and may_round(node.op_type, outputs[0])
        return has_kernel(node.op_type, inputs, outputs) and not rounds

    def _evaluate(
        self, chain: list[str], facts: Mapping[str, Fact], arrays: dict[str, Array], allowance: _Allowance
    ) -> Tensor | None:
        """The last tensor of the chain. None where a data file is missing, or the work is too much."""
        for name in chain:
            if name in arrays:
                continue
            node = self._producers.get(name)
            if node is None or node.op_type == "Constant":
                if (stored := self._stored(name, node)) is None:
                    return None
                arrays[name] = stored
                allowance.elements += _ELEMENTS_PER_STORED * stored.size
                continue
            outputs = _tensors(node.outputs, facts)
            if not all(map(_has_fixed_shape, outputs)):
                return None
            needed = sum(prod(output.fixed_shape) for output in outputs)
            if needed > allowance.elements:
                return None
            allowance.elements -= needed
            results = compute(node.proto, [arrays.get(each) for each in node.inputs], outputs, self._opset)
            if results is None:
                return None
            arrays.update(zip(node.outputs, results))
        return index_tensor(facts[chain[-1]].dtype, arrays[chain[-1]])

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
    return [fact for name in names if isinstance(fact := facts.get(name), Tensor) and fact.dims is not None]


def _has_whole_values(fact: Fact) -> bool:
    """Whether its elements are known integers, as numbers or as formulas."""
    return fact.dtype in (INT32, INT64, BOOL) and fact.values is not None and None not in fact.values


def _array_of(fact: Fact) -> Array:
    shape = [int(size) for size in fact.dims or ()]
    return np.array(fact.values, helper.tensor_dtype_to_np_dtype(fact.dtype)).reshape(shape)


def _has_fixed_shape(fact: Fact | None) -> bool:
    return fact is not None and fact.dims is not None and Dim not in map(type, fact.dims)


def _has_bounds(x: Tensor) -> bool:
    if x.values is not None:
        return None not in x.values
    has_several_columns = has_columns(x.dims or ()) and x.shape[-1] != 1
    return x.span is not None and (x.columns is not None or not has_several_columns)

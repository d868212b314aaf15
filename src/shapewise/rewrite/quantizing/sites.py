"""The products and look-ups whose weights can be quantised, and why the other weights cannot."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from shapewise.analysis import SizedModel
from shapewise.graph.dtypes import FLOAT, FLOAT16, FLOATS, name_of
from shapewise.graph.records import Graph, Node

NARROWEST = 16  # rows or columns. With fewer, the scales take what the narrower type saves
_LISTS_WEIGHTS = 3  # the last IR version in which each weight is listed as an input, and cannot be fed
_TYPES = (FLOAT, FLOAT16)
# These hand on the numbers of their first input. Where hands on those of its others.
_PASSING_IDS = ("Cast", "Clip", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_FUSED_PRODUCT = "com.microsoft.FusedMatMul"
_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv")


@dataclass(frozen=True, eq=False)
class Stored:
    """A float tensor of the file that has two axes or more."""

    name: str
    tensor: TensorProto
    graph: Graph
    is_default: bool = False  # of an input


class Weight(NamedTuple):
    """A stored tensor as a node sees it, after any Transposes and Casts."""

    stored: Stored
    dtype: int
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.tensor.dims)[:: -1 if self.is_transposed else 1]

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    def transposed(self) -> Weight:
        return self._replace(is_transposed=not self.is_transposed)


class Site(NamedTuple):
    """A product or a Gather."""

    node: Node
    graph: Graph
    weight: Weight  # as [inputs, outputs] for a product. A table is as that of the product that it could be tied to

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"


class Survey:
    """`reasons` says why a stored tensor is needed in float. `ids` are the inputs that may hold token ids."""

    def __init__(self, model: SizedModel, ids: Collection[str]) -> None:
        self._fed = set(model.program.graph.inputs if model.source.proto.ir_version > _LISTS_WEIGHTS else ())
        self.sites: list[Site] = []
        self.reasons: dict[Stored, str] = {}
        self._visit(model.program.graph, ChainMap(), set(ids))

    def _visit(self, graph: Graph, outer: ChainMap[str, Weight | None], ids: set[str]) -> None:
        weights = outer.new_child(dict.fromkeys([*graph.inputs, *graph.initializers]))
        weights.update({each.name: Weight(each, each.tensor.data_type) for each in _stored_in(graph, self._fed)})
        for node in graph.nodes:
            if _passes_ids(node, ids):
                ids.add(node.outputs[0])
            first = weights.get(node.inputs[0]) if node.inputs else None
            if first and (seen := _seen_through(node, first)):
                weights[node.outputs[0]] = seen
                continue
            for at, name in enumerate(node.inputs):
                if weight := weights.get(name):
                    self._judge(node, at, weight, graph, ids)
            for body in node.signature.bodies.values():
                self._visit(body, weights, set(ids))
        for weight in filter(None, map(weights.get, graph.outputs)):
            self.reasons.setdefault(weight.stored, "it is an output")

    def _judge(self, node: Node, at: int, weight: Weight, graph: Graph, ids: set[str]) -> None:
        if reason := _objection_to_reader(node, at, ids) or _objection_to_weight(weight):
            self.reasons.setdefault(weight.stored, reason)
        else:
            is_by_rows = node.op_type == "Gather" or node.attribute("transB")
            self.sites.append(Site(node, graph, weight.transposed() if is_by_rows else weight))


def _stored_in(graph: Graph, fed: Collection[str]) -> Iterator[Stored]:
    constants = (node for node in graph.nodes if node.signature.qualified_name == "Constant")
    tensors = {**graph.initializers, **{node.outputs[0]: node.attribute("value") for node in constants}}
    for name, tensor in tensors.items():
        is_matrix = isinstance(tensor, TensorProto) and len(tensor.dims) > 1 and prod(tensor.dims) >= NARROWEST**2
        if is_matrix and tensor.data_type in FLOATS:
            yield Stored(name, tensor, graph, name in fed)


def _passes_ids(node: Node, ids: set[str]) -> bool:
    operator = node.signature.qualified_name
    return not ids.isdisjoint(
        node.inputs[1:] if operator == "Where" else node.inputs[:1] if operator in _PASSING_IDS else ()
    )


def _seen_through(node: Node, weight: Weight) -> Weight | None:
    operator = node.signature.qualified_name
    if operator == "Transpose" and len(weight.shape) == 2:
        return weight if node.attribute("perm") == [0, 1] else weight.transposed()
    if operator == "Cast" and node.attribute("to") in _TYPES:
        return weight._replace(dtype=node.attribute("to"))
    return weight if operator == "Identity" else None


def _objection_to_reader(node: Node, at: int, ids: set[str]) -> str | None:
    operator = node.signature.qualified_name
    if operator == _FUSED_PRODUCT and (node.attribute("transA") or node.attribute("transBatchA")):
        return "its FusedMatMul transposes the other operand"
    if operator in ("MatMul", "Gemm", _FUSED_PRODUCT):
        return None if at == 1 else "it is not the right operand of its product"
    if operator == "Gather":
        is_embedding = node.inputs[1] in ids and node.attribute("axis", 0) in (0, -2)
        return None if is_embedding else "it is a table that no token id looks up, as of positions"
    if node.op_type in _CONVOLUTIONS:
        return "a convolution is no faster in integers, unless quantize_static calibrates it on real data"
    if node.op_type == "QuantizeLinear":
        return "the graph quantises it already"
    return f"{node.op_type} reads it, and only the weights of MatMul, Gemm and Gather are quantised"


def _objection_to_weight(weight: Weight) -> str | None:
    if weight.stored.is_default:
        return "it is also an input, which a caller may replace"
    if weight.dtype not in _TYPES:
        return f"the kernels take float32 and float16, and it is {name_of(weight.dtype)}"
    if len(weight.shape) > 2:
        return "the kernels take one matrix, and it has more axes"
    if min(weight.shape) < NARROWEST:
        return f"it has under {NARROWEST} rows or columns"
    return None

"""The tensors that a model stores: how many parameters and bytes, and which node uses each first."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from onnx import SparseTensorProto, TensorProto

from shapewise.cost.placeholders import placeholder, quantized_bytes
from shapewise.cost.widths import Widths
from shapewise.dims import Size, total
from shapewise.graph.dtypes import BOOL, FLOAT, INT32, INT64, STRING
from shapewise.graph.records import Graph, Node, Signature
from shapewise.io.checkpoint import NOTHING
from shapewise.opkit.tensor import MAX_VALUES, Tensor
from shapewise.opkit.trace import Trace

LEARNT_KEY = "shapewise.learnt"  # on a tensor of which the source says whether it is a parameter: 1 or 0
_QUANTISED_READERS = ("Dequantize", "QLinear", "QGemm")


class Weights(NamedTuple):
    parameters: Size = 0
    nbytes: Size = 0


def _sum(weights: Iterable[Weights]) -> Weights:
    return Weights(*map(total, zip(*weights)))


class WeightSheet:
    """Each stored tensor counts once, however many nodes read it and whether or not its branch runs."""

    def __init__(self, trace: Trace, fixed: Collection[str], widths: Widths, functions: Iterable[Graph]) -> None:
        self._trace, self._fixed, self._widths, self._functions = trace, fixed, widths, functions
        self._logical = dict(_logical_counts(trace))
        self._constants: dict[Signature, Weights] = {}

    @cached_property
    def total(self) -> Weights:
        storage = self._widths.storage
        unused = Weights(0, self._widths.stored_bytes(storage.unused) if storage else 0)
        return _sum([*self.by_name.values(), *self._nested.values(), *map(self._all_in, self._functions), unused])

    @cached_property
    def by_node(self) -> list[Weights]:
        """A weight belongs to the first node that uses it at run time, even through load-time nodes."""
        nodes = self._trace.graph.nodes
        owners: dict[str, Node] = {}
        for node in reversed(nodes):
            owner = next((owners[name] for name in node.outputs if name in owners), node)
            owners.update((name, owner) for name in node.reads if name in self._fixed and owner is node)
            if owner is not node:
                owners.update(dict.fromkeys(node.reads, owner))
        owned: dict[Node, list[Weights]] = {node: [weights] for node, weights in self._nested.items()}
        for name, weights in self.by_name.items():
            if name in owners:
                owned.setdefault(owners[name], []).append(weights)
        return [_sum(owned.get(node, ())) for node in nodes]

    @cached_property
    def load_bytes(self) -> Size:
        """The bytes that load-time nodes make and the run then needs."""
        graph, facts = self._trace.graph, self._trace.facts
        needed = set(graph.outputs)
        sizes = []
        for node, step in zip(reversed(graph.nodes), reversed(self._trace.steps)):
            if not all(name in self._fixed for name in node.outputs):
                needed.update(node.reads)
            elif kept := [name for name in node.outputs if name in needed]:
                if step.operator and step.operator.view:
                    needed.update(node.inputs[:1])
                elif not is_constant(node):
                    sizes += [
                        placeholder("bytes", str(node.index)) if (n := self._widths.nbytes(facts[name])) is None else n
                        for name in kept
                    ]
        if self._widths.storage:  # the buffers that a checkpoint's files do not hold
            made = (name for name in graph.initializers if self.by_name[name].nbytes == 0)
            sizes += [self._widths.nbytes(facts[name]) or 0 for name in made]
        return total(sizes)

    @cached_property
    def by_name(self) -> dict[str, Weights]:
        """Those of the main graph."""
        own = {name: weights for name, weights in self._stored(self._trace.graph) if name in self._fixed}
        for at, name in enumerate(own if self._widths.storage else ()):
            stored = self._widths.stored.get(name, NOTHING)
            nbytes = quantized_bytes(at) if stored is None else self._widths.stored_bytes(stored)
            own[name] = own[name]._replace(nbytes=nbytes)
        return own

    @cached_property
    def _nested(self) -> dict[Node, Weights]:
        nodes = (node for node in self._trace.graph.nodes if node.signature.bodies)
        return {node: _sum(map(self._all_in, node.signature.bodies.values())) for node in nodes}

    def _all_in(self, graph: Graph) -> Weights:
        inner = (self._all_in(body) for node in graph.nodes for body in node.signature.bodies.values())
        return _sum([*(weights for _, weights in self._stored(graph)), *inner])

    def _stored(self, graph: Graph) -> Iterator[tuple[str, Weights]]:
        for name, proto in graph.initializers.items():
            yield name, self._unpacked(name, _measure(proto, self._widths))
        for node in graph.nodes:
            if is_constant(node):
                if node.signature not in self._constants:
                    self._constants[node.signature] = _measure_constant(node.signature, self._widths)
                yield node.outputs[0], self._unpacked(node.outputs[0], self._constants[node.signature])

    def _unpacked(self, name: str, weights: Weights) -> Weights:
        return Weights(self._logical[name], weights.nbytes) if name in self._logical else weights


def is_constant(node: Node) -> bool:
    return node.signature.op_type == "Constant" and not node.signature.domain and len(node.outputs) == 1


def _logical_counts(trace: Trace) -> Iterator[tuple[str, Size]]:
    """Parameter counts that only a tensor's consumer knows, as for packed weights and int32 biases."""
    for node, step in zip(trace.graph.nodes, trace.steps):
        if node.signature.op_type.startswith(_QUANTISED_READERS):
            for name, fact in zip(node.inputs, step.inputs):
                if isinstance(fact, Tensor) and fact.dtype == INT32 and fact.dims:
                    yield name, fact.size
        if step.packed:
            yield from ((node.inputs[at], count) for at, count in step.packed.items())
        for body in step.bodies:
            outer = dict(zip(body.trace.graph.inputs, node.inputs)) if body.is_call else {}
            yield from ((outer.get(name, name), count) for name, count in _logical_counts(body.trace))


def _measure(proto: TensorProto | SparseTensorProto, widths: Widths) -> Weights:
    data = proto.values if isinstance(proto, SparseTensorProto) else proto
    if data.data_type == STRING:
        return Weights(0, sum(map(len, data.string_data)))
    weights = _measure_shape(widths.dtype(data.data_type), tuple(proto.dims[:]))
    for entry in data.metadata_props:
        if entry.key == LEARNT_KEY:
            return Weights(prod(proto.dims) * (entry.value == "1"), weights.nbytes)
    return weights


@lru_cache(1024)
def _measure_shape(dtype: int, shape: tuple[int, ...]) -> Weights:
    tensor = Tensor(dtype, shape)
    # Indices, shapes, masks and scalars are stored too, but they are not learnt parameters.
    learnt = tensor.dtype not in (INT64, BOOL, STRING) and not (tensor.dtype == INT32 and tensor.size <= MAX_VALUES)
    nbytes = tensor.nbytes
    return Weights(tensor.size if learnt and tensor.rank else 0, 0 if nbytes is None else nbytes)


def _measure_constant(signature: Signature, widths: Widths) -> Weights:
    def measure(name: str) -> Weights:
        attribute = signature.attributes[name]
        if name in ("value", "sparse_value"):
            return _measure(attribute.t if name == "value" else attribute.sparse_tensor, widths)
        if name.startswith("value_string"):
            return Weights(0, len(attribute.s) + sum(map(len, attribute.strings)))
        count = len(attribute.ints or attribute.floats) if name.endswith("s") else 1
        return _measure(TensorProto(data_type=FLOAT if "float" in name else INT64, dims=[count]), widths)

    weights = _sum(map(measure, signature.attributes))
    return Weights(0, weights.nbytes) if weights.parameters == 1 else weights  # a literal, such as an epsilon

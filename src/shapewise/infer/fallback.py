"""What can be said of a node without a rule: from its function body, ONNX's inference, or the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Protocol

import onnx
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, defs, helper

from shapewise.dims import Dim, Size, parse
from shapewise.errors import LimitError, UsageError
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.infer.inputs import declared_dims, shaped
from shapewise.infer.lineage import Lineage
from shapewise.opkit.containers import from_type
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Findings

_ONNX_REFUSES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


class Inventor(Protocol):
    findings: Findings

    def unknown(self, node: Node, tag: int, low: int, high: Size | None) -> Dim: ...
    def named_unknown(self, node: Node, name: str) -> Dim: ...


def _schema(node: Node, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(node.op_type, min(opset, 2**31 - 1), node.signature.domain)
    except defs.SchemaError:
        return None


def _standalone(node: Node) -> NodeProto:
    """The node with its attribute references filled in, and its inputs named by place."""
    inputs = [name and f"input{at}" for at, name in enumerate(node.inputs)]
    proto = helper.make_node(node.op_type, inputs, node.outputs, domain=node.signature.domain)
    for name, attribute in node.signature.attributes.items():
        proto.attribute.append(attribute)
        proto.attribute[-1].name = name
    return proto


def schema_function(node: Node, inputs: Sequence[Fact | None], opset: int) -> FunctionProto | None:
    """The body by which the installed ONNX defines an operator, if it has one."""
    schema: Any = _schema(node, opset)  # onnx's stubs leave out the function bodies
    if schema is None:
        return None
    if schema.has_function:
        function = FunctionProto()
        function.CopyFrom(schema.function_body)
    elif schema.has_context_dependent_function:
        types = [(fact.type_proto() if fact else TypeProto()).SerializeToString() for fact in inputs]
        try:
            body = schema.get_context_dependent_function(_standalone(node).SerializeToString(), types)
        except _ONNX_REFUSES:
            return None
        function = FunctionProto.FromString(body)
    else:
        return None
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    # A body is built for the outputs that the node names, but lists them all.
    made = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in made else "" for name in function.output]
    return function if function.node else None


class Fallback:
    def __init__(self, graph: Graph, opsets: Mapping[str, int], symbols: Mapping[str, Size], walk: Inventor) -> None:
        self._graph, self._opsets, self._symbols, self._walk = graph, opsets, symbols, walk
        self._tags = count(1000)  # clear of the tags that a rule used before it gave up
        # After an unknown operator, the file's declared shapes are all that we have. Elsewhere they are not used: a
        # rank that we cannot settle may really vary, and the file shows only the one that the exporter saw.
        self.behind_gap = Lineage(graph)
        self.behind_declared = Lineage(graph)  # what follows from a size that only the file gives

    def outputs(self, node: Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        sizes = {str(size): size for fact in inputs if fact for size in fact.dims or () if isinstance(size, Dim)}
        inferred = self._inferred(node, inputs)
        facts = []
        for at, name in enumerate(node.outputs):
            proto = inferred.get(name, TypeProto())
            fact, dims = from_type(proto), declared_dims(proto)
            if dims is not None:
                known = [sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
                fact = shaped(fact, self._completed(node, at, known))
            facts.append(fact)
        return facts

    def _inferred(self, node: Node, inputs: Sequence[Fact | None]) -> dict[str, TypeProto]:
        schema = _schema(node, self._opsets.get(node.signature.domain, 1))
        if schema is None or node.signature.bodies:
            return {}
        named = {f"input{at}": fact for at, fact in enumerate(inputs) if fact is not None}
        if any(isinstance(fact, Tensor) and fact.dtype == UNDEFINED for fact in named.values()):
            return {}
        types = {name: fact.type_proto() for name, fact in named.items()}
        opsets = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        try:
            data = {
                name: helper.make_tensor(name, fact.dtype, fact.fixed_shape, fact.ints)
                for name, fact in named.items()
                if isinstance(fact, Tensor) and fact.ints
            }
            return onnx.shape_inference.infer_node_outputs(schema, _standalone(node), types, data, None, opsets)
        except _ONNX_REFUSES:
            return {}

    def declared(self, node: Node, at: int, fact: Fact) -> Fact:
        """An output of unknown rank, with what the file declares for it."""
        proto = self._declared.get(node.outputs[at])
        if proto is None or not isinstance(fact, Tensor):
            return fact
        if fact.dtype == UNDEFINED:
            fact = from_type(proto)
        dims = declared_dims(proto)
        if dims is None or not self.behind_gap.reaches(node):
            return fact
        return shaped(fact, self._completed(node, at, [None] * len(dims)))

    def _completed(self, node: Node, at: int, known: Sequence[Size | None]) -> list[Size]:
        """A shape whose open dimensions are as the file declares, or else unknowns."""
        name = node.outputs[at]
        trusted = self.behind_gap.reaches(node) and name in self._declared
        hints = declared_dims(self._declared[name]) if trusted else None
        if hints is None or len(hints) != len(known):
            hints = [None] * len(known)
        elif None in known or not known:
            self._walk.findings.assumptions.append(f"tensor {name!r} has the shape that the file declares")
        return [self._meaning(node, name, hint) if size is None else size for size, hint in zip(known, hints)]

    def _meaning(self, node: Node, tensor: str, hint: int | str | None) -> Size:
        if hint is None:
            return self._walk.unknown(node, next(self._tags), 0, None)
        try:
            size = parse(hint, self._symbols) if isinstance(hint, str) else hint
        except (UsageError, LimitError):
            return self._walk.named_unknown(node, str(hint))
        self.behind_declared.mark(tensor)
        return size

    @cached_property
    def _declared(self) -> dict[str, TypeProto]:
        proto = self._graph.proto
        outputs = proto.output if isinstance(proto, GraphProto) else ()
        return {value.name: value.type for value in (*proto.value_info, *outputs) if value.HasField("type")}

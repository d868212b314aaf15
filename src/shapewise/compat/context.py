"""onnx-light's inference in steps: work out a model's shapes, then write them, and metadata, into it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from shapewise.analysis.metadata import write_metadata, write_tags
from shapewise.api.analysis import Analysis, analyze
from shapewise.compat.descriptors import SymTensor, derive_alone
from shapewise.errors import UsageError
from shapewise.graph.build import standard
from shapewise.graph.metadata import subgraphs
from shapewise.graph.records import Graph
from shapewise.opkit.tensor import Fact

Kind = TypeVar("Kind")


class ShapesContext:
    """The type and shape of each tensor, as `compute_shape_model` found them or as they were set."""

    def __init__(self) -> None:
        self.analysis: Analysis | None = None
        self._opsets: dict[str, int] = {}
        self._set: dict[str, SymTensor] = {}

    def clear(self) -> None:
        self.analysis, self._set = None, {}

    def set_opset_version(self, domain: str, version: int) -> None:
        self._opsets[standard(domain)] = version

    def has_opset_version(self, domain: str) -> bool:
        return standard(domain) in self._opsets

    def opset_version(self, domain: str) -> int:
        return self._opsets[standard(domain)]

    @property
    def _derived(self) -> Mapping[str, Fact]:
        return self.analysis.inner.trace.facts if self.analysis else {}

    def names(self) -> list[str]:
        return list({**self._derived, **self._set})

    def has(self, name: str) -> bool:
        return name in self._set or name in self._derived

    def get(self, name: str) -> SymTensor:
        if name in self._set:
            return self._set[name]
        if self.analysis is None:
            raise UsageError(f"nothing is known of {name!r}: call run_model first, or compute_shape_model")
        return SymTensor.from_fact(self.analysis.inner.fact(name))

    def set(self, name: str, tensor: SymTensor) -> None:
        self._set[name] = _require(tensor, SymTensor)

    def compute_shape_model(self, model: object, prefill_with_value_info_output: bool = False) -> None:
        """Analyse the model, which is left as it is. Declared shapes serve only where nothing else does."""
        self.clear()  # a failure must not leave an earlier model's result behind
        self.analysis = analyze(model)
        self._opsets |= self.analysis.inner.program.opsets

    def compute_shape_graph(self, graph: GraphProto, functions: Iterable[FunctionProto] = ()) -> None:
        imports = [helper.make_opsetid(*each) for each in self._all_opsets().items()]
        self.compute_shape_model(helper.make_model(graph, opset_imports=imports, functions=list(functions)))

    def compute_shape_node(self, node: NodeProto) -> None:
        """Work out a node's outputs from what is known of its inputs."""
        inputs = {name: self.get(name).to_fact(name) for name in node.input if name}
        facts = derive_alone(node, inputs, self._all_opsets()).trace.facts
        self._set |= {name: SymTensor.from_fact(facts[name]) for name in node.output if name}

    def _all_opsets(self) -> dict[str, int]:
        return {"": defs.onnx_opset_version(), **self._opsets}

    def apply_inferred_shapes_to_model(self, model: ModelProto) -> None:
        self.apply_inferred_shapes_to_graph(_require(model, ModelProto).graph)

    def apply_inferred_shapes_to_graph(self, graph: GraphProto) -> None:
        """Write every tensor's type and shape into `graph` itself."""
        if self.analysis or not self._set:
            _analysis_of(self, graph).inner.annotate_in_place(graph)
        declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
        for name in (*declared, *(name for node in graph.node for name in node.output if name not in declared)):
            if name in self._set:
                value = declared[name] if name in declared else graph.value_info.add(name=name)
                value.type.CopyFrom(self._set[name].to_fact(name).type_proto())


def _analysis_of(ctx: ShapesContext, graph: GraphProto) -> Analysis:
    if ctx.analysis is None:
        raise UsageError("the context is empty: call compute_shape_model first")
    if not _is_same(ctx.analysis.inner.program.graph, graph):
        raise UsageError("the context was computed for another graph: call compute_shape_model on this model")
    return ctx.analysis


def compute_shape_model(ctx: ShapesContext, model: ModelProto, prefill_with_value_info_output: bool = False) -> None:
    """Analyse the model, which is left as it is."""
    _require(ctx, ShapesContext).compute_shape_model(model)


def apply_inferred_shapes_to_model(ctx: ShapesContext, model: ModelProto) -> None:
    """Write every tensor's type and shape into `model` itself."""
    _require(ctx, ShapesContext).apply_inferred_shapes_to_model(model)


def write_inplace_reuse_to_metadata(ctx: ShapesContext, graph: GraphProto) -> None:
    """Note on each node the input that it may overwrite, and the tensors that nothing reads after it."""
    analysis = _analysis_of(_require(ctx, ShapesContext), _require(graph, GraphProto))
    write_metadata(graph, analysis.inner.derivation, analysis.inner.figure, tags=False, reuse=True, cost=False)


def write_value_and_node_tags_to_metadata(graph: GraphProto) -> None:
    """Tag the nodes and values of a graph, which may be a subgraph, as shape, axes, weight or ambiguous."""
    write_tags(_require(graph, GraphProto))


def _require(argument: Kind, kind: type[Kind]) -> Kind:
    if not isinstance(argument, kind):
        raise UsageError(f"expected a {kind.__name__}, not {type(argument).__name__}")
    return argument


def _is_same(known: Graph, proto: GraphProto) -> bool:
    """Whether the operators and their wiring are the same."""
    ends = [[value.name for value in side] for side in (proto.input, proto.output)]
    if len(known.nodes) != len(proto.node) or ends != [known.inputs, known.outputs]:
        return False
    for node in known.nodes:
        other = proto.node[node.index]
        if (node.op_type, [*node.inputs], [*node.outputs]) != (other.op_type, other.input[:], other.output[:]):
            return False
        bodies = dict(subgraphs(other.attribute))
        if not all(name in bodies and _is_same(body, bodies[name]) for name, body in node.signature.bodies.items()):
            return False
    return True

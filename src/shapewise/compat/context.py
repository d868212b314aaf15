"""onnx-light's inference in steps: work out a model's shapes, then write them, and metadata, into it."""

from __future__ import annotations

from typing import TypeVar

from onnx import GraphProto, ModelProto

from shapewise.analysis import Analysis, analyze
from shapewise.analysis.metadata import write_metadata, write_tags
from shapewise.errors import UsageError
from shapewise.graph.metadata import subgraphs
from shapewise.graph.records import Graph

Kind = TypeVar("Kind")


class ShapesContext:
    """Holds what `compute_shape_model` found."""

    def __init__(self) -> None:
        self._analysis: Analysis | None = None

    def _analysis_of(self, graph: GraphProto) -> Analysis:
        if self._analysis is None:
            raise UsageError("the context is empty: call compute_shape_model first")
        if not _is_same(self._analysis._program.graph, graph):
            raise UsageError("the context was computed for another graph: call compute_shape_model on this model")
        return self._analysis


def compute_shape_model(ctx: ShapesContext, model: ModelProto) -> None:
    """Analyse the model, which is left as it is."""
    _require(ctx, ShapesContext)._analysis = None  # a failure must not leave an earlier model's result behind
    ctx._analysis = analyze(model)


def apply_inferred_shapes_to_model(ctx: ShapesContext, model: ModelProto) -> None:
    """Write every tensor's type and shape into `model` itself."""
    _require(ctx, ShapesContext)._analysis_of(_require(model, ModelProto).graph)._annotate_in_place(model)


def write_inplace_reuse_to_metadata(ctx: ShapesContext, graph: GraphProto) -> None:
    """Note on each node the input that it may overwrite, and the tensors that nothing reads after it."""
    analysis = _require(ctx, ShapesContext)._analysis_of(_require(graph, GraphProto))
    write_metadata(graph, analysis._derivation, analysis._figure, tags=False, reuse=True, cost=False)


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

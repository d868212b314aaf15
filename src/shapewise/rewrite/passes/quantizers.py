"""What onnxruntime's quantisers need of a result, and what its user must know about them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, helper

from shapewise.analysis import SizedModel
from shapewise.graph.dtypes import UNDEFINED
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Trace
from shapewise.results.pass_report import Report, Section
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.request import Done, Request

_STANDARD_DOMAINS = ("", "ai.onnx")
_RUNTIME_DOMAIN = "com.microsoft"
_ADVICE = (
    "onnxruntime's quantize_dynamic takes standard Attention for its own operator, and writes a QAttention that cannot"
    ' load. Give it op_types_to_quantize=["MatMul", "Gather", "Conv", "LSTM"], or quantise first, or use'
    " --target onnxruntime."
)


@dataclass(frozen=True)
class QuantizerAdvice(Report):
    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"quantizer_advice": _ADVICE}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        yield Section("If you quantise this result", notes=[_ADVICE])


def prepare_for_quantizers(model: SizedModel, request: Request) -> Done | None:
    """The last pass, so that it sees the nodes of all the others."""
    nodes = _nodes_of(model.source.proto)
    if any(node.domain == _RUNTIME_DOMAIN for node in nodes):
        _declare_types(model.trace)
    is_quantised = request.quantize or any(node.op_type == "MatMulInteger" for node in nodes)
    if _has_standard_attention(nodes) and not is_quantised:
        return Done(model, QuantizerAdvice())
    return None


def _nodes_of(model: ModelProto) -> list[NodeProto]:
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def _has_standard_attention(nodes: list[NodeProto]) -> bool:
    return any(node.op_type == "Attention" and node.domain in _STANDARD_DOMAINS for node in nodes)


def _declare_types(trace: Trace) -> None:
    """quantize_dynamic takes types from ONNX's inference, which stops at onnxruntime's own operators.

    The graph is changed in place. An earlier pass made that copy, and its analysis holds as it is.
    No shape is declared, since that would change what onnxruntime fuses and which buffers it shares.
    """
    graph = trace.graph.proto
    if not isinstance(graph, GraphProto):  # the body of a function
        return
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    for node, step in zip(trace.graph.nodes, trace.steps):
        for body in step.bodies:
            _declare_types(body.trace)
        for name, fact in zip(node.outputs, step.outputs) if node.signature.domain == _RUNTIME_DOMAIN else ():
            if name and name not in declared and isinstance(fact, Tensor) and fact.dtype != UNDEFINED:
                graph.value_info.append(helper.make_tensor_value_info(name, fact.dtype, None))

"""Keeping onnxruntime from fusing a residual Add into the layer norm after it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from operator import gt

import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto, NodeProto

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import LazyModel
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import Selection, rule
from shapewise.rewrite.engine.validity import without_weights
from shapewise.rewrite.options import ONNXRUNTIME
from shapewise.rewrite.order import Stage
from shapewise.rewrite.request import Done, Request
from shapewise.rewrite.rules.runtime.barriers import RANK, is_layer_norm, needs_barrier, with_barrier


@rule("NormApart", "Add")
def norm_apart(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Put a free Reshape between an Add and its layer norm, which onnxruntime would fuse into a slower kernel."""
    return with_barrier(edit, edit.add("Add", *node.inputs)) if needs_barrier(edit, node.outputs[0]) else None


def keep_norms_apart(model: SizedModel, request: Request) -> Done | None:
    """The rule runs late and alone, so that other passes do not meet its Reshapes, and their sums get one too."""
    chosen, proto = request.selection.get("NormApart"), model.source.proto
    if chosen is None or not any(map(_sums_before_norms, graphs_in(proto.graph))):
        return None
    # Other runtimes gain nothing, so for them it only keeps onnxruntime from fusing more than it did in the original.
    is_wanted = request.options.runtime == ONNXRUNTIME or chosen.name in request.selection.named
    if not is_wanted and not _fuses_more(proto, request.before.source.proto):
        return None
    alone = Selection([replace(chosen, stage=Stage.KERNELS)], frozenset(), frozenset())
    outcome = Attempts(request.before, model, alone, Pricing(request.sizes), request.options).best_outcome()
    tally = Tally(outcome.report.applied, outcome.report.skipped)
    return Done(LazyModel(outcome.source) if tally.applied else model, tally)


def _sums_before_norms(graph: GraphProto) -> list[NodeProto]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node.op_type)
    return [node for node in graph.node if node.op_type == "Add" and is_layer_norm(readers[node.output[0]])]


def _fuses_more(result: ModelProto, original: ModelProto) -> bool:
    after = _fused_on_loading(result)
    if any(node.op_type == "MatMulInteger" for node in result.graph.node):
        after = after[0], 0  # it has been through the quantiser already
    return any(after) and any(map(gt, after, _fused_on_loading(original)))


def _fused_on_loading(model: ModelProto) -> tuple[int, int]:
    """The sums that onnxruntime knows not to broadcast: in this file, and in what quantize_dynamic makes of it.

    Both run ONNX's shape inference, but only the quantiser keeps the names that it makes up for unknown sizes.
    """
    try:
        shapes = _declared_shapes(onnx.shape_inference.infer_shapes(without_weights(model)))
    except onnx.shape_inference.InferenceError:
        return 0, 0
    given = {size for shape in _declared_shapes(model).values() for size in shape}
    sums = (node.input for graph in graphs_in(model.graph) for node in _sums_before_norms(graph))
    pairs = ((shapes.get(terms[0], []), shapes.get(terms[-1])) for terms in sums)
    known = [left for left, right in pairs if left == right and len(left) == RANK and all(left)]
    return sum(all(isinstance(size, int) or size in given for size in shape) for shape in known), len(known)


def _declared_shapes(model: ModelProto) -> dict[str, list[int | str]]:
    values = (value for graph in graphs_in(model.graph) for value in (*graph.input, *graph.value_info, *graph.output))
    return {value.name: [x.dim_value or x.dim_param for x in value.type.tensor_type.shape.dim] for value in values}

"""Inlining the local functions that are to be fused or tiled. A function's shapes are known only where it is called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import NodeProto, inliner

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import opset_of, with_proto
from shapewise.graph.build import opsets_of, standard
from shapewise.graph.metadata import subgraphs
from shapewise.rewrite.engine.preparation import plain_copy
from shapewise.rewrite.options import has_attention_kernel
from shapewise.rewrite.request import Done, Request


def inline_functions(model: SizedModel, request: Request) -> Done | None:
    """All for a budget or to quantise, and otherwise those that hold a Softmax. None of another opset."""
    fuses = request.selection.get("Attention") and has_attention_kernel(request.options, opset_of(model))
    needs_all = request.budget is not None or request.quantize is not None
    if not fuses and not needs_all:
        return None
    proto = model.source.proto
    opsets = opsets_of(proto.opset_import)
    calls = {
        (function.domain, function.name): set(_operators(function.node))
        for function in proto.functions
        if all(opsets.get(domain) == version for domain, version in opsets_of(function.opset_import).items())
    }
    holding = set(calls) if needs_all else {("", "Softmax")}
    while callers := {name for name, called in calls.items() if name not in holding and called & holding}:
        holding |= callers
    chosen = sorted(holding & calls.keys())
    return Done(with_proto(model, inliner.inline_selected_functions(plain_copy(proto), chosen))) if chosen else None


def _operators(nodes: Iterable[NodeProto]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        yield standard(node.domain), node.op_type
        for _, body in subgraphs(node.attribute):
            yield from _operators(body.node)

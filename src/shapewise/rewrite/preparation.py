"""What happens to a model before the rules run, and after."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
from onnx import ModelProto

from shapewise.analysis import Analysis
from shapewise.analysis.core import analysis_of
from shapewise.graph.source import Source
from shapewise.rewrite.surgery import is_read
from shapewise.rewrite.workspace import Workspace

_STALE_KEYS = ("onnx_light.", "shapewise.")  # what they say of costs and buffers no longer holds
_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def prepared(source: Source, fix: Mapping[str, object], opset: int | None) -> Analysis:
    """The analysis of the model at its new opset, with the fixed sizes written into it."""
    analysis = analysis_of(source)
    if fix:
        analysis = analysis_of(replace(source, proto=analysis.at(fix)._annotated(False, False, False)))
    return analysis


def finished(workspace: Workspace) -> ModelProto:
    model = workspace.model
    for value in workspace.orphans:
        if value.is_initializer() and value.graph is not None and not is_read(value):
            del value.graph.initializers[value.name or ""]
    for graph in model.graphs():
        for node in graph:
            for holder in (node, *node.outputs):
                for key in [key for key in holder.metadata_props if key.startswith(_STALE_KEYS)]:
                    del holder.metadata_props[key]
        if any(not value.is_graph_input() for value in graph.initializers.values()):
            model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    return ir.to_proto(model)

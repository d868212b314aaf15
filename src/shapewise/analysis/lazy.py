"""A SizedModel that is walked only once something other than its source is read."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from shapewise.analysis.model import SizedModel, model_of
from shapewise.graph.build import opsets_of
from shapewise.io.source import Source


def with_proto(model: SizedModel, proto: ModelProto) -> SizedModel:
    """The lazy analysis of a rewritten copy, whose weights stay where `model` has them."""
    return LazyModel(replace(model.source, proto=proto))


def opset_of(model: SizedModel) -> int:
    """Of the standard domain. It needs no walk."""
    return opsets_of(model.source.proto.opset_import).get("", 1)


class LazyModel(SizedModel):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getattr__(self, name: str) -> object:
        """Python calls this for a missing attribute, as all but `source` are before the walk."""
        if not name.startswith("__") and "trace" not in vars(self):
            vars(self).update(vars(model_of(self.source)))
        return object.__getattribute__(self, name)

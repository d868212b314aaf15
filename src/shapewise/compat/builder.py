"""yobx's way to optimise a model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from shapewise import rewrite
from shapewise.graph.save import save
from shapewise.graph.source import Source, load


@dataclass
class OptimizationOptions:
    """`patterns` selects rules as for `sw.optimize`; None selects none. `verbose` prints what applied."""

    patterns: str | Sequence[str | rewrite.RewriteRule] | None = "default"
    verbose: int = 0


class ExportArtifact:
    def __init__(self, proto: ModelProto, source: Source | None = None) -> None:
        self.proto = proto
        self._source = source or Source(proto)  # knows where the data files are

    def save(self, path: str | os.PathLike[str]) -> None:
        save(self.proto, replace(self._source, proto=self.proto), path)


class GraphBuilder:
    """Shapes are always inferred, whatever `infer_shapes_options` says."""

    def __init__(
        self,
        model: object,
        infer_shapes_options: object = False,
        optimization_options: OptimizationOptions | None = None,
    ) -> None:
        self._model, self._source = model, load(model)
        self.optimization_options = optimization_options or OptimizationOptions()

    def to_onnx(self, optimize: bool = True) -> ExportArtifact:
        options = self.optimization_options
        if not optimize or not options.patterns:
            copy = ModelProto()
            copy.CopyFrom(self._source.proto)
            return ExportArtifact(self._source.with_weights(copy), self._source)
        result = rewrite.optimize(self._model, options.patterns)
        for name, count in result.applied.items() if options.verbose else ():
            print(f"{name}: {count}", file=sys.stderr)
        return ExportArtifact(result.model, self._source)

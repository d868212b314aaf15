"""yobx's way to optimise a model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from onnx import ModelProto

from shapewise.api import optimizing
from shapewise.compat.pattern_names import as_our_rules, target_of
from shapewise.errors import UsageError
from shapewise.io.save import save
from shapewise.io.source import Source, load
from shapewise.rewrite.engine.registry import RewriteRule

# What yobx does whatever the patterns, by the option that switches it off.
_CLEAN_UP = {
    "remove_unused": ("DeadCode",),
    "remove_identity": ("Identity",),
    "remove_duplicated_shape": ("CommonSubexpression",),
    "constant_fusing": ("Constant", "DuplicateInitializer"),
    "constant_folding": ("ConstantFolding",),
}


@dataclass
class OptimizationOptions:
    """`patterns` selects rules by yobx's names or ours; with None there is only the clean-up.

    `verbose` prints what applied. Each part of the clean-up is on or off as its option says. Left at None,
    it comes with the patterns that hold it.
    """

    patterns: str | Sequence[str | RewriteRule] | None = "default"
    verbose: int = 0
    _: KW_ONLY
    remove_unused: bool | None = None
    remove_identity: bool | None = None
    remove_duplicated_shape: bool | None = None
    constant_fusing: bool | None = None
    constant_folding: bool | None = None
    # These steer yobx's own search, and change nothing here.
    max_iter: int = -1
    recursive: bool = False
    processor: str = "CPU"
    verifies: bool = False


def _patterns(options: OptimizationOptions) -> list[str | RewriteRule]:
    return [options.patterns] if isinstance(options.patterns, str) else list(options.patterns or ())


def _rules(options: OptimizationOptions) -> list[str | RewriteRule]:
    rules: list[str | RewriteRule] = []
    for pattern in _patterns(options):
        rules += as_our_rules(pattern) if isinstance(pattern, str) else [pattern]
    for option, names in _CLEAN_UP.items():
        is_wanted = getattr(options, option)
        if is_wanted is None and not options.patterns:
            is_wanted = option in ("remove_unused", "remove_identity")
        if is_wanted or (is_wanted is not None and options.patterns):
            rules += [name if is_wanted else f"-{name}" for name in names]
    return rules


class ExportArtifact:
    """Stands for its `proto`, whose fields and methods it has too."""

    def __init__(self, proto: ModelProto, source: Source | None = None) -> None:
        self.proto = proto
        self._source = source or Source(proto)  # knows where the data files are

    def __getattr__(self, name: str) -> Any:
        if name == "proto" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.proto, name)

    def get_proto(self, include_weights: bool = True) -> ModelProto:
        return self.proto

    @property
    def source(self) -> Source:
        return replace(self._source, proto=self.proto)

    def save(self, path: str | os.PathLike[str]) -> None:
        save(self.proto, self.source, path)


class GraphBuilder:
    """Shapes are always inferred, whatever `infer_shapes_options` says."""

    def __init__(
        self,
        model: object,
        infer_shapes_options: object = False,
        optimization_options: OptimizationOptions | None = None,
        *,
        verbose: int = 0,
    ) -> None:
        self._model = model.source if isinstance(model, ExportArtifact) else model
        self._source, self.verbose = load(self._model), verbose
        self.optimization_options = optimization_options or OptimizationOptions()

    def to_onnx(self, optimize: bool = True, *, large_model: bool = False, inline: bool = False) -> ExportArtifact:
        """`large_model` is not needed: `save` moves the weights of a model over 2 GB to a data file by itself."""
        if inline and self._source.proto.functions:
            raise UsageError("to_onnx does not inline local functions: use onnx.inliner first")
        options = self.optimization_options
        if not optimize or not (rules := _rules(options)):
            copy = ModelProto()
            copy.CopyFrom(self._source.proto)
            return ExportArtifact(self._source.with_weights(copy), self._source)
        target = target_of(",".join(each for each in _patterns(options) if isinstance(each, str)))
        result = optimizing.optimize(self._model, rules, target=target)
        for name, count in result.applied.items() if options.verbose or self.verbose else ():
            print(f"{name}: {count}", file=sys.stderr)
        return ExportArtifact(result.model, self._source)

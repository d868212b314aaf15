"""`optimize`, and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from onnx import ModelProto

from shapewise.analysis import Analysis
from shapewise.analysis.core import analysis_of
from shapewise.graph.save import save
from shapewise.graph.source import Source, load
from shapewise.rewrite.driver import Driver
from shapewise.rewrite.preparation import finished, prepared
from shapewise.rewrite.pricing import Pricing
from shapewise.rewrite.registry import RewriteRule, select
from shapewise.rewrite.workspace import Workspace


class Optimized:
    """`applied` counts the rewrites of each rule. `skipped` says, by rule, why it matched and did not apply."""

    def __init__(
        self, before: Analysis, source: Source, applied: Mapping[str, int], skipped: Mapping[str, str]
    ) -> None:
        self.before, self.applied, self.skipped = before, dict(applied), dict(skipped)
        self._source = source

    def __repr__(self) -> str:
        return f"<Optimized {self._source.name!r}: {sum(self.applied.values()):,} rewrites>"

    @cached_property
    def after(self) -> Analysis:
        return analysis_of(self._source)

    @cached_property
    def model(self) -> ModelProto:
        """The optimised model, with its inline weights loaded."""
        if self._source.skipped is None:
            return self._source.proto
        copy = ModelProto()
        copy.CopyFrom(self._source.proto)
        return self._source.with_weights(copy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, streaming the weights that no rule changed."""
        save(self._source.proto, self._source, path)


def optimize(
    model: object,
    rules: str | RewriteRule | Iterable[str | RewriteRule] = "default",
    *,
    at: Mapping[str, object] | None = None,
    fix: Mapping[str, object] | None = None,
    opset: int | None = None,
) -> Optimized:
    """Rewrite a copy of a model, which is given as for `analyze`.

    `at` gives the sizes at which rules that trade one cost for another are judged, and freezes nothing.
    `fix` does freeze dimensions. `opset` raises the opset first.
    """
    selection = select(rules)
    before = prepared(load(model), fix or {}, opset)
    sizes = before.at({name: size for name, size in (at or {}).items() if name not in (fix or {})})._given.sizes
    workspace = Workspace(before._program)
    driver = Driver(workspace, selection, Pricing(sizes))
    driver.run()
    skipped = {name: reason for name, reason in sorted(driver.refused)}
    return Optimized(before, replace(before._program.source, proto=finished(workspace)), driver.applied, skipped)

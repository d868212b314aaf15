"""`optimize`, its result, and the list of its rules."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from onnx import ModelProto

from shapewise.api.analysis import Analysis, analyze
from shapewise.errors import UsageError
from shapewise.io.save import save
from shapewise.memory.budget import Budget
from shapewise.results.documents import document
from shapewise.results.optimization import Optimization
from shapewise.rewrite.engine.registry import RewriteRule, all_rules, select
from shapewise.rewrite.optimizer import optimized
from shapewise.rewrite.options import Options


class Optimized:
    """`applied` counts the rewrites of each rule. `skipped` says, by rule, why it matched and did not apply.

    `before` and `after` are the analyses of the model as given (at the fixed sizes) and as it is now.
    `corrected` says, by output, how its declared shape was wrong. `attention` has the number of blocks that
    were `fused`, and those that were `left`, each with the reason. `misses` answers `explain`.
    `splitting` says how a memory budget was met, and `last_token` names the output that was cut along `token_axis`.
    """

    def __init__(self, inner: Optimization) -> None:
        self.inner, self.before = inner, Analysis(inner.before)
        self.applied, self.skipped, self.corrected = inner.applied, inner.skipped, inner.corrected
        self.attention, self.misses, self.verification = inner.attention, inner.misses, inner.verification
        self.splitting, self.last_token, self.token_axis = inner.splitting, inner.last_token, inner.token_axis
        self.reshaping = inner.reshaping
        self._output: str | None = None

    def __repr__(self) -> str:
        return f"<Optimized {self.inner.source.name!r}: {sum(self.applied.values()):,} rewrites>"

    @cached_property
    def after(self) -> Analysis:
        return Analysis(self.inner.after)

    @cached_property
    def model(self) -> ModelProto:
        """The optimised model, with its inline weights loaded."""
        source = self.inner.source
        if source.skipped is None:
            return source.proto
        copy = ModelProto()
        copy.CopyFrom(source.proto)
        return source.with_weights(copy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, streaming the weights that no rule changed."""
        save(self.inner.source.proto, self.inner.source, path)
        self._output = os.fspath(path)

    def to_dict(self) -> dict[str, Any]:
        return {**self.inner.to_dict(), "output": self._output, "missing_files": self.inner.source.missing_files()}


def optimize(
    model: object,
    rules: str | RewriteRule | Iterable[str | RewriteRule] = "default",
    *,
    at: Mapping[str, object] | None = None,
    fix: Mapping[str, object] | None = None,
    opset: int | None = None,
    verify: bool | Mapping[str, object] = False,
    target: str = "onnx",
    no_padding: bool = False,
    memory: int | str | None = None,
    headroom: float | str = 0,
    weights: bool = True,
    last_token: bool | str | tuple[str, int] = False,
    explain: str | Iterable[str] = (),
) -> Optimized:
    """Rewrite a copy of a model, which is given as for `analyze`, or as an Analysis, whose sizes serve for `at`.

    `at` gives the sizes at which rules that trade one cost for another are judged, and freezes nothing.
    `fix` does freeze dimensions. `opset` raises the opset first. `verify` compares the outputs in onnxruntime, and
    raises VerificationError on a difference: it is True, or some of the inputs, given as for `with_inputs`.
    `target="onnxruntime"` allows the fused operators of that runtime's releases from 1.23, and `"onnxruntime:1.32"`
    those of a later one. `no_padding` promises that attention's masks are all ones: the result fails on any other.
    `memory` is a budget at the sizes of `at`, counted as by `Analysis.fit`, with its `headroom` and `weights`. The
    largest tensors are computed in pieces to meet it, and BudgetError is raised where that is not enough.
    `last_token` keeps only the last position's logits; it may name their output, or give that name and an axis.
    `explain` names rules whose nearest misses to keep.
    """
    options = Options(target, bool(no_padding))
    selection, given = select(rules, options.runtime).explaining(explain), analyze(model).inner
    general, at = given.as_written, given.sizes if at is None else at
    if memory is None and (headroom or not weights):
        raise UsageError("headroom and leaving out the weights go with a memory budget")
    budget = None if memory is None else Budget.read(memory, headroom, weights)
    return Optimized(
        optimized(
            general,
            selection,
            options,
            at=at,
            fix=fix,
            opset=opset,
            verify=verify,
            budget=budget,
            last_token=last_token,
        )
    )


class RuleList(list[RewriteRule]):
    def to_dict(self) -> dict[str, Any]:
        keys = ("name", "about", "op_types", "trades", "default", "exact", "target")
        return document({"rules": [{key: getattr(rule, key) for key in keys} for rule in self]})


def list_rules(
    rules: str | RewriteRule | Iterable[str | RewriteRule] | None = None, *, target: str = "onnx"
) -> RuleList:
    """Every rule, or those that `rules` selects, in the order in which they are tried."""
    return RuleList(all_rules() if rules is None else select(rules, Options(target).runtime).rules)

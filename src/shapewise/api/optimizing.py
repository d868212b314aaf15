"""`optimize`, its result, and the list of its rules."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from onnx import ModelProto

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import read_ranges, spelt
from shapewise.api.analysis import Analysis, analyze
from shapewise.dims import Size
from shapewise.errors import UsageError
from shapewise.io.save import save
from shapewise.memory.budget import Budget
from shapewise.results.documents import document
from shapewise.results.needs import runtime_for
from shapewise.results.optimization import Optimization, Reshaping, RulesReport
from shapewise.rewrite.engine.registry import RewriteRule, all_rules, select
from shapewise.rewrite.memory.token_axis import logits_of
from shapewise.rewrite.optimizer import optimized
from shapewise.rewrite.options import Options
from shapewise.rewrite.passes.budget import TilingReport
from shapewise.rewrite.passes.last_token import LastToken
from shapewise.rewrite.quantizing.report import Quantization
from shapewise.rewrite.request import Request
from shapewise.rewrite.rules.attention.report import AttentionReport
from shapewise.runtime.terms import Terms


class Optimized:
    """`applied` counts the rewrites of each rule. `skipped` says, by rule, why it matched and did not apply.

    `before` and `after` are the analyses of the model as given (at the fixed sizes) and as it is now.
    `corrected` says, by output, how its declared shape was wrong. `attention` has the number of blocks that
    were `fused`, and those that were `left`, each with the reason. `misses` answers `explain`.
    `splitting` says how a memory budget was met, and `last_token` names the output that was cut along `token_axis`.
    `quantization` says what was quantised, what stayed in float, and with what `error`.
    """

    def __init__(self, inner: Optimization) -> None:
        self.inner, self.before = inner, Analysis(inner.before)
        self.applied, self.skipped, self.verification = inner.applied, inner.skipped, inner.verification
        rules, cut = inner.report(RulesReport) or RulesReport(), inner.report(LastToken)
        self.corrected, self.misses = dict(rules.corrected), dict(rules.misses)
        self.attention = cast(AttentionReport, rules.own_entries.get("attention", AttentionReport()))
        self.last_token, self.token_axis = cut.output if cut else None, cut.axis if cut else None
        self.splitting, self.reshaping = inner.report(TilingReport), inner.report(Reshaping)
        self.quantization = inner.report(Quantization)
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
        if not source.has_skipped:
            return source.proto
        copy = ModelProto()
        copy.CopyFrom(source.proto)
        return source.with_weights(copy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, streaming the weights that no rule changed."""
        save(self.inner.source.proto, self.inner.source, path)
        self._output = os.fspath(path)

    def to_dict(self) -> dict[str, Any]:
        return {**self.inner.to_dict(), **self.written(), "missing_files": self.inner.source.missing_files()}

    def written(self) -> dict[str, Any]:
        """The part of `to_dict` that `save` changes."""
        return {"output": self._output}


def optimize(
    model: object,
    rules: str | RewriteRule | Iterable[str | RewriteRule] = "default",
    *,
    at: Mapping[str, object] | None = None,
    fix: Mapping[str, object] | None = None,
    opset: int | None = None,
    verify: bool | Mapping[str, object] = False,
    tolerance: float | None = None,
    target: str = "onnx",
    no_padding: bool = False,
    skip_padding: bool = False,
    shared_cache: bool = False,
    quantize: str | None = None,
    memory: int | str | None = None,
    headroom: float | str = 0,
    weights: bool = True,
    runtime: str | None = None,
    last_token: bool | str | tuple[str, int] = False,
    explain: str | Iterable[str] = (),
) -> Optimized:
    """Rewrite a copy of a model, which is given as for `analyze`, or as an Analysis, whose sizes serve for `at`.

    `at` gives the sizes at which rules that trade one cost for another are judged, and freezes nothing.
    `fix` does freeze dimensions. `opset` raises the opset first. `verify` compares the outputs in onnxruntime, and
    raises VerificationError on a difference: it is True, or some of the inputs, given as for `with_inputs`.
    `tolerance` is the relative error that it allows, in place of that of the types and of the original's own noise.
    `target="onnxruntime"` allows the fused operators of that runtime's releases from 1.23, and `"onnxruntime:1.32"`
    those of a later one. `no_padding` promises that attention's masks are all ones: the result fails on any other.
    `skip_padding` computes only the real tokens even where an output shows padded positions, and makes those 0.
    `shared_cache` lets each past of a KV cache and its present be bound to one buffer, which is written in place.
    `quantize` is "int8" or "int4". The error against the original is measured, and is in `quantization`.
    `memory` is a budget at the sizes of `at`, counted as by `Analysis.fit`, with its `headroom`, `weights` and
    `runtime`. The largest tensors are tiled to meet it, and BudgetError is raised where that is not enough.
    Where `at` has ranges, the budget holds at every size in them.
    `last_token` keeps only the last position's logits; it may name their output, or give that name and an axis.
    `explain` names rules whose nearest misses to keep.
    """
    options = Options(target, bool(no_padding), bool(skip_padding), bool(shared_cache))
    selection, given = select(rules, options.runtime).explaining(explain), analyze(model).inner
    general, at = given.as_written, given.asked if at is None else at
    if memory is None and (headroom or not weights or runtime is not None):
        raise UsageError("headroom, a runtime and leaving out the weights go with a memory budget")
    general.source.require_onnx("optimising")
    budget = None if memory is None else Budget.read(memory, headroom, weights, runtime_for(general, runtime))
    terms = Terms.read(verify, tolerance)
    sizes = _judged_sizes(general, at, fix)
    logits = logits_of(general, last_token) if last_token else None
    request = Request(general, selection, options, at=sizes, fix=fix or {}, opset=opset, budget=budget, logits=logits)
    request = replace(request, quantize=quantize, inputs=terms.inputs if terms else {})
    return Optimized(optimized(request, terms))


def _judged_sizes(
    general: SizedModel, at: Mapping[str, object] | None, fix: Mapping[str, object] | None
) -> dict[str, Size | range]:
    """The sizes of `at`, for the symbols that `fix` leaves free."""
    if not isinstance(at, Mapping | None) or not isinstance(fix, Mapping | None):
        raise UsageError("at and fix are mappings, such as {'batch': 1}")
    at, fix = at or {}, fix or {}
    if ranges := read_ranges(fix, general.nameable)[0]:
        raise UsageError(f"a dimension is fixed to one size, and not to the range {spelt(ranges)}")
    if not at:
        return {}
    sizes = general.at({**fix, **at}).asked
    for name in at.keys() & fix.keys():
        if sizes.get(name) != general.at({**at, **fix}).asked.get(name):
            raise UsageError(f"{name} is fixed to {fix[name]}, so it cannot be judged at {at[name]}")
    return {name: size for name, size in sizes.items() if name not in fix}


class RuleList(list[RewriteRule]):
    def to_dict(self) -> dict[str, Any]:
        keys = ("name", "about", "op_types", "trades", "default", "exact", "target")
        return document({"rules": [{key: getattr(rule, key) for key in keys} for rule in self]})


def list_rules(
    rules: str | RewriteRule | Iterable[str | RewriteRule] | None = None, *, target: str = "onnx"
) -> RuleList:
    """Every rule, or those that `rules` selects, in the order in which they are tried."""
    return RuleList(all_rules() if rules is None else select(rules, Options(target).runtime).rules)

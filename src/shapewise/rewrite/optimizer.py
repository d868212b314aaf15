"""`optimize`, and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from onnx import ModelProto

from shapewise.analysis import Analysis
from shapewise.analysis.core import analysis_of
from shapewise.analysis.loading import load_any
from shapewise.dims import Size
from shapewise.errors import ModelError, ShapewiseError, UsageError, VerificationError, import_extra
from shapewise.graph.save import save
from shapewise.graph.source import Source
from shapewise.rewrite.attempts import Attempts
from shapewise.rewrite.driver import Rewrite
from shapewise.rewrite.freezing import frozen
from shapewise.rewrite.preparation import prepared
from shapewise.rewrite.pricing import Pricing
from shapewise.rewrite.registry import RewriteRule, select
from shapewise.rewrite.unknown_names import named_as
from shapewise.rewrite.validity import objections
from shapewise.runtime.verification import Verification, verifier


class Optimized:
    """`applied` counts the rewrites of each rule. `skipped` says, by rule, why it matched and did not apply.

    `before` and `after` are the analyses of the model as given (at the fixed sizes) and as it is now.
    `corrected` says, by output, how its declared shape was wrong.
    """

    def __init__(
        self, before: Analysis, source: Source, applied: Mapping[str, int], skipped: Mapping[str, str]
    ) -> None:
        self.before, self.applied, self.skipped = before, dict(applied), dict(skipped)
        self.corrected: dict[str, str] = {}
        self.verification: Verification | None = None
        self._source = source

    def __repr__(self) -> str:
        return f"<Optimized {self._source.name!r}: {sum(self.applied.values()):,} rewrites>"

    @cached_property
    def after(self) -> Analysis:
        return named_as(self.before, analysis_of(self._source))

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
    verify: bool | Mapping[str, object] = False,
) -> Optimized:
    """Rewrite a copy of a model, which is given as for `analyze`.

    `at` gives the sizes at which rules that trade one cost for another are judged, and freezes nothing.
    `fix` does freeze dimensions. `opset` raises the opset first. `verify` compares the outputs in onnxruntime, and
    raises VerificationError on a difference: it is True, or some of the inputs, given as for `with_inputs`.
    """
    selection, general = select(rules), analysis_of(load_any(model))
    general._program.source.require_onnx("optimising")
    if not isinstance(verify, bool | Mapping):
        raise UsageError(f"verify is True, False or a mapping of inputs, not {type(verify).__name__}")
    if verify is not False:
        import_extra("onnxruntime", "check")
    sizes = _judged_sizes(general, at, fix)
    before = frozen(general, fix) if fix else general
    general._program.source.fetch_data_files()
    with _blaming_damage(general._program.source):
        attempts = Attempts(before, prepared(before, opset), selection, Pricing(sizes))
        outcome = attempts.valid_outcome()
    result = Optimized(before, outcome.source, outcome.applied, outcome.skipped)
    result.corrected = outcome.corrected
    if verify is not False:
        with verifier(before, sizes, {} if verify is True else verify) as judge:
            try:
                result.verification = judge.verify(outcome.source)
            except VerificationError as error:
                raise VerificationError(f"{error}. {_blame(attempts.first_at_fault(outcome, judge.fails))}") from None
    return result


def _blame(rewrite: Rewrite | None) -> str:
    if rewrite is None:
        return "No rewrite is at fault: the model differs as soon as it is written again, or its opset is raised"
    advice = " (--rules exact keeps every bit)" if rewrite.rule.rounds else ""
    return f"The first rewrite at fault is {rewrite}{advice}"


@contextmanager
def _blaming_damage(source: Source) -> Iterator[None]:
    """Rules take nodes to be well formed. Whether they are is asked only once something has gone wrong."""
    try:
        yield
    except (ShapewiseError, MemoryError):
        raise
    except Exception as error:
        if not (found := objections(source.proto)):
            raise
        raise ModelError(f"cannot optimise {source.name}, which is damaged: {next(iter(found.values()))}") from error


def _judged_sizes(
    general: Analysis, at: Mapping[str, object] | None, fix: Mapping[str, object] | None
) -> dict[str, Size]:
    """The sizes of `at`, for the symbols that `fix` leaves."""
    if not isinstance(at, Mapping | None) or not isinstance(fix, Mapping | None):
        raise UsageError("at and fix are mappings, such as {'batch': 1}")
    at, fix = at or {}, fix or {}
    if not at:
        return {}
    sizes = general.at({**fix, **at})._given.sizes
    for name in at.keys() & fix.keys():
        if sizes.get(name) != general.at({**at, **fix})._given.sizes.get(name):
            raise UsageError(f"{name} is fixed to {fix[name]}, so it cannot be judged at {at[name]}")
    return {name: size for name, size in sizes.items() if name not in fix}

"""One run of the optimiser, from its arguments to a verified result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.errors import ModelError, ShapewiseError, UsageError, VerificationError, import_extra
from shapewise.io.source import Source
from shapewise.results.optimization import Optimization
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.driver import Rewrite
from shapewise.rewrite.engine.preparation import prepared
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import Selection
from shapewise.rewrite.engine.validity import objections
from shapewise.rewrite.options import Options, has_attention_kernel
from shapewise.rewrite.passes.freezing import frozen
from shapewise.runtime.verification import verifier


def optimized(
    general: SizedModel,
    selection: Selection,
    options: Options,
    *,
    at: Mapping[str, object] | None,
    fix: Mapping[str, object] | None,
    opset: int | None,
    verify: bool | Mapping[str, object],
) -> Optimization:
    general.source.require_onnx("optimising")
    if not isinstance(verify, bool | Mapping):
        raise UsageError(f"verify is True, False or a mapping of inputs, not {type(verify).__name__}")
    if verify is not False:
        import_extra("onnxruntime", "check")
    sizes = _judged_sizes(general, at, fix)
    before = frozen(general, fix) if fix else general
    general.source.fetch_data_files()
    with _blaming_damage(general.source):
        can_fuse = has_attention_kernel(options, opset or before.program.opsets.get("", 1))
        program = prepared(before, opset, inline=can_fuse and any(rule.name == "Attention" for rule in selection.rules))
        attempts = Attempts(before, program, selection, Pricing(sizes), options)
        outcome = attempts.best_outcome()
    findings = outcome.applied, outcome.skipped, outcome.corrected, outcome.misses, outcome.attention
    result = Optimization(before, outcome.source, sizes, *findings, asdict(options))
    if verify is not False:
        inputs = {} if verify is True else verify
        with verifier(before, sizes, inputs, padding=not options.no_padding, excused=outcome.excused) as judge:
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
    general: SizedModel, at: Mapping[str, object] | None, fix: Mapping[str, object] | None
) -> dict[str, Size]:
    """The sizes of `at`, for the symbols that `fix` leaves."""
    if not isinstance(at, Mapping | None) or not isinstance(fix, Mapping | None):
        raise UsageError("at and fix are mappings, such as {'batch': 1}")
    at, fix = at or {}, fix or {}
    if not at:
        return {}
    sizes = general.at({**fix, **at}).sizes
    for name in at.keys() & fix.keys():
        if sizes.get(name) != general.at({**at, **fix}).sizes.get(name):
            raise UsageError(f"{name} is fixed to {fix[name]}, so it cannot be judged at {at[name]}")
    return {name: size for name, size in sizes.items() if name not in fix}

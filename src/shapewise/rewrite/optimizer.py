"""One run of the optimiser, from its request to a verified result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import LazyModel, opset_of
from shapewise.collector import collector_paused
from shapewise.errors import BudgetError, ModelError, ShapewiseError, UsageError, VerificationError
from shapewise.io.source import Source
from shapewise.memory.budget import Budget
from shapewise.progress import working_on
from shapewise.results.optimization import Optimization
from shapewise.rewrite.engine.registry import load_built_in, select
from shapewise.rewrite.engine.validity import objections
from shapewise.rewrite.options import FIRST_OPSET, Release
from shapewise.rewrite.passes.budget import TilingReport
from shapewise.rewrite.passes.quantizing import judged, require_quantizable, with_error
from shapewise.rewrite.passes.shared_cache import require_shareable
from shapewise.rewrite.pipeline import run_passes
from shapewise.rewrite.request import Done, Request
from shapewise.runtime.session import installed_release
from shapewise.runtime.terms import Terms
from shapewise.runtime.verification import Verification, Verifier

_WITHOUT_WEIGHTS = """
    DeadCode Constant Identity CommonSubexpression KnownValue ReshapeTarget ExpandTarget SliceBounds Reshape Expand
    Slice Cast SizesFromInputs Reorder
"""

load_built_in()  # every run needs the rules, and the collector is paused during this import


def optimized(request: Request, terms: Terms | None) -> Optimization:
    if terms:
        terms.narrowed(request.before)  # bad inputs are refused before the passes take their time
    if request.options.shared_cache:
        require_shareable(request)
    request.before.source.fetch_data_files()
    if request.quantize is not None:
        require_quantizable(request)
    is_search = request.budget or request.quantize  # which drops one trial after another
    with (
        _blaming_damage(request.before.source),
        working_on("Optimising"),
        nullcontext() if is_search else collector_paused(),
    ):
        request, work = run_passes(request)
    work = [_measured(request, work) if done.is_approximate else done for done in work]
    result = Optimization(request.before, work[-1].model, [done.report for done in work], request.asked)
    if terms:
        result.verification = _verified_in_stages(request, work, terms)
    return result


def _measured(request: Request, work: list[Done]) -> Done:
    done = next(each for each in work if each.is_approximate)
    return with_error(done, _as_expected(request.before, work), work[-1].model, request)


def _verified_in_stages(request: Request, work: list[Done], terms: Terms) -> Verification:
    """The passes before quantising are held against the original, and tiling against the quantised model."""
    at = next((at for at, done in enumerate(work) if done.is_approximate), None)
    if at is None:
        return _verified(request, work, terms)
    found = _verified(request, work[:at], terms, approximation=work[-1].model)
    limits = judged(work[at])
    if request.budget:
        _verified(replace(request, before=work[at].model), work[at + 1 :], terms)
    return replace(found, limits=(*found.limits, *limits), is_of_float=True)


@working_on("Verifying in onnxruntime")
def _verified(
    request: Request, work: list[Done], terms: Terms, approximation: SizedModel | None = None
) -> Verification:
    all_ones = [name for done in work for name in done.all_ones]
    excused = {name for done in work for name in done.excused}
    long = {name for done in work for name in done.long}
    forms = [(at, _as_expected(each(), work[at + 1 :])) for at, done in enumerate(work) for each in done.variants]
    original = _as_expected(request.before, work)
    buffers = next((done.buffers for done in work if done.buffers), None)
    judge = Verifier(original, request.sizes, terms, all_ones=all_ones, excused=excused, long=long, buffers=buffers)
    found = []
    for at, model in [*forms, (len(work) - 1, work[-1].model)]:
        try:
            found.append(judge.verify(model.source))
        except VerificationError as error:
            installed, oldest = Release(*installed_release()), request.options.oldest_release(opset_of(model))
            if installed < oldest:
                raise UsageError(
                    f"cannot verify: the result is for onnxruntime {oldest} and later, and fails in {installed},"
                    " which is installed. Upgrade it, or give a lower --target or --opset"
                ) from None
            raise VerificationError(f"{error}. {_blame(partial(judge.repeats, error), work, at)}") from None
    if approximation:
        judge.require_running(approximation.source)
    limits = dict.fromkeys(limit for each in found for limit in each.limits)
    return replace(max(found, key=lambda each: each.error), limits=tuple(limits))


def _as_expected(model: SizedModel, later: list[Done]) -> SizedModel:
    """With the changes that these passes make to the outputs on purpose."""
    for done in later:
        model = done.expected(model) if done.expected else model
    return model


def _blame(differs: Callable[[Source], bool], work: list[Done], failing: int) -> str:
    """The first pass from which the model stays wrong, up to the one at `failing`."""

    def fails(source: Source, after: int) -> bool:
        try:
            comparable = _as_expected(LazyModel(source), work[after + 1 :])
        except ShapewiseError:  # it is too broken to be edited
            return True
        return differs(comparable.source)

    while failing and fails(work[failing - 1].model.source, failing - 1):
        failing -= 1
    verdict, blame = f"The first pass at fault is {work[failing].name}", work[failing].blame
    return f"{verdict}. {blame(lambda source: fails(source, failing))}" if blame else verdict


@contextmanager
def _blaming_damage(source: Source) -> Iterator[None]:
    """Rules assume well-formed nodes. After a crash, check the model, and report it if it is malformed."""
    try:
        yield
    except (ShapewiseError, MemoryError):
        raise
    except Exception as error:
        if not (found := objections(source.proto)):
            raise
        raise ModelError(f"cannot optimise {source.name}, which is damaged: {next(iter(found.values()))}") from error


def least_with_tiling(model: SizedModel, budget: Budget) -> int:
    """The bytes that tiling gets to, after only those rules that need no large weight.

    Where the weights alone are too much, it is their bytes, and no tiling is tried.
    """
    if budget.weights and isinstance(weights := model.weight_bytes, int) and weights >= budget.usable:
        return weights
    opset = FIRST_OPSET if opset_of(model) < FIRST_OPSET else None
    request = Request(model.as_written, select(_WITHOUT_WEIGHTS), at=model.asked, opset=opset, budget=budget)
    try:
        _, work = run_passes(request)
    except BudgetError as shortfall:
        return replace(budget, memory=shortfall.least).usable
    return next(done.report.needed for done in work if isinstance(done.report, TilingReport))

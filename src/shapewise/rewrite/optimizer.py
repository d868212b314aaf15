"""One run of the optimiser, from its arguments to a verified result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict

from shapewise.analysis import SizedModel, model_of
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.followers import completed
from shapewise.dims import Size
from shapewise.errors import (
    BudgetError,
    LimitError,
    ModelError,
    ShapewiseError,
    UsageError,
    VerificationError,
    import_extra,
)
from shapewise.graph.build import opsets_of
from shapewise.io.source import Source
from shapewise.memory.budget import Budget
from shapewise.progress import working_on
from shapewise.results.optimization import Optimization, Splitting
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.driver import Rewrite, excuse_for
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import REGISTERED, RewriteRule, Selection, select
from shapewise.rewrite.engine.validity import objections
from shapewise.rewrite.engine.writer import FIRST_OPSET
from shapewise.rewrite.memory.last_token import sliced_at_the_end, sliced_early
from shapewise.rewrite.memory.splitting import Split, Splitter, shortfall
from shapewise.rewrite.memory.token_axis import Logits, logits_of
from shapewise.rewrite.options import Options, Release, has_attention_kernel
from shapewise.rewrite.order import Stage
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.passes.inlining import with_softmax_inlined
from shapewise.rewrite.passes.opset_kernels import with_kernels
from shapewise.rewrite.passes.opsets import at_opset
from shapewise.runtime.session import installed_release
from shapewise.runtime.verification import Verification, verifier

_ATTENTION = "Attention"
_WITHOUT_WEIGHTS = """
    DeadCode Constant Identity CommonSubexpression KnownValue ReshapeTarget ExpandTarget SliceBounds Reshape Expand
    Slice Cast SizesFromInputs Reorder
"""
_TRIAL_PIECE = 2  # rows
_AFTER_RULES = "it differs once it is reordered, sliced or computed in pieces"


def optimized(
    general: SizedModel,
    selection: Selection,
    options: Options,
    *,
    at: Mapping[str, object] | None,
    fix: Mapping[str, object] | None,
    opset: int | None,
    verify: bool | Mapping[str, object],
    budget: Budget | None = None,
    last_token: bool | str | tuple[str, int] = False,
) -> Optimization:
    general.source.require_onnx("optimising")
    if not isinstance(verify, bool | Mapping):
        raise UsageError(f"verify is True, False or a mapping of inputs, not {type(verify).__name__}")
    if verify is not False:
        import_extra("onnxruntime", "check")
    sizes = _judged_sizes(general, at, fix)
    before = frozen(general, fix) if fix else general
    logits = logits_of(general, last_token) if last_token else None
    if budget:
        sized = completed(before.at(sizes))
        sizes = {**sizes, **sized.sizes}
        require_settled(sized.peak_memory, "a memory budget")
    general.source.fetch_data_files()
    with _blaming_damage(general.source), working_on("Optimising"):
        run = _Run(before, selection, options, sizes, opset, budget, logits)
        if run.shortfall and run.outcome.attention.fused:
            # A kernel's mask and scores can be split along fewer axes than the nodes that it stands for.
            plain = _Run(before, selection.without(REGISTERED[_ATTENTION]), options, sizes, opset, budget, logits)
            plain.outcome.skipped[_ATTENTION] = "its kernels would not meet the memory budget"
            run = min(run, plain, key=lambda each: each.shortfall.least if each.shortfall else 0)
    if run.shortfall:
        raise run.shortfall
    result = run.result()
    if verify is not False:
        result.verification = run.verified({} if verify is True else verify)
    return result


class _Run:
    """The rules, and then the rewrites of the finished model."""

    def __init__(
        self,
        before: SizedModel,
        selection: Selection,
        options: Options,
        sizes: Mapping[str, Size],
        opset: int | None,
        budget: Budget | None,
        logits: Logits | None,
    ) -> None:
        self.before, self.options, self.sizes, self.budget, self.logits = before, options, sizes, budget, logits
        own_opset = before.program.opsets.get("", 1)
        opset, why_lower = with_kernels(before.source.proto, opset, options)
        self.opset = opset or own_opset
        can_fuse = has_attention_kernel(options, self.opset) and REGISTERED[_ATTENTION] in selection.rules
        selection = selection.including("ShapesFromInputs") if budget or logits else selection
        selection = selection.including("TabulateDifferences") if budget and not selection.exact else selection
        model = before if opset is None else at_opset(before, opset)
        model = with_softmax_inlined(model) if can_fuse else model
        self.attempts = Attempts(before, model, selection, Pricing(sizes), options)
        options.require_loadable(own_opset, self.opset)
        self.outcome = self.attempts.best_outcome()
        if why_lower:
            self.outcome.skipped["opset"] = why_lower
        self.source = sliced_early(self.outcome.source, logits, self.opset) if logits else self.outcome.source
        self.analysed: SizedModel | None = None
        for rule in (each for each in selection.rules if each.stage == Stage.LAST):
            with suppress(LimitError):  # nothing can be proved of a peak that has no formula
                self.analysed = model_of(self.source)
                if source := self._rewritten_whole(rule, self.analysed):
                    self.source, self.analysed, self.outcome.applied[rule.name] = source, None, 1
        self.split: Split | None = None
        self.shortfall: BudgetError | None = None
        if budget:
            splitter = Splitter(named_as(before, self.analysed or model_of(self.source)), sizes, budget)
            if split := splitter.best():
                self.split, self.source, self.analysed = split, split.source, None
            else:
                self.shortfall = shortfall(splitter.least, budget)

    def _rewritten_whole(self, rule: RewriteRule, model: SizedModel) -> Source | None:
        """Such a rule makes a copy, so the model is as it was after an error."""
        try:
            source: Source | None = rule.function(model)
        except Exception as error:
            if not (excuse := excuse_for(rule, error)):
                raise
            source, self.outcome.skipped[rule.name] = None, excuse
        return source

    def result(self) -> Optimization:
        outcome, split = self.outcome, self.split
        findings = outcome.applied, outcome.skipped, outcome.corrected, outcome.misses, outcome.attention
        result = Optimization(self.before, self.source, self.sizes, *findings, asdict(self.options))
        result.analysed = self.analysed
        if self.logits:
            result.last_token, result.token_axis = self.logits
        if split and self.budget:
            nonempty = sorted(split.flow.nonempty) if split.flow and split.longest else []
            result.splitting = Splitting(self.budget, split.needed, split.report, tuple(nonempty))
        return result

    @working_on("Verifying in onnxruntime")
    def verified(self, inputs: Mapping[str, object]) -> Verification:
        def as_expected(source: Source) -> Source:
            opset = opsets_of(source.proto.opset_import).get("", 1)
            return sliced_at_the_end(source, self.logits, opset) if self.logits else source

        original = model_of(as_expected(self.before.source)) if self.logits else self.before
        all_ones, excused = self.outcome.attention.all_ones, self.outcome.excused
        with verifier(original, self.sizes, inputs, all_ones=all_ones, excused=excused) as judge:
            try:
                if self.split and self.split.longest:  # at small sizes, its own pieces would hold everything
                    judge.verify(self.split.with_pieces(dict.fromkeys(self.split.longest, _TRIAL_PIECE)).source)
                return judge.verify(self.source)
            except VerificationError as error:
                installed, oldest = Release(*installed_release()), self.options.oldest_release(self.opset)
                if installed < oldest:
                    raise UsageError(
                        f"cannot verify: the result is for onnxruntime {oldest} and later, and fails in {installed},"
                        " which is installed. Upgrade it, or give a lower --target or --opset"
                    ) from None
                if not judge.fails(as_expected(self.outcome.source)):
                    raise VerificationError(f"{error}. The rules are not at fault: {_AFTER_RULES}") from None
                rewrite = self.attempts.first_at_fault(self.outcome, lambda source: judge.fails(as_expected(source)))
                raise VerificationError(f"{error}. {_blame(rewrite)}") from None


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


def least_in_pieces(model: SizedModel, budget: Budget) -> int:
    """What splitting gets a model to, after only those rules that need no large weight."""
    general = model.as_written
    opset = FIRST_OPSET if general.program.opsets.get("", 1) < FIRST_OPSET else None
    run = _Run(general, select(_WITHOUT_WEIGHTS), Options(), model.sizes, opset, budget, None)
    return run.split.needed if run.split else run.shortfall.least if run.shortfall else 0

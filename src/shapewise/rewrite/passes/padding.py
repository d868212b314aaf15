"""The pass that skips padding. docs/padding.md says when it applies, and `rewrite/padding/` has its parts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import opset_of
from shapewise.analysis.named_sizes import named_bounds
from shapewise.dims import Size
from shapewise.errors import LimitError, UsageError
from shapewise.graph.metadata import ZEROED
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.driver import excuse_for_pass
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.options import FIRST_OPSET, ONNXRUNTIME
from shapewise.rewrite.padding.batch import Batch
from shapewise.rewrite.padding.plan import Plan
from shapewise.rewrite.padding.report import RULE, PaddingReport
from shapewise.rewrite.padding.zeros import zeroed
from shapewise.rewrite.request import Done, Request

_RANGES_KEY = "shapewise.skip_padding.ranges"  # there too, where dynamic quantisation sees other tokens
_WITH_A_BUDGET = "tiles for --memory are planned for sizes that do not depend on the data"


def skip_padding(model: SizedModel, request: Request) -> Done | None:
    if request.options.skip_padding:
        try:
            return _on_request(model, request)
        except (Refusal, LimitError) as refusal:
            raise UsageError(f"cannot skip padding: {refusal}. {_about_names(request)}".rstrip(". ")) from None
    # Without the target, the default rules only say whether skipping would pay.
    advises = request.options.runtime != ONNXRUNTIME and request.selection.get("Attention")
    if not (advises or request.selection.get(RULE)):
        return None
    if not any(len(request.before.shape(name) or ()) == 2 for name in request.before.inputs):
        return None  # nothing can be a mask, and finding the roles takes time
    batch = None
    try:
        batch = _padded_batch(model, request)
        return None if batch is None else _by_default(batch, request)
    except (Refusal, LimitError) as refusal:
        return None if batch is None else Done(model, PaddingReport(reason=_about_names(request) or str(refusal)))
    except Exception as error:
        if not (excuse := excuse_for_pass(_RULE, error)):
            raise
        return Done(model, Tally(skipped={RULE: excuse}))


def _by_default(batch: Batch, request: Request) -> Done | None:
    """Compute only the real tokens of a padded batch, where no output depends on the padding."""
    is_chosen = request.selection.get(RULE) is not None
    if (plan := batch.exact) is None:
        if batch.permitted:
            return _advice(batch, batch.permitted, batch.obstacle, "--skip-padding", changes_outputs=True)
        return Done(batch.model, PaddingReport(reason=_about_names(request) or batch.obstacle)) if is_chosen else None
    if not is_chosen:
        return _advice(batch, plan, "only results for onnxruntime skip it by default", "--skip-padding")
    if batch.symbols and not batch.has_fused_attention:  # a fused kernel may refuse an empty batch already
        return _advice(batch, plan, "the result would refuse an empty batch or sequence", "--skip-padding")
    model, plan = batch.packed(is_exact=True, metadata={})
    return Done(model, _report(batch, plan))


_RULE = rule(RULE, whole_graph=True, rounds=True, target=ONNXRUNTIME)(_by_default)  # users choose it like a rule


def _on_request(model: SizedModel, request: Request) -> Done | None:
    if (batch := _padded_batch(model, request)) is None:
        return None
    if batch.permitted is None:
        raise Refusal(batch.reader)
    shown, expected = batch.shown, None
    if shown:
        expected = partial(zeroed, outputs=shown, paddings=batch.masks, key=ZEROED)
        batch = Batch(expected(model), batch.like, batch.masks)
    changes_ranges = bool(batch.permitted and batch.changes_ranges(batch.permitted))
    model, plan = batch.packed(is_exact=False, metadata={_RANGES_KEY: "real tokens" if changes_ranges else ""})
    report = replace(_report(batch, plan), zeroed=tuple(shown), changes_ranges=changes_ranges)
    return Done(model, report, expected=expected)


def _padded_batch(model: SizedModel, request: Request) -> Batch | None:
    """Of several shapes of mask, the one with most to save. None where the model skips its padding already."""
    before = request.before
    if request.options.no_padding:
        raise Refusal("--no-padding promises that there is none")
    if request.budget:
        raise Refusal(_WITH_A_BUDGET)
    masks = before.roles.masks or dict.fromkeys(before.roles.tokens)  # a model may make its mask from the token ids
    shapes: dict[tuple[Size, ...], str] = {}
    for name in (*masks, *before.roles.tokens):  # an export may give the ids' dimensions other names than the mask's
        if len(shape := before.shape(name) or ()) == 2 and shape[1] != 1:
            shapes.setdefault(tuple(shape), name)
    if before.roles.cache:
        raise Refusal("its KV cache holds the padded positions too")
    if not shapes:
        raise Refusal("no input is a mask of [batch, seq]. Where one is, give --role NAME=mask")
    if opset_of(model) < FIRST_OPSET:
        raise Refusal(f"it needs --opset {FIRST_OPSET}, or a later one")
    if named_bounds(model):
        return None
    first, *others = (Batch(model, like, masks) for like in shapes.values())
    return (
        max(first, *others, key=lambda each: (each.share(each.permitted), len(each.grid.by_token))) if others else first
    )


def _about_names(request: Request) -> str:
    """Where no mask has the shape of any token ids, that is the likeliest cause of a refusal."""
    model, roles = request.before, request.before.roles
    if roles.cache or not roles.tokens or not roles.masks:
        return ""
    ids, mask = roles.tokens[0], next(iter(roles.masks))
    if not set(map(model.shape, roles.tokens)).isdisjoint(map(model.shape, roles.masks)):
        return ""
    sizes = f"{ids} is {model.fact(ids)!r} and {mask} is {model.fact(mask)!r}"
    return f"{sizes}. If their sizes are always equal, give them the same names with `shapewise reshape --rename`"


def _report(batch: Batch, plan: Plan) -> PaddingReport:
    nodes = len(plan.packed) + len(plan.by_row)
    saving = round(batch.share(plan) / 2, 3)
    return PaddingReport(nodes, batch.size_names[0], batch.saved_flops(plan), saving, nonempty=batch.symbols)


def _advice(batch: Batch, plan: Plan, reason: str, option: str, *, changes_outputs: bool = False) -> Done:
    report = replace(_report(batch, plan), nodes=0, reason=reason, option=option)
    if changes_outputs:
        report = replace(report, zeroed=tuple(batch.shown), changes_ranges=batch.changes_ranges(plan))
    return Done(batch.model, report)

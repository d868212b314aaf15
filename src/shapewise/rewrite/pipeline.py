"""The passes of `optimize`, in the order in which they run."""

from __future__ import annotations

from dataclasses import replace

from shapewise.errors import BudgetError
from shapewise.rewrite.passes.budget import keep_pattern_off, tile_to_budget
from shapewise.rewrite.passes.freezing import fix_sizes
from shapewise.rewrite.passes.inlining import inline_functions
from shapewise.rewrite.passes.last_token import keep_last_token
from shapewise.rewrite.passes.norms_apart import keep_norms_apart
from shapewise.rewrite.passes.opsets import raise_opset
from shapewise.rewrite.passes.ordering import reorder_nodes
from shapewise.rewrite.passes.padding import skip_padding
from shapewise.rewrite.passes.quantized_pairs import complete_quantized_pairs
from shapewise.rewrite.passes.quantizers import prepare_for_quantizers
from shapewise.rewrite.passes.quantizing import quantize_weights
from shapewise.rewrite.passes.rules import apply_rules, fold_key_bias
from shapewise.rewrite.passes.shared_cache import share_cache
from shapewise.rewrite.passes.unread import cut_unread
from shapewise.rewrite.request import Done, Pass, Request

PASSES: list[Pass] = [
    fix_sizes,
    raise_opset,
    inline_functions,
    apply_rules,
    share_cache,
    keep_last_token,
    cut_unread,
    skip_padding,
    fold_key_bias,
    keep_norms_apart,
    complete_quantized_pairs,
    quantize_weights,
    reorder_nodes,
    keep_pattern_off,
    tile_to_budget,
    prepare_for_quantizers,
]


def run_passes(request: Request) -> tuple[Request, list[Done]]:
    """The request as the passes left it, and the work of each that had any."""
    model, work = request.before, list[Done]()
    try:
        for each in PASSES:
            if done := each(model, request):
                work.append(replace(done, name=each.__name__))
                model = done.model
                if done.is_new_baseline:
                    request = replace(request, before=model, fix={})
    except BudgetError as shortfall:
        applied = {name for done in work for name in done.report.applied}
        if rule := next((x for x in request.selection.rules if x.hinders_tiling and x.name in applied), None):
            selection = request.selection.without(rule, "its kernels would not meet the memory budget")
            try:
                return run_passes(replace(request, selection=selection, at=request.asked))
            except BudgetError as second:
                raise min(shortfall, second, key=lambda error: error.least) from None
        raise
    return request, work

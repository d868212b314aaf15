"""The passes that run the rewrite rules."""

from __future__ import annotations

from collections.abc import Callable

from onnx import GraphProto

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import LazyModel
from shapewise.graph.metadata import NO_PADDING, write_entries
from shapewise.io.source import Source
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.request import Done, Request


def apply_rules(model: SizedModel, request: Request) -> Done:
    selection = request.selection.excluding("KeyBias")
    # These two rules let a tensor be computed in parts, which only tiling and --last-token gain from.
    # The first also takes Shapes off a present, which would keep a kernel from taking over the KV cache.
    if request.budget or request.logits or request.options.shared_cache:
        selection = selection.including("ShapesFromInputs")
    if request.budget and not selection.exact:
        selection = selection.including("TabulateDifferences")
    attempts = Attempts(request.before, model, selection, Pricing(request.sizes), request.options)
    outcome = attempts.best_outcome()
    if outcome.all_ones:
        write_entries(outcome.source.proto, {NO_PADDING: ",".join(outcome.all_ones)})

    def blame(fails: Callable[[Source], bool]) -> str:
        if (rewrite := attempts.first_at_fault(outcome, fails)) is None:
            return "No rewrite is at fault: the model differs as soon as it is written again"
        advice = " (--rules exact keeps every bit)" if rewrite.rule.rounds else ""
        return f"The first rewrite at fault is {rewrite}{advice}"

    result = LazyModel(outcome.source)
    return Done(result, outcome.report, blame=blame, all_ones=outcome.all_ones, excused=outcome.excused)


def fold_key_bias(model: SizedModel, request: Request) -> Done | None:
    """KeyBias waits for the passes that read attention's bias. The other rules then tidy up after it."""
    if not request.selection.get("KeyBias") or not any(map(_has_repeated_bias, graphs_in(model.source.proto.graph))):
        return None
    selection = request.selection.excluding("Attention")
    outcome = Attempts(model, model, selection, Pricing(request.sizes), request.options).best_outcome()
    return Done(LazyModel(outcome.source), Tally(outcome.report.applied)) if outcome.history else None


def _has_repeated_bias(graph: GraphProto) -> bool:
    repeated = {node.output[0] for node in graph.node if node.op_type == "Expand"}
    return any(node.op_type == "MultiHeadAttention" and repeated.intersection(node.input[5:6]) for node in graph.node)

"""One run of `repair`: each defect that `lint` finds is frozen at its old size, and then freed."""

from __future__ import annotations

from collections.abc import Mapping, Set

from shapewise.analysis import SizedModel
from shapewise.dims.expr.core import terms_of
from shapewise.errors import ShapeError
from shapewise.progress import working_on
from shapewise.results.optimization import Optimization, Reshaping
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.reshaping.diagnosis import Suspect, misnamed_inputs, suspects
from shapewise.rewrite.reshaping.doubts import Choices, Doubts, settled, still_open
from shapewise.rewrite.reshaping.request import ReshapeRequest, lengths_of
from shapewise.rewrite.reshaping.reshaper import followable, require_freed, reshaped, result_of
from shapewise.rewrite.reshaping.trying.trials import freed_in
from shapewise.runtime.terms import Terms


@working_on("Repairing")
def repaired(general: SizedModel, exported: Mapping[str, int], choices: Choices, terms: Terms | None) -> Optimization:
    """The model without the defects that `lint` finds. Raises ShapeError at one that cannot be repaired."""
    general.source.require_onnx("repairing")
    general.source.fetch_data_files()
    model, steps, doubts = _with_own_names(general), list[Optimization](), Doubts(choices)
    model, notes = followable(model, has_lengths=True) if suspects(model) else (model, [])
    batches: set[str] = set()
    for _ in range(len(model.symbols) + 1):  # one pin may hide the next
        found = suspects(model, exported)
        if (first := next((each for each in found if not each.limit() and _is_a_defect(each, doubts)), None)) is None:
            break
        sizes = first.trials.freed_with(first.sizes, choices)
        for suspect in (first, *(each for each in found if each.sizes and each.sizes.items() < sizes.items())):
            _require_repairable(suspect)
        freed = freed_in(model, sizes)
        steps.append(reshaped(frozen(model, sizes), ReshapeRequest(freed=freed), {}, choices, terms))
        model = steps[-1].after
        batches |= freed.keys() - lengths_of(freed).keys()
        _refuse_all_pairs(model, batches)
    remarks = _limits_left(model, doubts)
    last = steps[-1] if steps else reshaped(model, ReshapeRequest(), {}, choices, terms)
    parts = [part for each in steps if (part := each.report(Reshaping))]
    notes += [f"axis {axis} of {name} is no longer named {text!r}" for name, axis, text in misnamed_inputs(general)]
    reshaping = Reshaping(
        tuple(repair for each in parts for repair in each.repairs),
        (*notes, *remarks, *(note for each in parts for note in each.notes)),
        (*(choice for each in parts for choice in each.settled), *settled(doubts.entries)),
    )
    result = result_of(general, last.source, reshaping)
    result.verification = last.verification
    return result


def _is_a_defect(suspect: Suspect, doubts: Doubts) -> bool:
    """A constant beside a -1 may be a window size, and then the model is right as it is. The user decides."""
    if not suspect.may_be_meant:
        return True
    ((name, size),) = suspect.sizes.items()
    constant = f"has the size {size} beside a -1"
    is_baked = doubts.follows(suspect.node, constant, f"it stays {size}", f"it becomes {name}")
    require_freed("repair it", still_open(doubts.entries), [])
    return is_baked


def _require_repairable(suspect: Suspect) -> None:
    if suspect.attempt is None or (suspect.attempt.stuck and not suspect.attempt.doubts):
        defect = suspect.defects()[-1]
        problem = f"{defect.problem}. At node {defect.node!r}, {defect.cause}"
        raise ShapeError(f"cannot repair it: {problem}", node=defect.node)
    if suspect.is_guessed:
        example = ",".join(f"{name}={size}" for name, size in suspect.sizes.items())
        advice = f"Give those that it was exported at, as in --at {example} (at= in Python)"
        problem = f"{suspect.problem}, which several sizes meet. {advice}"
        raise ShapeError(f"cannot repair it: {problem}", node=suspect.node.name)


def _refuse_all_pairs(model: SizedModel, batches: Set[str]) -> None:
    """Two batches of 1 that end on one axis are more likely one batch than all the pairs of two."""
    for output in model.outputs:
        for monomial in (each for size in model.shape(output) or () for each in terms_of(size)):
            if len(names := sorted(batches & {name for atom in monomial for name in atom.names})) > 1:
                first, second = names[:2]
                raise ShapeError(
                    f"cannot repair it: output {output!r} would have a row for each pair from {first} and {second}."
                    f" If they are one batch, first run `shapewise reshape --rename {second}={first}`"
                )


def _limits_left(model: SizedModel, doubts: Doubts) -> list[str]:
    """A note on each size that stays pinned. The user must accept each, unless it is a layer's width."""
    notes, nodes = [], {each.name: each for each in model.trace.graph.nodes}
    for suspect in (each for each in suspects(model) if not each.may_be_meant):
        if (limit := suspect.limit()) is None:
            raise ShapeError(f"cannot repair it: {suspect.problem}", node=suspect.node.name)
        notes.append(f"{limit.problem}, and still does")
        if not suspect.is_a_width:
            constant = suspect.obstacle.reason if suspect.obstacle else "holds a dynamic dimension to one size"
            doubts.follows(nodes.get(limit.node, suspect.node), constant, f"it is a real limit: {limit.problem}")
    require_freed("repair it", still_open(doubts.entries), [])
    return notes


def _with_own_names(model: SizedModel) -> SizedModel:
    editor = Editor(model)
    for name, axis, _ in misnamed_inputs(model):
        editor.resize(name, axis, str((model.shape(name) or ())[axis]))
    return editor.finish()

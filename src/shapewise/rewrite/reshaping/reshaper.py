"""One run of `reshape`, from the user's request to a verified result."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
from onnx import helper, inliner

from shapewise.analysis import SizedModel, model_of
from shapewise.analysis.lazy import LazyModel, opset_of
from shapewise.analysis.sizes import with_rank_of
from shapewise.dims import Substitution, symbol, symbols_of
from shapewise.errors import Doubt, LimitError, ShapeError
from shapewise.graph.metadata import SETTLED, write_entries
from shapewise.io.source import Source
from shapewise.progress import working_on
from shapewise.results.optimization import Optimization, Repair, Reshaping
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.interface import dim_protos
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import select
from shapewise.rewrite.options import FIRST_OPSET, Options
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.passes.opsets import at_opset
from shapewise.rewrite.reshaping.doubts import Choices, Doubts, Entry, refusal, settled, still_open
from shapewise.rewrite.reshaping.freeing import Freeing, freeing, open_branches
from shapewise.rewrite.reshaping.repairs import Stuck
from shapewise.rewrite.reshaping.request import ReshapeRequest
from shapewise.runtime.new_sizes import run_at_new_sizes
from shapewise.runtime.rows import add_batch
from shapewise.runtime.terms import Terms
from shapewise.runtime.verification import Verification, Verifier
from shapewise.units import counted

# These rules keep the outputs bit for bit, and load no large weight.
_TIDYING = "DeadCode Identity CommonSubexpression KnownBranch KnownValue ReshapeTarget ExpandTarget SizesFromInputs"
_RESPELLING = "DeadCode Identity KnownBranch"  # these fold no size into a constant
_OTHERWISE = "Export the model again with that size dynamic"


@working_on("Reshaping")
def reshaped(
    general: SizedModel,
    request: ReshapeRequest,
    values: Mapping[str, object],
    choices: Choices,
    terms: Terms | None,
) -> Optimization:
    general.source.require_onnx("reshaping")
    general.source.fetch_data_files()
    old = _with_values(general, values) if values else general
    old = frozen(old, fixed) if (fixed := {k: v for k, v in request.fixed.items() if k in old.symbols}) else old
    start, notes = followable(old, has_lengths=request.has_lengths) if request.freed else (old, [])
    start, entries = _with_known_branches(start, request, choices, has_values=bool(values))
    done = freeing(start, request.freed, choices)
    entries += done.entries
    require_freed(request.goal, still_open(entries), done.stuck)
    dynamic = tidied(done.model, freed=request.freed) if request.freed else done.model
    final = tidied(frozen(dynamic, request.changed)) if request.changed else dynamic
    repairs = tuple(Repair(each.node.name, each.node.op_type, each.what + each.outcome) for each in done.changes)
    choices_made, listed = settled(entries), {each.node for each in repairs}
    followed = (each for each in choices_made if each.choice == "follow" and each.node not in listed)
    repairs += tuple(Repair(each.node, each.op_type, f"it {each.constant}: {each.outcome}") for each in followed)
    reshaping = Reshaping(repairs, (*notes, *done.notes), choices_made)
    result = result_of(general, _with_shapes(_renamed(final, request.renamed)), reshaping)
    if terms:
        checked = _with_shapes(dynamic) if request.changed else result.source
        result.verification = _verified(old, checked, done, request, terms)
    return result


def _with_known_branches(
    model: SizedModel, request: ReshapeRequest, choices: Choices, *, has_values: bool
) -> tuple[SizedModel, list[Entry]]:
    """Replace each If whose condition is known by that branch, so that its constants can be followed."""
    doubts = Doubts(choices)
    has_bodies = any(node.signature.bodies for node in model.trace.graph.nodes)
    if not has_values and not (request.freed and has_bodies):
        return model, []
    branches, can_stay = open_branches(model, request.freed) if has_bodies else ([], False)
    if branches and can_stay:
        return model, []
    for node in branches:
        doubts.follows(node, "takes one branch at the old sizes, and may not at others", "it always takes that one")
    return tidied(model, _RESPELLING if request.has_lengths else _TIDYING), doubts.entries


def followable(model: SizedModel, *, has_lengths: bool) -> tuple[SizedModel, list[str]]:
    """Raise the opset to one that can compute sizes, and inline functions if lengths are freed. Returns notes."""
    notes = []
    if has_lengths and model.source.proto.functions:
        opened = inliner.inline_local_functions(model.source.proto, convert_version=True)
        model = model_of(replace(model.source, proto=opened))
        notes.append("the local functions are inlined, so that their constants can be followed")
    if opset_of(model) < FIRST_OPSET:
        model = tidied(model, _RESPELLING, FIRST_OPSET)
        notes.append(f"the opset is raised to {FIRST_OPSET}, which computing with sizes needs")
    return model, notes


def require_freed(goal: str, doubts: Sequence[Doubt], stuck: Sequence[Stuck]) -> None:
    if doubts:
        raise refusal(goal, doubts, stuck)
    if stuck:
        more = f" ({counted(len(stuck) - 1, 'more node')} in the way)" if stuck[1:] else ""
        raise ShapeError(f"cannot {goal}: {stuck[0]}{more}. {_OTHERWISE}", node=stuck[0].node)


def result_of(general: SizedModel, source: Source, reshaping: Reshaping) -> Optimization:
    """Build the result. Its metadata lists the doubts that were settled, in this run and in earlier ones."""
    if reshaping.settled:
        properties = {each.key: each.value for each in general.source.proto.metadata_props}
        lines = [json.dumps(asdict(each), ensure_ascii=False) for each in reshaping.settled]
        write_entries(source.proto, {SETTLED: "\n".join([*properties.get(SETTLED, "").splitlines(), *lines])})
    return Optimization(general, LazyModel(source), [reshaping])


def _verified(old: SizedModel, after: Source, done: Freeing, request: ReshapeRequest, terms: Terms) -> Verification:
    judge, limits = Verifier(old, {}, terms), []
    one = judge.ordinary  # taken first, since the original cannot run the cases that are added
    for batch, axes in done.rows.items():
        if drawn := add_batch(judge, one, batch, dict(request.freed[batch].axes), axes):
            limits.append(f"random outputs were compared only at the old {batch}: {', '.join(drawn)}")
    found = judge.verify(after)
    if lengths := {name: each.old for name, each in request.freed.items() if name not in done.rows}:
        limits.append(run_at_new_sizes(judge, model_of(after), lengths, request.changed))
    olds = {name: each.old for name, each in request.freed.items() if name not in request.changed}
    return replace(found, runs=tuple({**olds, **sizes} for sizes in found.runs), limits=(*found.limits, *limits))


def tidied(
    model: SizedModel, rules: str = _TIDYING, opset: int | None = None, freed: Collection[str] = ()
) -> SizedModel:
    """Run the clean-up rules. They may assume that the `freed` symbols are not 0, since those were fixed sizes."""
    start, nonempty = at_opset(model, opset) if opset else model, frozenset(freed)
    try:
        return model_of(Attempts(model, start, select(rules), Pricing({}), Options(), nonempty).best_outcome().source)
    except LimitError:  # the model is correct without the clean-up too
        return start


def _with_values(model: SizedModel, values: Mapping[str, object]) -> SizedModel:
    """Each of these inputs becomes a constant."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    arrays |= {name: with_rank_of(name, x, model.shape(name)) for name, x in arrays.items() if name in model.inputs}
    sized = model.with_inputs(arrays)
    model = frozen(model, sized.sizes) if sized.sizes else model
    editor = Editor(model, model.trace)
    if not model.trace.findings.gaps:  # else the declared shapes say more than the walk can
        editor.forget_shapes()
    for name, array in arrays.items():
        editor.fix_input(name, array.astype(helper.tensor_dtype_to_np_dtype(model.dtype(name))))
    return editor.finish()


def _renamed(model: SizedModel, names: Mapping[str, str]) -> SizedModel:
    """Two symbols that get one name are equal from then on."""
    if not names:
        return model
    roles = {names.get(name, name): role for name, role in model.source.roles.items()}
    editor, change = Editor(model), Substitution({old: symbol(new) for old, new in names.items()})
    editor.forget_shapes()
    for name in model.inputs:
        for axis, size in enumerate(model.shape(name) or ()):
            if symbols_of(size) & names.keys():
                editor.resize(name, axis, next((names[old] for old in names if size == symbol(old)), change(size)))
    for value in (each for each in model.source.proto.graph.input if not each.type.HasField("tensor_type")):
        for axis, dim in enumerate(dim_protos(value)):
            if dim.dim_param in names:
                editor.resize(value.name, axis, names[dim.dim_param])
    return model_of(replace(editor.finish().source, roles=roles))


def _with_shapes(model: SizedModel) -> Source:
    return replace(model.source, proto=model.annotated(False, False, False))

"""One run of `reshape`, from the user's wishes to a verified result."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from shapewise.analysis import SizedModel, model_of
from shapewise.analysis.sizes import with_rank_of
from shapewise.dims import Substitution, symbol, symbols_of
from shapewise.errors import Doubt, LimitError, ShapeError, import_extra
from shapewise.graph.metadata import SETTLED, write_entries
from shapewise.io.source import Source
from shapewise.progress import working_on
from shapewise.results.optimization import AttentionReport, Optimization, Repair, Reshaping, Settled
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.preparation import prepared
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import select
from shapewise.rewrite.engine.writer import FIRST_OPSET
from shapewise.rewrite.options import Options
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.reshaping.diagnosis import misnamed_inputs, suspects
from shapewise.rewrite.reshaping.doubts import Choices, Doubts, Entry, refusal, still_open
from shapewise.rewrite.reshaping.freeing import Freeing, branches_in_doubt, freeing
from shapewise.rewrite.reshaping.repairs import Stuck
from shapewise.rewrite.reshaping.wishes import Wishes
from shapewise.runtime.new_sizes import run_at_new_sizes
from shapewise.runtime.rows import compare_rows
from shapewise.runtime.verification import Verification, verifier
from shapewise.units import counted

# They keep every bit, and need no large weight.
_TIDYING = "DeadCode Identity CommonSubexpression KnownBranch KnownValue ReshapeTarget ExpandTarget SizesFromInputs"
_RESPELLING = "DeadCode Identity KnownBranch"  # these fold no size into a constant
_OTHERWISE = "Export the model again with that size dynamic"


@working_on("Reshaping")
def reshaped(
    general: SizedModel,
    wishes: Wishes,
    values: Mapping[str, object],
    choices: Choices,
    verify: bool | Mapping[str, object],
) -> Optimization:
    general.source.require_onnx("reshaping")
    if verify is not False:
        import_extra("onnxruntime", "check")
    general.source.fetch_data_files()
    old, notes = _with_values(general, values) if values else general, list[str]()
    old = frozen(old, fixed) if (fixed := {k: v for k, v in wishes.fixed.items() if k in old.symbols}) else old
    start, entries = _with_known_branches(old, wishes, choices, has_values=bool(values))
    if wishes.freed and start.program.opsets.get("", 1) < FIRST_OPSET:
        start = _tidied(start, _RESPELLING, FIRST_OPSET)
        notes.append(f"the opset is raised to {FIRST_OPSET}, which computing with sizes needs")
    done = freeing(start, wishes.freed, choices)
    entries += done.entries
    _require_freed(f"make {' and '.join(wishes.freed)} vary", still_open(entries), done.stuck)
    dynamic = _tidied(done.model, freed=wishes.freed) if wishes.freed else done.model
    final = _tidied(frozen(dynamic, wishes.changed)) if wishes.changed else dynamic
    repairs = tuple(Repair(each.node.name, each.node.op_type, each.what) for each in done.changes)
    reshaping = Reshaping(repairs, (*notes, *done.notes), _settled(entries, choices))
    result = _result(general, _with_shapes(_renamed(final, wishes.renamed)), reshaping)
    if verify is not False:
        checked = _with_shapes(dynamic) if wishes.changed else result.source
        result.verification = _verified(old, checked, done, wishes, {} if verify is True else verify)
    return result


@working_on("Repairing")
def repaired(general: SizedModel, choices: Choices, verify: bool | Mapping[str, object]) -> Optimization:
    """Without the defects that `lint` finds. Raises ShapeError at one that cannot be repaired."""
    general.source.require_onnx("repairing")
    general.source.fetch_data_files()
    model, steps = _with_own_names(general), list[Optimization]()
    if model.program.opsets.get("", 1) < FIRST_OPSET and suspects(model):
        model = _tidied(model, _RESPELLING, FIRST_OPSET)
    for _ in range(len(model.symbols) + 1):  # one pin may hide the next
        if (suspect := next((each for each in suspects(model) if not each.limit()), None)) is None:
            break
        if suspect.trial is None or (suspect.trial.stuck and not suspect.trial.doubts):
            defect = suspect.defects()[-1]
            raise ShapeError(
                f"cannot repair it: {defect.problem}. At node {defect.node!r}, {defect.cause}", node=defect.node
            )
        steps.append(reshaped(frozen(model, suspect.sizes), Wishes(freed=suspect.freed), {}, choices, verify))
        model = steps[-1].after
    limits, notes = _limits_left(model, choices)
    last = steps[-1] if steps else reshaped(model, Wishes(), {}, choices, verify)
    parts = [each.reshaping for each in steps if each.reshaping]
    notes += [f"axis {axis} of {name} is no longer named {text!r}" for name, axis, text in misnamed_inputs(general)]
    reshaping = Reshaping(
        tuple(repair for each in parts for repair in each.repairs),
        (*notes, *(note for each in parts for note in each.notes)),
        (*(settled for each in parts for settled in each.settled), *_settled(limits, choices)),
    )
    result = _result(general, last.source, reshaping)
    result.verification = last.verification
    return result


def _limits_left(model: SizedModel, choices: Choices) -> tuple[list[Entry], list[str]]:
    """A size that stays pinned is a doubt, unless it is a layer's width. Returns those, and a note on each size."""
    doubts, notes, nodes = Doubts(choices), [], {each.name: each for each in model.trace.graph.nodes}
    for suspect in suspects(model):
        if (limit := suspect.limit()) is None:
            raise ShapeError(f"cannot repair it: {suspect.problem}", node=suspect.node.name)
        notes.append(f"{limit.problem}, and still does")
        if not suspect.is_a_width:
            constant = limit.cause.removeprefix("it ") or "holds a dynamic dimension to one size"
            doubts.follows(nodes.get(limit.node, suspect.node), constant, f"it is a real limit: {limit.problem}")
    _require_freed("repair it", still_open(doubts.entries), [])
    return doubts.entries, notes


def _with_known_branches(
    model: SizedModel, wishes: Wishes, choices: Choices, *, has_values: bool
) -> tuple[SizedModel, list[Entry]]:
    """Each If that is decided gives way to its branch, which can then be followed."""
    doubts = Doubts(choices)
    has_bodies = any(node.signature.bodies for node in model.trace.graph.nodes)
    if not has_values and not (wishes.freed and has_bodies):
        return model, []
    for node in branches_in_doubt(model, wishes.freed) if has_bodies else ():
        doubts.follows(node, "takes one branch at the old sizes, and may not at others", "it always takes that one")
    has_lengths = not all(each.is_batch(name) for name, each in wishes.freed.items())
    return _tidied(model, _RESPELLING if has_lengths else _TIDYING), doubts.entries


def _require_freed(goal: str, doubts: Sequence[Doubt], stuck: Sequence[Stuck]) -> None:
    if doubts:
        raise refusal(goal, doubts, stuck)
    if stuck:
        more = f" ({counted(len(stuck) - 1, 'more node')} in the way)" if stuck[1:] else ""
        raise ShapeError(f"cannot {goal}: {stuck[0]}{more}. {_OTHERWISE}", node=stuck[0].node)


def _settled(entries: Iterable[Entry], choices: Choices) -> tuple[Settled, ...]:
    found = (
        Settled(
            x.doubt.node,
            x.doubt.op_type,
            x.doubt.constant,
            "keep" if choices.keeps(x.doubt.node) else "follow",
            x.outcome,
        )
        for x in entries
        if x.outcome
    )
    return tuple(dict.fromkeys(found))


def _result(general: SizedModel, source: Source, reshaping: Reshaping) -> Optimization:
    """The file's metadata lists the doubts that its users have settled, in this run and before it."""
    if reshaping.settled:
        properties = {each.key: each.value for each in general.source.proto.metadata_props}
        lines = [json.dumps(asdict(each), ensure_ascii=False) for each in reshaping.settled]
        write_entries(source.proto, {SETTLED: "\n".join([*properties.get(SETTLED, "").splitlines(), *lines])})
    applied = dict(Counter(each.op_type for each in reshaping.repairs))
    result = Optimization(general, source, {}, applied, {}, {}, {}, AttentionReport(0, ()), asdict(Options()))
    result.reshaping = reshaping
    return result


def _with_own_names(model: SizedModel) -> SizedModel:
    proto = _copy(model)
    inputs = {value.name: value for value in proto.graph.input}
    for name, axis, _ in misnamed_inputs(model):
        inputs[name].type.tensor_type.shape.dim[axis].dim_param = str((model.shape(name) or ())[axis])
    return model_of(replace(model.source, proto=proto))


def _verified(
    old: SizedModel, after: Source, done: Freeing, wishes: Wishes, inputs: Mapping[str, object]
) -> Verification:
    with verifier(old, {}, inputs) as judge:
        found = judge.verify(after)
        runs, limits = list(found.runs), list(found.limits)
        runs += [compare_rows(judge, after, x, dict(wishes.freed[x].axes), axes) for x, axes in done.rows.items()]
        if lengths := {name: each.old for name, each in wishes.freed.items() if name not in done.rows}:
            limits.append(run_at_new_sizes(judge, model_of(after), lengths, wishes.changed))
    olds = {name: each.old for name, each in wishes.freed.items() if name not in wishes.changed}
    return Verification(tuple({**olds, **sizes} for sizes in runs), judge.error, tuple(limits))


def _tidied(
    model: SizedModel, rules: str = _TIDYING, opset: int | None = None, freed: Collection[str] = ()
) -> SizedModel:
    """What was fixed has never been 0, so nothing is owed to that size."""
    program, nonempty = prepared(model, opset, inline=False), frozenset(freed)
    try:
        return model_of(Attempts(model, program, select(rules), Pricing({}), Options(), nonempty).best_outcome().source)
    except LimitError:  # it is right untidied too
        return model_of(program.source)


def _copy(model: SizedModel) -> ModelProto:
    proto = ModelProto()
    proto.CopyFrom(model.source.proto)
    return proto


def _with_values(model: SizedModel, values: Mapping[str, object]) -> SizedModel:
    """Each of these inputs becomes a constant."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    arrays = {
        name: with_rank_of(name, x, model.shape(name)) if name in model.inputs else x for name, x in arrays.items()
    }
    sized = model.with_inputs(arrays)
    model = frozen(model, sized.sizes) if sized.sizes else model
    proto = _copy(model)
    graph, nodes = proto.graph, []
    for name, array in arrays.items():
        tensor = numpy_helper.from_array(array.astype(helper.tensor_dtype_to_np_dtype(model.dtype(name))))
        nodes.append(helper.make_node("Constant", [], [name], value=tensor))
    for at in reversed([at for at, each in enumerate(graph.input) if each.name in arrays]):
        del graph.input[at]
    for at in reversed([at for at, each in enumerate(graph.initializer) if each.name in arrays]):
        del graph.initializer[at]
    for node in nodes:
        graph.node.insert(0, node)
    return model_of(replace(model.source, proto=proto))


def _renamed(model: SizedModel, names: Mapping[str, str]) -> SizedModel:
    """Two symbols that get one name are equal from then on."""
    if not names:
        return model
    proto, change = _copy(model), Substitution({old: symbol(new) for old, new in names.items()})
    for value in (each for each in proto.graph.input if each.name in model.inputs):
        for dim, size in zip(value.type.tensor_type.shape.dim, model.shape(value.name) or ()):
            if symbols_of(size) & names.keys():
                dim.dim_param = next((names[old] for old in names if size == symbol(old)), str(change(size)))
    for graph in graphs_in(proto.graph):
        graph.ClearField("value_info")
        for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
            if dim.HasField("dim_param"):
                dim.ClearField("value")
    return model_of(replace(model.source, proto=proto))


def _with_shapes(model: SizedModel) -> Source:
    return replace(model.source, proto=model.annotated(False, False, False))

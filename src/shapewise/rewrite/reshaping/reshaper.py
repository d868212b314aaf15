"""One run of `reshape`, from the user's wishes to a verified result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from shapewise.analysis import SizedModel, model_of
from shapewise.analysis.sizes import with_rank_of
from shapewise.dims import Substitution, symbol, symbols_of
from shapewise.errors import LimitError, ShapeError, import_extra
from shapewise.io.source import Source
from shapewise.progress import working_on
from shapewise.results.optimization import AttentionReport, Optimization, Repair, Reshaping
from shapewise.rewrite.engine.attempts import Attempts
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.preparation import prepared
from shapewise.rewrite.engine.pricing import Pricing
from shapewise.rewrite.engine.registry import select
from shapewise.rewrite.engine.writer import FIRST_OPSET
from shapewise.rewrite.options import Options
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.reshaping.diagnosis import misnamed_inputs, suspects
from shapewise.rewrite.reshaping.freeing import Freeing, freeing
from shapewise.rewrite.reshaping.wishes import Wishes
from shapewise.runtime.rows import compare_rows
from shapewise.runtime.verification import Verification, verifier

# They keep every bit, and need no large weight.
_TIDYING = "DeadCode Identity CommonSubexpression KnownBranch KnownValue ReshapeTarget ExpandTarget SizesFromInputs"


@working_on("Reshaping")
def reshaped(
    general: SizedModel, wishes: Wishes, values: Mapping[str, object], verify: bool | Mapping[str, object]
) -> Optimization:
    general.source.require_onnx("reshaping")
    if verify is not False:
        import_extra("onnxruntime", "check")
    general.source.fetch_data_files()
    old, notes = _with_values(general, values) if values else general, list[str]()
    old = frozen(old, fixed) if (fixed := {k: v for k, v in wishes.fixed.items() if k in old.symbols}) else old
    has_bodies = any(node.signature.bodies for node in old.trace.graph.nodes)
    start = _tidied(old) if values or (wishes.freed and has_bodies) else old  # a branch that is known goes first
    if wishes.freed and start.program.opsets.get("", 1) < FIRST_OPSET:
        start = _tidied(start, FIRST_OPSET)
        notes.append(f"the opset is raised to {FIRST_OPSET}, which computing with sizes needs")
    done = freeing(start, wishes.freed)
    if done.stuck:
        more = f" ({len(done.stuck) - 1:,} more nodes stand in the way)" if done.stuck[1:] else ""
        raise ShapeError(
            f"cannot make {' and '.join(wishes.freed)} vary: {done.stuck[0]}{more}", node=done.stuck[0].node
        )
    dynamic = _tidied(done.model, freed=wishes.freed) if wishes.freed else done.model
    final = _tidied(frozen(dynamic, wishes.changed)) if wishes.changed else dynamic
    source = _with_shapes(_renamed(final, wishes.renamed))
    repairs = tuple(Repair(each.node.name, each.node.op_type, each.what) for each in done.changes)
    if done.shares_statistics:
        notes.append(
            f"{done.shares_statistics[0].name!r} quantises all rows by one range, so they affect each other a little"
        )
    applied = dict(Counter(each.op_type for each in repairs))
    result = Optimization(general, source, {}, applied, {}, {}, {}, AttentionReport(0, ()), asdict(Options()))
    result.reshaping = Reshaping(repairs, (*notes, *done.notes))
    if verify is not False:
        checked = _with_shapes(dynamic) if wishes.changed else source
        result.verification = _verified(old, checked, done, wishes, {} if verify is True else verify)
    return result


@working_on("Repairing")
def repaired(general: SizedModel, verify: bool | Mapping[str, object]) -> Optimization:
    """Without the defects that `lint` finds. Raises ShapeError at one that cannot be repaired."""
    general.source.require_onnx("repairing")
    general.source.fetch_data_files()
    model, steps = _with_own_names(general), list[Optimization]()
    if model.program.opsets.get("", 1) < FIRST_OPSET and suspects(model):
        model = _tidied(model, FIRST_OPSET)
    for _ in range(len(model.symbols) + 1):  # one pin may hide the next
        if (suspect := next((each for each in suspects(model) if not each.limit()), None)) is None:
            break
        if not suspect.is_fixable:
            defect = suspect.defects()[-1]
            raise ShapeError(
                f"cannot repair it: {defect.problem}. At node {defect.node!r}, {defect.cause}", node=defect.node
            )
        steps.append(reshaped(frozen(model, suspect.sizes), Wishes(freed=suspect.freed), {}, verify))
        model = steps[-1].after
    result = steps[-1] if steps else reshaped(model, Wishes(), {}, verify)
    parts = [each.reshaping for each in steps if each.reshaping]
    repairs = tuple(repair for each in parts for repair in each.repairs)
    renamed = tuple(
        f"axis {axis} of {name} is no longer named {text!r}" for name, axis, text in misnamed_inputs(general)
    )
    result.before, result.applied = general, dict(Counter(each.op_type for each in repairs))
    result.reshaping = Reshaping(repairs, (*renamed, *(note for each in parts for note in each.notes)))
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
        for name, outputs in done.rows.items():
            if done.shares_statistics:
                limits.append("a larger batch was not compared with its rows, since they share a range")
            else:
                runs.append(compare_rows(judge, after, name, dict(wishes.freed[name].axes), outputs))
    if lengths := [name for name in wishes.freed if name not in done.rows and name not in wishes.changed]:
        limits.append(
            f"the original does not run at any other {' or '.join(lengths)}, so nothing can be compared there"
        )
    olds = {name: each.old for name, each in wishes.freed.items() if name not in wishes.changed}
    return Verification(tuple({**olds, **sizes} for sizes in runs), judge.error, tuple(limits))


def _tidied(model: SizedModel, opset: int | None = None, freed: Collection[str] = ()) -> SizedModel:
    """What was fixed has never been 0, so nothing is owed to that size."""
    program, nonempty = prepared(model, opset, inline=False), frozenset(freed)
    try:
        return model_of(
            Attempts(model, program, select(_TIDYING), Pricing({}), Options(), nonempty).best_outcome().source
        )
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

"""Making fixed dimensions dynamic: first the lengths, and then each batch of 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from shapewise.analysis import SizedModel, model_of
from shapewise.errors import ShapeError
from shapewise.graph.records import Node
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.rewrite.engine.flow import Flow
from shapewise.rewrite.engine.names import Names, graphs_in
from shapewise.rewrite.engine.writer import with_nodes
from shapewise.rewrite.reshaping.batching import Batcher, NoRule
from shapewise.rewrite.reshaping.lengths import Follower, pins
from shapewise.rewrite.reshaping.repairs import Change, Stuck
from shapewise.rewrite.reshaping.row_by_row import row_by_row
from shapewise.rewrite.reshaping.wishes import Freed


@dataclass
class Freeing:
    model: SizedModel
    changes: list[Change] = field(default_factory=list)
    stuck: list[Stuck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, int]] = field(default_factory=dict)  # by batch, its axis in each output that has it
    shares_statistics: list[Node] = field(default_factory=list)


def freeing(model: SizedModel, freed: Mapping[str, Freed]) -> Freeing:
    """It stops at the first step that gets stuck."""
    result = Freeing(model)
    batches = {name: each for name, each in freed.items() if each.is_batch(name)}
    if lengths := {name: each for name, each in freed.items() if name not in batches}:
        flow, source = _flow(model), _declaring(model.source, lengths)
        follower = Follower(flow, Program(source), lengths)
        result.changes, result.stuck = follower.changes, follower.stuck
        if not result.stuck:
            result.model = model_of(with_nodes(source, flow, follower.nodes))
    for name, each in batches.items():
        try:
            if not result.stuck:
                _add_batch(result, name, each)
        except Stuck as stuck:
            result.stuck.append(stuck)
    for constraint in () if result.stuck else result.model.trace.findings.constraints:
        if constraint.branch is None and pins(constraint.clause, freed):
            result.stuck.append(
                Stuck(constraint.node, f"needs {' or '.join(map(str, constraint.clause))}", is_limit=True)
            )
    return result


def _flow(model: SizedModel) -> Flow:
    return Flow(model.trace, model.program.opsets.get("", 1))


def _add_batch(result: Freeing, name: str, freed: Freed) -> None:
    model, inputs = result.model, dict(freed.axes)
    if len(inputs) < len(freed.axes):
        raise ShapeError(f"one input cannot have the batch {name} on two axes")
    flow = _flow(model)
    try:
        batcher = Batcher.of_model(flow, Names.of(model.source.proto), inputs)
    except NoRule as cause:
        source, result.rows[name] = row_by_row(model, inputs, cause)
        result.notes.append(f"{cause}, so a Loop runs the rows of {name} one by one, which is slower than a batch")
    else:
        source = with_nodes(model.source, flow, batcher.nodes)
        result.rows[name] = {each: batcher.slots[each].axis for each in model.outputs if each in batcher.slots}
        result.changes += batcher.changes
        result.shares_statistics += batcher.shares_statistics
    result.model = model_of(_declaring(source, {name: freed}))


def _declaring(source: Source, freed: Mapping[str, Freed]) -> Source:
    """With the new inputs, and without the other shapes, which no longer hold."""
    proto = ModelProto()
    proto.CopyFrom(source.proto)
    inputs = {value.name: value for value in proto.graph.input}
    for name, each in freed.items():
        for input_name, axis in each.axes:
            inputs[input_name].type.tensor_type.shape.dim[axis].dim_param = name
    for graph in graphs_in(proto.graph):
        graph.ClearField("value_info")
        for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
            dim.ClearField("value")
    return replace(source, proto=proto)

"""The lower bound on latency for the very inputs that were measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import ModelProto, numpy_helper

from shapewise.analysis import NodeInfo, SizedModel, model_of
from shapewise.analysis.nodes import with_bodies_opened
from shapewise.cost.devices import Device
from shapewise.errors import ModelError, ShapeError, UsageError
from shapewise.infer.inputs import fresh_name
from shapewise.opkit.trace import Step
from shapewise.results.latency import least_seconds
from shapewise.runtime.runner import Feeds, RunRefused
from shapewise.runtime.session import IsolatedSession, runnable_file


class Bound(NamedTuple):
    seconds: float
    left_out: int  # the nodes whose cost is not known, without which it is still a lower bound
    unknowns: dict[str, int | None]  # the sizes that depend on the data, as they were in the run


def bound_for(model: SizedModel, feeds: Feeds, shared: Mapping[str, str], device: Device) -> Bound:
    """What the data decides is read from a run. Only the main graph's tensors can be looked at."""
    model = _with_branches_taken(model, feeds)
    sizes, names = _sizes_in_run(model, feeds), [each.name for each in model.unknowns]
    try:
        model = model.at(sizes) if sizes else model
    except ShapeError:  # a model that draws random numbers may contradict the run that showed its branches
        sizes = {}
    if shared:
        model = model.with_shared_cache(shared)
    nodes = model.nodes_without_memory
    known = [_has_known_cost(node, step) for node, step in zip(nodes, model.trace.steps)]
    counted = tuple(x if is_known else replace(x, macs=0, flops=0, traffic=0) for x, is_known in zip(nodes, known))
    seconds = least_seconds(model, with_bodies_opened(model.derivation.work, counted, model.figure), device)
    return Bound(seconds, known.count(False), {name: sizes.get(name) for name in names})


def _has_known_cost(node: NodeInfo, step: Step) -> bool:
    """Of an open choice the analysis counts the costlier branch, which is no lower bound."""
    return isinstance(node.flops, int) and isinstance(node.traffic, int) and not _has_open_choice([step])


def _has_open_choice(steps: Iterable[Step]) -> bool:
    return any(body.is_choice or _has_open_choice(body.trace.steps) for step in steps for body in step.bodies)


def _with_branches_taken(model: SizedModel, feeds: Feeds) -> SizedModel:
    """The model with a constant for the condition of each If that the analysis left open."""
    steps = zip(model.trace.graph.nodes, model.trace.steps)
    choices = [node for node, step in steps if any(body.is_choice for body in step.bodies)]
    conditions = _observed(model, feeds, (node.inputs[0] for node in choices), values=True)
    if not conditions:
        return model
    proto = ModelProto()
    proto.CopyFrom(model.source.proto)
    taken = set(model.trace.facts)
    for node in choices:
        taken.add(name := fresh_name(f"taken_{node.index}", taken))
        proto.graph.initializer.append(numpy_helper.from_array(conditions[node.inputs[0]], name))
        proto.graph.node[node.index].input[0] = name
    with suppress(ShapeError, UsageError):
        return model_of(replace(model.source, proto=proto)).with_given(model.given)
    return model


def _sizes_in_run(model: SizedModel, feeds: Feeds) -> dict[str, int]:
    free = model.free
    unknowns = {free[each.name]: each.name for each in model.unknowns if each.name in free}
    places: dict[str, tuple[str, int]] = {}
    for node in model.trace.graph.nodes if unknowns else ():
        for tensor in filter(None, node.outputs):
            for axis, size in enumerate(model.shape(tensor) or ()):
                if not isinstance(size, int) and size in unknowns:
                    places.setdefault(unknowns[size], (tensor, axis))
    found = _observed(model, feeds, (tensor for tensor, _ in places.values()), values=False)
    return {name: found[tensor][1][axis] for name, (tensor, axis) in places.items() if tensor in found}


def _observed(model: SizedModel, feeds: Feeds, tensors: Iterable[str], *, values: bool) -> dict[str, Any]:
    """Each tensor's value, or else its type and shape. Nothing where the model does not run without optimisations."""
    if outputs := dict.fromkeys(tensors):
        with (
            runnable_file(model.source.proto, model.source, outputs) as path,
            closing(IsolatedSession(path)) as session,
            suppress(RunRefused, ModelError),
        ):
            return session.run(feeds) if values else session.types_and_shapes(feeds)
    return {}

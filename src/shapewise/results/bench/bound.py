"""The lower bound on latency for the very inputs that were measured."""

from __future__ import annotations

from contextlib import closing, suppress

from shapewise.analysis import SizedModel
from shapewise.cost.devices import Device
from shapewise.errors import ModelError, ShapeError, UsageError
from shapewise.results.breakdown import Breakdown
from shapewise.results.latency import Latency
from shapewise.runtime.runner import Feeds, RunRefused
from shapewise.runtime.session import IsolatedSession, runnable_file


def sizes_in_run(model: SizedModel, feeds: Feeds) -> dict[str, int]:
    """The sizes that depend on the data, such as the number of real tokens, as one run of the model shows them.

    Only a tensor of the main graph can be looked at, so a size that stays inside a subgraph is left out.
    """
    unknowns = {model.free[each.name]: each.name for each in model.unknowns if each.name in model.free}
    places: dict[str, tuple[str, int]] = {}
    for node in model.trace.graph.nodes if unknowns else ():
        for tensor in filter(None, node.outputs):
            for axis, size in enumerate(model.shape(tensor) or ()):
                if not isinstance(size, int) and size in unknowns:
                    places.setdefault(unknowns[size], (tensor, axis))
    if not places:
        return {}
    tensors = dict.fromkeys(tensor for tensor, _ in places.values())
    with (
        runnable_file(model.source.proto, model.source, tensors) as path,
        closing(IsolatedSession(path)) as session,
        suppress(RunRefused, ModelError),
    ):
        found = session.types_and_shapes(feeds)
        return {name: found[tensor][1][axis] for name, (tensor, axis) in places.items() if tensor in found}
    return {}


def least_seconds(model: SizedModel, sizes: dict[str, int], device: Device) -> float | None:
    """None where the cost depends on a size that is still unknown."""
    try:
        return Latency(Breakdown(model.at(sizes) if sizes else model, "op"), device).seconds
    except (ShapeError, UsageError):
        return None

"""The places in which a tiler may work: the main graph, and the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.graph.records import Graph
from shapewise.opkit.trace import Body, Trace
from shapewise.rewrite.memory.iterations import any_iteration
from shapewise.rewrite.memory.runs import Run, is_control_flow, runs_in, scores_of


@dataclass(frozen=True, eq=False)
class Place:
    """One graph. Its flow holds at every size, and its numbers are for the given sizes and the largest iteration."""

    flow: Flow
    shapes: Mapping[str, tuple[int, ...]]
    nbytes: Mapping[str, int]  # of each tensor but the weights, and of each kernel's scores under `scores_of`
    outside: int  # the bytes that the graphs around it hold while it runs, the tensors that it captures among them
    counters: frozenset[str]  # the symbols in the flow for the iterations of the loops around it


def places_in(sized: SizedModel, trace: Trace, nonempty: Collection[str] = ()) -> list[Place]:
    """The main graph, and then each body that runs at these sizes. `trace` is the model's `certain_trace`."""
    runs: dict[Graph, list[Run]] = {}
    for run in runs_in(sized):
        runs.setdefault(run.trace.graph, []).append(run)

    def with_bodies(flow: Flow, counters: frozenset[str]) -> Iterator[Place]:
        yield _measured(flow, runs[flow.trace.graph], counters)
        for node in filter(is_control_flow, flow.nodes):
            for graph in node.signature.bodies.values():
                walks = [body for body in flow.steps[node].bodies if body.trace.graph is graph]
                if graph in runs and (body := _holding_throughout(sized, walks)):
                    inner = counters if body.counter is None else counters | {str(body.counter)}
                    yield from with_bodies(Flow(body.trace, nonempty, flow.fixed), inner)

    return list(with_bodies(Flow(trace, nonempty), frozenset()))


def _holding_throughout(model: SizedModel, walks: Sequence[Body]) -> Body | None:
    """One walk that is true of every iteration, where there is one."""
    if len(walks) < 2:
        return walks[0] if walks else None
    trace = any_iteration(model.program, [body.trace for body in walks])
    return None if trace is None else Body(trace)


def _measured(flow: Flow, runs: Sequence[Run], counters: frozenset[str]) -> Place:
    shapes: dict[str, tuple[int, ...]] = {}
    graph = flow.trace.graph
    nbytes = dict.fromkeys((*graph.inputs, *set(graph.captures) - flow.fixed, *flow.producer), 0)
    for run in runs:
        for name, fact in run.trace.facts.items():
            shape = tuple(map(run.largest, fact.dims or ()))
            known = shapes.get(name, ())
            shapes[name] = tuple(map(max, shape, known)) if len(shape) == len(known) else shape or known
            if name in nbytes:
                nbytes[name] = max(nbytes[name], run.largest(fact.nbytes))
        for node, step in zip(graph.nodes, run.trace.steps):
            if step.scores is not None:
                nbytes[scores_of(node)] = max(nbytes.get(scores_of(node), 0), run.largest(step.scores.nbytes))
    return Place(flow, shapes, nbytes, max(run.outside for run in runs), counters)

"""Following a tensor's elements forward, into and out of branches and functions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from shapewise.analysis.flow import Flow
from shapewise.cost.load_time import fixed_tensors, varying_in
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Body, Step, Trace

State = TypeVar("State", bound=Hashable)

_MOST_STATES = 4  # of one tensor, since paths that part and meet again could multiply them without end
_LONGEST = 64  # nodes on a path. An input shows its role early, and each of many inputs could cross the whole graph


class Use(NamedTuple):
    """A node, as it reads one of its inputs."""

    flow: Flow
    node: Node
    at: int

    @property
    def step(self) -> Step:
        return self.flow.steps[self.node]

    @property
    def parameter(self) -> str:
        """What the operator's rule calls this input."""
        names = self.step.operator.input_names if self.step.operator else ()
        return names[self.at] if self.at < len(names) else ""

    @property
    def others(self) -> list[str]:
        return [name for at, name in enumerate(self.node.inputs) if name and at != self.at]

    @property
    def meets_activation(self) -> bool:
        """Whether another of the node's inputs depends on the model's inputs."""
        return not self.flow.fixed.issuperset(self.others)

    def fact(self, name: str) -> Fact:
        return self.flow.trace.facts[name]


class Reached(NamedTuple, Generic[State]):
    uses: list[tuple[Use, State]]
    outputs: list[tuple[str, State]]  # of the model


_Callers: TypeAlias = tuple[tuple[Flow, Node], ...]  # the nodes whose bodies a tensor lies in, the outermost first


class Paths:
    """`flows` has the main graph first, and then every body."""

    def __init__(self, trace: Trace, inputs: Collection[str]) -> None:
        self._flows: dict[Trace, Flow] = {}
        self.main, self.inputs, self.facts = self._add(trace, inputs), inputs, trace.facts
        self.flows = list(self._flows.values())

    def _add(self, trace: Trace, varying: Collection[str]) -> Flow:
        flow = self._flows[trace] = Flow(trace)
        if len(varying) < len(trace.graph.inputs) + len(trace.graph.captures):  # some of those are weights
            flow.fixed = fixed_tensors(trace, varying)
        for node, step in flow.steps.items():
            for body in step.bodies:
                if body.trace not in self._flows:
                    self._add(body.trace, varying_in(body, node, flow.fixed))
        return flow

    def follow(
        self, name: str, state: State, onward: Callable[[Use, State], Iterator[tuple[str, State]]]
    ) -> Reached[State]:
        """Where an input goes. `onward` gives the outputs through which a path goes on, each with its new state."""
        reached = Reached[State]([], [])
        pending = deque[tuple[int, _Callers, Flow, str, State]]([(0, (), self.main, name, state)])
        seen: dict[tuple[_Callers, Flow, str], set[State]] = {}
        while pending:
            length, callers, flow, name, state = pending.popleft()
            states = seen.setdefault((callers, flow, name), set())
            if not name or state in states or len(states) == _MOST_STATES or length > _LONGEST:
                continue
            states.add(state)
            if name in flow.outputs and callers:
                outer, caller = callers[-1]
                pending += [(length, callers[:-1], outer, x, state) for x in _outside(outer, caller, flow, name)]
            elif name in flow.outputs:
                reached.outputs.append((name, state))
            for node in flow.consumers.get(name, ()):
                bodies = flow.steps[node].bodies
                for body in bodies:
                    inner = (*callers, (flow, node)), self._flows[body.trace]
                    pending += [(length, *inner, each, state) for each in _inside(body, node, name)]
                if not any(body.is_call for body in bodies):
                    for use in (Use(flow, node, at) for at, each in enumerate(node.inputs) if each == name):
                        reached.uses.append((use, state))
                        pending += [(length + 1, callers, flow, *each) for each in onward(use, state)]
        return reached


def _inside(body: Body, caller: Node, name: str) -> list[str]:
    graph = body.trace.graph
    if body.is_call:
        return [inner for inner, outer in zip(graph.inputs, caller.inputs) if outer == name]
    return [name] if name in graph.captures else []


def _outside(outer: Flow, caller: Node, inner: Flow, name: str) -> list[str]:
    """A loop's outputs are not those of its body."""
    if caller.op_type != "If" and not outer.steps[caller].bodies[0].is_call:
        return []
    return [output for output, own in zip(caller.outputs, inner.trace.graph.outputs) if own == name]

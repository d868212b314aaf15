"""The few nodes that give a size its formula."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shapewise.analysis import SizedModel
from shapewise.dims import Condition, Dim, Size, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import UsageError, not_found
from shapewise.graph.records import Node
from shapewise.infer.provenance import Cause, Place, Provenance, shown
from shapewise.opkit.trace import Constraint, Trace
from shapewise.results.documents import document


@dataclass(frozen=True)
class WhyStep:
    """One step of a size's history: where it starts, where it changes, or where it moves between shape and value."""

    node: str | None  # None for an input or a weight
    op_type: str  # "input" or "weight" for those
    tensor: str
    axis: int | None  # None where the size is one of the tensor's values
    size: Size | None
    inputs: tuple[str, ...]  # as shapes or values
    note: str


@dataclass(frozen=True)
class Explanation:
    question: str
    steps: tuple[WhyStep, ...]  # in running order


class Why:
    """One explanation for each axis or requirement that was asked about. `steps` has all their steps."""

    def __init__(self, model: SizedModel, subject: str, axis: int | None) -> None:
        self.inner = model
        self._traces = list(_traces_in(model.trace))
        self.explanations = tuple(self._explain(subject, axis))
        self.steps = tuple(dict.fromkeys(step for each in self.explanations for step in each.steps))

    def __repr__(self) -> str:
        return f"<Why {'; '.join(each.question for each in self.explanations)}>"

    def to_dict(self) -> dict[str, Any]:
        return document({"model": self.inner.source.name, "explanations": self.explanations, "steps": self.steps})

    def _explain(self, subject: str, axis: int | None) -> list[Explanation]:
        model = self.inner
        if trace := next((each for each in self._traces if subject in each.facts), None):
            return self._of_tensor(trace, subject, axis)
        if axis is not None:
            raise not_found("tensor", subject, model.trace.facts)
        if unknown := next((x for x in model.trace.findings.unknowns if subject in (str(x.symbol), x.by_place)), None):
            bound = "" if unknown.bound is None else f", and is at most {model.sized(unknown.bound)}"
            answer = f"{unknown.symbol} depends on the data{bound}"
            if (about := model.trace.findings.approximations.get(str(unknown.symbol))) is not None:
                answer = f"{unknown.symbol} is about {model.sized(about)}, and depends on how floats round"
            return [self._of_node(answer, unknown.node, unknown.bound, "it starts here")]
        found = [*model.needs, *model.borders]
        bare = "".join(subject.split())
        asked = [
            (text, each) for text, each in found if bare == "".join(str(text).split()) or subject == each.node.name
        ]
        asked = asked or [(text, each) for text, each in found if subject in names_in(each.clause)]
        if asked:
            return [self._of_requirement(text, each) for text, each in asked]
        if node := next((each for each in model.trace.graph.nodes if each.name == subject), None):
            return self._of_tensor(model.trace, node.outputs[0], None)
        if subject in model.symbols:
            return [Explanation(f"nothing is required of {subject}", ())]
        raise not_found("tensor", subject, [*model.trace.facts, *model.free, *(str(text) for text, _ in found)])

    def _of_tensor(self, trace: Trace, name: str, axis: int | None) -> list[Explanation]:
        if (dims := trace.facts[name].dims) is None:
            raise UsageError(f"{name!r} has no known rank: the summary lists the nodes that were not understood")
        if axis is not None and (type(axis) is not int or not -len(dims) <= axis < len(dims)):
            raise UsageError(f"{name!r} is {trace.facts[name]!r}, which has no axis {axis}")
        axes = range(len(dims)) if axis is None else [axis % len(dims)]
        return [
            Explanation(f"axis {at} of {name} is {self.inner.figure(dims[at])}", self._steps(trace, [Place(name, at)]))
            for at in axes
        ]

    def _of_requirement(self, text: Condition, constraint: Constraint) -> Explanation:
        sides = [side for each in (*constraint.clause, *text.relations) for side in (each.left, each.right)]
        if (text, constraint) in self.inner.borders:
            return self._of_node(f"the formulas hold where {text}", constraint.node, sides, "the code tests it")
        return self._of_node(f"the model needs {text}", constraint.node, sides, f"it needs {text}")

    def _of_node(self, question: str, node: Node, sizes: list[Size] | Size | None, note: str) -> Explanation:
        """Explain a node: the origins of its inputs' sizes that contribute to `sizes`, and then the node."""
        trace = next((each for each in self._traces if node in each.graph.nodes), self.inner.trace)
        listed = sizes if isinstance(sizes, list) else [] if sizes is None else [sizes]
        names, provenance = frozenset[str]().union(*map(symbols_of, listed)), Provenance(trace)
        starts: dict[object, Place] = {}
        for place in provenance.places_in(node.reads):
            size = provenance.size_at(place)
            if (isinstance(size, Dim) and symbols_of(size) & names) or (size in listed and size not in (0, 1)):
                starts.setdefault(size, place)
        output = next(iter(node.outputs), "")
        last = WhyStep(node.name, node.op_type, output, None, None, self._inputs(trace, node), note)
        return Explanation(question, (*self._steps(trace, list(starts.values())), last))

    def _steps(self, trace: Trace, starts: list[Place]) -> tuple[WhyStep, ...]:
        """The steps that lead to these places. A body's captured tensors are followed into the outer graph."""
        causes = Provenance(trace).causes(starts)
        captured = [each.place for each in causes if each.place.tensor in trace.graph.captures]
        outer = next(
            (each for each in self._traces if any(body.trace is trace for x in each.steps for body in x.bodies)), None
        )
        own = (self._step(trace, each) for each in causes if not (outer and each.place in captured))
        return (*(self._steps(outer, captured) if outer and captured else ()), *own)

    def _inputs(self, trace: Trace, node: Node) -> tuple[str, ...]:
        return tuple(shown(self.inner.sized_fact(trace.facts[name])) for name in node.inputs if name in trace.facts)

    def _step(self, trace: Trace, cause: Cause) -> WhyStep:
        (tensor, at, is_element), node = cause.place, cause.node
        size = self.inner.figure(cause.size) if isinstance(cause.size, int | Dim) else None
        op_type = node.op_type if node else "input" if tensor in trace.graph.inputs else "weight"
        is_unknown = any(each.node is node and each.symbol == cause.size for each in self.inner.trace.findings.unknowns)
        note = "it depends on the data" if is_unknown else "it starts here" if cause.is_origin else ""
        inputs = (
            self._inputs(trace, node) if node and node.inputs else (shown(self.inner.sized_fact(trace.facts[tensor])),)
        )
        return WhyStep(node.name if node else None, op_type, tensor, None if is_element else at, size, inputs, note)


def _traces_in(trace: Trace) -> Iterator[Trace]:
    yield trace
    for step in dict.fromkeys(trace.steps):
        for body in step.bodies:
            yield from _traces_in(body.trace)

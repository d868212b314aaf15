"""One node's rule applied on its own, which spares the rewriter a walk of the whole graph after each change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from onnx import GraphProto, NodeProto, ValueInfoProto

from shapewise.dims import Relation
from shapewise.dims.solver.conditions import open_part
from shapewise.errors import LimitError
from shapewise.graph.build import build_graph
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Node
from shapewise.infer.walk import Shared, Walk, unmet
from shapewise.opkit.tensor import Fact, Tensor, Undetermined
from shapewise.opkit.trace import Clause, Constraint, Step


class Applied(NamedTuple):
    """What an operator's rule makes of one node."""

    node: Node
    step: Step
    clauses: list[Clause]  # all that it requires, whether or not the graph does already


class OneNode(Walk):
    """The walk of a graph that holds one node, without bodies. `decide` knows what holds where that node runs."""

    def __init__(self, shared: Shared, proto: NodeProto, decide: Callable[[Relation], bool | None]) -> None:
        inputs = [ValueInfoProto(name=name) for name in set(proto.input) if name]
        super().__init__(shared, build_graph(GraphProto(node=[proto], input=inputs)), shared.program.opsets)
        self.decide = decide  # type: ignore[assignment]
        self._clauses: list[Clause] = []

    def apply(self, inputs: Sequence[Fact | None]) -> Applied | None:
        """None where its formulas are past a limit. Raises ShapeError where it cannot run."""
        (node,) = self.graph.nodes
        try:
            return Applied(node, self._step(node, inputs), self._clauses)
        except LimitError:
            return None

    def require(self, constraint: Constraint) -> None:
        """Records the clause without learning from it, since the proposed node may yet be dropped."""
        if (still_open := open_part(constraint.clause)) == ():
            raise unmet(constraint)
        if still_open:
            self._clauses.append(still_open)

    def _invent(self, *_: object, **__: object) -> NoReturn:
        raise Undetermined("a size depends on the data")

    unknown = size_in = _invent

    def _give_up(self, node: Node, step: Step, reason: str) -> Sequence[Fact]:
        step.costed = False
        return [Tensor(UNDEFINED, None)] * len(node.outputs)

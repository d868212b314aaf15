"""What a rewrite may rely on: facts that hold on every input that the model runs on, empty ones included."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import onnx_ir as ir
from onnx import GraphProto, ValueInfoProto

from shapewise.dims import Condition, ge, symbol
from shapewise.dims.conditions import open_part
from shapewise.errors import LimitError, ShapeError
from shapewise.graph.build import build_graph
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.infer.derive import Given, derive
from shapewise.infer.inputs import read_inputs
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared, Walk, failure
from shapewise.ops.tensor import Fact, Tensor, Undetermined
from shapewise.ops.trace import Clause, Need, Step, Trace


def certain_trace(program: Program) -> Trace:
    """A walk in which a symbol may be 0 unless the model itself needs more, and any default may be replaced."""
    program = program.without_formula_names()
    inputs, symbols, _ = read_inputs(program.source.proto.graph, (), trust_formulas=False)
    lows = dict.fromkeys(symbols, 0)
    while True:
        sizes = {name: symbol(name, low) for name, low in lows.items()}
        trace = derive(program, Given(sizes, inputs), certain=True)
        raised = [name for name, size in sizes.items() if not lows[name] and trace.decide(ge(size, 1))]
        if not raised:
            return trace
        lows.update(dict.fromkeys(raised, 1))


class Applied(NamedTuple):
    """What an operator's rule makes of one node."""

    node: Node
    step: Step
    needs: list[Clause]  # all that it requires, whether or not the graph does already


class NodeWalk(Walk):
    """Applies operator rules to single nodes, which spares analysing the whole graph after each rewrite."""

    def __init__(self, program: Program, opsets: Mapping[str, int], trace: Trace | None) -> None:
        super().__init__(Shared(program, {}, certain=True), Graph([], [], [], {}, (), GraphProto()), opsets)
        self._needs: list[Clause] = []
        if trace is not None:
            self.decide = trace.decide  # type: ignore[assignment]

    def apply(self, node: ir.Node, inputs: Sequence[Fact | None]) -> Applied | None:
        """None where the node has bodies. Raises ShapeError where it cannot run."""
        if any(
            attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
            for attribute in node.attributes.values()
        ):
            return None
        proto = ir.serde.serialize_node(node)
        names = [ValueInfoProto(name=name) for name in set(proto.input) if name]
        (record,) = build_graph(GraphProto(node=[proto], input=names)).nodes
        self._needs = []
        try:
            return Applied(record, self._step(record, inputs), self._needs)
        except LimitError:
            return None

    def require(self, need: Need) -> None:
        """A trial node teaches nothing: its rewrite may yet be dropped."""
        if (still_open := open_part(need.clause)) == ():
            raise ShapeError(failure(need.node, need.inputs, f"it needs {Condition(need.clause)}"))
        if still_open:
            self._needs.append(still_open)

    def _invent(self, *_: object, **__: object) -> NoReturn:
        raise Undetermined("a size depends on the data")

    unknown = size_in = _invent

    def _give_up(self, node: Node, step: Step, reason: str) -> Sequence[Fact]:
        step.costed = False
        return [Tensor(UNDEFINED, None)] * len(node.outputs)

"""What a rewrite may rely on: facts that hold on every input that the model runs on, empty ones included."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

import onnx_ir as ir
from onnx import GraphProto, ValueInfoProto

from shapewise.dims import ge, symbol
from shapewise.errors import LimitError, ShapeError
from shapewise.graph.build import build_graph
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.infer.derive import Given, derive
from shapewise.infer.inputs import read_inputs
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared, Walk
from shapewise.ops.tensor import Fact, Tensor, Undetermined
from shapewise.ops.trace import Step, Trace


def certain_trace(program: Program) -> Trace:
    """A walk in which a symbol may be 0 unless the model itself needs more, and any default may be replaced."""
    inputs, symbols = read_inputs(program.source.proto.graph, ())
    lows = dict.fromkeys(symbols, 0)
    while True:
        sizes = {name: symbol(name, low) for name, low in lows.items()}
        trace = derive(program, Given(sizes, inputs), certain=True)
        raised = [name for name, size in sizes.items() if not lows[name] and trace.decide(ge(size, 1))]
        if not raised:
            return trace
        lows.update(dict.fromkeys(raised, 1))


class NodeWalk(Walk):
    """Applies operator rules to single nodes, which spares analysing the whole graph after each rewrite."""

    def __init__(self, program: Program, opsets: Mapping[str, int], trace: Trace | None) -> None:
        super().__init__(Shared(program, {}, certain=True), Graph([], [], [], {}, (), GraphProto()), opsets)
        if trace is not None:
            self.decide = trace.decide  # type: ignore[assignment]

    def apply(self, node: ir.Node, inputs: Sequence[Fact | None]) -> tuple[Node, Step] | None:
        """None where the node has bodies, or cannot run."""
        if any(
            attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
            for attribute in node.attributes.values()
        ):
            return None
        proto = ir.serde.serialize_node(node)
        names = [ValueInfoProto(name=name) for name in set(proto.input) if name]
        (record,) = build_graph(GraphProto(node=[proto], input=names)).nodes
        try:
            return record, self._step(record, inputs)
        except (ShapeError, LimitError):
            return None

    def require(self, *_: object) -> None:
        """A trial node teaches nothing: its rewrite may yet be dropped."""

    def _invent(self, *_: object, **__: object) -> NoReturn:
        raise Undetermined("a size depends on the data")

    unknown = size_in = _invent

    def _give_up(self, node: Node, step: Step, reason: str) -> Sequence[Fact]:
        step.costed = False
        return [Tensor(UNDEFINED, None)] * len(node.outputs)

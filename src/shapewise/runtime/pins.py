"""Comparing two models in stretches, between the nodes that magnify a last bit without bound.

A sine of a large phase, a quotient near 0 or a threshold turns rounding into noise that hides any fault. So both
models output what such a node would read, and that is compared. The node itself reads the original's value.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx import ModelProto, NodeProto, helper

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError
from shapewise.graph.dtypes import FLOAT
from shapewise.runtime.stand_ins import copy_of
from shapewise.runtime.varied import Arrays, Outputs

_MAGNIFYING = """
    Sin Cos Tan Atan Div Reciprocal Log Floor Ceil Round Sign Equal Less LessOrEqual Greater GreaterOrEqual
    ArgMax ArgMin TopK QuantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM
"""


class _Pin(NamedTuple):
    op_type: str
    output: str  # by which the node is found in each model
    at: int  # which of its inputs

    @property
    def own(self) -> str:
        return f"input {self.at} of the {self.op_type} that makes {self.output}"

    @property
    def fed(self) -> str:
        return f"the original's {self.own}"


class Pins:
    """Those float inputs of magnifying nodes that both models compute."""

    def __init__(self, original: SizedModel, other: ModelProto) -> None:
        theirs, facts = dict(_candidates(other)), original.trace.facts
        ours = _candidates(original.source.proto)
        self._pins = [pin for pin, node in ours if pin in theirs and facts[node.input[pin.at]].dtype == FLOAT]

    def __bool__(self) -> bool:
        return bool(self._pins)

    def tapped(self, proto: ModelProto) -> ModelProto:
        """With an output for each."""
        return self._changed(proto, is_fed=False)

    def pinned(self, proto: ModelProto) -> ModelProto:
        """With an output for each, and an input that the node reads in its place."""
        return self._changed(proto, is_fed=True)

    def feeds(self, tapped: Outputs) -> Arrays:
        return {pin.fed: tapped[pin.own] for pin in self._pins}

    def _changed(self, proto: ModelProto, *, is_fed: bool) -> ModelProto:
        copy = copy_of(proto)
        graph, nodes = copy.graph, dict(_candidates(copy))
        if not nodes.keys() >= set(self._pins):
            raise ModelError("it lacks a node at which the models are compared")
        for place, pin in enumerate(self._pins):  # before the model's own outputs, so that a difference is met early
            graph.node.append(helper.make_node("Identity", [nodes[pin].input[pin.at]], [pin.own]))
            graph.output.insert(place, helper.make_tensor_value_info(pin.own, FLOAT, None))
            if is_fed:
                graph.input.append(helper.make_tensor_value_info(pin.fed, FLOAT, None))
                nodes[pin].input[pin.at] = pin.fed
        return copy


def _candidates(proto: ModelProto) -> Iterator[tuple[_Pin, NodeProto]]:
    """A stored value needs no pin."""
    computed = {name for node in proto.graph.node if node.op_type != "Constant" for name in node.output if name}
    magnifying = _MAGNIFYING.split()
    for node in (each for each in proto.graph.node if each.op_type in magnifying):
        yield from ((_Pin(node.op_type, node.output[0], at), node) for at, x in enumerate(node.input) if x in computed)

"""yobx's shape inference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, TypeVar

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from shapewise.api.analysis import Analysis
from shapewise.compat.context import ShapesContext
from shapewise.compat.costs import NodeCost, PlainShape, costs_of, estimate_node_flops, evaluated_costs
from shapewise.compat.descriptors import SymTensor
from shapewise.compat.shapes import evaluate_expression
from shapewise.errors import UndecidedError, UsageError

Proto = TypeVar("Proto", ModelProto, GraphProto)
_GRAPH_OPSET = 18  # what yobx takes for a graph that comes without its model


class InferenceMode(IntEnum):
    """Shapes and types are always worked out; COST makes `run_model` return each node's cost too."""

    NOTHING = 0
    SHAPE = 1
    TYPE = 2
    COST = 16


class BasicShapeBuilder:
    def __init__(self, verbose: int = 0, opset: int | Mapping[str, int] | None = None) -> None:
        self.context = ShapesContext()
        for domain, version in (opset if isinstance(opset, Mapping) else {"": opset or _GRAPH_OPSET}).items():
            self.context.set_opset_version(domain, version)

    @property
    def _analysed(self) -> Analysis:
        if self.context.analysis is None:
            raise UsageError("call run_model first")
        return self.context.analysis

    @property
    def input_names(self) -> list[str]:
        return list(self._analysed.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._analysed.outputs)

    def run_model(
        self,
        model: object,
        inference: InferenceMode | str = InferenceMode.SHAPE,
        *,
        functions: Mapping[Any, FunctionProto] | None = None,
        exc: bool = False,
    ) -> list[NodeCost] | None:
        """In COST mode, (op_type, flops, input shapes) for each node. With `exc`, a node not understood is an error."""
        if isinstance(model, GraphProto):
            self.context.compute_shape_graph(model, (functions or {}).values())
        else:
            self.context.compute_shape_model(model)
        if exc and self._analysed.gaps:
            raise UndecidedError(f"a node is not understood: {self._analysed.gaps[0]}")
        wants_cost = inference == InferenceMode.COST or str(inference).lower() == "cost"
        return costs_of(self._analysed) if wants_cost else None

    def run_node(self, node: NodeProto, exc: bool = False, cost: bool = True) -> int | str | None:
        """Work out one node from what is known of its inputs, and give its flops."""
        self.context.compute_shape_node(node)
        if exc and (unknown := [name for name in node.output if name and not self.has_shape(name)]):
            raise UndecidedError(f"the shape of {unknown[0]!r} is unknown")
        return self.estimate_node_flops(node) if cost else None

    def estimate_node_flops(self, node: NodeProto) -> int | str | None:
        def values(name: str) -> Any:
            return self.context.get(name).value_as_shape() if self.value_as_shape(name) is not None else None

        return estimate_node_flops(node, lambda name: self.get_shape(name) if self.has_shape(name) else None, values)

    def _tensor(self, name: str) -> SymTensor:
        return self.context.get(name) if self.context.has(name) else SymTensor(0, None)

    def has_type(self, name: str) -> bool:
        return self._tensor(name).dtype != 0

    def has_shape(self, name: str, full: bool = False) -> bool:
        shape = self._tensor(name).shape
        return shape is not None and (not full or all(isinstance(size, int) for size in shape))

    def has_rank(self, name: str) -> bool:
        return self.has_shape(name)

    def get_type(self, name: str) -> int:
        return self.context.get(name).dtype

    def get_shape(self, name: str) -> PlainShape:
        if (shape := self.context.get(name).shape) is None:
            raise UsageError(f"the shape of {name!r} is unknown")
        return tuple(shape)

    def get_rank(self, name: str) -> int:
        return len(self.get_shape(name))

    def set_type(self, name: str, itype: int) -> None:
        self.context.set(name, SymTensor(itype, self._tensor(name).shape))

    def set_shape(self, name: str, shape: Iterable[int | str]) -> None:
        self.context.set(name, SymTensor(self._tensor(name).dtype, shape))

    def value_as_shape(self, name: str) -> PlainShape | int | str | None:
        """The values of a tensor of sizes, or the one value of a scalar. None where they are not known."""
        if not (tensor := self._tensor(name)).has_value_as_shape():
            return None
        return tuple(tensor.value_as_shape()) if tensor.shape else tensor.value_as_shape()[0]

    def evaluate_shape(self, name: str, context: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate_expression(size, context) for size in self.get_shape(name))

    def update_shapes(self, model: Proto) -> Proto:
        """Write every tensor's type and shape into `model` itself."""
        self.context.apply_inferred_shapes_to_graph(model if isinstance(model, GraphProto) else model.graph)
        return model

    def evaluate_cost_with_true_inputs(
        self, feeds: Mapping[str, Any], cost: Iterable[NodeCost], exc: bool = False
    ) -> list[NodeCost]:
        """The same list with integer flops. One that the feeds do not settle is None or, with `exc`, an error."""
        entries = evaluated_costs(self._analysed, feeds, cost := list(cost))
        for (op_type, formula, _), (_, value, _) in zip(cost, entries):
            if exc and formula is not None and value is None:
                raise UndecidedError(f"the feeds do not settle {formula}, the cost of a {op_type}")
        return entries

"""A quantised model with the same weights and wiring, but with activations that stay in float.

Rounding activations to 8 bits turns a change of one last bit into a whole step, and after a few layers into noise
that may hide a real fault. Without that rounding, two such models can be compared as tightly as float ones.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from math import prod

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapewise.graph.dtypes import FLOAT
from shapewise.graph.metadata import subgraphs
from shapewise.runtime.stand_ins import StandIn, all_nodes, attributes_of, copy_of, replace_nodes

_QUANTISERS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
_PASSING = frozenset(
    ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Gather"]
)
_MEASURING = frozenset(["Shape", "Size"])
_FAR = 1e9  # beyond any quantised type, at a scale of 1


class _Unsupported(Exception):
    pass


def rounds_activations(proto: ModelProto) -> bool:
    holders = [proto.graph.node, *(function.node for function in proto.functions)]
    return any(node.op_type in _QUANTISERS or _rounds_inside(node) for nodes in holders for node in all_nodes(nodes))


def _rounds_inside(node: NodeProto) -> bool:
    """Levels 2 to 4 compute in float16, bfloat16 and int8."""
    return node.op_type == "MatMulNBits" and any(x.name == "accuracy_level" and x.i > 1 for x in node.attribute)


def unrounded(proto: ModelProto) -> ModelProto | None:
    """None where a quantised activation reaches a node that has no float form here, such as QLinearConv."""
    copy = copy_of(proto)
    try:
        _Unrounder().visit(copy.graph)
    except _Unsupported:
        return None
    return copy


def round_alike(one: ModelProto, other: ModelProto) -> bool:
    """Whether both have a form without rounding, and all that it takes out of one it takes out of the other too."""
    first, second = _Unrounder(), _Unrounder()
    try:
        first.visit(copy_of(one).graph)
        second.visit(copy_of(other).graph)
    except _Unsupported:
        return False
    return first.roundings == second.roundings


def _scalar(tensor: TensorProto) -> float | None:
    return None if tensor.external_data else float(numpy_helper.to_array(tensor).item())


class _Unrounder:
    def __init__(self) -> None:
        self.roundings: set[Hashable] = set()  # each fixed step, and each way to choose one. Rewrites merge nodes
        self._codes: set[str] = set()  # tensors that were integers, and now hold the same numbers before rounding
        self._varying: set[str] = set()  # those that depend on an input
        self._scalars: dict[str, TensorProto] = {}  # constants with one float32
        self._forms: dict[str, Callable[[StandIn, NodeProto], StandIn]] = {
            "DequantizeLinear": self._dequantize,
            "MatMulInteger": self._integer_product,
            "ConvInteger": self._integer_product,
            "MatMulIntegerToFloat": self._scaled_product,
        }

    def visit(self, graph: GraphProto) -> None:
        self._varying |= {x.name for x in graph.input} - {x.name for x in graph.initializer}
        self._scalars |= {x.name: x for x in graph.initializer if x.data_type == FLOAT and prod(x.dims) == 1}
        replace_nodes(graph, self._stand_in)
        if not self._codes.isdisjoint(x.name for x in graph.output):
            raise _Unsupported
        for value in graph.value_info:
            if value.name in self._codes:
                value.type.tensor_type.elem_type = FLOAT

    def _stand_in(self, node: NodeProto) -> StandIn | None:
        for _, body in subgraphs(node.attribute):
            self.visit(body)
        if any(name in self._varying for each in all_nodes([node]) for name in each.input):
            self._varying.update(node.output)
        if node.op_type == "Constant" and (value := node.attribute[0].t).data_type == FLOAT and prod(value.dims) == 1:
            self._scalars[node.output[0]] = value
        if node.output and node.output[0] not in self._varying:  # a weight stays as it is rounded
            return None
        if self._codes.isdisjoint(node.input):
            return self._without_rounding(node)
        if node.op_type in self._forms:
            return self._forms[node.op_type](StandIn(node), node)
        if node.op_type in _PASSING and self._codes.isdisjoint(node.input[1:]):
            self._codes.update(node.output)
        elif node.op_type not in _MEASURING and (node.op_type, attributes_of(node).get("to")) != ("Cast", FLOAT):
            raise _Unsupported
        return None

    def _without_rounding(self, node: NodeProto) -> StandIn | None:
        if _rounds_inside(node):
            level = next(x for x in node.attribute if x.name == "accuracy_level")
            self.roundings.add(f"accuracy level {level.i}")
            level.i = 0
        elif node.op_type == "DynamicQuantizeLinear":
            self.roundings.add("dynamic")
            return self._quantize_dynamically(StandIn(node), node)
        elif node.op_type == "QuantizeLinear":
            return self._quantize(StandIn(node), node)
        elif node.op_type == "DynamicQuantizeMatMul":
            self.roundings.add("dynamic")
            x, weight, scale, zero, bias = _inputs(node, 5)
            return _scaled(StandIn(node), x, weight, zero, [scale], bias)
        elif node.op_type in _QUANTISERS:
            raise _Unsupported
        return None

    def _quantize_dynamically(self, new: StandIn, node: NodeProto) -> StandIn:
        """The zero point becomes 1. A large one would cost the small values their last bits."""
        self._codes.add(node.output[0])
        scale = f"{node.output[0]}/shapewise.scale"
        new.nodes.append(helper.make_node(node.op_type, node.input, [f"{scale}.0", scale, f"{scale}.2"]))
        codes = new.add("Add", new.add("Div", node.input[0], scale), np.float32(1))
        return new.giving(codes, scale, new.constant(np.uint8(1)))

    def _quantize(self, new: StandIn, node: NodeProto) -> StandIn:
        """It still saturates, which often stands in for a Relu."""
        x, scale, zero = _inputs(node, 3)
        if scale not in self._scalars:
            raise _Unsupported
        self._codes.add(node.output[0])
        self.roundings.add(_scalar(self._scalars[scale]))
        ends = (new.like(np.float32(far), np.float32(1), *node.input[2:]) for far in (-_FAR, _FAR))
        least, most = (new.add("Cast", end, to=FLOAT) for end in ends)
        codes = new.add("Div", x, _as_scalar(new, scale))
        codes = new.add("Add", codes, _as_scalar(new, zero)) if zero else codes
        return new.giving(new.add("Min", new.add("Max", codes, least), most))

    def _dequantize(self, new: StandIn, node: NodeProto) -> StandIn:
        codes, scale, zero = _inputs(node, 3)
        if scale not in self._scalars and scale not in self._varying:
            raise _Unsupported
        centred = new.add("Sub", codes, _as_scalar(new, zero)) if zero else codes
        return new.giving(new.add("Mul", centred, _as_scalar(new, scale)))

    def _integer_product(self, new: StandIn, node: NodeProto) -> StandIn:
        a, b, a_zero, b_zero = _inputs(node, 4)
        self._codes.add(node.output[0])
        if node.op_type == "ConvInteger" and b_zero:  # one for each filter, or for all
            b_zero = new.add("Reshape", b_zero, _first_axis(new, b))
        a = _centred(new, a, a_zero)
        b = _centred(new, b if b in self._codes else _kept_small(new, b, a), b_zero)
        return new.giving(new.add(node.op_type.removesuffix("Integer"), a, b, **attributes_of(node)))

    def _scaled_product(self, new: StandIn, node: NodeProto) -> StandIn:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(node, 7)
        return _scaled(new, _centred(new, a, a_zero), b, b_zero, [a_scale, b_scale], bias)


def _inputs(node: NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _as_scalar(new: StandIn, name: str) -> str:
    return new.add("Reshape", new.add("Cast", name, to=FLOAT), np.zeros(0, np.int64))


def _first_axis(new: StandIn, like: str) -> str:
    """The shape [-1, 1, ...], of that tensor's rank."""
    rest = new.add("Sub", new.add("Shape", new.add("Shape", like)), np.int64(1))
    return new.add("Concat", np.array([-1], np.int64), new.add("Expand", np.int64(1), rest), axis=0)


def _centred(new: StandIn, codes: str, zero: str) -> str:
    values = new.add("Cast", codes, to=FLOAT)
    return new.add("Sub", values, new.add("Cast", zero, to=FLOAT)) if zero else values


def _kept_small(new: StandIn, weight: str, activation: str) -> str:
    """The weight, as if it depended on the activation. onnxruntime would otherwise store all weights as floats."""
    nothing = new.add("Mul", new.add("Size", activation), np.int64(0))
    return new.add("Reshape", weight, new.add("Add", new.add("Shape", weight), nothing))


def _scaled(new: StandIn, a: str, b: str, b_zero: str, scales: list[str], bias: str) -> StandIn:
    product = new.add("MatMul", a, _centred(new, _kept_small(new, b, a), b_zero))
    for scale in scales:
        product = new.add("Mul", product, scale)
    return new.giving(new.add("Add", product, bias) if bias else product)

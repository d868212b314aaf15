"""Where a difference in a float's last bit, or in the sign of a zero, becomes a large one further on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
from onnx import defs

from shapewise.graph.dtypes import FLOATS, STRING, UNDEFINED
from shapewise.opkit.registry import find_operator

if TYPE_CHECKING:
    from shapewise.rewrite.engine.workspace import Workspace

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_STEPS = frozenset(
    [
        *("Floor", "Ceil", "Round", "Mod", "Sign", "Range", "Hardmax", "TopK", "Unique", "OneHot", "QuantizeLinear"),
        *("ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "Shrink", "ThresholdedRelu", "BitCast", *_COMPARISONS),
        *("Binarizer", "LabelEncoder", "OneHotEncoder", "TreeEnsemble", "TreeEnsembleClassifier"),
        "TreeEnsembleRegressor",
    ]
)
_STEPS_IN_LATER_INPUTS = frozenset(["Resize", "Upsample"])  # a scale is rounded to a size
_MEASURING = frozenset(["Shape", "Size", "EyeLike", "IsNaN", "IsInf"])
_CONTRACTIONS = frozenset(["MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN"])
_LOSE_THE_SIGN_OF_ZERO = frozenset(
    ["Abs", "Exp", "Cos", "Cosh", "Sigmoid", "Softmax", "Softplus", "Log", *_COMPARISONS]
)
_GRID = 256  # weights that are all multiples of 1/256 were written by hand, and give exact sums
_MOST_WRITTEN_BY_HAND = 1 << 16


class Reach:
    """The values from which a difference can travel to a node that magnifies it, without being absorbed on the way."""

    def __init__(
        self, workspace: Workspace, magnifies: Callable[[ir.Node, int], bool], absorbs: Callable[[ir.Node], bool]
    ) -> None:
        self._workspace, self._magnifies, self._absorbs = workspace, magnifies, absorbs
        self._culprits: dict[ir.Value, str] = {}
        self._owners = {body: node for graph in workspace.graphs() for node in graph for body in _bodies(node)}
        for node in (node for graph in workspace.graphs() for node in graph):
            self.include(node)

    def include(self, node: ir.Node) -> None:
        """Mark the inputs that this node magnifies. A local function that magnifies anything does so to all."""
        inside = [
            each for each in self._called(node) if any(self._magnifies(each, at) for at in range(len(each.inputs)))
        ]
        for index, value in enumerate(node.inputs):
            if value is not None and (culprits := [node] if self._magnifies(node, index) else inside):
                self.mark(value, culprits[0].op_type)

    def _called(self, node: ir.Node) -> list[ir.Node]:
        """The nodes of the local function that it calls, at any depth of calls."""
        functions, nodes, seen = self._workspace.model.functions, [node], set()
        for each in nodes:
            if (key := each.op_identifier()) in functions and key not in seen:
                seen.add(key)
                nodes += ir.traversal.RecursiveGraphIterator(functions[key])
        return nodes[1:]

    def culprit(self, value: ir.Value) -> str | None:
        """The operator that would magnify a difference in this value."""
        return self._culprits.get(value)

    def mark(self, value: ir.Value, culprit: str) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            dtype = self._workspace.fact_of(value).dtype
            if value not in self._culprits and (dtype in FLOATS or dtype == UNDEFINED):
                self._culprits[value] = culprit
                pending += self._sources(value)

    def _sources(self, value: ir.Value) -> Iterator[ir.Value]:
        node = value.producer()
        if node is None and value.is_graph_input():  # a body gets its node's inputs, and what it carried over itself
            node = self._owners.get(value.graph) if value.graph else None
        if node is not None and node.op_type not in _MEASURING and not self._absorbs(node):
            yield from filter(None, node.inputs)
            yield from (output for body in _bodies(node) for output in body.outputs)


def _bodies(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def last_bit_reach(workspace: Workspace) -> Reach:
    """To an operator that jumps, as the Floor does in floor(x/49*49)."""

    def magnifies(node: ir.Node, index: int) -> bool:
        if node.op_type in ("Cast", "CastLike"):
            return index == 0 and bool(node.outputs) and workspace.fact_of(node.outputs[0]).dtype not in FLOATS
        is_step = node.op_type in _STEPS or (node.op_type in _STEPS_IN_LATER_INPUTS and index > 0)
        return is_step or _is_unknown(workspace, node)

    return Reach(workspace, magnifies, lambda node: _mixes_with_learnt_weights(workspace, node))


def zero_sign_reach(workspace: Workspace) -> Reach:
    """To an operator that tells -0 from 0, as 1/x does."""

    def magnifies(node: ir.Node, index: int) -> bool:
        if node.op_type == "Pow" and index == 0:
            exponent = workspace.fact_of(node.inputs[-1]).values if node.inputs[-1] else None
            return not exponent or not all(isinstance(each, int | float) and each >= 0 for each in exponent)
        if node.op_type == "Cast":
            return node.attributes.get_int("to") == STRING
        divides = node.op_type == "Reciprocal" or (node.op_type, index) == ("Div", 1)
        return divides or node.op_type == "BitCast" or _is_unknown(workspace, node)

    def absorbs(node: ir.Node) -> bool:
        if node.op_type in ("Add", "Sub"):  # of an epsilon, say
            terms = (workspace.fact_of(value).values for value in node.inputs if value is not None)
            return any(each and all(isinstance(term, float) and abs(term) > 0 for term in each) for each in terms)
        return node.op_type in _LOSE_THE_SIGN_OF_ZERO or _mixes_with_learnt_weights(workspace, node)

    return Reach(workspace, magnifies, absorbs)


def _is_unknown(workspace: Workspace, node: ir.Node) -> bool:
    """An operator without a rule or a body may do anything with its inputs."""
    has_rule = find_operator(node.domain, node.op_type, workspace.program.opsets.get(node.domain, 1)) is not None
    return not (has_rule or node.op_identifier() in workspace.model.functions or defs.has(node.op_type, node.domain))


def _mixes_with_learnt_weights(workspace: Workspace, node: ir.Node) -> bool:
    """Each kernel and processor rounds such a sum differently, so no later node can rely on its last bits."""
    return node.op_type in _CONTRACTIONS and any(_is_learnt(workspace, each) for each in node.inputs[:2] if each)


def _is_learnt(workspace: Workspace, value: ir.Value) -> bool:
    while (view := value.producer()) and view.op_type in ("Transpose", "Identity", "Cast") and view.inputs[0]:
        value = view.inputs[0]
    if (tensor := workspace.tensor_of(value)) is None:
        return False
    if tensor.size > _MOST_WRITTEN_BY_HAND or (array := workspace.array_of(value)) is None:
        return True
    with np.errstate(invalid="ignore"):
        return array.dtype.kind not in "iubO" and bool((array.astype(np.float64) * _GRID % 1).any())

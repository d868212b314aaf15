"""The numbers that a model stores: which reach a given tensor, which are learnt, and which are worth checking."""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import FLOATS, INT32, INT64
from shapewise.graph.records import Node
from shapewise.io.source import Source
from shapewise.rewrite.reshaping.constants import stored_array
from shapewise.rewrite.reshaping.readings import FLOAT_TOLERANCE, SMALL, OldSizes
from shapewise.rewrite.reshaping.visit import is_known

_LARGEST_READ = 2**22  # elements
SMALL_TENSOR = 64  # elements
_FEW_VALUES = 8  # a tensor with more is a weight, unless it counts in even steps

# These operators pass numbers on unchanged, so the numbers are checked where they are used.
MOVING = (
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Tile", "Transpose", "Concat", "Slice", "Gather", "Where", "Split"),
)


def is_weight(flow: Flow, node: Node, at: int) -> bool:
    """Whether a stored input is a layer's own parameter. A lone row in a product may be a range or a window."""
    fact, name = flow.facts[node.inputs[at]], node.op_type
    if node.signature.domain == "ai.onnx.ml" or "quant" in name.lower() or name.startswith("QLinear"):
        return True
    if fact.dtype in (INT32, INT64) and "Integer" not in name:
        return False
    if name in ("LSTM", "GRU", "RNN"):
        return at not in (5, 6)  # the initial states
    if name in ("MatMul", "Einsum"):
        return sum(size != 1 for size in fact.dims or ()) > 1
    return bool(flow.steps[node].contractions) or "Norm" in name or name == "PRelu"


class Stored:
    def __init__(self, flow: Flow, source: Source) -> None:
        self._flow = flow
        self.array = cache(lambda name: stored_array(flow, source, name, _LARGEST_READ))
        weights = (each.inputs[1] for each in flow.nodes if flow.steps[each].contractions and each.inputs[1:])
        self._has_weights_in_nodes = "Constant" in map(flow.made_by, weights)

    def is_traced(self, number: float, array: NDArray[Any], name: str) -> bool:
        """Whether it was traced, and not learnt. Tracing gives scalars and Constants; learnt numbers all differ."""
        is_literal = array.size == 1 and self._flow.made_by(name) == "Constant" and not self._has_weights_in_nodes
        return array.ndim == 0 or is_literal or bool(array.itemsize > 2 and np.count_nonzero(array == number) > 1)

    def behind(self, name: str, skipped: Container[str] = ()) -> Iterator[tuple[NDArray[Any], str]]:
        """The stored arrays whose numbers reach a tensor unchanged, each with its name."""
        flow, names = self._flow, [name]
        for each in names:
            node, fact = flow.producer.get(each), flow.facts.get(each)
            if fact is None or each in skipped or (each not in flow.fixed and not is_known(fact)):
                continue
            if each in flow.fixed and (number := _only_number(flow, each)) is not None:
                yield np.full([1] * len(fact.dims or ()), number, helper.tensor_dtype_to_np_dtype(fact.dtype)), each
            elif (array := self.array(each)) is not None:
                yield array, each
            elif node and node.op_type in MOVING:
                moved = node.inputs if node.op_type == "Concat" else node.inputs[1:] if node.op_type == "Where" else ()
                starts = moved or (() if node.op_type == "ConstantOfShape" else node.inputs[:1])
                names += [x for x in starts if x not in names]


def _only_number(flow: Flow, name: str) -> float | None:
    """The value of a constant with one element, dequantised if need be."""
    node, facts = flow.producer.get(name), flow.facts
    if node and node.op_type == "DequantizeLinear":
        stored, scale, zero, *_ = (*(getattr(facts[each], "item", None) for each in node.inputs if each), 0)
        return None if None in (stored, scale, zero) else float((stored - zero) * scale)  # type: ignore[operator]
    number = getattr(facts[name], "item", None)
    return number if isinstance(number, int | float) else None


def tolerance_of(array: NDArray[Any]) -> float:
    """The gap between 1 and the next number of its type."""
    one = np.ones((), array.dtype)
    return max(float(np.spacing(one)) if array.dtype.kind not in "iu" else 0, FLOAT_TOLERANCE)


@np.errstate(all="ignore")  # a mask may hold the lowest float
def values_and_steps(array: NDArray[Any], sizes: OldSizes) -> tuple[list[Any], list[Any]]:
    """The numbers to check: an array's few distinct values, or the steps and ends of its arithmetic sequences."""
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype) if array.dtype.kind not in "OSU" else None
    if not array.size or array.itemsize < 2 or (dtype not in FLOATS and array.dtype.kind not in "iu"):
        return [], []
    array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)
    # Where an axis may be an old size, its ends follow from that size, so the axis is checked and they are not.
    has_ends = not any(length > 1 and sizes.of_count(length) for length in array.shape)
    steps = []
    for axis in (axis for axis, length in enumerate(array.shape) if length > 2):
        first, second, third, last = (array.take(at, axis) for at in (0, 1, 2, -1))
        step = (last - first) / (array.shape[axis] - 1)
        if np.any(step) and np.allclose(second - first, step, 1e-3, 0) and np.allclose(third - second, step, 1e-3, 0):
            parts = map(np.unique, (step, first, last) if has_ends else (step,))
            steps += [number for part in parts if len(part) <= _FEW_VALUES for number in part.tolist()]
    if steps or len(np.unique(array.flat[: 4 * _FEW_VALUES])) > _FEW_VALUES:
        return [], steps
    values = np.unique(array).tolist()
    # Among several, as in a table of frequencies, one may match by chance.
    others = [each for each in values if each and not 1 / SMALL <= abs(each) <= SMALL]
    is_sizes = len(values) <= _FEW_VALUES and others and all(sizes.of_number(each) for each in others)
    return values if is_sizes or len(values) <= 2 or (len(values) <= 4 and len(others) <= 2) else [], []

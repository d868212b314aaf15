"""What memory/eager.py needs to know of a program beyond its shapes: strides, fused kernels and Python's variables."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from onnx import NodeProto

from shapewise.memory.eager_scopes import HELD_KEY
from shapewise.ops.aten.call import words
from shapewise.ops.aten.tensors import ELEMENTWISE
from shapewise.torch.aliasing import Layout
from shapewise.torch.patches.holding import STAMP
from shapewise.torch.schema import Json, module_class, operator_of

_PRODUCTS = words("linear matmul linalg_matmul mm bmm addmm baddbmm")
_TAKING_CHANNELS_LAST = "conv", "pool", "upsample", "batch_norm", "group_norm", "shuffle"
_ATTENTION = "torch.nn.modules.activation.MultiheadAttention"


class EagerHints:
    """It is shown a program's nodes in order."""

    def __init__(self) -> None:
        self._stamped: list[tuple[int, int, NodeProto]] = []
        self._attention_calls: list[str] = []  # the operators so far, within an nn.MultiheadAttention

    def follow(self, node: Json) -> None:
        if module_class(node) == _ATTENTION:
            self._attention_calls.append(operator_of(node))
        else:
            self._attention_calls.clear()

    def of_kernel(self, node: Json, operands: Sequence[Layout]) -> dict[str, Json]:
        """The attributes for a node that is no view."""
        operator = operator_of(node)
        if operator.removesuffix("_") in ELEMENTWISE:
            return {}
        strided = [at for at, each in enumerate(operands) if not _suits(operator, each, operands)]
        hints: dict[str, Json] = {"strided": strided}
        if "conv" in operator and not operands[0].is_contiguous and _is_channels_last(operands[0]):
            hints["channels_last"] = True
        if "scaled_dot_product" in operator and self._is_fusable():
            hints["fast_path"] = True
        return hints

    def _is_fusable(self) -> bool:
        """Whether it is self-attention, with one projection, and has the batch first, which takes a transpose."""
        calls, self._attention_calls = self._attention_calls, []
        return calls.count("linear") == 1 and "transpose" in calls[: calls.index("linear")]

    def note(self, node: Json, made: NodeProto) -> None:
        if stamp := json.loads(node["metadata"].get("custom", "{}")).get(STAMP):
            self._stamped.append((stamp[0], stamp[1], made))

    def write_lifetimes(self) -> None:
        """Gives each node the name of the last one that ran while Python held its results."""
        holders = sorted((each for each in self._stamped if each[2].output), key=lambda each: each[0])
        numbers = [number for number, _, _ in holders]
        for _, last, made in holders:
            made.metadata_props.add(key=HELD_KEY, value=holders[bisect_right(numbers, last) - 1][2].name)


def _suits(operator: str, layout: Layout, operands: Sequence[Layout]) -> bool:
    """Whether the kernel takes an operand as it lies."""
    if layout.is_contiguous:
        return True
    if "scaled_dot_product" in operator:  # a mask, which follows the values, may have any strides
        return layout.strides[-1] == 1 or layout not in operands[:3]
    if operator in _PRODUCTS and len(layout.shape) > 1:
        # BLAS takes rows or columns at any distance. Batch axes must merge into one, with the rows for a single matrix.
        merged = len(layout.shape) - (1 if operator == "linear" or len(operands[-1].shape) == 2 else 2)
        axes = layout.permuted(range(merged)).axes
        is_even = all(inner is not None and outer == size * inner for (size, inner), (_, outer) in pairwise(axes))
        is_padded = operator == "linear" and len(layout.shape) > 2
        return is_even and 1 in layout.strides[-2:] and not is_padded
    return any(word in operator for word in _TAKING_CHANNELS_LAST) and _is_channels_last(layout)


def _is_channels_last(layout: Layout) -> bool:
    rank = len(layout.shape)
    return rank in (4, 5) and layout.permuted([0, *range(2, rank), 1]).is_contiguous

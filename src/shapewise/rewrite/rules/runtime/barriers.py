"""A Reshape that changes nothing, between an Add and a layer norm that onnxruntime would fuse as it loads them.

From 1.30 its SkipLayerNormalization takes three to four times as long as the nodes apart. A Reshape copies nothing,
and unlike a Sum in place of the Add, it leaves all the work on several threads.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.rules.operands import operand

RANK = 3  # onnxruntime fuses at no other
_SAME_SHAPE = (0,) * RANK


def is_layer_norm(readers: Iterable[str]) -> bool:
    """Whether these operators, which are all that read a tensor, are a layer norm or the start of a written-out one."""
    return set(readers) - {"Shape"} in ({"LayerNormalization"}, {"ReduceMean", "Sub"})


def _feeds_only_a_norm(value: ir.Value) -> bool:
    return not value.is_graph_output() and is_layer_norm(map(qualified_name, value.consumers()))


def _is_residual_sum(edit: Edit, value: ir.Value) -> bool:
    add, fact = edit.producer(value, "Add", shared=True), edit.fact(value)
    is_fusable = fact.dtype == FLOAT and len(fact.dims or ()) == RANK and edit.opset >= 7
    return add is not None and is_fusable and all(edit.same_shape(each, value) for each in add.inputs)


def needs_barrier(edit: Edit, total: ir.Value) -> bool:
    return _feeds_only_a_norm(total) and _is_residual_sum(edit, total)


def with_barrier(edit: Edit, total: ir.Value) -> ir.Value:
    return edit.add("Reshape", total, _SAME_SHAPE)


def is_barrier(edit: Edit, node: ir.Node) -> bool:
    if node.op_type != "Reshape" or edit.fact(operand(node, 1)).ints != _SAME_SHAPE:
        return False
    total = operand(node)
    return edit.has_one_use(total) and _feeds_only_a_norm(node.outputs[0]) and _is_residual_sum(edit, total)

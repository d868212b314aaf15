"""Short node sequences that several passes add, each in the form that the opset needs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit, Operand


def axis_size(edit: Edit, x: Operand, axis: int) -> ir.Value:
    return edit.add("Gather", edit.add("Shape", x), axis)


def with_element(edit: Edit, vector: Operand, length: int, at: int, element: Operand) -> ir.Value:
    return edit.add("Where", np.arange(length) == at, element, vector)


def reshaped(edit: Edit, x: Operand, shape: Operand) -> ir.Value:
    """A Reshape with `allowzero`, where the opset has that."""
    return edit.add("Reshape", x, shape, allowzero=1 if edit.opset >= 14 else None)


def converted(edit: Edit, x: ir.Value, old: int, new: int) -> ir.Value:
    """As `Edit.cast`, where the type is known, so that no fact need be derived."""
    return x if old == new else edit.add("Cast", x, to=new)


def extreme(edit: Edit, op_type: str, *sizes: Operand) -> ir.Value:
    """A Max or a Min, which take integers only from opset 12."""
    if edit.opset >= 12:
        return edit.add(op_type, *sizes)
    (result, *others), is_better = sizes, "Greater" if op_type == "Max" else "Less"
    for other in others:
        result = edit.add("Where", edit.add(is_better, other, result), other, result)
    return edit.value(result)  # type: ignore[arg-type]


def ceil_divided(edit: Edit, size: Operand, divisor: Operand) -> ir.Value:
    return edit.add("Div", edit.add("Sub", edit.add("Add", size, divisor), 1), divisor)

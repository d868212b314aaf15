"""Matrix products, and the scales, biases and Transposes around them."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import rule
from shapewise.rewrite.rules.operands import scaling, store_factor


@rule("MulMulMatMul", "MatMul", trades=True)
def mul_mul_matmul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Scale the result of a MatMul once, instead of both of its inputs."""
    left, right = (scaling(edit, edit.maker(value, "Mul", "Div")) for value in node.inputs)
    if left is None or right is None:
        return None
    factor = left.amount(edit) * right.amount(edit)
    if factor.ndim > edit.fact(node.outputs[0]).rank:
        factor = factor.reshape(())
    return edit.add("Mul", edit.add("MatMul", left.x, right.x), store_factor(edit, factor, left.constant))

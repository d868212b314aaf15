"""Matrix products, and the scales, biases and Transposes around them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.dims import ge
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import Stage, rule
from shapewise.rewrite.rules.operands import ANY_FLOAT, input_at, is_own_weight, rebuilt, scaling, store_factor


@rule("MulMulMatMul", "MatMul", trades=True, rounds=True)
def mul_mul_matmul(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Scale the result of a MatMul once, instead of both of its inputs."""
    left, right = (scaling(edit, edit.maker(value, "Mul", "Div")) for value in node.inputs)
    if left is None or right is None:
        return None
    factor = left.amount(edit) * right.amount(edit)
    if factor.ndim > edit.fact(node.outputs[0]).rank:
        factor = factor.reshape(())
    return edit.add("Mul", edit.add("MatMul", left.x, right.x), store_factor(edit, factor, left.constant))


@rule("MatMulScales", "MatMul", stage=Stage.FINISH, rounds=True)
def matmul_scales(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Scale one input of a MatMul, instead of both."""
    left, right = (scaling(edit, edit.maker(value, "Mul", "Div")) for value in node.inputs)
    if left is None or right is None:
        return None
    factor = store_factor(edit, (left.amount(edit) * right.amount(edit)).reshape(()), left.constant)
    return edit.add("MatMul", edit.add("Mul", left.x, factor), right.x)


def _takes_bias(edit: Edit, product: ir.Node, bias: ir.Value | None) -> bool:
    """Whether a Gemm could compute this product and add this to it."""
    facts = [edit.fact(value) for value in product.inputs[:2]]
    if facts[0].dtype not in ANY_FLOAT or any(fact.rank != 2 for fact in facts) or input_at(product, 2) is not None:
        return False
    if any(edit.maker(value, "DequantizeLinear", shared=True) for value in product.inputs):
        return False  # runtimes look for a quantised MatMul in the form that it has
    inner = facts[0].shape[0 if product.attributes.get_int("transA") else 1]
    sizes, result = edit.fact(bias).shape, edit.fact(product.outputs[0]).shape
    fits = len(sizes) <= 2 and all(a == 1 or edit.same([a], [b]) for a, b in zip(sizes[::-1], result[::-1]))
    return fits and edit.holds(ge(inner, 1))  # not every runtime adds the bias to an empty sum


@rule("MatMulAdd", "Add", rounds=True)
def matmul_add(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge an Add with the MatMul of two matrices, or the Gemm without a bias, before it."""
    for value, bias in (node.inputs, node.inputs[::-1]):
        product = edit.maker(value, "MatMul", "Gemm")
        if product is not None and edit.opset >= 7 and bias is not value and _takes_bias(edit, product, bias):
            return edit.add("Gemm", *product.inputs[:2], bias, **{**product.attributes, "beta": None})
    return None


@rule("TransposeGemm", "Gemm", rounds=True)
def transpose_gemm(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Let a Gemm transpose its inputs itself."""
    inputs, flags = list(node.inputs), {}
    for at, flag in enumerate(("transA", "transB")):
        transpose = edit.maker(inputs[at], "Transpose", shared=True)
        if transpose is not None and tuple(transpose.attributes.get_ints("perm") or (1, 0)) == (1, 0):
            inputs[at], flags[flag] = transpose.inputs[0], int(not node.attributes.get_int(flag))
    return rebuilt(edit, node, *inputs, **flags) if flags else None


@rule("ReshapeGemmReshape", "Reshape", stage=Stage.FUSE, rounds=True)
def reshape_gemm_reshape(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Use MatMul and Add where a batch is flattened for a Gemm and then restored."""
    gemm = edit.maker(node.inputs[0], "Gemm")
    flatten = gemm and edit.maker(gemm.inputs[0], "Reshape", "Flatten")
    if gemm is None or flatten is None or gemm.attributes.get_int("transA"):
        return None
    x, weight, bias = flatten.inputs[0], gemm.inputs[1], input_at(gemm, 2)
    if edit.fact(x).rank < 3:
        return None
    (*batch, inner), columns = edit.fact(x).shape, edit.fact(gemm.outputs[0]).shape[1]
    if any(gemm.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return None
    if not edit.same([inner, *batch, columns], [edit.fact(gemm.inputs[0]).shape[1], *edit.fact(node.outputs[0]).shape]):
        return None
    if (bias is not None and edit.fact(bias).shape[:-1] not in ((), (1,))) or not edit.holds(ge(inner, 1)):
        return None
    if gemm.attributes.get_int("transB"):
        if not is_own_weight(edit, weight):
            return None
        weight = edit.store(np.asarray(edit.constant(weight)).T)
    product = edit.add("MatMul", x, weight)
    return product if bias is None else edit.add("Add", product, bias)

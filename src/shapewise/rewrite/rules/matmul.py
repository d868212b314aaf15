"""Matrix products, and the scales, biases and Transposes around them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.dims import Size
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import const, op, optional, var
from shapewise.rewrite.rules.arithmetic import as_scaling, store_factor
from shapewise.rewrite.rules.layout.factors import Arranger
from shapewise.rewrite.rules.layout.views import permutation
from shapewise.rewrite.rules.operands import (
    ANY_FLOAT,
    input_at,
    is_own_weight,
    is_quantised,
    keep_quantisable,
    operand,
    rebuilt,
)

_SMALLEST_TIED = 1024  # elements: a smaller copy is not worth two more nodes
_SCALING = op("Mul", "Div")(...)
_BOTH_SCALED = op.MatMul(_SCALING.as_node("first"), _SCALING.as_node("second"))
_FLATTENED = op("Reshape", "Flatten")(var("x"), ...).named("rows")
_PLAIN_GEMM = op.Gemm(_FLATTENED, var("weight"), optional(var("bias")), transA=0, alpha=1, beta=1).as_node("gemm")


@rule("MulMulMatMul", _BOTH_SCALED, trades=True, rounds=True)
def mul_mul_matmul(edit: Edit, node: ir.Node, first: ir.Node, second: ir.Node) -> ir.Value:
    """Scale the result of a MatMul once, instead of both of its inputs."""
    left, right = as_scaling(edit, first), as_scaling(edit, second)
    factor = left.amount(edit) * right.amount(edit)
    if factor.ndim > edit.fact(node.outputs[0]).rank:
        factor = factor.reshape(())
    return edit.add("Mul", edit.add("MatMul", left.x, right.x), store_factor(edit, factor, left.constant))


@rule("MatMulScales", _BOTH_SCALED, rounds=True)
def matmul_scales(edit: Edit, first: ir.Node, second: ir.Node) -> ir.Value:
    """Scale one input of a MatMul, instead of both."""
    left, right = as_scaling(edit, first), as_scaling(edit, second)
    factor = store_factor(edit, (left.amount(edit) * right.amount(edit)).reshape(()), left.constant)
    return edit.add("MatMul", edit.add("Mul", left.x, factor), right.x)


def _takes_bias(edit: Edit, product: ir.Node, bias: ir.Value | None) -> bool:
    """Whether a Gemm could compute this product and add this to it."""
    facts = [edit.fact(value) for value in product.inputs[:2]]
    are_matrices = facts[0].dtype in ANY_FLOAT and all(fact.rank == 2 for fact in facts)
    if not are_matrices or input_at(product, 2) is not None or is_quantised(edit, *product.inputs):
        return False
    inner = facts[0].shape[0 if product.attributes.get_int("transA") else 1]
    sizes, result = edit.fact(bias).shape, edit.fact(product.outputs[0]).shape
    fits = len(sizes) <= 2 and all(a == 1 or edit.same([a], [b]) for a, b in zip(sizes[::-1], result[::-1]))
    return fits and edit.at_least_one(inner)  # not every runtime adds the bias to an empty sum


@rule("MatMulAdd", op("MatMul", "Gemm")(...).as_node("product") + var("bias"), rounds=True)
def matmul_add(edit: Edit, product: ir.Node, bias: ir.Value) -> ir.Value:
    """Merge an Add with the MatMul of two matrices, or the Gemm without a bias, before it."""
    if edit.opset < 7 or not _takes_bias(edit, product, bias):
        raise Mismatch("a Gemm takes two matrices of floats that are not quantised, and one bias that fits")
    keep_quantisable(edit, product)
    return edit.add("Gemm", *product.inputs[:2], bias, **{**product.attributes, "beta": None})


@rule("TransposeGemm", "Gemm", rounds=True)
def transpose_gemm(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fold a Transpose into the transA or transB of the Gemm after it."""
    inputs, flags = list(node.inputs), {}
    for at, flag in enumerate(("transA", "transB")):
        transpose = edit.producer(inputs[at], "Transpose", shared=True)
        if transpose is not None and tuple(transpose.attributes.get_ints("perm") or (1, 0)) == (1, 0):
            inputs[at], flags[flag] = transpose.inputs[0], int(not node.attributes.get_int(flag))
    return rebuilt(edit, node, *inputs, **flags) if flags else None


@rule("ReshapeGemmReshape", op.Reshape(_PLAIN_GEMM, ...), trades=True, rounds=True)
def reshape_gemm_reshape(
    edit: Edit, node: ir.Node, gemm: ir.Node, x: ir.Value, rows: ir.Value, weight: ir.Value, bias: ir.Value | None
) -> ir.Value:
    """Use MatMul and Add where a batch is flattened for a Gemm and then restored."""
    source, restored = edit.fact(x).shape, edit.fact(node.outputs[0]).shape
    keeps_rows, columns = edit.same(source[-1:], edit.fact(rows).shape[1:]), edit.fact(gemm.outputs[0]).shape[1:]
    if len(source) < 3 or not keeps_rows or not edit.same(source[:-1] + columns, restored):
        raise Mismatch("its views do not flatten and restore the same batch")
    if (bias is not None and edit.fact(bias).shape[:-1] not in ((), (1,))) or not edit.at_least_one(source[-1]):
        raise Mismatch("its bias varies by row, or its sums may be empty")
    if gemm.attributes.get_int("transB"):
        if not is_own_weight(edit, weight):
            raise Mismatch("its weight would have to be stored a second time, transposed")
        weight = edit.store(np.asarray(edit.constant(weight)).T)
    product = edit.add("MatMul", x, weight)
    return product if bias is None else edit.add("Add", product, bias)


@rule("TransposeMatMul", op.MatMul(var("x", ["rows", "inner"]), var("y", ["inner", "columns"])), rounds=True)
def transpose_matmul(edit: Edit, node: ir.Node, x: ir.Value, y: ir.Value, inner: Size) -> ir.Value | None:
    """Use a Gemm, which transposes by itself, for the product of two matrices after a Transpose."""
    if is_quantised(edit, x, y) or edit.opset < 11 or edit.fact(x).dtype not in ANY_FLOAT:
        return None
    keep_quantisable(edit, node)
    flags, inputs = {}, [x, y]
    for at, flag in enumerate(("transA", "transB")):
        if (transpose := edit.producer(inputs[at], "Transpose")) and not is_quantised(edit, operand(transpose)):
            inputs[at], flags[flag] = operand(transpose), int(permutation(edit, transpose) == [1, 0])
    return edit.add("Gemm", *inputs, **flags) if flags and edit.at_least_one(inner) else None


# No default: MatMulNBitsQuantizer skips a Gemm, and the head is often a small decoder's largest weight.
@rule("TiedWeight", op.MatMul(var("x"), const("weight", ["inner", "columns"])), default=False, rounds=True)
def tied_weight(edit: Edit, x: ir.Value, weight: ir.Value, inner: Size, columns: Size) -> ir.Value | None:
    """Drop a MatMul's weight that is a transposed copy of an embedding, and let a Gemm read the embedding."""
    fact = edit.fact(weight)
    if fact.size < _SMALLEST_TIED or len(weight.uses()) > 1 or edit.opset < 11 or fact.dtype not in ANY_FLOAT:
        return None
    if (key := "tables") not in edit.memory:
        stored = (each for graph in {edit.main_graph, edit.graph} for each in graph.initializers.values())
        edit.memory[key] = [each for each in stored if any(node.op_type == "Gather" for node in each.consumers())]
    for table in edit.memory[key]:
        is_like = edit.is_constant(table) and edit.fact(table).key() == fact.with_shape([columns, inner]).key()
        if is_like and edit.fact(x).rank > 1 and _is_transposed_copy(edit, weight, table):
            shape, arrange = edit.fact(x).shape, Arranger(edit, [x])
            rows = x if len(shape) == 2 else edit.add("Flatten", x, axis=len(shape) - 1)
            product, result = edit.add("Gemm", rows, table, transB=1), [*shape[:-1], columns]
            if edit.at_least_one(*shape[1:-1]):
                return arrange.reshaped(product, result)
            if edit.opset >= 14:  # before that, a 0 in the target copies a size
                return edit.add("Reshape", product, arrange.sizes.vector(result), allowzero=1)
    return None


def _is_transposed_copy(edit: Edit, weight: ir.Value, table: ir.Value) -> bool:
    """The answer is kept with the weight, so that it is read once and not in every sweep."""
    answers = weight.meta.setdefault("transposes", {})
    if table not in answers:
        answers[table] = np.array_equal(np.asarray(edit.constant(weight)).T, np.asarray(edit.constant(table)))
    return bool(answers[table])

"""Activations, and the scales and Transposes around a matrix product."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.options import ONNXRUNTIME
from shapewise.rewrite.pattern.terms import const, op, var
from shapewise.rewrite.rules.arithmetic import scaling
from shapewise.rewrite.rules.fusion.activations import GELU, in_float
from shapewise.rewrite.rules.layout.views import permutation
from shapewise.rewrite.rules.operands import is_quantised, keep_quantisable, number, operand

_X = var("x")


def _require_float(edit: Edit, value: ir.Value) -> None:
    if edit.fact(value).dtype != FLOAT or edit.opset < 7:
        raise Mismatch("onnxruntime's CPU kernel is for float alone")


@rule("BiasGelu", op.Gelu(_X, approximate=var("form")) | in_float(GELU), rounds=True, target=ONNXRUNTIME)
def bias_gelu(edit: Edit, nodes: tuple[ir.Node, ...], x: ir.Value, form: str | None, tanh: ir.Node | None) -> ir.Value:
    """Fuse a Gelu into FastGelu or onnxruntime's Gelu. If --rules names this rule, fuse the bias before it too."""
    _require_float(edit, x)
    is_fast, add = tanh is not None or form == "tanh", edit.producer(x, "Add", shared=True)
    # onnxruntime takes the bias in as it loads, but leaves it to a quantised product, which adds it for nothing.
    if edit.is_named and add and not x.is_graph_output() and all(each in nodes for each in x.consumers()):
        for source, bias in (add.inputs, add.inputs[::-1]):
            shape = edit.fact(source).shape
            if shape and edit.is_constant(bias) and edit.same(edit.fact(bias).shape, shape[-1:]):
                return edit.add("com.microsoft.FastGelu" if is_fast else "com.microsoft.BiasGelu", source, bias)
    if form is not None:
        raise Mismatch("it is one node already, and has no bias to take in")
    if is_fast and not edit.fact(x).rank:
        raise Mismatch("FastGelu takes no scalar")
    return edit.add("com.microsoft.FastGelu" if is_fast else "com.microsoft.Gelu", x)


@rule("QuickGelu", _X * op.Sigmoid(_X * const("slope", []) | _X), rounds=True, target=ONNXRUNTIME)
def quick_gelu(edit: Edit, x: ir.Value, slope: ir.Value | None) -> ir.Value:
    """Fuse x*Sigmoid(a*x), and so SiLU, into QuickGelu."""
    _require_float(edit, x)
    return edit.add("com.microsoft.QuickGelu", x, alpha=1.0 if slope is None else number(edit, slope))


_PRODUCT = op.MatMul(...).as_node("product")


def _may_spread_over_empty_batch(edit: Edit, product: ir.Node) -> bool:
    """onnxruntime 1.23 broadcasts one matrix over a batch of 0 only while the left operand is not transposed."""
    left, right = (edit.fact(each).shape[:-2] for each in product.inputs)
    return not edit.same(left, right) and not edit.at_least_one(*left)


@rule("FusedMatMul", op("Mul", "Div")(_PRODUCT, const("factor")) | _PRODUCT, rounds=True, target=ONNXRUNTIME)
def fused_matmul(edit: Edit, node: ir.Node, product: ir.Node) -> ir.Value:
    """Fuse a MatMul with the Transposes before it and the scale after it into FusedMatMul."""
    _require_float(edit, product.outputs[0])
    later = node.outputs[0].consumers()[0] if node is product and edit.has_one_use(node.outputs[0]) else None
    if later and later.op_type in ("Mul", "Div") and scaling(edit, later):
        raise Mismatch("it is fused together with the scale after it")
    if any(edit.fact(each).rank < 2 or is_quantised(edit, each) for each in product.inputs):
        raise Mismatch("one of its inputs is a vector, or is quantised")
    keep_quantisable(edit, product)
    inputs, attributes = list(product.inputs), dict[str, float]()
    for at, flag in enumerate(("transA", "transB")):
        if transpose := edit.producer(inputs[at], "Transpose"):
            *outer, rows, columns = permutation(edit, transpose)
            is_swap = [*outer, columns, rows] == list(range(len(outer) + 2))
            if is_swap and (flag == "transB" or not _may_spread_over_empty_batch(edit, product)):
                inputs[at], attributes[flag] = operand(transpose), 1
    if node is not product:
        if (step := scaling(edit, node)) is None:
            raise Mismatch("its factor is not one number")
        attributes["alpha"] = float(step.amount(edit).item())
    if not attributes:
        raise Mismatch("it has no Transpose or scale to take in")
    return edit.add("com.microsoft.FusedMatMul", *inputs, **attributes)

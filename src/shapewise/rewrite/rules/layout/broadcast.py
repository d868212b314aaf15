"""Repeating elements where the next operator would repeat them anyway."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.graph.dtypes import INTEGERS
from shapewise.opkit.tensor import Shape
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import op, var
from shapewise.rewrite.rules.operands import BROADCASTING, filler, number, operand, rebuilt
from shapewise.rewrite.rules.shape_arithmetic import constant_expand

_VARIADIC = ("Max", "Min", "Sum", "Mean")  # these broadcast from opset 8, and the others from 7


def _reach(edit: Edit, shapes: Sequence[Shape], result: Shape) -> bool:
    """Whether broadcasting these shapes together gives `result`. Each of them must broadcast to it."""
    return max(map(len, shapes)) == len(result) and all(
        size == 1 or any(edit.same(shape[::-1][back : back + 1], [size]) for shape in shapes)
        for back, size in enumerate(result[::-1])
    )


def _may_hide_zero_divisor(edit: Edit, node: ir.Node, repeat: ir.Node) -> bool:
    """An integer divisor of 0 is harmless once expanded to an empty tensor, but an error without the Expand."""
    divisor = edit.fact(repeat.outputs[0])
    if node.op_type not in ("Div", "Mod") or node.inputs[1] is not repeat.outputs[0] or divisor.dtype not in INTEGERS:
        return False
    known = number(edit, repeat.inputs[0]) if repeat.op_type == "Expand" else filler(repeat)
    return not known and not edit.at_least_one(divisor.size)


@rule("ExpandBroadcast", *BROADCASTING)
def expand_broadcast(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove an Expand or ConstantOfShape before an operator that broadcasts to the same shape without it."""
    if edit.opset < (8 if node.op_type in _VARIADIC else 7):
        return None
    for at, value in enumerate(node.inputs):
        repeat = edit.producer(value, "Expand", "ConstantOfShape", shared=True)
        if repeat is None or _may_hide_zero_divisor(edit, node, repeat):
            continue
        before, after, is_expand = node.inputs[:at], node.inputs[at + 1 :], repeat.op_type == "Expand"
        others = [edit.fact(other).shape for other in (*before, *after)]
        small = edit.fact(repeat.inputs[0]).shape if is_expand else ()
        if _reach(edit, [small, *others], edit.fact(node.outputs[0]).shape):
            return rebuilt(edit, node, *before, operand(repeat) if is_expand else edit.store(filler(repeat)), *after)
    return None


@rule("ExpandChain", op.Expand(op.Expand(var("x"), ...).shared(), var("target")))
def expand_chain(edit: Edit, node: ir.Node, x: ir.Value, target: ir.Value) -> ir.Value:
    """Merge two Expands in a row."""
    source, result = edit.fact(x).shape, edit.fact(node.outputs[0]).shape
    if expanded := constant_expand(edit, x, result):
        return expanded
    asked = edit.fact(target).elements
    if None in asked or not _reach(edit, [source, asked], result):
        raise Mismatch("the second target alone does not give the whole shape")
    return edit.add("Expand", x, target)

"""Views, Transposes and repeats, moved after the next operator where that saves work or nodes."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import BFLOAT16
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import op, var
from shapewise.rewrite.rules.layout.factors import Arranger, Layout, ValueWithLayout, after, fresh
from shapewise.rewrite.rules.layout.views import RESHAPES, view_builder, view_like
from shapewise.rewrite.rules.operands import BROADCASTING, ELEMENTWISE, operand, rebuilt
from shapewise.rewrite.rules.shape_arithmetic import constant_expand

_MAY_FAIL = ("Div", "Mod")  # on an integer 0, which an Expand to an empty tensor would have hidden


def _sole_producer(edit: Edit, value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The producer, if nothing else reads the value and its input has a known shape."""
    node = edit.producer(value, *op_types)
    return node if node is not None and edit.fact(node.inputs[0]).dims is not None else None


@rule("ExpandLast", *ELEMENTWISE, trades=True)
def expand_last(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Run an element-wise operator before the Expands of its inputs, and expand its result."""
    expands = {each: found for each in node.inputs if (found := _sole_producer(edit, each, "Expand"))}
    if not expands or edit.opset < 8 or node.op_type in _MAY_FAIL:
        return None
    if node.op_type not in BROADCASTING and [*expands] != [node.inputs[0]]:  # Clip's bounds do not broadcast
        return None
    dtype = edit.fact(node.outputs[0]).dtype
    if dtype >= BFLOAT16 and all(edit.fact(each).dtype != dtype for each in expands):
        return None  # onnxruntime has no Expand for bfloat16 or the narrower types
    small = rebuilt(edit, node, *(expands[each].inputs[0] if each in expands else each for each in node.inputs))
    result = edit.fact(node.outputs[0]).shape
    expanded = constant_expand(edit, small, result) or edit.add("Expand", small, next(iter(expands.values())).inputs[1])
    is_smaller = not edit.same(edit.fact(small).shape, result)
    return expanded if is_smaller and edit.same(edit.fact(expanded).shape, result) else None


@rule("ExpandUnsqueezeExpand", op.Expand(op.Unsqueeze(op.Expand(var("x"), ...), ...).as_node("view"), var("target")))
def expand_unsqueeze_expand(edit: Edit, node: ir.Node, view: ir.Node, x: ir.Value, target: ir.Value) -> ir.Value:
    """Expand once, where two Expands surround an Unsqueeze."""
    if edit.fact(x).rank != edit.fact(view.inputs[0]).rank:
        raise Mismatch("its first Expand adds axes")
    small, result = rebuilt(edit, view, x, *view.inputs[1:]), edit.fact(node.outputs[0]).shape
    expanded = constant_expand(edit, small, result) or edit.add("Expand", small, target)
    if not edit.same(edit.fact(expanded).shape, result):
        raise Mismatch("the second target alone does not give the whole shape")
    return expanded


@rule("RepeatLast", *ELEMENTWISE, trades=True)
def repeat_last(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Turn f(Concat(x, x)) into Concat(f(x), f(x)), with the element-wise f computed once."""
    concat = edit.producer(node.inputs[0], "Concat") if len(node.inputs) == 1 else None
    if concat is None or len(concat.inputs) < 2 or len(set(concat.inputs)) > 1 or not edit.may_round(node.outputs[0]):
        return None
    return rebuilt(edit, concat, *[rebuilt(edit, node, concat.inputs[0])] * len(concat.inputs))


@rule("ViewLast", *BROADCASTING)
def view_last(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Turn view(a) + view(b) into view(a + b), and likewise for other element-wise operators."""
    views = [_sole_producer(edit, each, *RESHAPES) for each in dict.fromkeys(node.inputs)]
    found = [each for each in views if each is not None]
    if len(found) < max(len(views), 2) or edit.opset < 7:
        return None
    source, result = edit.fact(found[0].inputs[0]).shape, edit.fact(node.outputs[0]).shape
    shapes = ((edit.fact(each.inputs[0]).shape, edit.fact(each.outputs[0]).shape) for each in found)
    builder = view_like(edit, found[0], source)
    if builder is None or not all(edit.same(old, source) and edit.same(new, result) for old, new in shapes):
        return None
    sources = {each.outputs[0]: each.inputs[0] for each in found}
    return builder(rebuilt(edit, node, *(each and sources[each] for each in node.inputs)))


@rule("ViewOtherOperand", op(*RESHAPES)(op(*BROADCASTING)(...).as_node("inner"), ...))
def view_other_operand(edit: Edit, node: ir.Node, inner: ir.Node) -> ir.Value | None:
    """Turn undo(view(a) + b) into a + undo(b), where undo is the inverse of that view."""
    middle, result = edit.fact(inner.outputs[0]).shape, edit.fact(node.outputs[0]).shape
    if len(inner.inputs) != 2 or edit.opset < 7 or inner.inputs[0] is inner.inputs[1]:
        return None
    if not all(edit.same(edit.fact(each).shape, middle) for each in inner.inputs):
        return None
    for at in (0, 1):
        view = _sole_producer(edit, inner.inputs[at], *RESHAPES)
        if view and edit.same(edit.fact(view.inputs[0]).shape, result) and (builder := view_like(edit, node, middle)):
            other = builder(operand(inner, 1 - at))
            return rebuilt(edit, inner, other, view.inputs[0]) if at else rebuilt(edit, inner, view.inputs[0], other)
    return None


@rule("ViewAroundMatMul", op(*RESHAPES)(op.MatMul(...).as_node("matmul"), ...), rounds=True)
def view_around_matmul(edit: Edit, node: ir.Node, matmul: ir.Node) -> ir.Value | None:
    """Run a MatMul directly in its result's final shape, where the views around it only regroup batch axes."""
    left, right = operand(matmul, 0), operand(matmul, 1)
    first, second, middle, result = (edit.fact(x).shape for x in (left, right, matmul.outputs[0], node.outputs[0]))
    if min(map(len, (first, second, result))) < 2 or not edit.same(result[-1:], middle[-1:]):
        return None
    if len(second) == 2:  # every row meets the same matrix
        wanted = {left: (*result[:-1], first[-1])}
    elif edit.same(first[:-2], second[:-2]) and edit.same(result[-2:], middle[-2:]):
        wanted = {left: (*result[:-2], *first[-2:]), right: (*result[:-2], *second[-2:])}
    else:
        return None
    sources = {each: view.inputs[0] for each in wanted if (view := _sole_producer(edit, each, *RESHAPES))}
    undone = [each for each, source in sources.items() if edit.same(edit.fact(source).shape, wanted[each])]
    if not undone or left is right:
        return None
    inputs: dict[ir.Value, ir.Value | None] = {right: right}
    for each, shape in wanted.items():
        source = sources.get(each) or each
        if (builder := view_builder(edit, edit.fact(source).shape, shape)) is None:
            return None
        inputs[each] = builder(source)
    return edit.add("MatMul", inputs[left], inputs[right])


@rule("TransposeAcrossViews", "Transpose")
def transpose_across_views(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Merge two Transposes that have a view between them, where that takes no more nodes."""
    view = _sole_producer(edit, node.inputs[0], *RESHAPES)
    first = view and _sole_producer(edit, view.inputs[0], "Transpose")
    if view is None or first is None:
        return None
    source = ValueWithLayout(operand(first), fresh(edit.simplest_shape(first.inputs[0])))
    if not edit.at_least_one(edit.fact(source.value).size):  # an empty tensor may be viewed in any way
        return None
    layout: Layout | None = source.layout
    for move in (first, view, node):
        layout = layout and after(edit, move, layout)
    if layout is None:
        return None
    result = Arranger(edit, [source.value])(source, *layout)
    return result if edit.nodes_added <= 3 else None

"""Nodes that provably give back their input."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import UNDEFINED
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.rules.layout.parts import joined
from shapewise.rewrite.rules.layout.views import RESHAPES, is_view
from shapewise.rewrite.rules.runtime.barriers import is_barrier

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}


def _input_if_shape_stays(edit: Edit, node: ir.Node, index: int = 0) -> ir.Value | None:
    return node.inputs[index] if edit.same_shape(node.inputs[index], node.outputs[0]) else None


@rule("Reshape", *RESHAPES)
def reshape(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Reshape, Flatten or Squeeze that keeps the shape."""
    return None if is_barrier(edit, node) else _input_if_shape_stays(edit, node)


@rule("Expand", "Expand", "Tile")
def expand(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove an Expand or Tile that repeats nothing."""
    return _input_if_shape_stays(edit, node)


@rule("Slice", "Slice", "Split")
def slice_(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Slice that takes everything in order, and a Split into one part."""
    if node.op_type == "Split":
        return node.inputs[0] if len(node.outputs) == 1 else None
    steps = edit.ints(node, "steps", 4, ())
    return _input_if_shape_stays(edit, node) if steps is not None and all(step > 0 for step in steps) else None


@rule("Cast", "Cast", "CastLike")
def cast(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Cast to the same type, and turn CastLike into Cast."""
    source, target = edit.fact(node.inputs[0]).dtype, edit.fact(node.outputs[0]).dtype
    if target == UNDEFINED or (source != target and node.op_type == "Cast"):
        return None
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    return node.inputs[0] if source == target else edit.add("Cast", node.inputs[0], to=target, **options)


@rule("Pad", "Pad")
def pad(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Pad whose amounts are all 0."""
    pads = edit.ints(node, "pads", 1)
    return node.inputs[0] if pads is not None and not any(pads) else None


@rule("Concat", "Concat")
def concat(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Concat that has one input, and drop a Concat's inputs that are always empty."""
    if len(node.inputs) == 1:
        return node.inputs[0]
    axis = node.attributes.get_int("axis", 1)
    parts = [part for part in node.inputs if edit.fact(part).shape[axis] != 0]
    if len(parts) in (0, len(node.inputs)):
        return None
    result = joined(edit, parts, axis)
    # Where every part is empty, onnxruntime takes the other sizes from the first.
    return result if edit.same_shape(result, node.outputs[0]) else None


@rule("Transpose", "Transpose")
def transpose(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Transpose that moves no element."""
    return _input_if_shape_stays(edit, node) if is_view(edit, node) else None


@rule("Neutral", *_NEUTRAL)
def neutral(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove arithmetic that changes nothing, such as x*1."""
    for at in (1, 0) if node.op_type in ("Add", "Mul", "And", "Or") else (1,):
        fact = edit.fact(node.inputs[at])
        is_neutral = set(fact.values or fact.span or ()) == {_NEUTRAL[node.op_type]}
        if is_neutral and (x := _input_if_shape_stays(edit, node, 1 - at)):
            return x if node.op_type not in ("Add", "Sub") or edit.may_flip_zero(node.outputs[0]) else None  # -0+0 is 0
    return None


@rule("Where", "Where")
def where(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove a Where whose condition is the same everywhere."""
    condition = edit.fact(node.inputs[0])
    flags = set(condition.values or condition.span or ())
    at = 1 if flags == {1} or node.inputs[1] is node.inputs[2] else 2 if flags == {0} else None
    # onnxruntime's kernel turns a -0 of the first choice into 0.
    return _input_if_shape_stays(edit, node, at) if at and edit.may_flip_zero(node.outputs[0]) else None

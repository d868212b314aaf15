"""Activations that exporters write out as arithmetic."""

from __future__ import annotations

import math

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.pattern.terms import Pattern, op, var
from shapewise.rewrite.rules.fusion.formulas import require_opset, scaled_product, squared
from shapewise.rewrite.rules.operands import clip_bounds

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)


def in_float(formula: Pattern) -> Pattern:
    def is_float(edit: Edit, node: ir.Node) -> bool:
        return edit.opset >= 7 and edit.fact(node.outputs[0]).dtype in (FLOAT, FLOAT16)

    return formula.where(is_float, "it is in neither float nor float16, or older than opset 7")


_X = var("x")
_SQUARE_TERM = squared(_X) * _CUBIC | (_X * _CUBIC) * _X
_CUBE_TERM = (op.Pow(_X, 3) | squared(_X) * _X) * _CUBIC | _SQUARE_TERM * _X
_TANH_ARGUMENT = (_X + _CUBE_TERM) * _SLOPE | scaled_product(_X, _SQUARE_TERM + 1, _SLOPE)
GELU = scaled_product(_X, (op.Erf(_X * math.sqrt(0.5)) | op.Tanh(_TANH_ARGUMENT).as_node("tanh")) + 1, 0.5)
_RAMP = op.Clip(_X + 3, ...).where(lambda edit, node: clip_bounds(edit, node) == (0, 6), "its Clip is not to 0..6")
_GATED = _X * op.HardSigmoid(_X, alpha=1 / 6, beta=0.5).as_node("gate")


@rule("Gelu", in_float(GELU), rounds=True, protects=True)
def gelu(edit: Edit, x: ir.Value, tanh: ir.Node | None) -> ir.Value:
    """Fuse the Erf and the Tanh form of Gelu, from opset 20."""
    require_opset(edit, 20)
    return edit.add("Gelu", x, approximate=tanh and "tanh")


@rule("HardSigmoid", in_float(_RAMP / 6), rounds=True)
def hard_sigmoid(edit: Edit, x: ir.Value) -> ir.Value:
    """Fuse Clip(x+3, 0, 6)/6 into HardSigmoid."""
    return edit.add("HardSigmoid", x, alpha=1 / 6)


@rule("HardSwish", in_float(scaled_product(_X, _RAMP, 1 / 6) | _GATED), rounds=True)
def hard_swish(edit: Edit, x: ir.Value, gate: ir.Node | None) -> ir.Value:
    """Fuse x*Clip(x+3, 0, 6)/6 into HardSwish, or into x*HardSigmoid(x) before opset 14."""
    if edit.opset < 14 and gate is None:
        return edit.add("Mul", x, edit.add("HardSigmoid", x, alpha=1 / 6))
    require_opset(edit, 14)
    return edit.add("HardSwish", x)

"""Activations that exporters write out as arithmetic."""

from __future__ import annotations

import math

import onnx_ir as ir

from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import Stage, rule
from shapewise.rewrite.rules.fusion.patterns import Pattern, call, named, scaled_product, squared
from shapewise.rewrite.rules.operands import clip_bounds

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)


def _is_relu6(edit: Edit, node: ir.Node) -> bool:
    return clip_bounds(edit, node) == (0, 6)


def _has_swish_slope(edit: Edit, node: ir.Node) -> bool:
    alpha, beta = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    return math.isclose(alpha, 1 / 6, rel_tol=1e-5) and beta == 0.5


_X = named("x")
_SQUARE_TERM = squared(_X) * _CUBIC | (_X * _CUBIC) * _X
_CUBE_TERM = (call("Pow", _X, 3) | squared(_X) * _X) * _CUBIC | _SQUARE_TERM * _X
_TANH_ARGUMENT = (_X + _CUBE_TERM) * _SLOPE | scaled_product(_X, _SQUARE_TERM + 1, _SLOPE)
_GELU = scaled_product(_X, call("Erf", _X * math.sqrt(0.5)) + 1, 0.5)
_TANH_GELU = scaled_product(_X, call("Tanh", _TANH_ARGUMENT) + 1, 0.5)
_RAMP = call("Clip", _X + 3, where=_is_relu6)
_HARD_SIGMOID = _RAMP * (1 / 6)
_HARD_SWISH = scaled_product(_X, _RAMP, 1 / 6)
_GATED = _X * call("HardSigmoid", _X, where=_has_swish_slope)


def _argument(edit: Edit, node: ir.Node, formula: Pattern, step: str) -> ir.Value | None:
    """The x of a formula that ends here. Looking for one telling step first is much the quicker way to say no."""
    if edit.opset < 7 or edit.fact(node.outputs[0]).dtype not in (FLOAT, FLOAT16) or not _follows(node, step, 3):
        return None
    return next((match.values["x"] for match in formula.matches(edit, node)), None)


def _follows(node: ir.Node, op_type: str, within: int) -> bool:
    return within > 0 and any(
        earlier.op_type == op_type or _follows(earlier, op_type, within - 1) for earlier in node.predecessors()
    )


def ends_gelu(edit: Edit, node: ir.Node) -> bool:
    """Before opset 20 the formula must stay whole, for the runtime to fuse."""
    return bool(_argument(edit, node, _GELU, "Erf") or _argument(edit, node, _TANH_GELU, "Tanh"))


@rule("Gelu", "Mul", "Div", stage=Stage.FUSE, rounds=True)
def gelu(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fuse the Erf and the Tanh form of Gelu, from opset 20."""
    if edit.opset < 20:
        return None
    if x := _argument(edit, node, _GELU, "Erf"):
        return edit.add("Gelu", x)
    x = _argument(edit, node, _TANH_GELU, "Tanh")
    return x and edit.add("Gelu", x, approximate="tanh")


@rule("HardSigmoid", "Mul", "Div", stage=Stage.FUSE, rounds=True)
def hard_sigmoid(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fuse Clip(x+3, 0, 6)/6 into HardSigmoid."""
    x = _argument(edit, node, _HARD_SIGMOID, "Clip")
    return x and edit.add("HardSigmoid", x, alpha=1 / 6)


@rule("HardSwish", "Mul", "Div", stage=Stage.FUSE, rounds=True)
def hard_swish(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fuse x*Clip(x+3, 0, 6)/6 into HardSwish, or into x*HardSigmoid(x) before opset 14."""
    x = _argument(edit, node, _HARD_SWISH, "Clip")
    if edit.opset < 14:
        return x and edit.add("Mul", x, edit.add("HardSigmoid", x, alpha=1 / 6))
    x = x or _argument(edit, node, _GATED, "HardSigmoid")
    return x and edit.add("HardSwish", x)

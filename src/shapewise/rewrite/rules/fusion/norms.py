"""Normalisations that exporters write out as arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from shapewise.dims import ge
from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.edit import Edit
from shapewise.rewrite.registry import Stage, rule
from shapewise.rewrite.rules.fusion.patterns import Match, Pattern, call, named, squared
from shapewise.rewrite.rules.operands import data, number, store_as

_MEANS = ("ReduceMean", "GlobalAveragePool")  # tf2onnx writes some means as the latter
_LAST_STEPS = ("Add", "Mul", "Div", "Cast")
_X, _SCALE, _BIAS = named("x"), named("scale"), named("bias")


def _mean(x: Pattern) -> Pattern:
    return call(_MEANS[0], x) | call(_MEANS[1], x)


def _power(x: Pattern) -> Pattern:
    return _mean(squared(x)) + named("epsilon")


def _inverse_root(x: Pattern) -> Pattern:
    root = call("Sqrt", x)
    return call("Reciprocal", root) | call("Div", 1, root) | call("Pow", x, -0.5)


def _over_rms(x: Pattern) -> Pattern:
    return call("Div", x, call("Sqrt", _power(x))) | x * _inverse_root(_power(x))


def _in_float32(x: Pattern) -> Pattern:
    return call("Cast", x, where=lambda edit, node: node.attributes.get_int("to") == FLOAT)


def _back_in_float16(x: Pattern) -> Pattern:
    return call("Cast", x, where=lambda edit, node: node.attributes.get_int("to") == FLOAT16)


_WIDE = _in_float32(_X)
_STANDARD = _over_rms(_X - _mean(_X)) | _back_in_float16(_over_rms(_WIDE - _mean(_WIDE)))
_INVERSE = _inverse_root(_power(_X - _mean(_X)))
_GAIN = _INVERSE * _SCALE
_LAYER_NORM = (
    _STANDARD * _SCALE + _BIAS
    | _STANDARD * _SCALE
    | _STANDARD + _BIAS
    | _STANDARD
    | _X * _GAIN + (_BIAS - _mean(_X) * _GAIN)  # as Keras multiplies it out
    | _X * _INVERSE + (_BIAS - _mean(_X) * _INVERSE)
)
_UNIT = _over_rms(_X) | _back_in_float16(_over_rms(_WIDE))
_RMS_NORM = _UNIT * _SCALE | _UNIT


class _Norm(NamedTuple):
    match: Match
    axis: int  # counted from the end
    epsilon: float


def _first_axis(edit: Edit, mean: ir.Node, rank: int) -> int | None:
    """Where the reduced axes begin, if they are the last ones and are kept."""
    axes: Sequence[int] | None = edit.ints(mean, "axes", 1) if mean.op_type == "ReduceMean" else range(2, rank)
    if not axes or not rank or not mean.attributes.get_int("keepdims", 1):
        return None
    return -len(axes) if sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank)) else None


def _checked(edit: Edit, match: Match) -> _Norm | None:
    x, epsilon = edit.fact(match.values["x"]), number(edit, match.values["epsilon"])
    means = [node for node in match.nodes if node.op_type in _MEANS]
    axis, *others = {_first_axis(edit, mean, x.rank) for mean in means}
    if axis is None or others or epsilon is None or epsilon < 0:
        return None
    result = edit.fact(match.nodes[0].outputs[0])
    # The fused operators compute in float32, whatever they are given.
    if (result.dtype, result.rank) != (x.dtype, x.rank) or edit.fact(means[0].outputs[0]).dtype != FLOAT:
        return None
    sizes = x.shape[axis:]
    is_fixed = all(isinstance(size, int) for size in sizes)

    def fits(value: ir.Value) -> bool:
        shape = edit.fact(value).shape
        spreads = all(size in (1, wanted) for size, wanted in zip(shape[::-1], (*sizes[::-1], *(1,) * len(shape))))
        return edit.same(shape, sizes) or (is_fixed and spreads and edit.is_constant(value))

    given = [match.values[name] for name in ("scale", "bias") if name in match.values]
    usable = all(map(fits, given)) and (is_fixed or "scale" in match.values)
    return _Norm(match, axis, epsilon) if usable and all(edit.holds(ge(size, 1)) for size in sizes) else None


def _ending_at(edit: Edit, node: ir.Node, formula: Pattern) -> _Norm | None:
    return next(filter(None, (_checked(edit, match) for match in formula.matches(edit, node))), None)


def ends_norm(edit: Edit, node: ir.Node) -> bool:
    """In an opset without the operator, the formula must stay whole, for the runtime to fuse."""
    return bool(_ending_at(edit, node, _LAYER_NORM) or _ending_at(edit, node, _RMS_NORM))


def _goes_on(edit: Edit, node: ir.Node, formula: Pattern) -> bool:
    """Whether a later node ends a longer form of the same formula."""
    later = node
    for _ in range(2):
        if not edit.is_private(later.outputs[0]):
            break
        later = later.outputs[0].consumers()[0]
        if later.outputs and (longer := _ending_at(edit, later, formula)) and node in longer.match.nodes:
            return True
    return False


def _fused(edit: Edit, node: ir.Node, op_type: str, formula: Pattern) -> ir.Value | None:
    norm = _ending_at(edit, node, formula)
    if norm is None or _goes_on(edit, node, formula):
        return None
    values, x = norm.match.values, norm.match.values["x"]
    sizes = edit.fact(x).shape[norm.axis :]

    def spread(value: ir.Value | None) -> ir.Value:
        if value is not None and edit.same(edit.fact(value).shape, sizes):
            return value
        shape = tuple(map(int, sizes))
        return store_as(edit, (np.ones(shape) * (1 if value is None else data(edit, value))).reshape(shape), x)

    bias = [spread(values["bias"])] if "bias" in values else []
    return edit.add(op_type, x, spread(values.get("scale")), *bias, axis=norm.axis, epsilon=norm.epsilon)


@rule("LayerNormalization", *_LAST_STEPS, stage=Stage.FUSE, rounds=True)
def layer_normalization(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fuse (x-mean)/sqrt(variance+epsilon), with its scale and bias, into LayerNormalization, from opset 17."""
    return _fused(edit, node, "LayerNormalization", _LAYER_NORM) if edit.opset >= 17 else None


@rule("RMSNormalization", *_LAST_STEPS, stage=Stage.FUSE, rounds=True)
def rms_normalization(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Fuse x/sqrt(mean(x*x)+epsilon), with its scale, into RMSNormalization, from opset 23."""
    if edit.opset < 23 or _ending_at(edit, node, _LAYER_NORM):  # which ends in the same steps
        return None
    return _fused(edit, node, "RMSNormalization", _RMS_NORM)

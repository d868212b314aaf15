"""Normalisations that exporters write out as arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from shapewise.dims import ge
from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.options import Release
from shapewise.rewrite.pattern.terms import Pattern, const, op, variables
from shapewise.rewrite.rules.fusion.formulas import require_opset, squared
from shapewise.rewrite.rules.operands import data, number, store_as

_MEANS = ("ReduceMean", "GlobalAveragePool")  # tf2onnx writes some means as the latter
# Earlier releases take the variance as mean(x*x) - mean(x)**2, which loses every digit of a row that is far from 0.
# LayerNormalization does so before 1.27, and the SkipLayerNormalization that they make of it until this one.
_STABLE_VARIANCE = Release(1, 30)
_AS_TORCH_WRITES_IT = frozenset(["ReduceMean", "Sub", "Pow", "Add", "Sqrt", "Div", "Mul"])
_X, _SCALE, _BIAS = variables("x scale bias")


def _mean(x: Pattern) -> Pattern:
    return op(*_MEANS)(x, ...)


def _power(x: Pattern) -> Pattern:
    return _mean(squared(x)) + const("epsilon")


def _inverse_root(x: Pattern) -> Pattern:
    return 1 / op.Sqrt(x) | op.Pow(x, -0.5)


def _over_rms(x: Pattern) -> Pattern:
    return x / op.Sqrt(_power(x)) | x * _inverse_root(_power(x))


_WIDE = op.Cast(_X, to=FLOAT)
_STANDARD = _over_rms(_X - _mean(_X)) | op.Cast(_over_rms(_WIDE - _mean(_WIDE)), to=FLOAT16)
_INVERSE = _inverse_root(_power(_X - _mean(_X)))
_GAIN = _INVERSE * _SCALE
LAYER_NORM = (
    _STANDARD * _SCALE + _BIAS
    | _STANDARD * _SCALE
    | _STANDARD + _BIAS
    | _STANDARD
    | _X * _GAIN + (_BIAS - _mean(_X) * _GAIN)  # as Keras multiplies it out
    | _X * _INVERSE + (_BIAS - _mean(_X) * _INVERSE)
)
_UNIT = _over_rms(_X) | op.Cast(_over_rms(_WIDE), to=FLOAT16)
RMS_NORM = _UNIT * _SCALE | _UNIT


class Norm(NamedTuple):
    x: ir.Value
    scale: ir.Value | None
    bias: ir.Value | None
    axis: int  # counted from the end
    epsilon: float

    def weights(self, edit: Edit) -> list[ir.Value]:
        """The scale, and the bias if there is one, each in the shape of the normalised axes."""
        sizes = edit.fact(self.x).shape[self.axis :]

        def spread(value: ir.Value | None) -> ir.Value:
            if value is not None and edit.same(edit.fact(value).shape, sizes):
                return value
            shape = tuple(map(int, sizes))
            return store_as(edit, (np.ones(shape) * (1 if value is None else data(edit, value))).reshape(shape), self.x)

        bias = [] if self.bias is None else [spread(self.bias)]
        return [spread(self.scale), *bias]

    def fused(self, edit: Edit, op_type: str) -> ir.Value:
        return edit.add(op_type, self.x, *self.weights(edit), axis=self.axis, epsilon=self.epsilon)


def _first_axis(edit: Edit, mean: ir.Node, rank: int) -> int | None:
    """Where the reduced axes begin, if they are the last ones and are kept."""
    axes: Sequence[int] | None = edit.ints(mean, "axes", 1) if mean.op_type == "ReduceMean" else range(2, rank)
    if not axes or not rank or not mean.attributes.get_int("keepdims", 1):
        return None
    return -len(axes) if sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank)) else None


def checked_norm(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: ir.Value, scale: ir.Value | None, bias: ir.Value | None
) -> Norm:
    """Raises Mismatch where the arithmetic only looks like a norm."""
    source, result, small = edit.fact(x), edit.fact(nodes[0].outputs[0]), number(edit, epsilon)
    means = [node for node in nodes if node.op_type in _MEANS]
    axis, *others = {_first_axis(edit, mean, source.rank) for mean in means}
    if axis is None or others:
        raise Mismatch("its means are not all over the same last axes, with those kept")
    if small is None or small < 0:
        raise Mismatch("its epsilon is not one number of at least 0")
    if (result.dtype, result.rank) != (source.dtype, source.rank) or edit.fact(means[0].outputs[0]).dtype != FLOAT:
        raise Mismatch("the fused operator computes in float32, and gives its input's type and rank")
    sizes = source.shape[axis:]
    is_fixed = all(isinstance(size, int) for size in sizes)

    def fits(value: ir.Value) -> bool:
        shape = edit.fact(value).shape
        padded = (1,) * len(shape) + sizes
        spreads = all(size in (1, wanted) for size, wanted in zip(shape[::-1], padded[::-1]))
        return edit.same(shape, sizes) or (is_fixed and spreads and edit.is_constant(value))

    if not all(map(fits, filter(None, (scale, bias)))):
        raise Mismatch("its scale or bias does not have the shape of the normalised axes")
    if not (is_fixed or scale) or not edit.at_least_one(*sizes):
        raise Mismatch("the normalised axes may be empty, or vary and have no scale")
    if not any(edit.holds(ge(size, 2)) for size in sizes):
        raise Mismatch("onnxruntime 1.23 refuses to normalise a single element")
    return Norm(x, scale, bias, axis, small)


@rule("LayerNormalization", LAYER_NORM.where(checked_norm), rounds=True, protects=True)
def layer_normalization(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: ir.Value, scale: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    """Fuse (x-mean)/sqrt(variance+epsilon), with its scale and bias, into LayerNormalization, from opset 17."""
    require_opset(edit, 17)
    norm = checked_norm(edit, nodes, x, epsilon, scale, bias)
    # Any producer counts, since a later rule may leave an Add in its place.
    if norm.axis != -1 and edit.fact(x).rank == 3 and x.producer():
        raise Mismatch("after an Add of rank 3, onnxruntime 1.23's optimiser takes any layer norm to be over one axis")
    if edit.options.oldest_release(edit.opset) < _STABLE_VARIANCE and not _is_fused_on_loading(edit, nodes, norm):
        return _centred_first(edit, nodes, norm)
    return norm.fused(edit, "LayerNormalization")


def _is_fused_on_loading(edit: Edit, nodes: Sequence[ir.Node], norm: Norm) -> bool:
    """Whether onnxruntime would make the same node of the original, so that the result rounds no worse."""
    counts = Counter(node.op_type for node in nodes)
    is_plain = counts.keys() == _AS_TORCH_WRITES_IT and (counts["Pow"], counts["Div"], counts["Mul"]) == (1, 1, 1)
    weights = [each for each in (norm.scale, norm.bias) if each is not None and edit.fact(each).rank == 1]
    is_read_elsewhere = any(each not in nodes for node in nodes[1:] for each in node.outputs[0].consumers())
    return is_plain and norm.axis == -1 and len(weights) == 2 and not is_read_elsewhere


def _centred_first(edit: Edit, nodes: Sequence[ir.Node], norm: Norm) -> ir.Value:
    """A norm is the same for any shift of a row, and the kernel is accurate for a row whose mean is 0."""
    is_half = edit.fact(norm.x).dtype == FLOAT16  # a difference may overflow there
    x, *weights = (edit.add("Cast", each, to=FLOAT) if is_half else each for each in (norm.x, *norm.weights(edit)))
    mean = next(node for node in nodes if node.op_type in _MEANS)  # all are over the same axes
    settings = {name: each.value for name, each in mean.attributes.items()}
    centred = edit.add("Sub", x, edit.add(mean.op_type, x, *mean.inputs[1:], **settings))
    result = edit.add("LayerNormalization", centred, *weights, axis=norm.axis, epsilon=norm.epsilon)
    return edit.add("Cast", result, to=FLOAT16) if is_half else result


@rule("RMSNormalization", RMS_NORM.where(checked_norm), rounds=True, protects=True)
def rms_normalization(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: ir.Value, scale: ir.Value | None
) -> ir.Value:
    """Fuse x/sqrt(mean(x*x)+epsilon), with its scale, into RMSNormalization, from opset 23."""
    require_opset(edit, 23)
    return checked_norm(edit, nodes, x, epsilon, scale, None).fused(edit, "RMSNormalization")

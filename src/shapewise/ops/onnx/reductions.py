"""Operators that fold or scan along axes."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

import numpy as np

from shapewise.dims import Size, eq, ge
from shapewise.graph.dtypes import BOOL, INT64, INTEGERS
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Element, Shape, Tensor, Undetermined
from shapewise.ops.common import values as arithmetic

_FOLDS = {
    "ReduceSum": arithmetic.add,
    "ReduceProd": arithmetic.multiply,
    "ReduceMax": arithmetic.larger,
    "ReduceMin": arithmetic.smaller,
    "CumSum": arithmetic.add,
    "CumProd": arithmetic.multiply,
}
_EMPTY_FOLDS = {"ReduceSum": 0, "ReduceProd": 1}


def _reduced(op: Op, shape: Shape, axes: Collection[int], keepdims: int) -> list[Size]:
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    for at, axis in enumerate(kept):
        op.link(axis if keepdims else at, {0: axis})
    return [1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes]


@operator(
    *("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
    index_map="stated",
)
def reduction(
    op: Op, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    op.flops(x)
    listed = () if axes is None else axes.ints
    if listed is None:
        op.map_is_undetermined()
        if not keepdims:
            raise Undetermined("its axes depend on the data")
        return x.with_shape([1 if size == 1 else op.unknown(op.maximum(size, 1)) for size in x.shape])
    if not listed and noop_with_empty_axes:
        op.link_all_but()
        return x.blank()
    if not listed and not keepdims and x.dims is None:
        return x.with_shape(())
    folded = set(op.axes(listed, x.rank) if listed else range(x.rank))
    result = x.with_shape(_reduced(op, x.shape, folded, keepdims))
    if op.op_type in _FOLDS and result.is_small and (x.dtype in INTEGERS or x.dtype == BOOL or x.dims in ((1,), (2,))):
        result.values = _folded_values(op, x, sorted(folded), int(result.size))
    return result


def _fold_step(op: Op, dtype: int, left: Element, right: Element) -> Element:
    return None if None in (left, right) else arithmetic.held_by(op, dtype, _FOLDS[op.op_type](left, right))


def _folded_values(op: Op, x: Tensor, axes: list[int], count: int) -> tuple[Element, ...] | None:
    if x.values:
        rows = np.moveaxis(x.array(), axes, range(-len(axes), 0)).reshape(count, -1).tolist()
        return tuple(reduce(lambda left, right: _fold_step(op, x.dtype, left, right), row) for row in rows)
    if x.size == 0 and op.op_type in _EMPTY_FOLDS:
        return (_EMPTY_FOLDS[op.op_type],) * count
    if x.span and count == 1:
        least, most = x.span
        if op.op_type == "ReduceSum" and least == most:
            return (arithmetic.held_by(op, x.dtype, least * x.size),)
        if op.op_type in ("ReduceMax", "ReduceMin") and all(op.decide(ge(size, 1)) for size in x.shape):
            return (most if op.op_type == "ReduceMax" else least,)
    return None


@operator("ArgMax", "ArgMin", index_map="stated")
def position_of_extreme(op: Op, x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    op.flops(x)
    axis = op.axis(axis, x.rank)
    result = Tensor(INT64, _reduced(op, x.shape, [axis], keepdims))
    op.require(ge(x.shape[axis], 1), *(eq(size, 0) for size in result.shape))
    return result


@operator("CumSum", "CumProd", "LogCumSumExp", flops=1, index_map="stated")
def running_fold(op: Op, x: Tensor, axis: Tensor | None = None, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if along := (0,) if axis is None else axis.ints:
        op.link_all_but(*along)
    else:
        op.map_is_undetermined()
    if not x.values or x.rank != 1 or x.dtype not in INTEGERS or op.op_type not in _FOLDS:
        return x.blank()
    order = -1 if reverse else 1
    running = [int(op.op_type == "CumProd")]
    for value in x.values[::order]:
        running.append(_fold_step(op, x.dtype, running[-1], value))
    return Tensor.vector((running[:-1] if exclusive else running[1:])[::order], x.dtype)

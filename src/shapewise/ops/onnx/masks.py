"""Operators whose output is a pattern of positions: a triangle, a diagonal, one hot element."""

from __future__ import annotations

import numpy as np

from shapewise.dims import ge
from shapewise.graph.dtypes import INT64
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common import values as arithmetic


@operator("Trilu", inplace=(0,), index_map="stated")
@operator("Trilu", domain="com.microsoft", inplace=(0,), index_map="stated")
def trilu(op: Op, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.dims is not None and x.rank < 2:
        raise CannotRun(f"it needs matrices, not rank {x.rank}")
    op.link_all_but(-2, -1)
    for axis, sign in (-2, 1), (-1, -1):
        op.link(axis, {0: axis}, broadcasts=True, shifted=(1, sign))
    diagonal = 0 if k is None else k.item
    if not x.values or not isinstance(diagonal, int):
        return x.blank()
    row, column = np.indices(x.fixed_shape[-2:])
    kept = column - row >= diagonal if upper else column - row <= diagonal
    return Tensor.from_array(x.dtype, np.where(kept, x.array(), np.array(arithmetic.cast(op, 0, x.dtype), object)))


@operator("EyeLike", index_map="whole")
def eye_like(op: Op, x: Tensor, *, dtype: int | None = None) -> Tensor:
    op.reads(0, 0)
    return Tensor(dtype or x.dtype, op.shape_of(x, 2))


@operator("OneHot", index_map="stated")
def one_hot(op: Op, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    op.require_equal(depth.size, 1)
    op.require_same_shape(values.shape, [2])
    classes = arithmetic.cast(op, depth.item, INT64)
    if classes is None:
        classes = op.size_from(1)
    op.require(ge(classes, 1))
    axis = op.axis(axis, indices.rank + 1)
    result = values.with_shape((*indices.shape[:axis], classes, *indices.shape[axis:]))
    for own in range(indices.rank):
        op.link(own + (own >= axis), {0: own})
    if indices.ints is None or values.values is None or not result.is_small:
        return result
    places = np.expand_dims(np.reshape(indices.ints, indices.fixed_shape), axis)
    each = np.arange(int(classes)).reshape([-1 if at == axis else 1 for at in range(result.rank)])
    is_hot = (places == each) | (places + int(classes) == each)
    return Tensor.from_array(values.dtype, values.array()[is_hot.astype(int)])

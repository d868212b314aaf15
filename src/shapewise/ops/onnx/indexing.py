"""Operators that read or write the elements that an index tensor names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from shapewise.dims import Size, eq, ge, le, product
from shapewise.graph.dtypes import BOOL
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.indices import known_extremes, require_in_range, require_sequence_lengths
from shapewise.ops.common.shapes import replaced
from shapewise.ops.common.spans import column_span

Position: TypeAlias = tuple[int, ...]

_REDUCTIONS = {"add": arithmetic.add, "mul": arithmetic.multiply, "max": arithmetic.larger, "min": arithmetic.smaller}


def _require_elements_inside(op: Op, data: Tensor, indices: Tensor, axis: int) -> None:
    for at, (size, limit) in enumerate(zip(op.shape_of(indices, data.rank), data.shape)):
        if at != axis:
            op.require(le(size, limit))
    require_in_range(op, indices, data.shape[axis])


def _link_other_axes(op: Op, data: Tensor, indices: Tensor, axis: int) -> None:
    """Where the indices are shorter than the data, a tile of one is no tile of the other."""
    shorter = [at for at, size in enumerate(indices.shape) if size != data.shape[at]]
    op.link_all_but(axis, *shorter, inputs=None, broadcasts=False)


def _element_positions(indices: Tensor, axis: int) -> list[Position]:
    return [(*at[:axis], index, *at[axis + 1 :]) for at, index in np.ndenumerate(indices.array())]


def _slice_shape(op: Op, indexed: Sequence[Size], indices: Tensor) -> Shape:
    """What one row of indices picks out of these dimensions."""
    if not indices.rank:
        raise CannotRun("its indices are a scalar")
    depth = int(indices.shape[-1])
    if depth > len(indexed):
        raise CannotRun(f"it indexes {depth} axes of {len(indexed)}")
    # onnxruntime's GatherND ignores the indices of empty slices.
    unless = [eq(size, 0) for size in indexed[depth:]] if op.op_type == "GatherND" else []
    for axis, length in enumerate(indexed[:depth]):
        column = indices.values and indices.values[axis::depth]
        span = None if column else column_span(op, indices, axis)
        require_in_range(op, Tensor(indices.dtype, indices.shape[:-1], column, span), length, *unless)
    return tuple(indexed[depth:])


def _slice_positions(indices: Tensor, slice_shape: Shape, batch_dims: int = 0) -> list[Position]:
    rows = indices.array()
    return [
        (*at[:batch_dims], *rows[at], *within)
        for at in np.ndindex(rows.shape[:-1])
        for within in np.ndindex(*map(int, slice_shape))
    ]


def _can_follow(indices: Tensor, *operands: Tensor) -> bool:
    """Whether there are values to carry, and we know where they go."""
    return (
        indices.ints is not None
        and all(tensor.is_small for tensor in (indices, *operands))
        and any(tensor.values for tensor in operands)
    )


def _gathered(data: Tensor, positions: Iterable[Position], shape: Shape) -> Tensor:
    elements = data.array()
    return Tensor(data.dtype, shape, [elements[position] for position in positions])


def _scattered(op: Op, data: Tensor, positions: Iterable[Position], updates: Tensor, reduction: str) -> Tensor:
    elements, written = data.array(), np.zeros(data.fixed_shape, bool)
    for position, update in zip(positions, updates.elements):
        old = elements[position]
        if reduction != "none":
            known = reduction in _REDUCTIONS and data.dtype != BOOL and None not in (old, update)
            update = arithmetic.held_by(op, data.dtype, _REDUCTIONS[reduction](old, update)) if known else None
        elif written[position] and old != update:  # which write lands last is not defined
            update = None
        elements[position], written[position] = update, True
    return Tensor.from_array(data.dtype, elements)


@operator("GatherElements", indices=[1], index_map="stated")
def gather_elements(op: Op, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = op.axis(axis, data.rank)
    _require_elements_inside(op, data, indices, axis)
    _link_other_axes(op, data, indices, axis)
    op.reads(0, indices)
    if _can_follow(indices, data):
        return _gathered(data, _element_positions(indices, axis), indices.shape)
    return indices.blank(data.dtype)


@operator("GatherND", indices=[1], index_map="stated")
@operator("GatherND", domain="com.microsoft", indices=[1], index_map="stated")
def gather_nd(op: Op, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(data.rank, indices.rank):
        raise CannotRun(f"its inputs' ranks leave no room for {batch_dims} batch axes")
    each = _slice_shape(op, data.shape[batch_dims:], indices)
    result = data.with_shape((*indices.shape[:-1], *each))
    op.reads(0, result)
    for axis in range(-len(each), 0):
        op.link(axis, {0: axis})
    if data.shape[:batch_dims] == indices.shape[:batch_dims]:
        for axis in range(indices.rank - 1):
            op.link(axis, {0: axis, 1: axis} if axis < batch_dims else {1: axis})
    if data.shape[:batch_dims] != indices.shape[:batch_dims]:
        # onnxruntime deals the rows of indices out to the batches evenly, whatever their shape.
        op.require(eq(product(indices.shape[:-1]) % op.maximum(1, product(data.shape[:batch_dims])), 0))
    elif _can_follow(indices, data, result):
        return _gathered(data, _slice_positions(indices, each, batch_dims), result.shape)
    return result


@operator("Scatter", "ScatterElements", inplace=(0,), indices=[1], index_map="stated")
def scatter_elements(
    op: Op, data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = op.axis(axis, data.rank)
    op.require_same_shape(indices.shape, updates.shape)
    _require_elements_inside(op, data, indices, axis)
    _link_other_axes(op, data, indices, axis)
    if reduction != "none":
        op.flops(updates)
    if _can_follow(indices, data, updates):
        return _scattered(op, data, _element_positions(indices, axis), updates, reduction)
    return data.blank()


@operator("ScatterND", inplace=(0,), indices=[1], index_map="stated")
def scatter_nd(op: Op, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction != "none":
        op.flops(updates)
    if None in (data.dims, indices.dims, updates.dims):
        op.map_is_undetermined()
        return data.blank()
    each = _slice_shape(op, data.shape, indices)
    op.require_same_shape(updates.shape, (*indices.shape[:-1], *each))
    for axis in range(-len(each), 0):
        op.link(axis, {0: axis, 2: axis})
    if _can_follow(indices, data, updates):
        return _scattered(op, data, _slice_positions(indices, each), updates, reduction)
    return data.blank()


@operator("TensorScatter", inplace=(0,), indices=[2], index_map="stated")
def tensor_scatter(
    op: Op, cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = op.axis(axis, cache.rank)
    if axis == 0:
        raise CannotRun("its sequence axis is the batch axis")
    op.require_same_shape(replaced(cache.shape, axis), replaced(op.shape_of(update, cache.rank), axis))
    op.require(le(update.shape[axis], cache.shape[axis]))
    if write_indices is not None:
        op.require_same_shape(write_indices.shape, cache.shape[:1])
        for start in known_extremes(write_indices):
            op.require(ge(start, 0))
            if mode == "linear":
                op.require(le(start + update.shape[axis], cache.shape[axis]))
    op.appends(0, 0, read=(0,), written=(update,))
    op.link(0, {0: 0, 1: 0, 2: 0})
    op.link_all_but(0, axis, inputs=(0, 1), broadcasts=False)
    return cache.blank()


@operator("ReverseSequence", indices=[1], index_map="stated")
def reverse_sequence(op: Op, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise CannotRun("its batch and time axes must be the first two")
    require_sequence_lengths(op, lengths, x.shape[batch_axis], x.shape[time_axis])
    op.link(batch_axis, {0: batch_axis, 1: 0})
    op.link_all_but(0, 1)
    return x.blank()

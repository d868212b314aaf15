"""Slice and Gather: the two ways in which graphs read sizes out of a shape."""

from __future__ import annotations

from shapewise.dims import Dim, Size, ceil_divide, ge, lt, minimum, ne
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import shift
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.indices import require_in_range
from shapewise.ops.common.shapes import replaced

_TO_THE_END = (2**31 - 1, 2**63 - 1)  # onnxruntime reads these as "the end" in either direction
_BEYOND_ANY_SIZE = 2**31 - 1


@operator("Slice", index_map="stated")
def slice_(
    op: Op, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    count = len(starts.elements)
    listed = range(count) if axes is None else axes.ints
    if listed is None:
        op.map_is_undetermined()
        return _read_only_what_is_taken(op, x.with_shape([op.unknown(size) for size in x.shape]))
    strides = (1,) * count if steps is None else steps.elements
    chosen = op.axes(listed, x.rank)
    if not len(set(chosen)) == len(chosen) == len(ends.elements) == len(strides) == count:
        raise CannotRun("its starts, ends, axes and steps do not pair up")
    op.link_all_but(*chosen)
    shape, cuts = list(x.shape), [slice(None)] * x.rank
    exact = x.values is not None
    for at, (axis, start, end, step) in enumerate(zip(chosen, starts.elements, ends.elements, strides)):
        if step is not None:
            op.require(ne(step, 0))
        forward = None if None in (start, end, step) else op.decide(ge(step, 0))
        if forward is None:
            cut = [op.origin(index, at) if n is None else n for index, n in ((1, start), (2, end), (4, step))]
            shape[axis], exact = op.unknown(shape[axis], same_as=("slice", op.simplest(shape[axis]), *cut)), False
            continue
        first, shape[axis] = (_forward if forward else _backward)(op, shape[axis], start, end, step)
        if forward and isinstance(step, int):
            op.maps(shift, axis, first, step)
        if exact := exact and Dim not in map(type, (first, shape[axis], step)):
            stop = first + shape[axis] * step
            cuts[axis] = slice(first, None if stop < 0 else stop, step) if shape[axis] else slice(0)
    result = Tensor.from_array(x.dtype, x.array()[tuple(cuts)]) if exact else x.with_shape(shape)
    if x.span and result.dims == x.dims:  # it takes everything, as a flip does
        result.span = x.span
    return _read_only_what_is_taken(op, result)


def _read_only_what_is_taken(op: Op, result: Tensor) -> Tensor:
    op.reads(0, result)
    return result


def _position(op: Op, index: Size, length: Size) -> Size:
    """An index counted from the front, not yet clamped."""
    if isinstance(index, int) and isinstance(length, Dim) and abs(index) >= _BEYOND_ANY_SIZE:
        return length if index > 0 else -1
    negative = op.decide(lt(index, 0))
    return index + length * (lt(index, 0).indicator() if negative is None else int(negative))


def _forward(op: Op, length: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first position taken, and how many are."""
    start = _position(op, start, length)
    end = length if end in _TO_THE_END else _position(op, end, length)
    first, last = op.maximum(start, 0), op.minimum(end, length)
    # Where a clamp stays open, min(4,n) reads better than n-max(0,n-4).
    firsts = [first] if first in (start, 0) else [start, 0]
    lasts = [last] if last in (end, length) else [end, length]
    return first, op.maximum(0, ceil_divide(minimum(*(b - a for a in firsts for b in lasts)), step))


def _backward(op: Op, length: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    first = op.minimum(op.maximum(_position(op, start, length), 0), length - 1)
    last = -1 if end in _TO_THE_END else op.maximum(_position(op, end, length), -1)
    return first, op.maximum(0, ceil_divide(first - last, -step))


@operator("Gather", indices=[1], index_map="stated")
def gather(op: Op, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = op.axis(axis, data.rank)
    require_in_range(op, indices, data.shape[axis])
    result = _read_only_what_is_taken(op, data.with_shape(replaced(data.shape, axis, *indices.shape)))
    for at in range(result.rank):
        if axis <= at < axis + indices.rank:
            op.link(at, {1: at - axis})
        else:
            op.link(at, {0: at if at < axis else at - result.rank})
    if data.values is None or indices.ints is None or not result.is_small:
        return result
    if data.rank == 1:
        return Tensor(data.dtype, result.dims, [data.values[index] for index in indices.ints])
    return Tensor(data.dtype, result.dims, data.array().take(list(indices.ints), axis).flat if indices.ints else ())

"""Operators that pick elements by their values, so that the size of the output may depend on the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shapewise.dims import Dim, Size, ge, gt, le, lt, maximum, ne, total
from shapewise.graph.dtypes import INT64, UINT8
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Element, Tensor
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.shapes import replaced


def _truths(op: Op, x: Tensor) -> list[Size | None]:
    """For each value that a tensor carries: 1 where it is not zero, 0 where it is, a formula for that, or None."""
    return [None if value is None else arithmetic.compare(op, ne, value, 0) for value in x.values or ()]


def _uniform_truth(op: Op, x: Tensor) -> bool | None:
    """True where no element is zero, False where all are."""
    if x.span is None:
        return None
    least, most = x.span
    if op.decide(gt(least, 0)) or op.decide(lt(most, 0)):
        return True
    return False if least == most == 0 else None


def _count(op: Op, truths: Sequence[Size | None]) -> Size:
    known = total(truth for truth in truths if truth is not None)
    if None not in truths:
        return known
    return op.unknown(known + truths.count(None), truths.count(1))


@operator("NonZero", index_map="whole")
def non_zero(op: Op, x: Tensor) -> Tensor:
    op.flops(x)
    shape = x.shape or (1,)  # onnxruntime reads a scalar as a vector
    if truths := _truths(op, x):
        if set(truths) <= {0, 1}:
            return Tensor.from_array(INT64, np.array(np.reshape(np.array(truths), x.fixed_shape or 1).nonzero()))
        return Tensor(INT64, (len(shape), _count(op, truths)))
    everywhere = _uniform_truth(op, x)
    if everywhere:
        return Tensor(INT64, (len(shape), x.size), span=(0, maximum(0, *shape) - 1))
    return Tensor(INT64, (len(shape), op.unknown(x.size, same_as=op.origin(0)) if everywhere is None else 0))


@operator("Compress", index_map="stated")
def compress(op: Op, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is not None:
        op.link_all_but(axis)
    shape = (x.size,) if axis is None else x.shape
    axis = op.axis(axis or 0, len(shape))
    length = shape[axis]
    # A condition that is too long is cut, and one that is too short drops the rest.
    truths = [
        None if truth is None else truth * lt(at, length).indicator() for at, truth in enumerate(_truths(op, condition))
    ]
    if truths:
        count = _count(op, truths)
    else:
        most, everywhere = op.minimum(length, condition.size), _uniform_truth(op, condition)
        whole = op.origin(1) if op.decide(le(condition.size, length)) else None
        count = op.unknown(most, same_as=whole) if everywhere is None else most * int(everywhere)
    result = x.with_shape(replaced(shape, axis, count))
    op.reads(0, result)
    if x.values and truths and set(truths) <= {0, 1}:
        return Tensor.from_array(x.dtype, x.array().reshape(list(map(int, shape))).compress(np.array(truths), axis))
    return result


@operator("Unique", index_map="whole")
def unique(op: Op, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    op.flops(x)
    shape = (x.size,) if axis is None else x.shape
    axis = op.axis(axis or 0, len(shape))
    if x.ints:
        elements = x.array().reshape(list(map(int, shape)))
        return _unique_values(x.dtype, np.moveaxis(elements, axis, 0), axis, bool(sorted))
    length = shape[axis]
    uniform = x.span is not None and x.span[0] == x.span[1]
    count = op.minimum(1, length) if uniform else op.unknown(length, low=int(bool(op.decide(ge(length, 1)))))
    each = Tensor(INT64, [count])
    return [x.with_shape(replaced(shape, axis, count)), each, Tensor(INT64, [length]), each]


def _unique_values(dtype: int, slices: NDArray[np.object_], axis: int, ascending: bool) -> list[Tensor]:
    keys = [tuple(row) for row in slices.reshape(len(slices), -1)]
    distinct = sorted(set(keys)) if ascending else list(dict.fromkeys(keys))
    firsts = [keys.index(key) for key in distinct]
    return [
        Tensor.from_array(dtype, np.moveaxis(slices[firsts], 0, axis)),
        Tensor.vector(firsts),
        Tensor.vector([distinct.index(key) for key in keys]),
        Tensor.vector([keys.count(key) for key in distinct]),
    ]


@operator("TopK", index_map="stated")
def top_k(op: Op, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    op.flops(x)
    axis = op.axis(axis, x.rank)
    count = op.unknown(x.shape[axis]) if k.item is None else k.item
    op.require(ge(count, 0))
    op.require(le(count, x.shape[axis]))
    op.link_all_but(axis)
    shape = replaced(x.shape, axis, count)
    if not x.values or isinstance(count, Dim) or not (sorted or count == 1):
        return [x.with_shape(shape), Tensor(INT64, shape)]
    elements = x.array()
    if all(map(_is_number, x.values)):
        order = np.argsort(-elements if largest else elements, axis, kind="stable").take(range(count), axis)
        return [Tensor.from_array(x.dtype, np.take_along_axis(elements, order, axis)), Tensor.from_array(INT64, order)]
    if count == 1 and all(isinstance(value, int | Dim) for value in x.values):
        extreme = np.frompyfunc(op.maximum if largest else op.minimum, 2, 1).reduce(elements, axis, keepdims=True)
        return [Tensor.from_array(x.dtype, extreme), Tensor(INT64, shape)]
    return [x.with_shape(shape), Tensor(INT64, shape)]


def _is_number(value: Element) -> bool:
    return type(value) in (int, float) and not math.isnan(value)


@operator("NonMaxSuppression", index_map="whole")
def non_max_suppression(op: Op, boxes: Tensor, scores: Tensor, limit: Tensor | None = None) -> Tensor:
    batch, classes, count = op.shape_of(scores, 3)
    op.require_same_shape(boxes.shape, (batch, count, 4))
    op.flops(scores)
    most = 0 if limit is None else limit.item
    each = count if most is None else op.minimum(count, op.maximum(most, 0))
    return Tensor(INT64, (op.unknown(batch * classes * each), 3))


@operator("ImageDecoder")
def image_decoder(op: Op, encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    channels = {"RGB": 3, "BGR": 3, "Grayscale": 1}.get(pixel_format)
    if channels is None:
        raise CannotRun(f"{pixel_format!r} is not a pixel format")
    return Tensor(UINT8, (op.unknown(), op.unknown(), channels))

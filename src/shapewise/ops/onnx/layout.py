"""Operators that join, cut, turn and repeat tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from shapewise.dims import Dim, Size, ceil_divide, eq, ge, product, total
from shapewise.dims.expr.core import terms_of
from shapewise.dims.expr.extremes import without_opposites
from shapewise.graph.dtypes import INT32, INT64
from shapewise.opkit.indexing import Slide
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import Operands, shift
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.ops.common.shapes import replaced, sizes_from
from shapewise.ops.common.spans import column_spans, joined_span, stacked_columns, with_bounds_of

_MOST_TERMS_PLACED = 64  # in a Concat's length. Each part's offset is a sum of them, so beyond that all are read whole


def joined(op: Op, runs: Sequence[tuple[Size, Shape]], axis: int) -> Shape:
    """The shape of concatenated tensors, given how many there are of each shape.

    As in onnxruntime, a tensor that is empty along the axis need not match in the other axes.
    """
    counts, lengths = [count for count, _ in runs], [count * shape[axis] for count, shape in runs]
    rests = [replaced(shape, axis, 1) for _, shape in runs]
    whole = total(lengths)
    if rests.count(rests[0]) == len(rests):
        return replaced(rests[0], axis, without_opposites(whole))
    if len(set(map(len, rests))) > 1:
        raise CannotRun("its inputs' ranks do not match")
    if surely := [rest for rest, length in zip(rests, lengths) if op.decide(ge(length, 1))]:
        common = op.require_same_shape(*surely)
    else:  # the first that adds something, or else the first of all
        common = rests[-1]
        for amount, rest in reversed([*zip(lengths, rests), *zip(counts, rests)]):
            common = tuple(other + op.minimum(amount, 1) * (size - other) for size, other in zip(rest, common))
    for count, length, rest in zip(counts, lengths, rests):
        for size, wanted in zip(rest, common):
            op.require(eq(size, wanted), eq(length, 0))
            op.require(eq(size, wanted), eq(count, 0), ge(product(common), 1), eq(whole, 0))
    return replaced(common, axis, without_opposites(whole))


def _parts_joined(node: Operands, axis: int) -> Iterator[Slide]:
    if len(terms_of(node.output()[axis])) > _MOST_TERMS_PLACED:
        return
    offset: Size = 0
    for at in node.inputs:
        yield from shift(node, axis, -offset, at=at)
        offset += node.input(at)[axis]


@operator("Concat", index_map="stated")
def concat(op: Op, *parts: Tensor, axis: int = 1) -> Tensor:
    axis = op.axis(axis, parts[0].rank)
    result = parts[0].with_shape(joined(op, [(1, part.shape) for part in parts], axis))
    op.link_all_but(axis, inputs=None, broadcasts=False)
    op.maps(_parts_joined, axis)
    if len(parts) == 2 and isinstance(parts[0].shape[axis], Dim):
        op.appends(0, 0, read=(0,), written=(parts[1],))
    if all(part.values is None for part in parts) or not all(tensor.is_small for tensor in (result, *parts)):
        if result.dtype in (INT32, INT64):
            result.span = joined_span(op, parts)
            result.columns = column_spans(op, parts) if axis == result.rank - 1 else stacked_columns(op, parts)
        return result
    if axis == 0:
        return Tensor(result.dtype, result.dims, [element for part in parts for element in part.elements])
    arrays = [part.array() for part in parts if part.size]
    return Tensor.from_array(result.dtype, np.concatenate(arrays, axis)) if arrays else result


@operator("Split", index_map="stated")
def split(op: Op, x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    axis = op.axis(axis, x.rank)
    length, count = x.shape[axis], op.output_count
    if split is not None and split.elements:
        sizes = _listed_sizes(op, split, length)
        if len(sizes) != count:
            raise CannotRun(f"it has {count} outputs for {len(sizes)} sizes")
    elif num_outputs:
        chunk = ceil_divide(length, num_outputs)
        sizes = [chunk] * (num_outputs - 1) + [length - chunk * (num_outputs - 1)]
        op.require(ge(sizes[-1], 0))
    else:
        op.require(eq(length % count, 0))
        sizes = [length // count] * count
    op.link_all_but(axis)
    op.maps(_parts_cut, axis, sizes)
    cuts = [size for size in sizes if isinstance(size, int)]
    if x.values is not None and len(cuts) == len(sizes):
        return [Tensor.from_array(x.dtype, piece) for piece in np.split(x.array(), list(accumulate(cuts[:-1])), axis)]
    return [x.with_shape(replaced(x.shape, axis, size)) for size in sizes]


def _parts_cut(node: Operands, axis: int, sizes: Sequence[Size]) -> Iterator[Slide]:
    offset: Size = 0
    for output, size in enumerate(sizes):
        yield from shift(node, axis, offset, output=output)
        offset += size


def _listed_sizes(op: Op, split: Tensor, length: Size) -> list[Size]:
    """Of the sizes that depend on the data, the last is whatever the others leave."""
    sizes = list(split.elements)
    still_open = [at for at, size in enumerate(sizes) if size is None]
    for at in still_open[:-1]:
        sizes[at] = op.unknown(length)
    if still_open:
        sizes[still_open[-1]] = length - total(size for size in sizes if size is not None)
    for size in sizes:
        op.require(ge(size, 0))
    op.require_equal(length, total(sizes))
    return sizes


@operator("Transpose", index_map="stated")
def transpose(op: Op, x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    if sorted(order) != list(range(x.rank)):
        raise CannotRun(f"{order} is not an order of {x.rank} axes")
    for axis, source in enumerate(order):
        op.link(axis, {0: source})
    if x.values is not None:
        return Tensor.from_array(x.dtype, x.array().transpose(order))
    columns = x.columns if order[-1:] == [x.rank - 1] else None
    return Tensor(x.dtype, [x.shape[axis] for axis in order], span=x.span, columns=columns)


@operator("Expand", index_map="stated")
def expand(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    target = list(shape.elements)
    for at, own in enumerate(_padded(x.shape, len(target))):
        if target[at] is not None:
            op.require(ge(target[at], 0))
        elif own == 1:
            target[at] = op.size_from(1, at)
        else:
            target[at] = own if op.decide(eq(own, 1)) is False else None
    sizes = op.broadcast(x.shape, [1 if size is None else size for size in target])
    added = len(sizes) - len(target)
    result = x.with_shape(
        op.unknown() if at >= added and target[at - added] is None else size for at, size in enumerate(sizes)
    )
    _link_repeats(op, result.shape, shape.elements)
    if x.values is not None and result.is_small:
        return Tensor.from_array(x.dtype, np.broadcast_to(x.array(), result.fixed_shape))
    return with_bounds_of(op, x, result)


def _link_repeats(op: Op, shape: Shape, counts: Sequence[Size | None]) -> None:
    """An axis is linked where it is not repeated, or where the second input gives its whole size."""
    for axis in range(-len(shape), 0):
        place = len(counts) + axis
        if place < 0 or counts[place] == 1:
            op.link(axis, {0: axis}, broadcasts=True)
        elif counts[place] == shape[axis]:
            op.link(axis, {0: axis}, broadcasts=True, stated=(1, place))


def _padded(shape: Shape, rank: int) -> Shape:
    """The last `rank` dimensions, with ones in front where there are fewer."""
    return ((1,) * rank + shape)[len(shape) :]


@operator("Tile", since=6, index_map="stated")
def tile(op: Op, x: Tensor, repeats: Tensor) -> Tensor:
    op.require_same_shape(repeats.shape, [x.rank])
    if not repeats.is_small:
        op.map_is_undetermined()
        return x.with_shape(size * op.unknown() for size in x.shape)
    shape = [size * times for size, times in zip(x.shape, sizes_from(op, 1))]
    result = x.with_shape(shape)
    _link_repeats(op, result.shape, repeats.elements)
    if x.values is not None and repeats.ints and result.is_small:
        return Tensor.from_array(x.dtype, np.tile(x.array(), repeats.ints))
    return with_bounds_of(op, x, result)

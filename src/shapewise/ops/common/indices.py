"""What index tensors require of the axes that they point into."""

from __future__ import annotations

from shapewise.dims import Dim, Size, eq, ge, le, lt
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Tensor


def known_extremes(x: Tensor) -> list[Size]:
    """Elements that occur in an integer tensor unless it is empty, among them the least and greatest that we know."""
    return [value for value in dict.fromkeys(x.values or x.span or ()) if value is not None]


def require_sequence_lengths(op: Op, lengths: Tensor, batch: Size, longest: Size) -> None:
    op.require_same_shape(lengths.shape, [batch])
    for length in known_extremes(lengths):
        op.require(ge(length, 0), eq(batch, 0))
        op.require(le(length, longest), eq(batch, 0))


def require_in_range(op: Op, indices: Tensor, length: Size) -> None:
    """Each index that we know must fall on the axis, counted from either end."""
    known = dict.fromkeys(index for index in indices.values or indices.span or () if index is not None)
    constants = [index for index in known if isinstance(index, int)]
    extremes: list[Size] = [min(constants), max(constants)] if constants else []
    unless_empty = [eq(size, 0) for size in indices.dims or ()] if indices.values is None else []
    if not known and indices.dims is not None:  # no index falls on an empty axis, whatever its value
        op.require(ge(length, 1), eq(indices.size, 0))
    for index in extremes + [index for index in known if isinstance(index, Dim)]:
        op.require(lt(index, length), *unless_empty)
        op.require(le(-length, index), *unless_empty)

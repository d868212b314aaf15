"""What index tensors require of the axes that they point into."""

from __future__ import annotations

from shapewise.dims import Dim, Relation, Size, eq, ge, le, lt
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Tensor


def known_extremes(x: Tensor) -> list[Size]:
    """Elements that occur in an integer tensor unless it is empty, among them the least and greatest that we know."""
    return [value for value in dict.fromkeys(x.values or x.span or ()) if value is not None]


def _outermost(x: Tensor) -> list[Size]:
    """The least and the greatest number that we know to be in it, and each formula."""
    known = known_extremes(x)
    constants = [value for value in known if isinstance(value, int)]
    formulas = [value for value in known if isinstance(value, Dim)]
    return [min(constants), max(constants), *formulas] if constants else list(formulas)


def require_within(op: Op, x: Tensor, start: Size, stop: Size | None, *unless: Relation) -> None:
    """Each element that we know must be at least `start`, and less than `stop`."""
    if x.values is None:
        unless += tuple(eq(size, 0) for size in x.dims or ())
    for value in _outermost(x):
        if stop is not None:
            op.require(lt(value, stop), *unless)
        op.require(le(start, value), *unless)


def require_sequence_lengths(op: Op, lengths: Tensor, batch: Size, longest: Size) -> None:
    op.require_same_shape(lengths.shape, [batch])
    for length in _outermost(lengths):
        op.require(ge(length, 0), eq(batch, 0))
        op.require(le(length, longest), eq(batch, 0))


def require_offsets(op: Op, offsets: Tensor, tokens: Size) -> None:
    """The offsets of packed sequences start at 0, and end at the number of tokens."""
    ends = offsets.values or offsets.span or (None,)
    for known, wanted in (ends[0], 0), (ends[-1], tokens):
        if known is not None:
            op.require(eq(known, wanted))


def require_in_range(op: Op, indices: Tensor, length: Size, *unless: Relation, from_end: bool = True) -> None:
    """Each index that we know must fall on the axis. With `from_end`, a negative one counts from its end."""
    if not known_extremes(indices) and indices.dims is not None:  # no index falls on an empty axis, whatever its value
        op.require(ge(length, 1), eq(indices.size, 0), *unless)
    require_within(op, indices, -length if from_end else 0, length, *unless)

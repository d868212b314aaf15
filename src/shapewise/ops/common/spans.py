"""The least and the greatest element of an index tensor, carried through the arithmetic that builds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from shapewise.dims import Dim, Size, ge, le
from shapewise.graph.dtypes import INT32, INT64
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Element, Span, Tensor
from shapewise.ops.common.values import held_by, truncating_divide

_WHOLE_IN_ANY_FLOAT = 256  # bfloat16 holds every integer up to here
MAX_COLUMNS = 8  # a row of indices has one for each axis


def has_columns(shape: Sequence[Size]) -> bool:
    """Whether a tensor of this shape could be rows of indices."""
    return len(shape) > 1 and isinstance(shape[-1], int) and 0 < shape[-1] <= MAX_COLUMNS


def uniform_span(value: Element) -> Span | None:
    """The span of a tensor that is filled with this value."""
    if type(value) is float:
        return (int(value),) * 2 if value.is_integer() and abs(value) <= _WHOLE_IN_ANY_FLOAT else None
    return (value, value) if isinstance(value, int | Dim) else None


def span_of(op: Op, x: Tensor) -> Span | None:
    if x.dtype not in (INT32, INT64):
        return None
    if not x.values or None in x.values:
        return x.span
    if Dim not in map(type, x.values):
        return min(x.values), max(x.values)
    return reduce(op.minimum, x.values), reduce(op.maximum, x.values)


def element_span(op: Op, x: Tensor) -> Span | None:
    """As `span_of`, for whole numbers of any type. It serves where they are moved, and not computed with."""
    if span := x.span or span_of(op, x):
        return span
    if x.values and all(type(value) is int or (type(value) is float and value.is_integer()) for value in x.values):
        return int(min(x.values)), int(max(x.values))
    return uniform_span(x.item)


def with_bounds_of(op: Op, x: Tensor, result: Tensor) -> Tensor:
    """Give bounds to a result that repeats `x`."""
    result.span = element_span(op, x)
    if (x.columns or x.values) and has_columns(result.shape) and x.shape[-1:] == result.shape[-1:]:
        result.columns = column_spans(op, [x])
    return result


def negated_span(op: Op, x: Tensor) -> Span | None:
    span = span_of(op, x)
    return span and stored_span(op, x.dtype, (-span[1], -span[0]))


def combined_span(op: Op, a: Tensor, b: Tensor) -> Span | None:
    """The span of a sum, a difference or a product."""
    if not (a.span or a.values) or not (b.span or b.values):
        return None
    left, right = span_of(op, a), negated_span(op, b) if op.op_type == "Sub" else span_of(op, b)
    if left is None or right is None:
        return None
    if left[0] != left[1] and right[0] != right[1] and not _meet_in_every_pair(a, b):
        return None
    if op.op_type != "Mul":
        return stored_span(op, a.dtype, (left[0] + right[0], left[1] + right[1]))
    (least, most), (factor, other) = (left, right) if right[0] == right[1] else (right, left)
    if factor == other and op.decide(ge(factor, 0)):
        return stored_span(op, a.dtype, (least * factor, most * factor))
    if factor == other and op.decide(le(factor, 0)):
        return stored_span(op, a.dtype, (most * factor, least * factor))
    return None


def combined_columns(op: Op, a: Tensor, b: Tensor, result: Tensor) -> tuple[Span | None, ...] | None:
    """As `combined_span`, for each place on the last axis."""
    if not (a.columns or b.columns) or not has_columns(result.dims or ()):
        return None
    if any(isinstance(size, Dim) for x in (a, b) for size in x.shape[-1:]):
        return None

    def column(x: Tensor, at: int) -> Tensor:
        is_broadcast = x.shape[-1:] in ((), (1,))
        return Tensor(x.dtype, x.shape[:-1], span=span_of(op, x) if is_broadcast else column_span(op, x, at))

    return tuple(combined_span(op, column(a, at), column(b, at)) for at in range(int(result.shape[-1])))


def quotient_span(op: Op, a: Tensor, b: Tensor) -> Span | None:
    """Dividing by one positive number keeps the order of the elements."""
    divisor = _only_value(op, b)
    if not isinstance(divisor, int) or divisor < 1:
        return None
    return _mapped(span_of(op, a), lambda end: truncating_divide(end, divisor))


def clamped_span(op: Op, x: Tensor, limit: Tensor, pick: Callable[[Size, Size], Size]) -> Span | None:
    """The span of the larger, or the smaller, of each element and one number."""
    value = _only_value(op, limit)
    return None if value is None else _mapped(span_of(op, x), lambda end: pick(end, value))


def _only_value(op: Op, x: Tensor) -> Size | None:
    span = span_of(op, x)
    return span[0] if span and span[0] == span[1] else None


def _mapped(span: Span | None, increasing: Callable[[Size], Size | None]) -> Span | None:
    least, most = map(increasing, span) if span else (None, None)
    return None if least is None or most is None else (least, most)


def _meet_in_every_pair(a: Tensor, b: Tensor) -> bool:
    """Whether they vary along different axes, so that broadcasting pairs each element of one with each of the other."""
    return a.dims is not None and b.dims is not None and all(1 in pair for pair in zip(a.dims[::-1], b.dims[::-1]))


def stored_span(op: Op, dtype: int, span: Span) -> Span | None:
    """The span as this type holds it. None where an end wraps round, since it is then no longer an extreme."""
    return span if all(held_by(op, dtype, end) == end for end in span) else None


def joined_span(op: Op, parts: Sequence[Tensor]) -> Span | None:
    """The span of tensors together. One that may be empty would add ends that need not occur."""
    return _covering(op, parts, [span_of(op, part) for part in parts])


def stacked_columns(op: Op, parts: Sequence[Tensor]) -> tuple[Span | None, ...] | None:
    """The span at each place on the last axis of tensors that are joined along another."""
    if not all(has_columns(part.shape) and part.shape[-1] == parts[0].shape[-1] for part in parts):
        return None
    places = range(int(parts[0].shape[-1]))
    columns = tuple(_covering(op, parts, [column_span(op, part, at) for part in parts]) for at in places)
    return columns if any(columns) else None


def _covering(op: Op, parts: Sequence[Tensor], their_spans: Sequence[Span | None]) -> Span | None:
    spans = list(filter(None, their_spans))
    if len(spans) < len(parts) or not all(op.decide(ge(part.size, 1)) for part in parts):
        return None
    return reduce(op.minimum, (low for low, _ in spans)), reduce(op.maximum, (high for _, high in spans))


def column_spans(op: Op, parts: Sequence[Tensor]) -> tuple[Span | None, ...] | None:
    """The span at each place on the last axis of tensors that are joined along it."""
    columns: list[Span | None] = []
    for part in parts:
        width = part.shape[-1]
        if isinstance(width, Dim) or len(columns) + width > MAX_COLUMNS:
            return None
        columns += [column_span(op, part, at) for at in range(width)]
    return tuple(columns) if any(columns) else None


def column_span(op: Op, x: Tensor, at: int) -> Span | None:
    width = int(x.shape[-1])
    if x.values:
        return element_span(op, Tensor.vector(x.values[at::width], x.dtype))
    if x.columns:
        return x.columns[at]
    # The span of the whole does not say in which column its ends occur.
    return x.span if x.span and (width == 1 or x.span[0] == x.span[1]) else None

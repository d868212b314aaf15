"""Operators that make a tensor out of attributes or sizes."""

from __future__ import annotations

from shapewise.dims import Dim, Ratio, Size, ceil_divide, ge, le, ne
from shapewise.graph.dtypes import FLOAT, INT64, INTEGERS, STRING
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import MAX_VALUES, Element, Tensor, Undetermined
from shapewise.ops.common import values as arithmetic
from shapewise.ops.common.shapes import sizes_from
from shapewise.ops.common.spans import uniform_span


@operator("Constant", index_map="whole")
def constant(op: Op) -> Tensor:
    for name in ("value", "sparse_value"):
        if (tensor := op.attribute(name)) is not None:
            return tensor  # type: ignore[no-any-return]
    for kind, dtype in (("int", INT64), ("float", FLOAT), ("string", STRING)):
        if (one := op.attribute(f"value_{kind}")) is not None:
            return Tensor(dtype, (), None if dtype == STRING else [one])
        if (many := op.attribute(f"value_{kind}s")) is not None:
            return Tensor(dtype, [len(many)], None if dtype == STRING or len(many) > MAX_VALUES else many)
    raise Undetermined("it has no value")


@operator("Shape", index_map="whole")
def shape_of(op: Op, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    op.reads(0, 0)
    return Tensor.vector(x.shape[start:end])


@operator("Size", index_map="whole")
def size_of(op: Op, x: Tensor) -> Tensor:
    op.reads(0, 0)
    return Tensor(INT64, (), None if x.dims is None else [x.size])


@operator("ConstantOfShape", index_map="stated")
def constant_of_shape(op: Op, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = value or Tensor(FLOAT, (), [0.0])
    result = Tensor(value.dtype, sizes_from(op, 0))
    for axis in range(result.rank):
        op.link(axis, {}, stated=(0, axis))
    if result.is_small:
        return Tensor(result.dtype, result.dims, [value.item] * int(result.size))
    result.span = uniform_span(value.item)
    return result


@operator("Range", flops=1, index_map="whole")
def range_(op: Op, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = start.item, limit.item, delta.item
    if step == 0:
        raise CannotRun("its step is 0")
    if first == 0 and step == 1 and last is None and limit.dtype in INTEGERS and limit.is_small:
        last = op.size_from(1)
    count = None if None in (first, last, step) else _range_length(op, first, last, step)
    if count is None:
        return start.with_shape([op.unknown()])
    if start.dtype not in INTEGERS:
        return start.with_shape([count])
    if not isinstance(count, Dim) and count <= MAX_VALUES:
        return Tensor.vector([first + at * step for at in range(count)], start.dtype)
    ends = first, first + (count - 1) * step
    return Tensor(start.dtype, [count], span=ends if op.decide(ge(step, 0)) else ends[::-1])


def _range_length(op: Op, first: Element, last: Element, step: Element) -> Size | None:
    if isinstance(step, int | Dim):
        op.require(ne(step, 0))
        if op.decide(ge(step, 0)) is None and not op.decide(le(step, 0)):
            return None
        return op.maximum(0, ceil_divide(last - first, step))
    # onnxruntime works the length out in double precision, whatever the element type.
    steps = arithmetic.divide(arithmetic.subtract(last, first), step)
    if isinstance(steps, Ratio) and steps.drifts:  # only a size that cannot be negative can be given a name
        steps = arithmetic.larger(steps, 0.0)
    count = arithmetic.cast(op, arithmetic.made_whole(op, arithmetic.CEIL, steps), INT64)
    return None if count is None else op.maximum(0, count)

"""Sequences of tensors, and optional values."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TypeProto

from shapewise.dims import Size, ceil_divide, eq, ge, le, lt, maximum, total
from shapewise.graph.dtypes import BOOL, FLOAT, INT64
from shapewise.graph.records import Graph
from shapewise.opkit.containers import OptionalValue, Ragged, TensorSequence, common_item, from_type
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Fact, Tensor, Undetermined
from shapewise.opkit.trace import Body
from shapewise.ops.common.shapes import replaced, sizes_from
from shapewise.ops.onnx.layout import joined

Run = tuple[Size, Tensor]


def _sequence(dtype: int, runs: Iterable[Run]) -> TensorSequence:
    """Empty runs are dropped, and like neighbours joined."""
    joined: list[Run] = []
    for count, item in runs:
        if joined and joined[-1][1].key() == item.key():
            joined[-1] = joined[-1][0] + count, item
        elif count != 0:
            joined.append((count, item))
    return TensorSequence(dtype, tuple(joined))


def _length(runs: Iterable[Run]) -> Size:
    return total(count for count, _ in runs)


def _position(op: Op, index: Size, length: Size, last: Size) -> Size:
    """An index counted from the front. It may go as far as `last`."""
    op.require(le(-length, index))
    op.require(le(index, last))
    return index if op.decide(ge(index, 0)) else index + length * lt(index, 0).indicator()


def _between(op: Op, runs: Iterable[Run], start: Size, stop: Size) -> list[Run]:
    """The tensors from `start` up to `stop`."""
    taken: list[Run] = []
    offset: Size = 0
    for count, item in runs:
        taken.append((op.maximum(0, op.minimum(stop, offset + count) - op.maximum(start, offset)), item))
        offset += count
    return [run for run in taken if not op.decide(le(run[0], 0))]


def _shuffled(sequence: TensorSequence, change: int, *added: Tensor) -> TensorSequence:
    """The sequence after tensors were inserted or erased at unknown positions."""
    if sequence.runs is None:
        return sequence
    item = common_item(sequence.dtype, [*(item for _, item in sequence.runs), *added])
    return _sequence(sequence.dtype, [(_length(sequence.runs) + change, item)])


@operator("SequenceEmpty")
def sequence_empty(op: Op, *, dtype: int = FLOAT) -> TensorSequence:
    return TensorSequence(dtype, ())


@operator("SequenceConstruct")
def sequence_construct(op: Op, *items: Tensor) -> TensorSequence:
    return _sequence(items[0].dtype, [(1, item) for item in items])


@operator("SequenceLength")
def sequence_length(op: Op, sequence: TensorSequence) -> Tensor:
    op.reads(0, 0)
    return Tensor(INT64, (), None if sequence.runs is None else [_length(sequence.runs)])


@operator("SequenceInsert")
def sequence_insert(op: Op, sequence: TensorSequence, item: Tensor, position: Tensor | None = None) -> TensorSequence:
    if sequence.runs is None or (position is not None and position.item is None):
        return _shuffled(sequence, 1, item)
    if position is None:
        return _sequence(item.dtype, [*sequence.runs, (1, item.blank())])
    length = _length(sequence.runs)
    at = _position(op, position.item, length, length)
    before, after = _between(op, sequence.runs, 0, at), _between(op, sequence.runs, at, length)
    return _sequence(item.dtype, [*before, (1, item.blank()), *after])


@operator("SequenceErase")
def sequence_erase(op: Op, sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    index = -1 if position is None else position.item
    if sequence.runs is None or index is None:
        return _shuffled(sequence, -1)
    length = _length(sequence.runs)
    at = _position(op, index, length, length - 1)
    return _sequence(sequence.dtype, _between(op, sequence.runs, 0, at) + _between(op, sequence.runs, at + 1, length))


def _one_of(op: Op, item: Tensor) -> Tensor:
    """One tensor of a run, with an unknown for each size in which they differ."""
    if not isinstance(item, Ragged):
        return item
    return item.with_shape(op.unknown() if size is None else size for size in item.outline)


@operator("SequenceAt")
def sequence_at(op: Op, sequence: TensorSequence, position: Tensor) -> Tensor:
    if sequence.runs is None:
        raise Undetermined("the tensors in its sequence are unknown")
    runs, length = list(sequence.runs), _length(sequence.runs)
    op.require(ge(length, 1))
    if position.item is not None:
        at = _position(op, position.item, length, length - 1)
        runs = _between(op, runs, at, at + 1)
    runs = [(count, _one_of(op, item)) for count, item in runs]
    if len({item.rank for _, item in runs}) != 1:
        raise Undetermined("the tensors in its sequence differ in rank")

    def size_taken(*sizes: Size) -> Size:
        if len(set(sizes)) == 1:
            return sizes[0]
        if position.item is None:
            return op.unknown(maximum(*sizes))
        return total(count * size for (count, _), size in zip(runs, sizes))  # one count is 1, and the others 0

    result = runs[0][1] if len(runs) == 1 else Tensor(sequence.dtype, map(size_taken, *(x.shape for _, x in runs)))
    op.reads(0, result)
    return result


@operator("SplitToSequence")
def split_to_sequence(
    op: Op, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = op.axis(axis, x.rank)
    length = x.shape[axis]
    if split is None:
        return _sequence(x.dtype, [(length, x.with_shape(replaced(x.shape, axis, *[1] * keepdims)))])
    pieces: list[tuple[Size, Size]]
    if split.rank:
        pieces = [(1, size) for size in sizes_from(op, 1)]
        op.require_equal(length, total(size for _, size in pieces))
    else:
        chunk = op.size_from(1)
        op.require(ge(chunk, 1))
        if not keepdims:  # onnxruntime drops the axis here too, which the text says it does not
            op.require(eq(chunk, 1), le(length, 1))
            return split_to_sequence(op, x, axis=axis, keepdims=0)
        count, has_last = ceil_divide(length, chunk), op.minimum(length, 1)
        pieces = [(count - has_last, chunk), (has_last, length - chunk * (count - 1))]
    return _sequence(x.dtype, [(count, x.with_shape(replaced(x.shape, axis, size))) for count, size in pieces])


@operator("ConcatFromSequence")
def concat_from_sequence(op: Op, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if sequence.runs is None:
        raise Undetermined("the tensors in its sequence are unknown")
    op.require(ge(_length(sequence.runs), 1))
    items = [_one_of(op, item) for _, item in sequence.runs]
    axis = op.axis(axis, items[0].rank + new_axis)
    runs = []
    for (count, item), x in zip(sequence.runs, items):
        # Where the tensors differ along the axis, its unknown stands for their sum.
        summed = isinstance(item, Ragged) and not new_axis and item.outline[axis : axis + 1] == (None,)
        shape = (*x.shape[:axis], 1, *x.shape[axis:]) if new_axis else x.shape
        runs.append((op.minimum(count, 1) if summed else count, shape))
    if len({len(shape) for _, shape in runs}) > 1 and not all(op.decide(ge(count, 1)) for count, _ in runs):
        raise Undetermined("the tensors in its sequence differ in rank")
    return Tensor(sequence.dtype, joined(op, runs, axis))


@operator("SequenceMap")
def sequence_map(op: Op, *inputs: Fact, body: Graph) -> list[TensorSequence]:
    sequences = [fact for fact in inputs if isinstance(fact, TensorSequence)]
    layouts = {None if fact.runs is None else tuple(count for count, _ in fact.runs) for fact in sequences}
    lengths = [_length(fact.runs) for fact in sequences if fact.runs is not None]
    counts = layouts.pop() if len(layouts) == 1 else None
    if counts is None:  # the runs do not line up, so one walk has to stand for every tensor
        counts = (op.require_equal(*lengths) if lengths else op.unknown(),)
        inputs = tuple(_shuffled(fact, 0) if isinstance(fact, TensorSequence) else fact for fact in inputs)
    results = []
    for at, count in enumerate(counts or (0,)):
        trace = op.run(body, [_item(fact, at) for fact in inputs])
        op.include(Body(trace, count), (eq(count, 0),))
        # A size that the body invents may differ from one tensor to the next.
        results.append([(count, Tensor(x.dtype, None if trace.findings.unknowns else x.dims)) for x in trace.outputs])
    return [_sequence(runs[0][1].dtype, runs) for runs in zip(*results)]


def _item(fact: Fact, run: int) -> Fact:
    if not isinstance(fact, TensorSequence):
        return fact
    return fact.runs[run][1] if fact.runs else Tensor(fact.dtype, None)


@operator("Optional", view=True)
def optional(op: Op, content: Fact | None = None, *, type: TypeProto | None = None) -> OptionalValue:
    return OptionalValue(from_type(type or TypeProto()), False) if content is None else OptionalValue(content, True)


@operator("OptionalHasElement")
def optional_has_element(op: Op, value: Fact | None = None) -> Tensor:
    op.reads(0, 0)
    present = value.present if isinstance(value, OptionalValue) else value is not None
    return Tensor(BOOL, (), None if present is None else [int(present)])


@operator("OptionalGetElement", view=True)
def optional_get_element(op: Op, value: Fact) -> Fact:
    if not isinstance(value, OptionalValue):
        return value
    if value.present is False:
        raise CannotRun("its optional input is empty")
    return value.content

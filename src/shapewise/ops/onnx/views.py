"""Operators that give the same elements another shape, and so can share their input's buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shapewise.dims import Dim, Size, eq, exact_quotient, ge, minimum, product
from shapewise.opkit.indexing import Link
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import Operands
from shapewise.opkit.tensor import Element, Fact, Tensor, Undetermined


def _viewed(x: Tensor, shape: Iterable[Size]) -> Tensor:
    view = Tensor(x.dtype, shape, span=x.span)
    if x.values is not None and view.is_small:
        view.values = x.values
    if x.columns and x.shape[-1:] == view.shape[-1:]:
        view.columns = x.columns
    return view


def _axes_kept(_: Operands, pairs: Iterable[tuple[int, int]]) -> list[Link]:
    """Link each input axis to its output axis. Among axes of size 1, the shapes alone cannot tell."""
    return [Link({0: source}, {0: axis}) for source, axis in pairs]


def known_axes(axes: Tensor) -> tuple[int, ...]:
    if axes.ints is None:
        raise Undetermined("its axes depend on the data")
    return axes.ints


@operator("Identity", view=True, index_map="unary")
def identity(op: Op, x: Fact) -> Fact:
    return x


@operator("Flatten", view=True, index_map="view")
def flatten(op: Op, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else op.axis(axis, x.rank)
    op.maps(_axes_kept, [(source, int(source >= axis)) for source in range(x.rank)])
    return _viewed(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze", view=True, index_map="view")
def squeeze(op: Op, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is not None and (listed := known_axes(axes)):
        dropped = op.axes(listed, x.rank)
        for axis in dropped:
            op.require_equal(x.shape[axis], 1)
        kept = [axis for axis in range(x.rank) if axis not in dropped]
        op.maps(_axes_kept, [(source, axis) for axis, source in enumerate(kept)])
        return _viewed(x, [x.shape[axis] for axis in kept])
    ones = [op.decide(eq(size, 1)) for size in x.shape]
    if None in ones:
        raise Undetermined(f"the rank depends on whether {x.shape[ones.index(None)]} is 1")
    return _viewed(x, [size for size, is_one in zip(x.shape, ones) if not is_one])


@operator("Unsqueeze", view=True, index_map="view")
def unsqueeze(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    rank = x.rank + len(axes.elements)
    added = set(op.axes(known_axes(axes), rank))
    if len(added) + x.rank != rank:
        raise CannotRun("an axis is listed twice")
    op.maps(_axes_kept, list(enumerate(axis for axis in range(rank) if axis not in added)))
    kept = iter(x.shape)
    return _viewed(x, [1 if axis in added else next(kept) for axis in range(rank)])


@operator("Reshape", view=True, index_map="view")
def reshape(op: Op, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    target = list(shape.elements)
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise CannotRun(f"{target} is not a shape")
    sizes: list[Element] = [
        size if size in (None, -1) else _entry(op, x, target, axis, allowzero) for axis, size in enumerate(target)
    ]
    # An entry that depends on the data may be anything, 0 and -1 included. The last one is what is left over.
    still_open = [axis for axis, size in enumerate(sizes) if size is None or size == -1]
    if x.dims is None or (None in sizes and not all(op.decide(ge(size, 1)) for size in x.shape)):
        return x.with_shape([op.unknown() if axis in still_open else size for axis, size in enumerate(sizes)])
    if not still_open:
        op.require_equal(*map(product, _without_common(op, x.shape, sizes)))
        return _viewed(x, sizes)
    last = sizes.index(-1) if -1 in sizes else still_open[-1]
    sizes = [op.unknown(low=1) if axis != last and size is None else size for axis, size in enumerate(sizes)]
    sizes[last] = _left_over(op, x.shape, sizes[:last] + sizes[last + 1 :], allowzero)
    return _viewed(x, sizes)


def _entry(op: Op, x: Tensor, target: Sequence[Size | None], axis: int, allowzero: int) -> Size | None:
    """What one entry of the target means, given that 0 copies the input's dimension."""
    size = target[axis]
    if size is None or (size == 0 and x.dims is None and not allowzero):
        return None
    if size == 0 and not allowzero and axis >= x.rank:
        raise CannotRun(f"there is no axis {axis} to copy")
    if not isinstance(size, Dim):
        return x.shape[axis] if size == 0 and not allowzero else size
    if op.decide(ge(size, 1)):
        return size
    if not op.decide(ge(size, 0)):
        op.assume(f"the Reshape target {size} is not -1")
        op.provisional()
        op.require(ge(size, -1))
    if allowzero:
        return size
    if x.dims is None:
        return None
    if axis >= x.rank:
        op.require(ge(size, 1))
        return size
    copied = x.shape[axis]
    others = [other for at, other in enumerate(target) if at != axis]
    if copied == size:
        return size
    if exact_quotient(x.size, size) is not None and all(o is not None and op.decide(ge(o, 1)) for o in others):
        # At 0 the input is empty, and nothing else in the target can make the output so.
        op.require(ge(size, 1), eq(copied, 0))
        return size
    return size + (1 - minimum(1, size)) * copied


def _without_common(op: Op, left: Sequence[Size], right: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """Two lists of factors, less those that are in both and cannot be 0."""
    mine, theirs = [op.simplest(size) for size in left], []
    for size in map(op.simplest, right):
        if size in mine and op.decide(ge(size, 1)):
            mine.remove(size)
        else:
            theirs.append(size)
    return mine, theirs


def _left_over(op: Op, whole: Sequence[Size], known: Sequence[Size], allowzero: int) -> Size:
    """The size that -1 stands for."""
    zeros = [size for size in known if not op.decide(ge(size, 1))]
    scale: Size = 1
    if zeros and allowzero:
        # Beside a literal 0, onnxruntime divides the other dimensions, as though each 0 were a 1.
        empty = [size for size in whole if not op.decide(ge(size, 1))]
        if not set(zeros) <= set(empty):
            op.require(ge(product(zeros), 1), eq(product(empty), 0))
        if not set(empty) <= set(zeros):
            scale = 1 - minimum(1, *zeros) * (1 - minimum(1, *empty))
        whole, known = ([op.maximum(size, 1) for size in sizes] for sizes in (whole, known))
    else:
        for size in zeros:
            op.require(ge(size, 1))
    count, divisor = map(product, _without_common(op, whole, known))
    quotient = count // divisor
    op.require_equal(count * scale, quotient * divisor * scale)
    return quotient * scale

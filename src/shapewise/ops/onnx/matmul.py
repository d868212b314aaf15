"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor


def matrix_product(op: Op, a: Sequence[Size], b: Sequence[Size]) -> Shape:
    """The shape of a @ b as numpy defines it, with its requirements and its macs."""
    if not a or not b:
        raise CannotRun("a scalar is no matrix")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    inner = op.require_equal(a[-1], b[-2] if columns else b[0])
    shape = (*op.broadcast(a[:-2], b[:-2]), *rows, *columns)
    op.macs(*shape, inner)
    return shape


def link_product(op: Op, a: int, b: int, *, per_column: Sequence[int] = ()) -> None:
    """The map of a @ b, given their places. `per_column` are scales and the like: scalars, or one for each column."""
    ranks = op.inputs[a].rank, op.inputs[b].rank
    transpose_a, transpose_b = op.attribute("transA"), op.attribute("transB")
    if any(x.dims is None or x.rank > 1 for at in per_column for x in op.inputs[at : at + 1] if x):
        return
    if min(ranks) > 1:
        op.link_all_but(-2, -1, inputs=(a, b))
        op.link(-2, {a: -1 if transpose_a else -2})
        op.link(-1, {b: -2 if transpose_b else -1, **dict.fromkeys(per_column, 0)})
    elif not transpose_a:  # b is a vector, or else this loop is empty
        for axis in range(ranks[0] - 1):
            op.link(axis, {a: axis})


def gemm_product(op: Op, a: Tensor, b: Tensor, c: Tensor | None, transpose_a: int, transpose_b: int) -> Shape:
    left, right = a.shape if op.opset >= 29 else op.shape_of(a, 2), op.shape_of(b, 2)
    shape = matrix_product(
        op, (*left[:-2], *left[-2:][::-1]) if transpose_a else left, right[::-1] if transpose_b else right
    )
    if c is not None and c.dims is not None:
        op.require_broadcastable(c.dims, shape)
    op.flops(*shape)
    return shape


def link_gemm(op: Op, transpose_a: int, transpose_b: int) -> None:
    op.link_all_but(-2, -1, inputs=(0, 2))
    op.link(-2, {0: -1 if transpose_a else -2, 2: -2}, broadcasts=True)
    op.link(-1, {1: -2 if transpose_b else -1, 2: -1}, broadcasts=True)


@operator("MatMul", index_map="stated")
def matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    link_product(op, 0, 1)
    return a.with_shape(matrix_product(op, a.shape, b.shape))


@operator("Gemm", index_map="stated")
def gemm(op: Op, a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0) -> Tensor:
    link_gemm(op, transA, transB)
    return a.with_shape(gemm_product(op, a, b, c, transA, transB))

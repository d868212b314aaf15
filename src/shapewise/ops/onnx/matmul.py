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


def gemm_product(op: Op, a: Tensor, b: Tensor, c: Tensor | None, transpose_a: int, transpose_b: int) -> Shape:
    left, right = a.shape if op.opset >= 29 else op.shape_of(a, 2), op.shape_of(b, 2)
    shape = matrix_product(
        op, (*left[:-2], *left[-2:][::-1]) if transpose_a else left, right[::-1] if transpose_b else right
    )
    if c is not None and c.dims is not None:
        op.require_broadcastable(c.dims, shape)
    op.flops(*shape)
    return shape


@operator("MatMul")
def matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return a.with_shape(matrix_product(op, a.shape, b.shape))


@operator("Gemm")
def gemm(op: Op, a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0) -> Tensor:
    return a.with_shape(gemm_product(op, a, b, c, transA, transB))

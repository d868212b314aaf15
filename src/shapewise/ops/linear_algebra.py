"""Work on matrices other than the plain product."""

from __future__ import annotations

from shapewise.dims import Size, eq, ge, lt
from shapewise.ops.indexing import known_extremes
from shapewise.ops.op import CannotRun, Op
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Tensor


def _side(op: Op, matrices: Tensor) -> Size:
    if matrices.rank < 2:
        raise CannotRun(f"it needs matrices, not rank {matrices.rank}")
    return op.require_equal(*matrices.shape[-2:])


@operator("Det")
def determinant(op: Op, x: Tensor) -> Tensor:
    op.flops(*x.shape[:-2], 2 * _side(op, x) ** 3 // 3)  # an LU factorisation
    return x.with_shape(x.shape[:-2])


@operator("Inverse", domain="com.microsoft")
def inverse(op: Op, x: Tensor) -> Tensor:
    op.flops(2, x, _side(op, x))
    return x.blank()


@operator("CDist", domain="com.microsoft")
def pairwise_distances(op: Op, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    (rows, left), (columns, right) = op.shape_of(a, 2), op.shape_of(b, 2)
    op.require(ge(left, 1))
    # |a|^2 + |b|^2 - 2ab, as onnxruntime has it
    op.macs(rows, columns, op.require_equal(left, right))
    op.flops(2, a.size + b.size)
    op.flops(3 if metric == "euclidean" else 2, rows, columns)
    return a.with_shape((rows, columns))


@operator("GroupedMatMul")
def grouped_matmul(
    op: Op, x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    groups, inner, columns = op.shape_of(weights, 3)
    if transB:
        inner, columns = columns, inner
    tokens, selections = op.shape_of(choices, 2)
    tokens, inner = op.require_same_shape(x.shape, (tokens, inner))
    for group in known_extremes(choices):
        op.require(ge(group, 0), eq(choices.size, 0))
        op.require(lt(group, groups), eq(choices.size, 0))
    result = x.with_shape((tokens, selections, columns))
    used = op.minimum(groups, tokens * selections)  # at most
    op.macs(result, inner)
    op.reads(1, used, inner, columns)
    if bias is not None:
        op.require_same_shape(bias.shape, (groups, columns))
        op.flops(result)
        op.reads(3, used, columns)
    return result

"""Work on matrices other than the plain product."""

from __future__ import annotations

from shapewise.dims import Size
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.indices import require_within


def side(op: Op, matrices: Tensor) -> Size:
    if matrices.rank < 2:
        raise CannotRun(f"it needs matrices, not rank {matrices.rank}")
    return op.require_equal(*matrices.shape[-2:])


@operator("Det", index_map="stated")
def determinant(op: Op, x: Tensor) -> Tensor:
    op.flops(*x.shape[:-2], 2 * side(op, x) ** 3 // 3)  # an LU factorisation
    for axis in range(x.rank - 2):
        op.link(axis, {0: axis})
    return x.with_shape(x.shape[:-2])


@operator("GroupedMatMul", indices=[2], index_map="stated")
def grouped_matmul(
    op: Op, x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    groups, inner, columns = op.shape_of(weights, 3)
    if transB:
        inner, columns = columns, inner
    tokens, selections = op.shape_of(choices, 2)
    tokens, inner = op.require_same_shape(x.shape, (tokens, inner))
    require_within(op, choices, 0, groups)
    result = x.with_shape((tokens, selections, columns))
    op.link(0, {0: 0, 2: 0})
    used = op.minimum(groups, tokens * selections)  # at most
    op.macs(result, inner)
    op.reads(1, used, inner, columns)
    if bias is not None:
        op.require_same_shape(bias.shape, (groups, columns))
        op.flops(result)
        op.reads(3, used, columns)
    return result

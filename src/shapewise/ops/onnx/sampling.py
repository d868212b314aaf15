"""Operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import ge
from shapewise.graph.dtypes import FLOAT, INT32
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor


@operator("RandomNormal", "RandomUniform", flops=1, random=True)
def random_tensor(op: Op, *, shape: Sequence[int], dtype: int = FLOAT) -> Tensor:
    return Tensor(dtype, shape)


@operator("RandomNormalLike", "RandomUniformLike", flops=1, inplace=True, random=True)
def random_like(op: Op, x: Tensor, *, dtype: int | None = None) -> Tensor:
    op.reads(0, 0)
    return x.blank(dtype)


@operator("Bernoulli", flops=2, inplace=True, random=True)  # a draw and a comparison
def bernoulli(op: Op, probabilities: Tensor, *, dtype: int | None = None) -> Tensor:
    return probabilities.blank(dtype)


@operator("Multinomial", flops=1, random=True)
def multinomial(op: Op, logits: Tensor, *, dtype: int = INT32, sample_size: int = 1) -> Tensor:
    batch, classes = op.shape_of(logits, 2)
    for size in (batch, classes, sample_size):
        op.require(ge(size, 1))
    op.flops(3, logits)  # a softmax
    return Tensor(dtype, (batch, sample_size))

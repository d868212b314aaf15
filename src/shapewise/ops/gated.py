"""Activations of one input that gate another."""

from __future__ import annotations

from shapewise.ops.op import Op
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Tensor


@operator("GeGLU", "SwiGLU", flops=2, inplace=True)
def gated_linear_unit(op: Op, gate: Tensor, value: Tensor) -> Tensor:
    return gate.with_shape(op.require_same_shape(gate.shape, value.shape))

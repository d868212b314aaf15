"""Small steps that rules of several families take with shapes."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, ge
from shapewise.opkit.op import Op
from shapewise.opkit.tensor import Shape, Tensor


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """A shape with these sizes, or none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def sizes_from(op: Op, input_index: int) -> list[Size]:
    """An input's elements as dimensions, none of which may be negative."""
    sizes = [op.size_from(input_index, at) for at in range(len(op.inputs[input_index].elements))]
    for size in sizes:
        op.require(ge(size, 0))
    return sizes


def add_bias(op: Op, x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a vector along the last axis."""
    if bias is not None:
        op.require_same_shape(x.shape[-1:], bias.shape)
        op.flops(x)
    return x.blank()


def require_one_element(op: Op, x: Tensor | None) -> None:
    for size in (x.dims or ()) if x else ():
        op.require_equal(size, 1)

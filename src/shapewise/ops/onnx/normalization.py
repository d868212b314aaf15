"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, eq, ge, product
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.common.windows import image, require_positive, require_shape

FIRST = (0,)  # only the first input can be overwritten: the scale is still read after the output's first write


def _along(op: Op, x: Tensor, *axes: int) -> Tensor:
    op.link_all_but(*axes)
    if x.dims is not None:
        op.axes(axes, x.rank)
    return x.blank()


@operator("Softmax", "LogSoftmax", flops=3, inplace=True, index_map="stated")
@operator("Hardmax", flops=1, inplace=True, index_map="stated")
def softmax(op: Op, x: Tensor, *, axis: int | None = None) -> Tensor:
    if op.opset >= 13:
        return _along(op, x, -1 if axis is None else axis)
    first = 1 if axis is None else axis  # it works on this axis and all that follow
    return _along(op, x, first, *range(first + 1, 0 if first < 0 else len(x.dims or ())))


@operator("LpNormalization", flops=3, inplace=True, index_map="stated")
def lp_normalization(op: Op, x: Tensor, *, axis: int = -1) -> Tensor:
    return _along(op, x, axis)


@operator("MeanVarianceNormalization", flops=6, inplace=True, index_map="stated")
def mean_variance_normalization(op: Op, x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    if axes:
        return _along(op, x, *axes)
    if op.opset >= 9 and len(x.dims or ()) == 4:  # by default it keeps an image's channels apart
        op.link(1, {0: 1})
    return x.blank()


@operator("LRN", index_map="stated")
def local_response_normalization(op: Op, x: Tensor, *, size: int) -> Tensor:
    image(x)
    op.link_all_but(1)
    op.flops(x, size + 4)  # square, sum the neighbours, scale, raise and divide
    return x.blank()


@operator("BatchNormalization", inplace=FIRST, index_map="stated")
def batch_normalization(
    op: Op, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, spatial: int = 1
) -> list[Tensor]:
    if x.dims is not None:
        for statistic in (scale, bias, mean, variance):
            require_shape(op, statistic, *((x.dims[1:2] if spatial else x.dims[1:]) or (1,)))
    training = op.attribute("training_mode") or op.wants(1)
    op.flops(x, 6 if training else 2)
    if not training:
        op.link_all_but(*([1] if spatial else range(1, len(x.dims or ()))))
    return [x.blank(), *[mean.blank(), variance.blank()] * 2]


@operator("InstanceNormalization", flops=6, inplace=FIRST, index_map="stated")
def instance_normalization(op: Op, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if x.dims is not None:
        require_affine(op, image(x)[1], scale, bias)
    op.link(0, {0: 0})
    op.link(1, {0: 1, 1: 0, 2: 0})
    return x.blank()


def require_affine(op: Op, length: Size, *vectors: Tensor | None) -> None:
    for vector in vectors:
        require_shape(op, vector, length)


def require_groups(op: Op, channels: Size, groups: int) -> None:
    require_positive(op, groups)
    op.require(eq(channels % groups, 0))


@operator("GroupNormalization", flops=6, inplace=FIRST, index_map="batch")
def group_normalization(op: Op, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int) -> Tensor:
    if x.rank < 2:
        raise CannotRun("its input has no channels")
    require_groups(op, x.shape[1], num_groups)
    require_affine(op, x.shape[1] if op.opset >= 21 else num_groups, scale, bias)
    return x.blank()


def _statistics(op: Op, x: Tensor, axis: int, *weights: Tensor | None) -> list[Size] | None:
    """The shape of a statistic over the axes from `axis` on, to which the weights apply."""
    if x.dims is None:
        op.map_is_undetermined()
        return None
    axis = op.axis(axis, x.rank)
    op.require(ge(product(x.dims[axis:]), 1))
    for weight in weights:
        if weight is not None and weight.dims is not None:
            op.require_broadcastable(weight.dims, x.dims)
    op.link_all_but(*range(axis, x.rank), inputs=None)
    return [*x.dims[:axis], *[1] * (x.rank - axis)]


@operator("LayerNormalization", flops=6, inplace=FIRST, index_map="stated")
def layer_normalization(
    op: Op, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, stash_type: int = FLOAT
) -> tuple[Tensor, Tensor, Tensor]:
    statistic = Tensor(stash_type, _statistics(op, x, axis, scale, bias))
    # Before opset 17 it is onnxruntime's own operator, whose output has the type of the scale.
    return x.blank(scale.dtype if op.opset < 17 else x.dtype), statistic, statistic


@operator("RMSNormalization", flops=4, inplace=FIRST, index_map="stated")
def rms_normalization(op: Op, x: Tensor, scale: Tensor, *, axis: int = -1) -> Tensor:
    _statistics(op, x, axis, scale)
    return x.blank(scale.dtype)

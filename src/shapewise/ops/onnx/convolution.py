"""Convolutions: plain, transposed, deformable and causal."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, eq, ge, lt, maximum, product
from shapewise.opkit.indexing import Window
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.stated_maps import spread
from shapewise.opkit.tensor import Shape, Tensor, Undetermined
from shapewise.ops.common.windows import (
    channels_last,
    image,
    image_shape,
    positions,
    require_positive,
    require_shape,
    slide_windows,
    windows,
)


def _groups(op: Op, kernel: Shape, divided: Size) -> int:
    """The number of groups, having checked the attributes against the weights."""
    groups: int = op.attribute("group", 1)
    if groups < 1:
        raise CannotRun(f"it has {groups} groups")
    op.require(eq(divided % groups, 0))
    op.require_same_shape(kernel, op.attribute("kernel_shape") or kernel)
    return groups


def _convolution(op: Op, x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Shape, list[Window]]:
    last = channels_last(op)
    batch, channels, spatial = image(x, last)
    op.shape_of(w, x.rank)
    filters, depth, kernel = image(w, op.op_type == "NhwcConv")
    op.require_equal(channels, depth * _groups(op, kernel, filters))
    require_shape(op, bias, filters)
    each = windows(op, kernel)
    sizes = [positions(op, size, window) for size, window in zip(spatial, each)]
    op.macs(batch, filters, *sizes, depth, *kernel)
    return image_shape(batch, filters, sizes, last), each


def convolved(op: Op, x: Tensor, w: Tensor, bias: Tensor | None = None, images: Sequence[int] = (0,)) -> Shape:
    """The shape of a convolution, with its requirements, its macs and its map. `images` are the inputs with a batch."""
    shape, each = _convolution(op, x, w, bias)
    op.link(0, dict.fromkeys(images, 0))
    slide_windows(op, each)
    for axis, window in enumerate(each, 1 if channels_last(op) else 2):
        if window.kernel == window.stride == 1 and window.before == window.after == 0:
            op.link(axis, dict.fromkeys(images, axis))
        for addend in images[1:]:
            op.slide(axis, 1, input=addend)
    return shape


@operator("Conv", index_map="stated")
@operator("FusedConv", domain="com.microsoft", index_map="stated")
@operator("NhwcConv", "NhwcFusedConv", domain="com.microsoft")
def conv(op: Op, x: Tensor, w: Tensor, bias: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
    return fused_tail(op, x.with_shape(convolved(op, x, w, bias, images=(0, 3))), addend)


def fused_tail(op: Op, result: Tensor, addend: Tensor | None) -> Tensor:
    """Count the Add and the activation that follow a convolution in the same node."""
    if addend is not None:
        require_shape(op, addend, *result.shape)
        op.flops(result)
    if activation := op.attribute("activation"):
        op.flops(result, 3 if activation == "Sigmoid" else 1)
    return result


def _transposed_size(op: Op, size: Size, window: Window, extra: int, wanted: int | None) -> Size:
    if not 0 <= extra < max(window.stride, window.dilation):
        raise CannotRun("its output padding must be less than its stride or dilation")
    if wanted is not None:
        op.require(lt(wanted, size * window.stride + window.extent))  # or a whole step would have no input
        return wanted
    if extra and not window.same:  # onnxruntime checks the result by working back to a size of at least 1
        op.require(ge(size, 1))
    full = window.covering(size) + extra
    return op.minimum(full, size * window.stride) if window.same else full


def transposed(op: Op, x: Tensor, w: Tensor, bias: Tensor | None, pads: Sequence[Size] | None = None) -> Tensor:
    batch, channels, spatial = image(x)
    expected, depth, *kernel = op.shape_of(w, x.rank)
    filters = depth * _groups(op, tuple(kernel), op.require_equal(channels, expected))
    require_shape(op, bias, filters)
    rank = len(spatial)
    extras = op.attribute("output_padding") or (0,) * rank
    wanted = (op.attribute("output_shape") or (None,) * rank)[-rank:]
    if not len(extras) == len(wanted) == rank:
        raise CannotRun(f"its output padding or shape does not suit {rank} spatial axes")
    each = windows(op, kernel, pads)
    sizes = [_transposed_size(op, *axis) for axis in zip(spatial, each, extras, wanted)]
    require_positive(op, *sizes)
    op.link(0, {0: 0})
    for axis, (window, extra) in enumerate(zip(each, extras), 2) if None in wanted else ():
        # Releases of onnxruntime split SAME padding differently, so the window allows for any split.
        unsure = maximum(window.extent + extra - window.stride, 0) if window.same else 0
        op.maps(spread, axis, window.extent + unsure, window.stride, window.before + unsure)
    op.macs(x, depth, *kernel)
    return x.with_shape((batch, filters, *sizes))


@operator("ConvTranspose", index_map="stated")
def conv_transpose(op: Op, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return transposed(op, x, w, bias)


@operator("DeformConv", index_map="stated")
def deform_conv(
    op: Op,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
) -> Tensor:
    (batch, filters, *sizes), _ = _convolution(op, x, w, bias)
    op.link(0, {0: 0, 2: 0, 4: 0})
    channels, taps = x.shape[1], product(w.shape[2:])
    op.require(eq(channels % offset_group, 0))
    require_shape(op, offset, batch, offset_group * taps * len(sizes), *sizes)
    require_shape(op, mask, batch, offset_group * taps, *sizes)
    op.flops(batch, channels, taps, *sizes, 2 * 2 ** len(sizes) + (mask is not None))  # each tap is interpolated
    return x.with_shape((batch, filters, *sizes))


@operator("CausalConvWithState", index_map="stated")
@operator("CausalConvWithState", domain="com.microsoft", index_map="stated")
def causal_conv(
    op: Op,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str = "none",
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    extended = ("state_length", "input_channels", "input_channel_offset", "state_update_capacity")
    if any(map(op.attribute, extended)) or op.attribute("state_channels_last", -1) != -1:
        raise Undetermined("it uses attributes that only onnxruntime's CUDA kernel has")
    batch, channels, spatial = image(x)
    filters, depth, kernel = image(w)
    op.require_equal(depth, 1)
    require_positive(op, dilation, *kernel)
    history = (kernel[-1] - 1) * dilation
    if channels_last(op):
        channels, state = product(x.shape[2:]), (batch, history, *x.shape[2:])
    else:
        op.shape_of(w, x.rank)
        state = (batch, channels, *spatial[:-1], history)
    if state_window:
        op.require(ge(state_window, 1))
        state = (state_window, *state)
    else:
        op.link(0, {0: 0, 3: 0})
    require_shape(op, bias, op.require_equal(channels, filters))
    require_shape(op, past, *state)
    op.macs(x, *kernel)
    if activation != "none":
        op.flops(x, 4)  # a Sigmoid and a Mul
    return x.blank(), x.with_shape(state)

"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapewise.dims import Size, ceil_divide, ge, lt, maximum
from shapewise.opkit.indexing import Slide, Window
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.stated_maps import Operands, slide
from shapewise.opkit.tensor import Shape, Tensor


def windows(op: Op, kernel: Sequence[Size], pads: Sequence[Size] | None = None) -> list[Window]:
    """The node's window on each spatial axis, from its attributes."""
    rank, auto_pad = len(kernel), op.attribute("auto_pad") or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise CannotRun(f"{auto_pad!r} is not a kind of padding")
    strides, dilations = (op.attribute(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (pads or op.attribute("pads") if auto_pad == "NOTSET" else None) or (0,) * (2 * rank)
    if not len(strides) == len(dilations) == rank or len(pads) != 2 * rank:
        raise CannotRun(f"its strides, dilations and pads do not suit {rank} spatial axes")
    if any(step < 1 for step in (*strides, *dilations)):
        raise CannotRun("its strides and dilations must be positive")
    if any(op.decide(lt(amount, 0)) for amount in pads):
        raise CannotRun("its pads must not be negative")
    require_positive(op, *kernel)
    same = auto_pad.startswith("SAME")
    return [Window(kernel[at], strides[at], dilations[at], pads[at], pads[rank + at], same) for at in range(rank)]


def slide_windows(op: Op, each: Sequence[Window]) -> None:
    """State that the node reads its first input through these windows, one for each spatial axis."""
    op.maps(_slides, each, 1 if channels_last(op) else 2, op.attribute("auto_pad") == "SAME_LOWER")


def _slides(node: Operands, each: Sequence[Window], first_axis: int, pads_front_more: bool) -> Iterator[Slide]:
    for axis, window in enumerate(each, first_axis):
        if window.same:
            # onnxruntime departs from the text here: it leaves dilation out, and lets a long stride crop the input.
            if window.dilation > 1 or not ge(window.kernel + 1, window.stride).decide():
                continue
            padding = maximum(window.covering(node.output()[axis]) - node.input(0)[axis], 0)
            before = (padding + pads_front_more) // 2
            window = window._replace(before=before, after=padding - before)
        yield from slide(node, axis, window)


def require_positive(op: Op, *sizes: Size) -> None:
    for size in sizes:
        op.require(ge(size, 1))


def positions(op: Op, size: Size, window: Window) -> Size:
    """How many places a window has that lie wholly in the padded input. There must be one."""
    if window.same:
        op.require(ge(size, 1))
        return ceil_divide(op.simplest(size), window.stride)
    slack = window.slack(size)
    op.require(ge(slack, 0))
    return window.slack(op.simplest(size)) // window.stride + 1


def channels_last(op: Op) -> bool:
    return op.op_type.startswith("Nhwc") or bool(op.attribute("channels_last"))


def image(x: Tensor, last: bool = False) -> tuple[Size, Size, Shape]:
    """The batch size, the channels and the spatial sizes. `last` says that the channels come last."""
    if x.rank < 3:
        raise CannotRun(f"it needs an input of rank 3 or more, not {x.rank}")
    shape = x.shape
    return (shape[0], shape[-1], shape[1:-1]) if last else (shape[0], shape[1], shape[2:])


def image_shape(batch: Size, channels: Size, spatial: Sequence[Size], last: bool = False) -> Shape:
    return (batch, *spatial, channels) if last else (batch, channels, *spatial)


def require_shape(op: Op, tensor: Tensor | None, *shape: Size) -> None:
    """An input must have this shape, if it is there."""
    if tensor is not None and tensor.dims is not None:
        op.require_same_shape(tensor.dims, shape)

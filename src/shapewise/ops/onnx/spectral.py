"""Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

from shapewise.dims import Size, ceil_log2, eq, ge, gt, le, lt
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor, Undetermined
from shapewise.ops.common.shapes import replaced

_WHOLE_IN_FLOAT32 = 2**24  # past this, a kernel's rounding decides


def count_fft(op: Op, length: Size, *transforms: Size) -> None:
    """The customary 5*n*log2(n), with the logarithm rounded up."""
    op.flops(5, length, ceil_log2(length), *transforms)


def _positive_size(op: Op, input_index: int) -> Size:
    size = op.size_from(input_index)
    op.require(ge(size, 1))
    return size


def _signal_parts(op: Op, signal: Tensor) -> tuple[Shape, Size]:
    """A signal's dimensions, and whether each sample has one part or two. onnxruntime reads a matrix as real."""
    if signal.rank == 2:
        return signal.shape, 1
    *shape, parts = signal.shape
    op.require(eq(parts, 1), eq(parts, 2))
    return tuple(shape), parts


@operator("DFT", index_map="stated")
def dft(
    op: Op, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    listed = axis.item if axis is not None else 1 if op.opset < 20 else -2
    if not isinstance(listed, int):
        raise Undetermined("its axis depends on the data")
    along = op.axis(listed, x.rank)
    if along == x.rank - 1:
        raise CannotRun("its last axis holds the parts of a number, and is no signal")
    *shape, parts = x.shape
    to_real = inverse and onesided
    op.require(*(eq(parts, allowed) for allowed in ([2] if to_real else [1, 2])))
    points = _positive_size(op, 1) if length is not None else 2 * (shape[along] - 1) if to_real else shape[along]
    count_fft(op, points, *replaced(shape, along))
    op.link_all_but(along, -1)
    bins = points // 2 + 1 if onesided and not inverse else points
    return x.with_shape((*replaced(shape, along, bins), 1 if to_real else 2))


@operator("STFT", index_map="batch")
def stft(
    op: Op,
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    (batch, samples), parts = _signal_parts(op, signal)
    points = samples if length is None else _positive_size(op, 3)
    if window is not None:
        width = op.shape_of(window, 1)[0]
        points = width if length is None else op.require_equal(width, points)
    op.require(le(points, samples))
    frames = (samples - points) // op.maximum(1, _positive_size(op, 1)) + 1
    count_fft(op, points, batch, frames)
    if window is not None:
        op.flops(batch, frames, points, parts)
    return signal.with_shape((batch, frames, points // 2 + 1 if onesided else points, 2))


@operator("HannWindow", "HammingWindow", "BlackmanWindow", flops=1, index_map="whole")
def window_function(op: Op, size: Tensor, *, output_datatype: int = FLOAT) -> Tensor:
    length = op.size_from(0)
    op.require(ge(length, 0))
    return Tensor(output_datatype, [length])


@operator("MelWeightMatrix", flops=1, index_map="whole")
def mel_weight_matrix(
    op: Op, bands: Tensor, dft_length: Tensor, rate: Tensor, *edges: Tensor, output_datatype: int = FLOAT
) -> Tensor:
    length = op.size_from(1)
    bins = length // 2 + 1
    for hertz in (edge.item for edge in edges):  # each edge must fall in a bin
        if type(hertz) is float and hertz.is_integer() and isinstance(rate.item, int) and rate.item > 0:
            op.require(ge(int(hertz), 0))
            scaled = (length + 1) * int(hertz)
            op.require(lt(scaled, bins * rate.item), gt(scaled, _WHOLE_IN_FLOAT32))
    return Tensor(output_datatype, (bins, op.size_from(0)))

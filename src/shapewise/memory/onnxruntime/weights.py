"""What loading a model takes, and what it leaves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapewise.dims import Size, maximum, total
from shapewise.graph.dtypes import FLOAT
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value
from shapewise.memory.onnxruntime.workspace import multiplies_integers

_ALWAYS_MAPPED = 2**25  # bytes. glibc returns a freed block of this size to the system, and may keep any smaller one

# The inputs that a kernel packs into a layout of its own, where they are constants.
_PACKED = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Attention", "QAttention", "ConvTranspose"), (1,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3,)),
    **dict.fromkeys(("LSTM", "DynamicQuantizeLSTM", "GRU"), (1, 2)),
}


class Loaded(NamedTuple):
    resident: Size  # once the session exists
    peak: Size


def loaded(graph: KernelGraph) -> Loaded:
    """Each rewrite of a weight makes a copy. The small ones that are freed may stay in the heap, so they count."""
    graphs = list(_with_bodies(graph))
    packed = [each for inner in graphs for kernel in inner.kernels() for each in _packed(kernel)]
    packings: dict[Value, int] = {}
    for value, _ in packed:
        packings[value] = packings.get(value, 0) + 1
    resident = [nbytes for _, nbytes in packed]
    passing: list[Size] = []
    largest: list[Size] = [0]
    for value in (value for inner in graphs for value in inner.constants):
        nbytes = value.nbytes
        is_small = isinstance(nbytes, int) and nbytes < _ALWAYS_MAPPED
        if len(value.readers) > packings.get(value, 0) or value.is_output or (is_small and not value.is_mapped):
            resident.append(nbytes)
        elif not value.is_mapped and value not in packings:
            passing.append(nbytes)
        # One at a time is read, rewritten or packed. A convolution's weights exist in two more copies meanwhile.
        largest.append(nbytes * (2 if any(each.op_type == "BlockedConv" for each in value.readers) else 1))
    return Loaded(total(resident), total([*resident, *passing, maximum(*set(largest))]))


def _with_bodies(graph: KernelGraph) -> Iterator[KernelGraph]:
    yield graph
    for kernel in graph.kernels():
        # A loop that was followed iteration by iteration has one body several times.
        for inner in {body.trace.graph: inner for body, inner in kernel.bodies}.values():
            yield from _with_bodies(inner)


def _packed(kernel: Kernel) -> Iterator[tuple[Value, Size]]:
    for at in _PACKED.get(kernel.op_type, ()):
        if kernel.has_input(at) and (weight := kernel.inputs[at]).is_constant:
            extra: Size = 0
            if kernel.op_type == "MatMulNBits" and multiplies_integers(kernel):
                extra = 3 * kernel.inputs[2].like(dtype=FLOAT).nbytes  # the scales, and sums over each block
            yield weight, weight.nbytes + extra

"""What loading a model takes, and what it leaves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shapewise.dims import Size, ceil_divide, maximum, minimum, product, total
from shapewise.graph.dtypes import FLOAT
from shapewise.memory.onnxruntime.arena import ALWAYS_MAPPED
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value
from shapewise.memory.onnxruntime.workspace import multiplies_integers

# The inputs that a kernel packs into a layout of its own, where they are constants.
_PACKED = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Attention", "QAttention", "ConvTranspose"), (1,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3,)),
    **dict.fromkeys(("LSTM", "DynamicQuantizeLSTM", "GRU"), (1, 2)),
}
_PANEL, _TILE, _SUM = 16, 64, 4  # columns; rows, with AMX; bytes


class Loaded(NamedTuple):
    resident: Size  # once the session exists
    peak: Size


def loaded(graph: KernelGraph) -> Loaded:
    """Each rewrite of a weight makes a copy. The small ones that are freed may stay in the heap, so they count."""
    graphs = list(_with_bodies(graph, 0))
    packings = Counter(value for inner, _ in graphs for value, _ in _packed_in(inner))
    resident: list[Size] = []
    passing: list[Size] = []
    largest: set[Size] = {0}
    for inner, depth in graphs:
        resident += [nbytes for _, nbytes in _packed_in(inner)]
        for value in inner.constants:
            is_read = len(value.readers) > packings[value] or value.is_output or (depth > 0 and value in packings)
            if is_read or (_is_small(value) and not value.is_mapped):
                resident.append(value.nbytes)
            elif not value.is_mapped and value not in packings:
                passing.append(value.nbytes)
            # One at a time is read, rewritten or packed. A convolution's weights exist in two more copies meanwhile.
            largest.add(value.nbytes * (2 if any(each.op_type == "BlockedConv" for each in value.readers) else 1))
        resident.append((1 + depth) * inner.attribute_bytes)
        if depth:
            copies = _copies_of_body(inner, depth)
            resident.append(copies.resident)
            passing.append(copies.peak - copies.resident)
    folding = _copies_in_folding([inner for inner, _ in graphs])
    resident.append(folding.resident)
    return Loaded(total(resident), total([*resident, *passing, maximum(*largest, folding.peak - folding.resident)]))


def _copies_in_folding(graphs: list[KernelGraph]) -> Loaded:
    """Folding a node copies its inputs. Along a chain of folds, each freed copy is caught between two results.

    Copies of stored weights are taken again, but the heap keeps up to twice its largest block.
    """
    folds = [inputs for graph in graphs for inputs in graph.folded]
    stored = {value for graph in graphs for value in graph.stored}
    small = [value for inputs in folds for value in inputs if _is_small(value)]
    in_chains = total(value.nbytes for value in small if value not in stored)
    kept = in_chains + minimum(total(value.nbytes for value in small if value in stored), 2 * ALWAYS_MAPPED)
    mapped = (total(value.nbytes for value in inputs if not _is_small(value)) for inputs in folds)
    return Loaded(kept, kept + maximum(0, *mapped))


def _copies_of_body(body: KernelGraph, depth: int) -> Loaded:
    """Each node around a body keeps a copy of it, weights included, and makes another for a moment.

    What is made of the weights takes the place of that second copy.
    """
    inline = [value for value in body.stored if not value.is_mapped]
    kept = depth * total(value.nbytes for value in inline)
    rewritten = total(value.nbytes for value in body.constants) - total(value.nbytes for value in body.stored)
    freed = maximum(0, kept - rewritten - total(nbytes for _, nbytes in _packed_in(body)))
    in_heap = minimum(freed, depth * total(value.nbytes for value in inline if _is_small(value)))
    return Loaded(kept + in_heap, kept + freed)


def _is_small(value: Value) -> bool:
    return isinstance(nbytes := value.nbytes, int) and nbytes < ALWAYS_MAPPED


def _with_bodies(graph: KernelGraph, depth: int) -> Iterator[tuple[KernelGraph, int]]:
    yield graph, depth
    for kernel in graph.kernels():
        # A loop that was followed iteration by iteration has one body several times.
        for inner in {body.trace.graph: inner for body, inner in kernel.bodies}.values():
            yield from _with_bodies(inner, depth + 1)


def _packed_in(graph: KernelGraph) -> Iterator[tuple[Value, Size]]:
    for kernel in graph.kernels(*_PACKED):
        yield from _packed(kernel)


def _packed(kernel: Kernel) -> Iterator[tuple[Value, Size]]:
    for at in _PACKED.get(kernel.op_type, ()):
        if kernel.has_input(at) and (weight := kernel.inputs[at]).is_constant:
            extra: Size = 0
            if kernel.op_type == "MatMulNBits" and multiplies_integers(kernel):
                extra = 3 * kernel.inputs[2].like(dtype=FLOAT).nbytes  # the scales, and sums over each block
            yield weight, _padded_bytes(kernel, weight) + extra


def _padded_bytes(kernel: Kernel, weight: Value) -> Size:
    """Each matrix is packed in whole panels of columns. One of integers has whole tiles of rows, and a sum a column."""
    dims, op_type = weight.dims, kernel.op_type
    groups = kernel.attribute("group", 1)
    if len(dims) < 2 or op_type in ("MatMulNBits", "ConvTranspose") or (groups > 1 and dims[1] == 1):
        return weight.nbytes
    matrices, rows, columns = product(dims[:-2]), *dims[-2:]
    if op_type == "QLinearConv":
        matrices, rows, columns = groups, product(dims[1:]), dims[0] // groups
    elif op_type in ("Attention", "QAttention"):
        matrices = 3 * kernel.attribute("num_heads", 1)
        columns = ceil_divide(columns, matrices)
    elif op_type in ("LSTM", "GRU") or kernel.attribute("transB"):
        rows, columns = columns, rows
    column = weight.width * rows if weight.width > 1 else _TILE * ceil_divide(rows, _TILE) + _SUM
    return matrices * _PANEL * ceil_divide(columns, _PANEL) * column

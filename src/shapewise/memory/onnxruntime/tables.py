"""The tables of indices that some kernels build in the heap. They come on top of all that the arena holds.

They matter where an index serves few elements, as in a long signal with one channel.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from shapewise.dims import Size, product, total
from shapewise.memory.onnxruntime.attention import attention_heap_bytes
from shapewise.memory.onnxruntime.kernels import Kernel

_INDEX, _FLOAT = 8, 4  # bytes
_MATRIX = 96  # three offsets, and the arguments of one product
_SAMPLE = 56  # four indices, four weights and a mask
_CACHED = 48  # an entry of a hash map


def table_bytes(kernel: Kernel) -> Size:
    rule = _reduction if kernel.op_type.startswith(("Reduce", "Arg")) else _RULES.get(kernel.op_type)
    return rule(kernel) if rule and kernel.inputs[0].dims else 0


def _reduction(kernel: Kernel) -> Size:
    """Neighbouring axes merge. The last kept axis and the last reduced one are loops, and the others have offsets."""
    dims = kernel.inputs[0].dims
    given = kernel.inputs[1].fact.values if kernel.has_input(1) else kernel.attribute("axes")
    axes = [kernel.attribute("axis", 0)] if kernel.op_type.startswith("Arg") else given or ()
    reduced = {axis % len(dims) for axis in axes if isinstance(axis, int)}
    merged: dict[bool, list[Size]] = {True: [], False: []}
    for is_reduced, run in groupby(range(len(dims)), reduced.__contains__):
        merged[is_reduced].append(product(dims[axis] for axis in run))
    return _INDEX * total(product(sizes[:-1]) for sizes in merged.values() if sizes[1:])


def _resize(kernel: Kernel) -> Size:
    """Each place on each axis has its source. The cubic kernel caches what it has interpolated along the rows."""
    x, y, mode = kernel.inputs[0].dims, kernel.outputs[0].dims, kernel.attribute("mode", b"nearest")
    if kernel.attribute("antialias"):
        return 2 * _INDEX * total(y)  # the ends of each window
    if mode == b"cubic":
        return _CACHED * product((*x[-2:-1], *y[-1:]))
    return (_INDEX if mode == b"nearest" else _FLOAT) * total(y)


def _expand(kernel: Kernel) -> Size:
    """An offset for each stretch of the input that is copied whole."""
    x, y = list(kernel.inputs[0].dims), list(kernel.outputs[0].dims)
    while x and y and x[-1] == y[-1]:
        del x[-1], y[-1]
    return _INDEX * product(x)


def _offsets(kernel: Kernel) -> Size:
    """One for each tuple of indices."""
    return _INDEX * product(kernel.inputs[1].dims[:-1])


def _batched_product(kernel: Kernel) -> Size:
    return _MATRIX * product(kernel.outputs[0].dims[:-2]) if kernel.inputs[1].dims[2:] else 0


_RULES: dict[str, Callable[[Kernel], Size]] = {
    "Attention": attention_heap_bytes,
    "Resize": _resize,
    "Upsample": _resize,
    "Expand": _expand,
    "MatMul": _batched_product,
    "FusedMatMul": _batched_product,
    "GridSample": lambda kernel: _SAMPLE * product(kernel.outputs[0].dims[2:]),
    "GatherND": _offsets,
    "ScatterND": _offsets,
    "ScatterElements": lambda kernel: _INDEX * kernel.inputs[1].count,
    "Dropout": lambda kernel: kernel.inputs[0].count,  # the mask
    "OneHot": lambda kernel: _INDEX * product(kernel.inputs[0].dims),
}

"""The CPU has no float16 kernel for most arithmetic. Such a node runs in float, with its weights, between casts."""

from __future__ import annotations

from collections.abc import Hashable

from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.memory.onnxruntime.fusions import remove_no_ops
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value, set_input, set_output

_MOST_MERGED = 8  # elements
_HAVE_KERNELS = frozenset({
    *("Attention", "Cast", "Clip", "Compress", "Concat", "ConstantOfShape", "DequantizeLinear", "Dropout", "Expand"),
    *("Flatten", "Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "GroupQueryAttention", "Identity"),
    *("If", "IsInf", "IsNaN", "LayerNormalization", "Loop", "MatMulNBits", "Max", "Min", "QMoE", "QuantizeLinear"),
    *("RMSNormalization", "Reshape", "RotaryEmbedding", "Round", "Scan", "ScatterElements", "ScatterND", "Shape"),
    *("SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Slice", "Split"),
    *("Squeeze", "TensorScatter", "Transpose", "Unsqueeze"),
})  # fmt: skip


def run_in_float(graph: KernelGraph, *, is_body: bool) -> None:
    """A body casts its weights in each run, so its convolutions stay plain."""
    halves = [kernel for kernel in graph.kernels() if any(map(_is_half, (*kernel.inputs, *kernel.outputs)))]
    widened = {kernel for kernel in halves if not _has_kernel(kernel)}
    if not widened:
        return
    widened |= {kernel for kernel in halves if _is_isolated(kernel, widened)}
    _merge_equal_constants(halves)
    wide: dict[Value, Value] = {}
    narrowings = []
    for kernel in graph.in_running_order():
        for at, value in enumerate(kernel.inputs):
            if _is_half(value) and (kernel in widened or (kernel.op_type == "Cast" and value in wide)):
                if value not in wide:
                    wide[value] = _in_float(graph, value, is_body)
                set_input(kernel, at, wide[value])
        for at, value in enumerate(kernel.outputs if kernel in widened else ()):
            if _is_half(value):
                set_output(kernel, at, wide.setdefault(value, value.like(dtype=FLOAT)))
                narrowings.append(graph.add("Cast", [wide[value]], [value]))
    for cast in narrowings:
        graph.remove_if_unread(cast)
    remove_no_ops(graph)


def _merge_equal_constants(kernels: list[Kernel]) -> None:
    """Small constants of equal value become one, which then has several readers."""
    first: dict[Hashable, Value] = {}
    for kernel in kernels:
        for at, value in enumerate(kernel.inputs):
            if value.is_constant and _is_half(value) and isinstance(value.count, int) and value.count <= _MOST_MERGED:
                set_input(kernel, at, first.setdefault((value.dims, value.fact.values), value))


def _is_half(value: Value) -> bool:
    return value.fact.dtype == FLOAT16 and value.fact.dims is not None


def _has_kernel(kernel: Kernel) -> bool:
    is_contrib = kernel.node is not None and bool(kernel.node.signature.domain)
    return kernel.op_type in _HAVE_KERNELS and not (kernel.op_type == "Attention" and is_contrib)


def _is_isolated(kernel: Kernel, widened: set[Kernel]) -> bool:
    """A node that has a kernel runs in float too where all its neighbours do."""
    results = list(filter(_is_half, kernel.outputs))
    if kernel.bodies or not results or any(value.is_output for value in results):
        return False
    before = (value.producer for value in kernel.inputs if _is_half(value) and value.producer)
    neighbours = [*before, *(reader for value in results for reader in value.readers)]
    is_fed = kernel.op_type == "Cast" or any(value.producer for value in kernel.inputs)  # computed indices will do
    return is_fed and widened.issuperset(neighbours)


def _in_float(graph: KernelGraph, value: Value, is_body: bool) -> Value:
    result = value.like(dtype=FLOAT)
    if (
        value.is_constant and len(value.readers) == 1 and not is_body
    ):  # weights that several nodes share are cast in each run
        return graph.constant(result.fact)
    graph.add("Cast", [value], [result])
    return result

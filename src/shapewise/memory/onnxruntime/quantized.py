"""The rewrites that turn quantised patterns into integer kernels, as they go on x86. Arm fuses more, and takes less."""

from __future__ import annotations

from shapewise.dims import ceil_divide
from shapewise.graph.dtypes import BITS, INT8, UINT8
from shapewise.memory.onnxruntime.kernels import (
    Kernel,
    KernelGraph,
    Value,
    follower,
    other_operand,
    set_input,
    set_output,
)

_USUAL_BLOCK = 32  # of weights that share a scale
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Gather", "Slice", "Split", "Resize")
_INTEGER_KERNELS = {
    **{name: f"QLinear{name}" for name in ("Conv", "MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax")},
    **{name: f"QLinear{name}" for name in ("AveragePool", "GlobalAveragePool", "Concat")},
    "Gemm": "QGemm",
    **{name: name for name in _MOVES},
}
_EITHER_LAYOUT = (
    *("MaxPool", "Resize", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool"),
    *("QLinearGlobalAveragePool", "QLinearConcat"),
)


def fuse_quantized(graph: KernelGraph) -> None:
    _dequantize_for_each_reader(graph)
    unsigned = {value for value in map(_quantized_input, graph.kernels("DequantizeLinear")) if _is_unsigned(value)}
    for kernel in graph.kernels(*_INTEGER_KERNELS):
        _fuse_between_pairs(graph, kernel, unsigned)
    for kernel in graph.kernels("MatMul"):
        _fuse_narrow_weights(graph, kernel)
    for kernel in graph.kernels("MatMulInteger"):
        _fuse_rescaling(graph, kernel)
    _put_channels_last(graph)


def _quantized_input(dequantize: Kernel) -> Value:
    return dequantize.inputs[0]


def _dequantize_for_each_reader(graph: KernelGraph) -> None:
    for kernel in graph.kernels("DequantizeLinear"):
        value = kernel.outputs[0]
        for reader in value.readers[0 if value.is_output else 1 :]:
            graph.add(kernel.op_type, kernel.inputs, [own := value.like()], kernel)
            set_input(reader, reader.inputs.index(value), own)


def _is_unsigned(value: Value) -> bool:
    """The kernels take uint8. An int8 tensor is converted where it goes from one Quantize to one Dequantize."""
    is_converted = value.fact.dtype == INT8 and value.made_by("QuantizeLinear") and value.only_reader
    return value.fact.dtype == UINT8 or bool(is_converted)


def _fuse_between_pairs(graph: KernelGraph, kernel: Kernel, unsigned: set[Value]) -> None:
    """Dequantize, an operator, Quantize"""
    operands = kernel.inputs[:1] if kernel.op_type in _MOVES else [x for x in kernel.inputs if not x.is_absent]
    before = [each for value in operands if (each := value.made_by("DequantizeLinear"))]
    readers = (value.only_reader for value in kernel.outputs)
    after = [each for each in readers if each and each.op_type == "QuantizeLinear"]
    if len(before) < len(operands) or len(after) < len(kernel.outputs):
        return
    sources, results = list(map(_quantized_input, before)), [each.outputs[0] for each in after]
    activations = [value for value in (*sources, *results) if not value.is_constant]
    if not all(value in unsigned or value.fact.dtype == UINT8 for value in activations):
        return
    if kernel.op_type == "Resize" and kernel.attribute("mode", b"nearest") != b"nearest":
        return
    if kernel.op_type in ("Conv", "MatMul", "Gemm"):  # where the integer kernels have their operands
        sources = [sources[0], *before[0].inputs[1:2] * 2, sources[1], *before[1].inputs[1:]]
    graph.add(_INTEGER_KERNELS[kernel.op_type], [*sources, *kernel.inputs[len(operands) :]], results, kernel)
    graph.remove(*before, kernel, *after)


def _fuse_narrow_weights(graph: KernelGraph, product: Kernel) -> None:
    """A MatMul by dequantised weights that are its own, with a result in float"""
    of_input, of_weight = (value.made_by("DequantizeLinear") for value in product.inputs)
    if not of_weight or not all(value.is_constant for value in of_weight.inputs):
        return
    weight, scales = of_weight.inputs[:2]
    bits = BITS.get(weight.fact.dtype)
    if of_input and bits == 8 == BITS.get(of_input.inputs[0].fact.dtype) and not of_weight.attribute("block_size"):
        graph.fuse("MatMulIntegerToFloat", [of_input, of_weight, product], [of_input.inputs[0], weight])
    elif bits in (4, 8) and len(weight.dims) == 2 and weight.only_reader and scales.only_reader:
        graph.constant(weight.fact)  # transposed in a buffer, and then copied into the graph
        depth, width = weight.dims
        by_block = scales.like((ceil_divide(depth, of_weight.attribute("block_size") or _USUAL_BLOCK), width))
        operands = product.inputs[0], graph.constant(weight.fact), graph.constant(by_block.fact)
        graph.fuse("MatMulNBits", [of_weight, product], operands)


def _fuse_rescaling(graph: KernelGraph, product: Kernel) -> None:
    """MatMulInteger, Cast, Mul and a bias; and the DynamicQuantizeLinear before them, if it serves nothing else."""
    if not (cast := follower(product, "Cast")) or not (scaling := follower(cast, "Mul")):
        return
    if not (scales := other_operand(scaling, cast).made_by("Mul")):
        return
    parts, bias = [product, cast, scaling], follower(scaling, "Add")
    if bias and (operand := other_operand(bias, scaling)).is_constant and len(operand.dims) == 1:
        parts.append(bias)
    quantize = product.inputs[0].made_by("DynamicQuantizeLinear")
    if quantize and product.inputs[0].only_reader:
        graph.fuse("DynamicQuantizeMatMul", parts, [quantize.inputs[0], product.inputs[1]])
    else:
        graph.fuse("MatMulIntegerToFloat", parts, [*product.inputs[:2], *scales.inputs])
    graph.remove_if_unread(scales)
    graph.remove_if_unread(quantize)


def _put_channels_last(graph: KernelGraph) -> None:
    """QLinearConv runs between two Transposes, which cancel along a chain of integer kernels."""
    if not graph.kernels("QLinearConv"):
        return
    transposed: dict[Value, Value] = {}
    back = []
    for kernel in graph.in_running_order():
        operands = {at: value for at, value in enumerate(kernel.inputs) if not value.is_constant and value.dims[2:]}
        follows = kernel.op_type in _EITHER_LAYOUT and operands and all(x in transposed for x in operands.values())
        if kernel.op_type != "QLinearConv" and not follows:
            continue
        for at, value in operands.items():
            if value not in transposed:
                transposed[value] = value.like()
                graph.add("Transpose", [value], [transposed[value]])
            set_input(kernel, at, transposed[value])
        result = kernel.outputs[0]
        set_output(kernel, 0, transposed.setdefault(result, result.like()))
        back.append(graph.add("Transpose", kernel.outputs[:1], [result]))
    for kernel in back:
        graph.remove_if_unread(kernel)

"""The rewrites of float graphs that change what is allocated. Leaving a fusion out only adds tensors."""

from __future__ import annotations

from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value, follower, other_operand, set_input

_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
_DIVISIONS = (("Div", "Mul"), ("Div", "Mul", "Mul"), ("Reciprocal", "Mul", "Mul"))  # each with the scale after it


def remove_no_ops(graph: KernelGraph) -> None:
    for kernel in graph.kernels("Identity", "Dropout", "Cast", "CastLike"):
        source, result = kernel.inputs[0], kernel.outputs[0]
        if kernel.op_type == "Dropout" and kernel.inputs[1:] and source.producer is None:
            continue  # with several inputs, it is removed only after another node
        if source.fact.dtype == result.fact.dtype and not any(value.readers for value in kernel.outputs[1:]):
            graph.bypass(kernel, [source])


def fold_into_weights(graph: KernelGraph) -> None:
    """A convolution takes in a BatchNormalization, or a constant scale or bias for each channel."""
    for conv in graph.kernels("Conv"):
        while conv.inputs[1].is_constant and (after := follower(conv, "BatchNormalization", "Mul", "Add")):
            is_scale = after.op_type == "Mul" and after.inputs[1].dims == ()
            is_foldable = (
                after.op_type == "BatchNormalization" or is_scale or is_by_channel(after.inputs[1], conv.outputs[0])
            )
            if not is_foldable or not all(value.is_constant for value in after.inputs[1:]):
                break
            if after.op_type != "Add":
                rewrite_weight(graph, conv, conv.inputs[1])
            graph.absorb(conv, after)


def rewrite_weight(graph: KernelGraph, conv: Kernel, like: Value) -> None:
    """New weights are made in a buffer, and then copied into the graph."""
    graph.constant(like.fact)
    set_input(conv, 1, graph.constant(like.fact))


def is_by_channel(operand: Value, image: Value) -> bool:
    """Whether it is a constant with one element for each channel."""
    channels = (*image.dims[1:2], *[1] * len(image.dims[2:]))
    return operand.is_constant and operand.dims in (channels, (1, *channels))


def fuse(graph: KernelGraph) -> None:
    for op_type, fusion in (
        ("ReduceMean", _fuse_normalization),
        ("Erf", _fuse_gelu),
        ("Sigmoid", _fuse_swish),
        ("HardSigmoid", _fuse_hard_swish),
        ("Pad", _fuse_padding),
        ("MatMul", _fuse_gemm),
        ("Conv", _fuse_activation),
        ("Gemm", _fuse_activation),
        ("MatMul", _fuse_scale),
        ("Gelu", _fuse_bias),
    ):
        for kernel in graph.kernels(op_type):
            if kernel in graph:
                fusion(graph, kernel)


def _chain(first: Kernel, *op_types: str) -> list[Kernel]:
    """The kernel and those after it, each the only reader of the last. Empty unless they are these operators."""
    chain = [first]
    for op_type in op_types:
        if not (after := follower(chain[-1], op_type)):
            return []
        chain.append(after)
    return chain


def _fuse_normalization(graph: KernelGraph, mean: Kernel) -> None:
    """x / sqrt(mean(x^2) + epsilon) * scale, where x may have had its mean taken off, and a bias may follow."""
    square = mean.inputs[0].made_by("Pow")
    if not square or mean.outputs[0].dims[:-1] != (x := square.inputs[0]).dims[:-1]:
        return
    forms = (_chain(square, "ReduceMean", "Add", "Sqrt", *ending) for ending in _DIVISIONS)
    if not (parts := next((each for each in forms if each and x in each[-2].inputs), None)):
        return
    scale = other_operand(parts[-1], parts[-2])
    centring, bias = x.made_by("Sub"), follower(parts[-1], "Add")
    first = centring.inputs[1].made_by("ReduceMean") if centring and len(x.readers) == 2 and not x.is_output else None
    if centring and first and first.outputs[0].only_reader and bias and other_operand(bias, parts[-1]).is_constant:
        parts, x = [first, centring, *parts, bias], centring.inputs[0]
    if scale.is_constant:
        graph.fuse("LayerNormalization", parts, [x, scale])


def _fuse_gelu(graph: KernelGraph, erf: Kernel) -> None:
    """x * (erf(x / sqrt(2)) + 1) / 2, with the half taken first or last."""
    division = erf.inputs[0].made_by("Div")
    if not division or not (parts := _chain(division, "Erf", "Add", "Mul")):
        return
    x, factor = division.inputs[0], other_operand(parts[-1], parts[-2])
    if factor is x and (half := follower(parts[-1], "Mul")) and other_operand(half, parts[-1]).is_scalar:
        graph.fuse("Gelu", [*parts, half], [x])
    elif (half := factor.made_by("Mul")) and x in half.inputs and factor.only_reader:
        graph.fuse("Gelu", [half, *parts], [x])


def _fuse_swish(graph: KernelGraph, sigmoid: Kernel) -> None:
    """x * sigmoid(x)"""
    if (product := follower(sigmoid, "Mul")) and other_operand(product, sigmoid) is sigmoid.inputs[0]:
        graph.fuse("QuickGelu", [sigmoid, product], sigmoid.inputs)


def _fuse_hard_swish(graph: KernelGraph, gate: Kernel) -> None:
    """x * hardsigmoid(x), which a blocked convolution can apply."""
    x, product = gate.inputs[0], follower(gate, "Mul")
    if product and other_operand(product, gate) is x and x.made_by("Conv") and len(x.dims) == 4 and len(x.readers) == 2:
        graph.fuse("HardSwish", [gate, product], [x])


def _fuse_padding(graph: KernelGraph, pad: Kernel) -> None:
    """A convolution pads with zeros by itself."""
    conv, (x, *options) = follower(pad, "Conv"), pad.inputs
    is_zeros = pad.attribute("mode", b"constant") == b"constant" and not pad.attribute("value")
    if conv and is_zeros and not pad.has_input(2) and all(value.is_constant for value in options):
        amounts = (options[0].fact.values if options else pad.attribute("pads")) or [-1]
        if x.dims[:2] == pad.outputs[0].dims[:2] and all(isinstance(each, int) and each >= 0 for each in amounts):
            graph.bypass(pad, [x])


def _fuse_gemm(graph: KernelGraph, product: Kernel) -> None:
    """A MatMul of matrices, and its bias. An input of a higher rank is flattened, if its shape is all numbers."""
    x, weight = product.inputs
    bias = follower(product, "Add")
    if bias and len(weight.dims) == 2 and len(other_operand(bias, product).dims) == 1:
        operands = [x, weight, other_operand(bias, product)]
        if len(x.dims) == 2 or (x.size_names == () and not follower(bias, "Gelu", "Div")):
            graph.fuse("Gemm", [product, bias], operands)


def _fuse_activation(graph: KernelGraph, kernel: Kernel) -> None:
    is_flattened = kernel.op_type == "Gemm" and len(kernel.outputs[0].dims) != 2
    if (
        not is_flattened
        and (after := follower(kernel, *_ACTIVATIONS))
        and all(value.is_constant for value in after.inputs[1:])
    ):
        graph.fuse(kernel.op_type, [kernel, after], kernel.inputs).has_activation = True


def _fuse_scale(graph: KernelGraph, product: Kernel) -> None:
    """A MatMul takes in a constant factor of its operands or its result."""

    def is_scale(kernel: Kernel | None) -> bool:
        return kernel is not None and kernel.op_type in ("Mul", "Div") and any(x.is_scalar for x in kernel.inputs[1:])

    before = [x.producer for x in product.inputs if x.producer and x.only_reader and is_scale(x.producer)]
    after = [each for each in [product.outputs[0].only_reader] if each and is_scale(each)]
    if before or after:
        operands = [x.producer.inputs[0] if x.producer and x.producer in before else x for x in product.inputs]
        graph.fuse("MatMul", [product, *after], operands)
        graph.remove(*before)


def _fuse_bias(graph: KernelGraph, gelu: Kernel) -> None:
    bias = gelu.inputs[0].made_by("Add")
    if bias and follower(bias, "Gelu") and any(len(value.dims) == 1 for value in bias.inputs):
        graph.fuse("BiasGelu", [bias, gelu], sorted(bias.inputs, key=lambda value: value.is_constant))

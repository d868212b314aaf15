"""What a kernel allocates for itself while it runs, beside its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shapewise.dims import Size, maximum, minimum, product, total
from shapewise.graph.dtypes import FLOAT16, INT8
from shapewise.memory.onnxruntime.attention import attention_buffers
from shapewise.memory.onnxruntime.einsum import einsum_buffers
from shapewise.memory.onnxruntime.kernels import Kernel, Value

Rule = Callable[[Kernel], Sequence[Size]]

_FLOAT, _POINTER = 4, 8  # bytes
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"), attention_buffers),
    "Einsum": einsum_buffers,
}

# Beside these, element-wise operators and reductions need nothing.
_NEED_NONE = frozenset({
    *("ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "BlockedConv", "Cast", "Compress", "Concat"),
    *("ConcatFromSequence", "ConstantOfShape", "CumSum", "DepthToSpace", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("EmbedLayerNormalization", "Expand", "FusedGemm", "FusedMatMul", "Gather", "GatherBlockQuantized"),
    *("GatherElements", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "GridSample", "InstanceNormalization"),
    *("LpNormalization", "LpPool", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MaxPool", "OneHot", "Pad"),
    *("QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"),
    *("QuantizeLinear", "QuickGelu", "Range", "ReorderInput", "ReorderOutput", "RoiAlign", "RotaryEmbedding", "STFT"),
    *("Shape", "Size", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose", "Trilu"),
    *("Dropout", "GatherND", "ScatterElements", "ScatterND"),
})  # fmt: skip


def workspace(kernel: Kernel) -> Sequence[Size]:
    """The bytes of each buffer."""
    if rule := _RULES.get(kernel.op_type):
        return rule(kernel)
    operator = kernel.step.operator if kernel.step else None
    is_plain = kernel.step is None or (operator is not None and (operator.view or operator.inplace))
    if is_plain or kernel.bodies or kernel.op_type in _NEED_NONE or kernel.op_type.startswith(("Reduce", "Sequence")):
        return ()
    # For any other kernel, allow a copy in float of everything that it reads and writes, and its scores.
    operands = [value for value in (*kernel.inputs, *kernel.outputs) if not value.is_constant]
    return [*(maximum(value.nbytes, _FLOAT * value.count) for value in operands), *_scores(kernel)]


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _positions(value: Value) -> Size:
    """Of one sample, in an image or a signal."""
    return product(value.dims[2:])


def _columns(kernel: Kernel, weight: Value) -> Size:
    """The elements of one sample's input, with a column for each window. A pointwise convolution needs none."""
    x, y = kernel.inputs[0], kernel.outputs[0]
    is_pointwise = _positions(weight) == 1 and x.dims[2:] == y.dims[2:]
    return 0 if is_pointwise else product(weight.dims[1:]) * _positions(y)


@_rule("Conv", "FusedConv")
def _conv(kernel: Kernel) -> Sequence[Size]:
    """The columns are made whole only where there are more filters than positions. Or else a few in each thread."""
    weight, positions = kernel.inputs[1], _positions(kernel.outputs[0])
    if not weight.dims or _columns(kernel, weight) == 0:
        return ()
    if len(weight.dims) > 5:
        return [_FLOAT * _columns(kernel, weight)]
    filters = weight.dims[0] // kernel.attribute("group", 1)
    return [_FLOAT * product(weight.dims[1:]) * minimum(positions, filters)]


@_rule("ConvTranspose", "ConvTransposeWithDynamicPads")
def _conv_transpose(kernel: Kernel) -> Sequence[Size]:
    x, weight = kernel.inputs[:2]
    return [x.width * product(weight.dims[1:]) * _positions(x)]


@_rule("ConvInteger")
def _conv_integer(kernel: Kernel) -> Sequence[Size]:
    return [_columns(kernel, kernel.inputs[1])]


@_rule("QLinearConv")
def _quantized_conv(kernel: Kernel) -> Sequence[Size]:
    """Symmetric and depthwise kernels follow pointers to the input. Others make columns, and sum in int32."""
    x, weight, y = kernel.inputs[0], kernel.inputs[3], kernel.outputs[0]
    groups, columns = kernel.attribute("group", 1), _columns(kernel, weight)
    pointers = 0 if columns == 0 else _POINTER * _positions(weight) * product(y.dims[:1]) * _positions(y)
    sums = _FLOAT * product(y.dims[1:])
    if groups > 1 and weight.dims[1:2] == (1,):
        return [sums, pointers]
    has_whole_blocks = bool(weight.dims) and weight.dims[0] % 16 == 0 and weight.dims[1] % 4 == 0
    is_unsigned = x.fact.dtype != INT8 or kernel.node is None or kernel.node.op_type == "Conv"
    has_offset = kernel.has_input(5) and any(kernel.inputs[5].fact.values or ())
    is_symmetric = weight.fact.dtype == INT8 and is_unsigned and groups == 1 and has_whole_blocks
    return [pointers] if is_symmetric and not has_offset else [sums, groups * columns]


@_rule("QLinearMatMul", "QGemm")
def _quantized_product(kernel: Kernel) -> Sequence[Size]:
    return [_FLOAT * kernel.outputs[0].count]


@_rule("DynamicQuantizeMatMul")
def _dynamically_quantized_product(kernel: Kernel) -> Sequence[Size]:
    return [kernel.inputs[0].count]


def multiplies_integers(narrow_product: Kernel) -> bool:
    """Whether a MatMulNBits has accuracy level 4, as one that onnxruntime has fused itself does."""
    is_fused = narrow_product.attribute("K") is None
    return is_fused or narrow_product.attribute("accuracy_level") == 4


@_rule("MatMulNBits")
def _narrow_product(kernel: Kernel) -> Sequence[Size]:
    """At accuracy level 4 it quantises its input. Without a kernel for its weights, it dequantises them whole."""
    x, y = kernel.inputs[0], kernel.outputs[0]
    in_float = [_FLOAT * x.count, _FLOAT * y.count] if x.fact.dtype == FLOAT16 else []
    if multiplies_integers(kernel):
        return [*in_float, 2 * x.count]
    if kernel.attribute("bits", 4) == 4 and not kernel.has_input(4):
        return in_float
    return [*in_float, _FLOAT * kernel.attribute("K", 0) * kernel.attribute("N", 0)]


@_rule("LSTM", "DynamicQuantizeLSTM", "GRU", "RNN")
def _recurrence(kernel: Kernel) -> Sequence[Size]:
    """The gates of every step are computed at once. Going backwards takes a reversed input and output."""
    x, hidden = kernel.inputs[0], kernel.attribute("hidden_size", 0)
    states = _FLOAT * product(x.dims[:2]) * hidden
    gates = {"GRU": 3, "RNN": 1}.get(kernel.op_type, 4) * states
    direction = kernel.attribute("direction", b"forward")
    # For one step: an LSTM's states, or a GRU's with its biases repeated for the whole batch.
    steps = [_FLOAT * product(x.dims[1:2]) * hidden] * {"GRU": 7, "RNN": 1}.get(kernel.op_type, 5)
    directions = 2 if direction == b"bidirectional" else 1
    buffers = [*steps, gates] * directions
    if direction != b"forward":
        buffers += [x.nbytes, states]
    if kernel.outputs[0].is_absent and (kernel.op_type == "RNN" or kernel.has_input(4)):
        buffers.append(states * directions)
    return [*buffers, x.count] if kernel.op_type == "DynamicQuantizeLSTM" else buffers


def _scores(kernel: Kernel) -> list[Size]:
    scores = kernel.step.scores if kernel.step else None
    return [] if scores is None or scores.nbytes is None else [scores.nbytes]


@_rule("Softmax", "LogSoftmax", "Hardmax", "QLinearSoftmax")
def _softmax(kernel: Kernel) -> Sequence[Size]:
    """Any axis but the last is transposed there and back."""
    x = kernel.inputs[0]
    return () if kernel.attribute("axis", -1) in (-1, len(x.dims) - 1) else [x.nbytes] * 2


@_rule("Where")
def _where(kernel: Kernel) -> Sequence[Size]:
    """Each side is selected on its own, at the shape that it has with the condition, and the two are merged."""
    condition, y = kernel.inputs[0], kernel.outputs[0]
    sides = kernel.inputs[1:]
    return [y.width * condition.count if side.count in (0, 1) else y.nbytes for side in sides]


@_rule("Sum", "Mean", "Max", "Min")
def _variadic(kernel: Kernel) -> Sequence[Size]:
    return [kernel.outputs[0].nbytes] if kernel.inputs[2:] else ()


@_rule("BiasGelu", "FastGelu")
def _biased_activation(kernel: Kernel) -> Sequence[Size]:
    return [kernel.outputs[0].nbytes] if kernel.has_input(1) else ()


@_rule(
    *("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)
def _normalization(kernel: Kernel) -> Sequence[Size]:
    x = kernel.inputs[0]
    return [_FLOAT * x.count] * 3 if x.fact.dtype == FLOAT16 and kernel.op_type.startswith("Skip") else ()


@_rule("HardSwish")
def _one_copy(kernel: Kernel) -> Sequence[Size]:
    return [kernel.inputs[0].nbytes]


@_rule("LRN", "MeanVarianceNormalization")
def _two_copies(kernel: Kernel) -> Sequence[Size]:
    return [kernel.inputs[0].nbytes] * 2


@_rule("Resize", "Upsample")
def _resize(kernel: Kernel) -> Sequence[Size]:
    """With antialiasing it goes one axis at a time. A linear one has two indices and two weights for each place."""
    x, y = kernel.inputs[0], kernel.outputs[0]
    if kernel.attribute("antialias"):
        resized = [(old, new) for old, new in zip(x.dims, y.dims) if old != new]
        filters = [_FLOAT * (4 * maximum(old, new) + 3 * new) for old, new in resized]  # a cubic one's, the widest
        between = y.width * product(map(maximum, x.dims, y.dims))
        return [*filters, *[between] * max(len(resized) - 1, 1)]
    index = _POINTER if len(y.dims) % 2 else _FLOAT  # the kernel for three axes has wider ones
    return [2 * (index + _FLOAT) * total(y.dims)] if kernel.attribute("mode") == b"linear" else ()


@_rule("DeformConv")
def _deformable_conv(kernel: Kernel) -> Sequence[Size]:
    """Columns for the whole batch; four indices and four weights for each sample; and a product to scatter."""
    x, weight, offsets, y = *kernel.inputs[:3], kernel.outputs[0]
    columns = x.width * product(x.dims[:2]) * _positions(weight) * _positions(y)
    return [columns, 2 * (_FLOAT + x.width) * offsets.count, y.nbytes]


@_rule("NegativeLogLikelihoodLoss")
def _likelihood(kernel: Kernel) -> Sequence[Size]:
    """The nodes of its definition, none of which makes more than an index for each label."""
    return [_POINTER * kernel.inputs[1].count] * 8

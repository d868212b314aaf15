"""The NCHWc layout, in which 2-D convolutions and their neighbours keep channels in blocks of one vector register.

Channels are padded to whole blocks, and a tensor is copied each time it enters or leaves the layout.
"""

from __future__ import annotations

from shapewise.dims import Size, ceil_divide, exact_quotient
from shapewise.graph.dtypes import FLOAT
from shapewise.memory.onnxruntime.fusions import is_by_channel, rewrite_weight
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value, set_input, set_output

BLOCKS = 8, 16  # channels, with AVX2 and with AVX-512
_REORDERED_TOGETHER = 4  # channels
_POOLS = ("MaxPool", "AveragePool")
_FUSED_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")
_UNARY = (*_FUSED_ACTIVATIONS, "Gelu", "QuickGelu")


def has_partial_blocks(graph: KernelGraph) -> bool:
    """Whether the width of a block bears on what is allocated."""
    kernels = graph.kernels("Conv", *_POOLS)
    read = [value.dims[1] for each in kernels for value in each.inputs[:2] if len(value.dims) == 4]
    made = [value.dims[1] for each in kernels for value in each.outputs if len(value.dims) == 4]
    # Fewer channels than any block are read as they are.
    return any(each % BLOCKS[-1] != 0 for each in (*made, *(each for each in read if each not in range(BLOCKS[0]))))


def block_channels(graph: KernelGraph, block: int) -> None:
    if graph.kernels("Conv", *_POOLS):
        _Blocking(graph, block).apply()


class _Blocking:
    def __init__(self, graph: KernelGraph, block: int) -> None:
        self._graph, self._block = graph, block
        self._made: dict[Value, Value] = {}  # for a tensor, the blocked one that is computed in its place
        self._reordered: dict[Value, Value] = {}
        self._read_once: set[Value] = set()  # of the blocked tensors
        self._origins: dict[
            Value, Value
        ] = {}  # of a blocked tensor, the first to whose shape onnxruntime traces its own
        self._filters: dict[Value, Value] = {}

    def apply(self) -> None:
        for kernel in self._graph.in_running_order():
            result = kernel.outputs[0] if len(kernel.outputs) == 1 else None
            if result and len(result.dims) == 4 and result.fact.dtype == FLOAT and isinstance(result.dims[1], int):
                self._convert(kernel)
        for plain, blocked in self._made.items():
            if plain.readers or plain.is_output:
                self._graph.add("ReorderOutput", [blocked], [plain])

    def _convert(self, kernel: Kernel) -> None:
        op_type, inputs = kernel.op_type, kernel.inputs
        if op_type == "Conv":
            self._convert_conv(kernel)
        elif op_type in _POOLS and self._is_whole(inputs[0]):
            self._replace(kernel, op_type, [self._entered(inputs[0])])
        elif not inputs or inputs[0] not in self._made:
            return
        elif op_type == "BatchNormalization" or (op_type == "Mul" and is_by_channel(inputs[-1], kernel.outputs[0])):
            self._replace(kernel, "BlockedConv", [self._made[inputs[0]], inputs[1]])  # a depthwise one
        elif op_type in _UNARY:
            if not (op_type in _FUSED_ACTIVATIONS and self._fuse_into_conv(kernel, inputs[0])):
                self._keep(kernel)
        elif op_type in ("GlobalAveragePool", "GlobalMaxPool") and self._is_whole(inputs[0]):
            self._replace(kernel, op_type, [self._made[inputs[0]]])
        elif op_type in ("Resize", "Upsample") and _is_whole_upsampling(kernel):
            self._replace(kernel, "Upsample", [self._made[inputs[0]]])
        elif inputs[1:] and all(value in self._made for value in inputs):
            self._convert_join(kernel)

    def _convert_join(self, kernel: Kernel) -> None:
        inputs = kernel.inputs
        if kernel.op_type == "Concat":
            if kernel.attribute("axis") == 1 and all(map(self._is_whole, inputs)):
                self._keep(kernel)
        elif kernel.op_type == "Mul" and self._are_alike(inputs):
            self._keep(kernel)
        elif kernel.op_type in ("Add", "Sum") and len({value.dims[1] for value in inputs}) == 1:
            is_residual = len(inputs) == 2 and self._are_alike(inputs)
            pairs = (inputs, inputs[::-1]) if is_residual else ()
            if not any(self._fuse_into_conv(kernel, *pair) for pair in pairs):
                self._keep(kernel)

    def _are_alike(self, values: list[Value]) -> bool:
        """Whether onnxruntime can tell that their shapes are equal."""
        origins, names = {self._origins[self._made[x]] for x in values}, {x.size_names for x in values}
        return len({x.dims for x in values}) == 1 and (len(origins) == 1 or (len(names) == 1 and None not in names))

    def _convert_conv(self, conv: Kernel) -> None:
        x, weight = conv.inputs[:2]
        if weight.home is not self._graph or not all(value.is_constant for value in conv.inputs[2:]):
            return
        filters, depth, *window = weight.dims
        groups, block = conv.attribute("group", 1), self._block
        reads_plain = groups == 1 and depth < block
        if groups == 1:
            is_supported = reads_plain or depth % _REORDERED_TOGETHER == 0
        elif depth == 1 and filters == groups:
            is_supported = filters % _REORDERED_TOGETHER == 0
        else:
            is_supported = depth % block == 0 and filters // groups % block == 0
        if not is_supported:
            return
        if weight in self._filters:
            set_input(conv, 1, self._filters[weight])
        else:
            padded_depth = depth if reads_plain or groups > 1 else self._padded(depth)
            rewrite_weight(self._graph, conv, weight.like((self._padded(filters), padded_depth, *window)))
            self._filters[weight] = conv.inputs[1]
        self._replace(conv, "BlockedConv", [x if reads_plain else self._entered(x), conv.inputs[1]])

    def _fuse_into_conv(self, kernel: Kernel, operand: Value, addend: Value | None = None) -> bool:
        """A convolution can add another tensor to its result, and then apply an activation."""
        blocked = self._made[operand]
        conv = blocked.made_by("BlockedConv")
        if not conv or conv.has_activation or blocked not in self._read_once or (addend and conv.inputs[2:]):
            return False
        if addend:
            conv.inputs.append(self._made[addend])
            self._made[addend].readers.append(conv)
        else:
            conv.has_activation = True
        self._graph.remove(kernel)
        self._stands_for(kernel.outputs[0], blocked)
        return True

    def _replace(self, kernel: Kernel, op_type: str, inputs: list[Value]) -> None:
        plain = kernel.outputs[0]
        blocked = self._stands_for(plain, self._blocked(plain))
        self._origins[blocked] = blocked if op_type == "Upsample" else self._origins.get(inputs[0], blocked)
        self._graph.add(op_type, inputs, [blocked], kernel)
        self._graph.remove(kernel)

    def _keep(self, kernel: Kernel) -> None:
        """The same kernel serves the blocked tensors."""
        for at, value in enumerate(kernel.inputs):
            set_input(kernel, at, self._made.get(value, value))
        plain = kernel.outputs[0]
        set_output(kernel, 0, blocked := self._stands_for(plain, self._blocked(plain)))
        self._origins[blocked] = self._origins[kernel.inputs[0]]

    def _stands_for(self, plain: Value, blocked: Value) -> Value:
        self._made[plain] = blocked
        self._read_once.discard(blocked)
        if plain.only_reader:
            self._read_once.add(blocked)
        return blocked

    def _entered(self, plain: Value) -> Value:
        if plain not in self._made and plain not in self._reordered:
            self._reordered[plain] = self._blocked(plain)
            self._graph.add("ReorderInput", [plain], [self._reordered[plain]])
        return self._made.get(plain) or self._reordered[plain]

    def _blocked(self, plain: Value) -> Value:
        dims = plain.dims
        return plain.like((dims[0], self._padded(dims[1]), *dims[2:]) if dims[1:] else None)

    def _padded(self, channels: Size) -> Size:
        return ceil_divide(channels, self._block) * self._block

    def _is_whole(self, value: Value) -> bool:
        return len(value.dims) == 4 and value.dims[1] % self._block == 0


def _is_whole_upsampling(resize: Kernel) -> bool:
    """By constant whole factors, with the rounding that its blocked kernel has."""
    if not all(value.is_constant for value in resize.inputs[1:]):
        return False
    if not all(isinstance(exact_quotient(*pair), int) for pair in zip(resize.outputs[0].dims, resize.inputs[0].dims)):
        return False
    mode = resize.attribute("mode", b"nearest")
    if mode != b"nearest" or resize.op_type == "Upsample":
        return bool(mode != b"cubic")
    rounding = resize.attribute("coordinate_transformation_mode"), resize.attribute("nearest_mode")
    return rounding == (b"asymmetric", b"floor")

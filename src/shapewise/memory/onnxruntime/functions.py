"""An operator that has no kernel for its type runs as the nodes of its definition, each with a tensor of its own."""

from __future__ import annotations

from collections.abc import Container

from shapewise.graph.dtypes import BOOL, DOUBLE, FLOAT16, INT64
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value
from shapewise.opkit.tensor import Tensor

# For each node: an operator, and the places of its operands among the input and the results.
Definition = tuple[tuple[str, *tuple[int, ...]], ...]

_SECOND_INPUT = -1

_ALWAYS: dict[str, Definition] = {
    "HardSwish": (("HardSigmoid", 0), ("Mul", 0, 1)),
    "Swish": (("Mul", 0), ("Sigmoid", 1), ("Mul", 0, 2)),
    "Mish": (("Softplus", 0), ("Tanh", 1), ("Mul", 0, 2)),
    "SoftmaxCrossEntropyLoss": (
        *(("Transpose", 0), ("LogSoftmax", 1), ("Transpose", 2)),
        ("NegativeLogLikelihoodLoss", 3, _SECOND_INPUT),
    ),
    "GroupNormalization": (
        *(("Cast", 0), ("Shape", 1), ("Shape", 0), ("Div", 3), ("Shape", 0), ("Shape", 0), ("Concat", 5, 4, 6)),
        *(("Reshape", 1, 7), ("ReduceMean", 8), ("Mul", 8, 8), ("ReduceMean", 10), ("Mul", 9, 9), ("Sub", 11, 12)),
        *(("Add", 13), ("Sqrt", 14), ("Sub", 8, 9), ("Div", 16, 15), ("Reshape", 17, 2), ("Cast", 18), ("Mul", 19)),
        *(("Add", 20), ("Reshape", 21, 2)),
    ),
}
_SOFTMAX: Definition = (("ReduceMax", 0), ("Sub", 0, 1), ("Exp", 2), ("ReduceSum", 3))
_SLOPE: Definition = (("Less", 0), ("Mul", 0, _SECOND_INPUT), ("Where", 1, 2, 0))
_EXPONENTIAL: Definition = (("Less", 0), ("Exp", 0), ("Sub", 2), ("Mul", 3), ("Where", 1, 4, 0))
_LATEST = 1000
# With the opsets at which onnxruntime finds a definition.
_IN_FLOAT16: dict[str, tuple[Container[int], Definition]] = {
    "Softmax": (range(13, _LATEST), (*_SOFTMAX, ("Div", 3, 4))),
    "LogSoftmax": (range(13, _LATEST), (*_SOFTMAX, ("Log", 4), ("Sub", 2, 5))),
    "Gelu": (range(20, _LATEST), (("Div", 0), ("Erf", 1), ("Sum", 2), ("Mul", 0), ("Mul", 4, 3))),
    "LeakyRelu": (range(16, 19), _SLOPE),
    "PRelu": (range(16, 19), _SLOPE),
    "Elu": ((18,), _EXPONENTIAL),
    "Selu": ((18,), _EXPONENTIAL),
    "Relu": ((18,), (("Max", 0),)),
    "HardSigmoid": ((18,), (("Mul", 0), ("Add", 1), ("Min", 2), ("Max", 3))),
    "Softplus": ((18,), (("Exp", 0), ("Add", 1), ("Log", 2))),
}
_HAVE_DOUBLE_KERNELS = ("Softmax", "LogSoftmax", "Relu")


def expand_functions(graph: KernelGraph, opset: int) -> None:
    for kernel in graph.kernels(*_ALWAYS):
        _expand(graph, kernel, _ALWAYS[kernel.op_type])
    for kernel in graph.kernels(*_IN_FLOAT16):
        dtype, (opsets, definition) = kernel.inputs[0].fact.dtype, _IN_FLOAT16[kernel.op_type]
        if (dtype == FLOAT16 and opset in opsets) or (dtype == DOUBLE and kernel.op_type not in _HAVE_DOUBLE_KERNELS):
            _expand(graph, kernel, definition)


def _expand(graph: KernelGraph, kernel: Kernel, definition: Definition) -> None:
    graph.remove(kernel)
    values = kernel.inputs[:1]
    for op_type, *places in definition:
        operands = [each for at in places for each in (kernel.inputs[1:2] if at == _SECOND_INPUT else [values[at]])]
        is_last = len(values) == len(definition)
        results = kernel.outputs if is_last else [_result(op_type, operands)]
        values.append(graph.add(op_type, operands, results).outputs[0])


def _result(op_type: str, operands: list[Value]) -> Value:
    if op_type == "Shape":
        return Value(Tensor(INT64, (len(operands[0].dims),)), size_names=())
    if op_type == "Reshape":
        return Value(operands[0].fact)
    if op_type.startswith("Reduce"):
        return operands[0].like(operands[0].dims[:1])
    return operands[-1 if op_type == "Where" else 0].like(dtype=BOOL if op_type == "Less" else None)

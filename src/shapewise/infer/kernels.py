"""Computing one node on constants, only where the result is sure to be onnxruntime's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from shapewise.graph.dtypes import (
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
)
from shapewise.io.tensors import decode, is_external
from shapewise.opkit.tensor import Tensor

Array: TypeAlias = NDArray[Any]

_FLOATS = frozenset([FLOAT, FLOAT16, DOUBLE])
_PLAIN = _FLOATS | {BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64}  # the types that numpy has
_VIEWS = frozenset(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"])

# Nothing random, quantised or sensitive to a kernel's rounding of coordinates (Resize) is listed here.
_MOVING = _VIEWS | {
    *("Transpose", "Concat", "Split", "Slice", "Expand", "Tile", "Pad", "Where", "Trilu", "ConstantOfShape", "EyeLike"),
    *("Gather", "GatherND", "ScatterND", "DepthToSpace", "SpaceToDepth", "NonZero"),
}
_ON_ANY_TYPE = frozenset(
    [
        *("Cast", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sign", "Min", "Max", "Clip", "Relu", "Range"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Xor", "IsInf", "CumSum"),
        *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "ReduceMin", "ReduceMax", "ArgMin", "ArgMax"),
        *("ReduceSum", "ReduceProd", "MatMul"),
    ]
)
# Libraries differ in the last bit.
_APPROXIMATE = frozenset(["Pow", "Exp", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Erf"])
_ON_FLOATS = _APPROXIMATE | {
    *("Sqrt", "Reciprocal", "Floor", "Ceil", "Round"),
    *("Sum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Gemm", "Einsum"),
}
_SUMS = frozenset(  # which kernels add up in different orders
    [
        *("MatMul", "Gemm", "Einsum", "CumSum", "Sum"),
        *("ReduceSum", "ReduceProd", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    ]
)
_UFUNCS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Equal": np.equal,
    "Not": np.logical_not,
    "Where": np.where,
}
OPERATORS = _MOVING | _ON_ANY_TYPE | _ON_FLOATS


def has_kernel(op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether these types can be computed, which is known without loading anything."""
    if not all(fact.dtype in _PLAIN for fact in (*inputs, *outputs)):
        return False
    return inputs[0].dtype in _FLOATS if op_type in _ON_FLOATS else op_type in OPERATORS


def may_round(op_type: str, result: Tensor) -> bool:
    """Whether onnxruntime's result may differ in its last bits. It keeps float32 between float16 nodes."""
    return op_type in _APPROXIMATE or op_type in _SUMS or (result.dtype == FLOAT16 and op_type not in _MOVING)


def compute(node: NodeProto, inputs: Sequence[Array | None], facts: Sequence[Tensor], opset: int) -> list[Array] | None:
    """The node's outputs, or None where runtimes may differ or the result is not what the analysis derives."""
    given = [array for array in inputs if array is not None]
    dtypes = [helper.tensor_dtype_to_np_dtype(fact.dtype) for fact in facts]
    if any(is_external(attribute.t) for attribute in node.attribute):
        return None
    if node.op_type not in _MOVING and not _is_defined(node.op_type, given, dtypes[0]):
        return None
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            direct = _with_numpy(node, given, facts[0])
            results = list(map(np.asarray, _with_reference(node, inputs, opset) if direct is None else [direct]))
    except Exception:  # the reference implementation refuses with every kind of error; the node then stays
        return None
    agree = len(results) == len(facts) and all(map(_agrees, results, facts, dtypes))
    return results if agree and (node.op_type in _MOVING or not any(map(_has_nan, results))) else None


def _agrees(array: Array, fact: Tensor, dtype: np.dtype[Any]) -> bool:
    sizes = zip(array.shape, fact.shape)
    return (array.dtype, array.ndim) == (dtype, fact.rank) and all(a == b or not isinstance(b, int) for a, b in sizes)


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _is_defined(op_type: str, inputs: Sequence[Array], result: np.dtype[Any]) -> bool:
    """False for the inputs on which the result is up to the runtime or the processor."""
    x = inputs[0]
    if any(map(_has_nan, inputs)):
        return False
    if op_type == "Clip" and np.isinf(x).any():  # a bound that is left out is the largest finite number
        return False
    if op_type == "Cast" and x.dtype.kind == "f" and result.kind in "iu" and x.size:
        return np.iinfo(result).min <= float(x.min()) and float(x.max()) <= np.iinfo(result).max
    if op_type in ("Div", "Mod") and result.kind != "f":
        return bool(inputs[1].all()) and _is_exact(x, 2**53)
    if op_type == "Range" and result.kind == "f":  # onnxruntime adds the step up, and its rounding errors with it
        return all(_is_exact(each, 2**23) for each in inputs)
    if op_type in ("ReduceSum", "ReduceProd") and result.kind != "f":  # overflow may wrap or saturate
        sizes = np.maximum(np.abs(x.astype(float)), 1)
        return bool(sizes.sum() < 2**31 if op_type == "ReduceSum" else np.log2(sizes).sum() < 31)
    return x.size > 0 or not op_type.startswith(("Reduce", "Arg"))


def _is_exact(array: Array, limit: int) -> bool:
    return bool(((np.abs(array.astype(float)) < limit) & (array == np.floor(array))).all())


def _with_numpy(node: NodeProto, inputs: Sequence[Array], fact: Tensor) -> Any:
    """The common operators, which spares most models the import of the reference implementation."""
    x, attributes = inputs[0], {each.name: helper.get_attribute_value(each) for each in node.attribute}
    match node.op_type:
        case name if name in _VIEWS:
            return x.reshape(fact.fixed_shape)
        case name if name in _UFUNCS:
            return _UFUNCS[name](*inputs)
        case "Div":
            return x / inputs[1] if x.dtype.kind == "f" else (x - np.fmod(x, inputs[1])) // inputs[1]
        case "Cast":
            return x.astype(helper.tensor_dtype_to_np_dtype(fact.dtype))
        case "Transpose":
            return x.transpose(attributes.get("perm"))
        case "Concat":
            return np.concatenate(inputs, attributes.get("axis", 1))
        case "Gather":
            return x.take(inputs[1], attributes.get("axis", 0))
        case "Slice" if len(inputs) == len(node.input) > 2:
            return _sliced(*inputs)
        case "ConstantOfShape":
            filler = decode(attributes["value"]).reshape(()) if "value" in attributes else np.float32(0)
            return np.broadcast_to(filler, fact.fixed_shape)
        case "Expand":
            return np.broadcast_to(x, fact.fixed_shape)
    return None


def _sliced(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts, ends)):
        index[at if axes is None else axes[at]] = slice(start, end, None if steps is None else steps[at])
    return x[tuple(index)]


def _with_reference(node: NodeProto, inputs: Sequence[Array | None], opset: int) -> Any:
    from onnx.reference import ReferenceEvaluator

    feeds = {name: array for name, array in zip(node.input, inputs) if name}
    given, wanted = (list(map(helper.make_empty_tensor_value_info, names)) for names in (feeds, node.output))
    # Only within a graph does the evaluator keep to the opset that it is given.
    return ReferenceEvaluator(helper.make_graph([node], "node", given, wanted), opsets={"": opset}).run(None, feeds)

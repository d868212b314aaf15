"""A node's operands, above all the constant ones, and copies of a node with other operands."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx import helper

from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16
from shapewise.opkit.registry import elementwise_operators
from shapewise.opkit.tensor import Shape, Undetermined
from shapewise.rewrite.engine.edit import Edit, Mismatch, qualified_name

# In float16, another order of operations overflows or rounds visibly.
WIDE_FLOATS = (FLOAT, DOUBLE)
ANY_FLOAT = (FLOAT16, *WIDE_FLOATS)
ELEMENTWISE, BROADCASTING = elementwise_operators(), elementwise_operators(broadcasting=True)
FREE_BYTES = 512  # what may be stored for each removed node, since a node takes room in the file too
_SMALLEST_QUANTISED = 256  # elements: nobody misses the quantisation of a smaller weight


def data(edit: Edit, value: ir.Value | None) -> NDArray[Any]:
    """A constant's data, with floats in double precision. Ends the rule where it is no constant."""
    array = edit.constant(value)
    if array is None:
        raise Undetermined("an input is not constant")
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def number(edit: Edit, value: ir.Value | None) -> float | None:
    """The only element of a constant."""
    return float(data(edit, value).item()) if edit.is_constant(value) and edit.fact(value).size == 1 else None


def filler(node: ir.Node) -> NDArray[Any]:
    """What a ConstantOfShape repeats. Ends the rule where that is kept in a file."""
    tensor = node.attributes.get_tensor("value")
    if isinstance(tensor, ir.ExternalTensor):
        raise Undetermined("the value is not loaded")
    return np.zeros((), np.float32) if tensor is None else np.asarray(tensor.numpy()).reshape(())


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires. Where a broken node lacks it, a value of which nothing is known."""
    return input_at(node, index) or ir.Value()


def is_quantised(edit: Edit, *values: ir.Value | None) -> bool:
    """Whether any comes from a DequantizeLinear. Runtimes recognise a quantised product only in its original form."""
    return any(edit.producer(each, "DequantizeLinear", shared=True) for each in values)


def keep_quantisable(edit: Edit, product: ir.Node) -> None:
    """Ends a rule that would turn a MatMul by a weight into another operator, which the quantisers skip.

    No speed is lost, since onnxruntime makes the same fusions as it loads the model.
    """
    weight = operand(product, 1)
    if product.op_type != "MatMul" or edit.is_named or not edit.is_constant(weight):
        return
    fact = edit.fact(weight)
    if fact.rank == 2 and fact.size >= _SMALLEST_QUANTISED:
        raise Mismatch("onnxruntime's quantisers take a weight only from a MatMul")


def at_rank(shape: Shape, rank: int) -> Shape:
    """With the leading axes of size 1 that broadcasting adds."""
    return (1,) * (rank - len(shape)) + shape


def clip_bounds(edit: Edit, node: ir.Node) -> tuple[float, float] | None:
    """Those of a Clip or a Relu, if they are fixed and in order. An infinite one stands for one left out."""
    if node.op_type == "Relu":
        return 0, math.inf
    low, high = (
        node.attributes.get_float(name, default) if input_at(node, at) is None else number(edit, node.inputs[at])
        for at, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    given = [number(edit, each) for each in node.inputs[1:]] + list(map(node.attributes.get_float, ("min", "max")))
    if any(math.isinf(bound or 0) for bound in given):
        return None  # an infinite bound lets an infinity through, but a missing one clips to the largest finite number
    return (low, high) if low is not None and high is not None and low <= high else None


def store_as(edit: Edit, array: ArrayLike, like: ir.Value | None) -> ir.Value:
    """Store it in the type of another value. Ends the rule where an element is too large for that, or no number."""
    with np.errstate(over="ignore"):
        narrow = np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(edit.fact(like).dtype))
    if not np.isfinite(narrow).all():
        raise Undetermined("a constant is not finite")
    return edit.store(narrow)


def is_own_weight(edit: Edit, value: ir.Value | None) -> bool:
    """Whether it is a constant that can be changed without storing more than a few numbers twice."""
    if value is None or not edit.is_constant(value):
        return False
    size = edit.fact(value).nbytes
    return (len(value.uses()) == 1 and not value.is_graph_output()) or (size is not None and size <= FREE_BYTES)


def rebuilt(edit: Edit, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
    """A node like this one, with other inputs and some other attributes."""
    given = inputs[:-1] if inputs[-1] is None else inputs
    result = edit.add(qualified_name(node), *given, **{**node.attributes, **changes})
    if node.op_type == "PRelu" and not edit.same_shape(inputs[0], result):
        raise Mismatch("a PRelu broadcasts only its slope")
    return result

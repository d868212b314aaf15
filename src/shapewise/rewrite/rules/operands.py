"""A node's operands, above all the constant ones, and copies of a node with other operands."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx import helper

from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16, INT32, INT64
from shapewise.opkit.registry import elementwise_operators
from shapewise.opkit.tensor import Shape, Undetermined
from shapewise.rewrite.engine.edit import Edit, Mismatch, qualified_name

# In float16, another order of operations overflows or rounds visibly.
WIDE_FLOATS = (FLOAT, DOUBLE)
ANY_FLOAT = (FLOAT16, *WIDE_FLOATS)
ELEMENTWISE, BROADCASTING = elementwise_operators(), elementwise_operators(broadcasting=True)
FREE_BYTES = 512  # what may be stored for each node that goes, whose name and inputs take room too


class Operation(NamedTuple):
    """x*c, x/c, x+c or x-c, for a constant c."""

    op_type: str
    x: ir.Value
    constant: ir.Value

    @property
    def scales(self) -> bool:
        return self.op_type in ("Mul", "Div")

    def amount(self, edit: Edit) -> NDArray[Any]:
        """The factor or the term: 1/c for a Div, and -c for a Sub."""
        array = data(edit, self.constant)
        return 1 / array if self.op_type == "Div" else -array if self.op_type == "Sub" else array


def operation(edit: Edit, node: ir.Node | None) -> Operation | None:
    """A Mul, Div, Add or Sub as an operation on one tensor, if it is of a type in which operations may be regrouped."""
    if node is None or edit.opset < 7:
        return None
    x, constant = node.inputs
    if node.op_type in ("Mul", "Add") and edit.is_constant(x):
        x, constant = constant, x
    if x is None or constant is None or edit.is_constant(x) or not edit.is_constant(constant):
        return None
    dtype = edit.fact(constant).dtype
    if dtype not in WIDE_FLOATS and (dtype not in (INT32, INT64) or node.op_type == "Div"):
        return None
    if node.op_type == "Div" and not data(edit, constant).all():
        return None
    return Operation(node.op_type, x, constant)


def scaling(edit: Edit, node: ir.Node | None) -> Operation | None:
    """A Mul or Div by one number, which leaves the shape as it is."""
    found = operation(edit, node)
    if found is None or not found.scales or edit.fact(found.constant).size != 1:
        return None
    rank = edit.fact(found.constant).rank
    return found if rank == 0 or rank <= edit.fact(found.x).rank else None


def as_operation(edit: Edit, node: ir.Node) -> Operation:
    if (found := operation(edit, node)) is None:
        raise Mismatch(f"the {node.op_type} that makes {node.outputs[0].name!r} may not be regrouped")
    return found


def as_scaling(edit: Edit, node: ir.Node) -> Operation:
    if (found := scaling(edit, node)) is None:
        raise Mismatch(f"the {node.op_type} that makes {node.outputs[0].name!r} is no plain scaling by one number")
    return found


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


def store_factor(edit: Edit, array: NDArray[Any], like: ir.Value | None) -> ir.Value:
    """As `store_as`, for a factor, which must not underflow either."""
    if edit.fact(like).dtype in WIDE_FLOATS and (np.abs(array) < np.finfo(np.float32).tiny).any():
        raise Undetermined("a factor is too small")
    return store_as(edit, array, like)


def is_own_weight(edit: Edit, value: ir.Value | None) -> bool:
    """Whether it is a constant that can be changed without storing more than a few numbers twice."""
    if value is None or not edit.is_constant(value):
        return False
    size = edit.fact(value).nbytes
    return (len(value.uses()) == 1 and not value.is_graph_output()) or (size is not None and size <= FREE_BYTES)


def varies_only_along(edit: Edit, constant: ir.Value, axis: int, x: ir.Value) -> bool:
    """Whether a constant that is broadcast to x holds one number, or one for each index along this axis."""
    shape, target = edit.fact(constant).shape, edit.fact(x).shape
    if len(shape) > len(target):
        return False
    sizes = enumerate(at_rank(shape, len(target)))
    return all(size == 1 or (at == axis % len(target) and size == target[at]) for at, size in sizes)


def rebuilt(edit: Edit, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
    """A node like this one, with other inputs and some other attributes."""
    given = inputs[:-1] if inputs[-1] is None else inputs
    result = edit.add(qualified_name(node), *given, **{**node.attributes, **changes})
    if node.op_type == "PRelu" and not edit.same_shape(inputs[0], result):
        raise Mismatch("a PRelu broadcasts only its slope")
    return result

"""A Mul, Div, Add or Sub by a constant, as the rules that regroup or fold such nodes see it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.graph.dtypes import INT32, INT64
from shapewise.opkit.tensor import Undetermined
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.rules.operands import WIDE_FLOATS, data, store_as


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


def store_factor(edit: Edit, array: NDArray[Any], like: ir.Value | None) -> ir.Value:
    """As `store_as`, for a factor, which must not underflow either."""
    if edit.fact(like).dtype in WIDE_FLOATS and (np.abs(array) < np.finfo(np.float32).tiny).any():
        raise Undetermined("a factor is too small")
    return store_as(edit, array, like)

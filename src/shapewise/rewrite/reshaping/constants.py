"""Rebuilding folded masks and uniform tensors at another size, from the pattern of their values."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto, helper

from shapewise.analysis.flow import Flow
from shapewise.io.source import Source
from shapewise.rewrite.engine.building import with_element
from shapewise.rewrite.engine.editor import Editor

FEWEST_TO_TELL = 3  # elements along an axis: any two lie on a line
LITERALS = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def stored_array(flow: Flow, source: Source, name: str, most: int) -> NDArray[Any] | None:
    """An initializer, a Constant or the filling of a ConstantOfShape. None for one of more than `most` elements."""
    node, tensor = flow.producer.get(name), flow.trace.graph.initializers.get(name)
    if node is not None and node.op_type.startswith("Constant"):
        for key, attribute in node.signature.attributes.items():
            if key in LITERALS:
                return np.array(helper.get_attribute_value(attribute), LITERALS[key])
            tensor = attribute.t if key == "value" else None
    return source.array(tensor) if isinstance(tensor, TensorProto) and prod(tensor.dims) <= most else None


def is_like_a_mask(array: NDArray[Any]) -> bool:
    """Whether it holds indices or at most two values, which a learnt weight does not."""
    return (array.dtype.kind == "i" and array.itemsize >= 4) or len(np.unique(array)) <= 2


def is_uniform(array: NDArray[Any], axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())


def at_other_sizes(editor: Editor, array: NDArray[Any], sizes: Mapping[int, ir.Value]) -> ir.Value | None:
    """The array rebuilt at `sizes`, a scalar for each axis that changes. None where we recognise no pattern."""
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and array.itemsize < 2):
        return None  # Expand takes no packed type, and no 8-bit float
    uniform = [axis for axis in sizes if is_uniform(array, axis)]
    for axis in uniform:
        array = array.take([0], axis)
    varying = {axis: size for axis, size in sizes.items() if axis not in uniform}
    if any(array.shape[axis] < FEWEST_TO_TELL for axis in varying):
        return None
    made = _triangle(editor, array, varying) if varying else editor.store(array)
    if made is None or not uniform:
        return made
    shape = editor.store([1] * array.ndim)
    for axis in uniform:
        shape = with_element(editor, shape, array.ndim, axis, sizes[axis])
    return editor.add("Expand", made, shape)


def positions(editor: Editor, size: ir.Value, axis: int, rank: int) -> ir.Value:
    return editor.add("Reshape", editor.add("Range", 0, size, 1), [-1 if at == axis else 1 for at in range(rank)])


def _triangle(editor: Editor, array: NDArray[Any], sizes: Mapping[int, ir.Value]) -> ir.Value | None:
    """Rebuild a causal mask: one value below a diagonal that ends in the last corner, and another above it."""
    if len(sizes) != 2:
        return None
    rows, columns = sorted(sizes)
    indices = np.indices(array.shape, sparse=True)
    ahead = indices[columns] - indices[rows] - (array.shape[columns] - array.shape[rows])
    below, above = array.take(-1, rows).take(0, columns - 1), array.take(0, rows).take(-1, columns - 1)
    values = np.array([below.flat[0], above.flat[0]])
    for diagonal in (0, -1):
        if (values[(ahead > diagonal).astype(int)] == array).all():
            row, column = (positions(editor, sizes[axis], axis, array.ndim) for axis in (rows, columns))
            last = editor.add("Add", row, editor.add("Add", editor.add("Sub", sizes[columns], sizes[rows]), diagonal))
            is_above = editor.add("Cast", editor.add("Less", last, column), to=TensorProto.INT64)
            picked = editor.add("Gather", values, is_above)
            others = [1 if axis in sizes else size for axis, size in enumerate(array.shape)]
            return editor.add("Expand", picked, others) if max(others) > 1 else picked
    return None

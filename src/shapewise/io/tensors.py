"""TensorProto as it is stored: where a model keeps them, their references, and their decoding."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from shapewise.errors import ModelError

Array = np.ndarray[Any, np.dtype[Any]]

INLINE_BYTES = 4096  # tensors up to this size are always kept in memory
LEADING_ELEMENTS = 32
RAW_DATA = 9
PACKED_FIELDS = {
    4: "float_data",
    5: "int32_data",
    7: "int64_data",
    RAW_DATA: "raw_data",
    10: "double_data",
    11: "uint64_data",
}
FIXED_WIDTH_FIELDS = (4, RAW_DATA, 10)  # whose payload is the same bytes as raw_data
_NUMBERS = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)  # most attributes, which are passed quickly

PLAIN_DTYPES: dict[int, np.dtype[Any]] = {
    TensorProto.FLOAT: np.dtype("<f4"),
    TensorProto.FLOAT16: np.dtype("<f2"),
    TensorProto.INT8: np.dtype("i1"),
    TensorProto.UINT8: np.dtype("u1"),
    TensorProto.INT32: np.dtype("<i4"),
    TensorProto.INT64: np.dtype("<i8"),
}


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor: initializers and attributes, dense and sparse, in subgraphs and functions too."""
    graphs = [model.graph]
    for training in model.training_info:
        graphs += [training.initialization, training.algorithm]
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto, graphs)
        yield from _in_attributes((each for node in function.node for each in node.attribute), graphs)
    while graphs:
        graph = graphs.pop()
        yield from graph.initializer
        yield from _in_sparse(graph.sparse_initializer)
        yield from _in_attributes((each for node in graph.node for each in node.attribute), graphs)


def _in_attributes(attributes: Iterable[AttributeProto], graphs: list[GraphProto]) -> Iterator[TensorProto]:
    """The attributes' own tensors. Their subgraphs are added to `graphs`."""
    for attribute in attributes:
        if attribute.type in _NUMBERS:
            continue
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            graphs.append(attribute.g)
        if attribute.HasField("sparse_tensor"):
            yield from _in_sparse([attribute.sparse_tensor])
        yield from attribute.tensors
        yield from _in_sparse(attribute.sparse_tensors)
        graphs += attribute.graphs


def _in_sparse(tensors: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    for sparse in tensors:
        yield sparse.values
        yield sparse.indices


def is_external(tensor: TensorProto) -> bool:
    """Whether the tensor holds a reference instead of its data."""
    return tensor.data_location == TensorProto.EXTERNAL


def location_of(tensor: TensorProto) -> str:
    """The file that an external tensor names."""
    # Protobuf gives bytes for a string that is not UTF-8.
    return os.fsdecode({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def extent_of(tensor: TensorProto) -> tuple[int, int]:
    """An external tensor's offset and length. A missing length follows from the shape, as in onnxruntime."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset = int(entries.get("offset") or 0)
        length = int(entries.get("length") or 0) or _raw_length(tensor)
    except (ValueError, KeyError):
        offset = length = -1
    if offset < 0 or length < 0:
        raise ModelError(f"tensor {tensor.name!r} has a malformed reference to its external data")
    return offset, length


def _raw_length(tensor: TensorProto) -> int:
    narrow = re.match(r"(?:U?INT|FLOAT)([246])(?!\d)", TensorProto.DataType.Name(tensor.data_type))
    bits = int(narrow[1]) if narrow else 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Replace the tensor's data, or its reference, with this reference."""
    for name in (*PACKED_FIELDS.values(), "external_data"):
        tensor.ClearField(name)  # type: ignore[arg-type, unused-ignore]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def drop_reference(tensor: TensorProto) -> None:
    """Make the tensor an inline one, ready for its data."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def decode(tensor: TensorProto) -> Array:
    """The data of an inline tensor. The array may be read-only."""
    dims = tensor.dims[:]
    try:
        if dims and min(dims) < 0:  # which numpy would take as "whatever fits"
            raise ValueError("a dimension is negative")
        dtype = PLAIN_DTYPES.get(tensor.data_type)
        if dtype is not None and (raw := tensor.raw_data):
            return np.frombuffer(raw, dtype).reshape(dims)
        if tensor.data_type == TensorProto.STRING:
            strings = [each.decode(errors="surrogateescape") for each in tensor.string_data]
            return np.array(strings, dtype=object).reshape(dims)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError, MemoryError) as error:
        raise corrupt(tensor) from error


def leading_bytes(array: Array) -> bytes:
    """Of an array of numbers. Strings have none."""
    return b"" if array.dtype.kind == "O" else array.flat[:LEADING_ELEMENTS].tobytes()


def corrupt(tensor: TensorProto) -> ModelError:
    """The error for data that cannot be decoded."""
    return ModelError(
        f"tensor {tensor.name!r} is corrupt: its data does not fit its type and its shape {tensor.dims[:]}"
    )

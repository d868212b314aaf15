"""Facts about the tensors that a model stores, and about arrays that a user gives."""

from __future__ import annotations

import struct
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto

from shapewise.errors import ModelError
from shapewise.graph.dtypes import BOOL, FLOAT, FLOATS, INT32, INT64, INTEGERS
from shapewise.io.source import Source
from shapewise.opkit.tensor import MAX_VALUES, Span, Tensor
from shapewise.ops.common.spans import has_columns

# Enough for scales and bounds; keeping weights' values would stop like nodes from sharing a step.
_MAX_FLOAT_VALUES = 16
_MAX_SPANNED = 1 << 20  # integers that are read for their least and greatest, since they may be indices
_FORMATS = {INT64: "q", INT32: "i", FLOAT: "f"}
_LISTS = {INT64: "int64_data", INT32: "int32_data", FLOAT: "float_data"}


def _carries_values(dtype: int, count: int) -> bool:
    if dtype in (INT64, INT32, BOOL):
        return count <= MAX_VALUES
    return count <= _MAX_FLOAT_VALUES and (dtype in FLOATS or dtype in INTEGERS)


def stored_tensor(proto: TensorProto | SparseTensorProto, source: Source) -> Tensor:
    dims = proto.dims[:]
    if dims and min(dims) < 0:
        raise ModelError(f"a stored tensor has a negative dimension: {dims}")
    if isinstance(proto, SparseTensorProto):
        return Tensor(proto.values.data_type, dims)
    dtype, count = proto.data_type, prod(dims)
    if not _carries_values(dtype, count) and (dtype not in (INT32, INT64) or count > _MAX_SPANNED):
        return Tensor(dtype, dims)
    if count > MAX_VALUES:
        array = source.array(proto)
        return Tensor(dtype, dims) if array is None else array_tensor(dtype, array)
    if dtype in _FORMATS and len(raw := proto.raw_data) == struct.calcsize(layout := f"<{count}{_FORMATS[dtype]}"):
        return Tensor(dtype, dims, struct.unpack(layout, raw))
    if dtype in _FORMATS and len(listed := getattr(proto, _LISTS[dtype])) == count:
        return Tensor(dtype, dims, listed[:])
    array = source.array(proto)
    return Tensor(dtype, dims) if array is None else array_tensor(dtype, array)


def array_tensor(dtype: int, array: NDArray[Any]) -> Tensor:
    if not _carries_values(dtype, array.size):
        return index_tensor(dtype, array) if array.dtype.kind in "iub" else Tensor(dtype, array.shape)
    if dtype in FLOATS:
        return Tensor(dtype, array.shape, array.astype(np.float64).ravel().tolist())
    return Tensor(dtype, array.shape, map(int, array.flat))


def index_tensor(dtype: int, array: NDArray[Any]) -> Tensor:
    """As `array_tensor`, but floats have bounds too where they are whole numbers."""
    if _carries_values(dtype, array.size):
        return array_tensor(dtype, array)
    columns = tuple(map(_span, np.moveaxis(array, -1, 0))) if has_columns(array.shape) else None
    return Tensor(dtype, array.shape, span=_span(array), columns=columns)


def _span(array: NDArray[Any]) -> Span | None:
    if array.dtype.kind == "f":
        is_whole = bool(np.isfinite(array).all() and (array == np.floor(array)).all())
    else:
        is_whole = array.dtype.kind in "iub"
    return (int(array.min()), int(array.max())) if is_whole and array.size else None

"""Types, tensors and attribute values as short text. Nothing here trusts a proto to be well formed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, SparseTensorProto, TensorProto, TypeProto

from shapewise.errors import ModelError
from shapewise.graph.dtypes import name_of
from shapewise.graph.metadata import as_text
from shapewise.io.tensors import decode, is_external

_MOST_ITEMS = 16
_MOST_LETTERS = 80


class Type(NamedTuple):
    text: str
    dtype: str | None = None  # for a tensor alone
    shape: Sequence[int | str | None] | None = None


def _tensor_type(dtype: int, shape: Sequence[int | str | None] | None) -> Type:
    sizes = ",".join("?" if size is None else str(size) for size in shape or ())
    return Type(name_of(dtype) + ("" if shape == [] else f"[{sizes}]"), name_of(dtype), shape)


def declared_type(proto: TypeProto) -> Type:
    match kind := proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(proto, kind)
            sizes = [d.dim_value if d.HasField("dim_value") else as_text(d.dim_param) or None for d in tensor.shape.dim]
            dense = _tensor_type(tensor.elem_type, sizes if tensor.HasField("shape") else None)
            return dense if kind == "tensor_type" else _sparse(dense)
        case "sequence_type" | "optional_type":
            return Type(f"{kind.removesuffix('_type')}({declared_type(getattr(proto, kind).elem_type).text})")
        case "map_type":
            return Type(f"map({name_of(proto.map_type.key_type)},{declared_type(proto.map_type.value_type).text})")
    return Type("opaque" if kind else "?")


def stored_type(tensor: TensorProto | SparseTensorProto) -> Type:
    if isinstance(tensor, SparseTensorProto):
        return _sparse(_tensor_type(tensor.values.data_type, tensor.dims[:]))
    return _tensor_type(tensor.data_type, tensor.dims[:])


def _sparse(dense: Type) -> Type:
    return dense._replace(text=f"sparse({dense.text})")


def stored_name(tensor: TensorProto | SparseTensorProto) -> str:
    return tensor.values.name if isinstance(tensor, SparseTensorProto) else tensor.name


def initializers(graph: GraphProto) -> Iterator[tuple[str, Type]]:
    stored: list[TensorProto | SparseTensorProto] = [*graph.initializer, *graph.sparse_initializer]
    return ((stored_name(tensor), stored_type(tensor)) for tensor in stored)


def declared_types(graph: GraphProto) -> dict[str, Type]:
    values = (*graph.output, *graph.value_info)
    return {value.name: declared_type(value.type) for value in values if value.type.WhichOneof("value")}


def operator_title(domain: str, name: str, overload: str) -> str:
    prefix = "" if domain in ("", "ai.onnx") else f"{as_text(domain)}."
    return prefix + as_text(name) + (f":{as_text(overload)}" if overload else "")


def plain_attributes(attributes: Iterable[AttributeProto]) -> dict[str, str]:
    """Each value as text, but for subgraphs."""
    plain = (each for each in attributes if not (each.HasField("g") or each.graphs))
    return {as_text(attribute.name): _attribute_text(attribute) for attribute in plain}


def _attribute_text(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"@{as_text(attribute.ref_attr_name)}"
    for single in ("i", "f", "s", "t", "sparse_tensor", "tp"):
        if attribute.HasField(single):
            return _item_text(getattr(attribute, single))
    for several in ("ints", "floats", "strings", "tensors", "sparse_tensors", "type_protos"):
        if items := getattr(attribute, several):
            more = f",... {len(items):,} in all" if len(items) > _MOST_ITEMS else ""
            return f"[{','.join(map(_item_text, items[:_MOST_ITEMS]))}{more}]"
    # A writer may leave out a field that holds its default.
    defaults = {"INT": "0", "FLOAT": "0.0", "STRING": "''", "UNDEFINED": "?"}
    return defaults.get(AttributeProto.AttributeType.Name(attribute.type), "[]")


def _item_text(item: Any) -> str:
    if isinstance(item, TensorProto | SparseTensorProto):
        return stored_type(item).text + _contents(item)
    if isinstance(item, TypeProto):
        return declared_type(item).text
    if isinstance(item, bytes | str):
        text = as_text(item)
        return repr(text[:_MOST_LETTERS]) + ("..." if len(text) > _MOST_LETTERS else "")
    return str(np.float32(item) if isinstance(item, float) else item)


def _contents(tensor: TensorProto | SparseTensorProto) -> str:
    if isinstance(tensor, TensorProto) and not is_external(tensor) and 0 < prod(tensor.dims) <= _MOST_ITEMS:
        with suppress(ModelError):
            items = (_item_text(item) if isinstance(item, str) else str(item) for item in decode(tensor).flat)
            return f"({','.join(items)})"
    return ""

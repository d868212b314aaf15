"""Values as JSON, with each graph as ONNX's protobuf after it. Reading builds only the types that are listed here."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from google.protobuf.message import DecodeError
from onnx import ModelProto

from shapewise.dims import Dim, Relation
from shapewise.dims.pickles import plain_data, unpickle_dim
from shapewise.io.checkpoint import Checkpoint, Storage, Stored
from shapewise.io.formulas import DataSize, Formulas, ResultType
from shapewise.io.training import Training

_COLLECTIONS = (tuple, set, frozenset, dict)
_RECORDS = (Checkpoint, DataSize, Formulas, Relation, ResultType, Storage, Stored, Training)
_PLAIN = (str, int, bool, float, type(None))
_MALFORMED = (DecodeError, LookupError, TypeError, ValueError, AttributeError, RecursionError)


class EncodingError(Exception):
    """A value has no form as data, or some bytes are not the form of any value."""


def encode(value: object) -> bytes:
    """A line of JSON, in which all but lists and plain values are `{"type": content}`, and then the graphs."""
    graphs = bytearray()

    def data(value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return list(map(data, value))
        if kind is Dim:
            content: object = plain_data(value)
        elif kind is ModelProto:
            start = len(graphs)
            graphs.extend(value.SerializeToString())
            content = start, len(graphs)
        elif kind is dict:
            content = [[data(key), data(each)] for key, each in value.items()]
        elif kind in _RECORDS and is_dataclass(kind):
            content = [[field.name, data(getattr(value, field.name))] for field in fields(kind)]
        elif kind in _RECORDS or kind in _COLLECTIONS:
            content = list(map(data, value))
        else:
            raise EncodingError(f"a {kind.__name__} cannot be stored")
        return {kind.__name__: content}

    line = json.dumps(data(value), separators=(",", ":"))
    return line.encode() + b"\n" + graphs


def decode(content: bytes) -> Any:
    line, _, graphs = content.partition(b"\n")
    builders: dict[str, Callable[[Any], object]] = {
        **{kind.__name__: kind for kind in _COLLECTIONS},
        **{kind.__name__: _builder_of(kind) for kind in _RECORDS},
        "Dim": lambda parts: unpickle_dim(*parts),
        "ModelProto": lambda span: ModelProto.FromString(graphs[slice(*span)]),
    }

    def built(tagged: dict[str, Any]) -> object:
        ((name, parts),) = tagged.items()
        return builders[name](parts)

    try:
        return json.loads(line, object_hook=built)
    except _MALFORMED as error:
        raise EncodingError(str(error)) from error


def _builder_of(record: Any) -> Callable[[Any], object]:
    return lambda parts: record._make(parts) if issubclass(record, tuple) else record(**dict(parts))

"""The forms of a model that onnx knows by a file's name, beside the binary one and its own syntax."""

from __future__ import annotations

import os

from google.protobuf import json_format, text_format
from onnx import ModelProto, serialization

from shapewise.errors import ModelError, UsageError

_TITLES = {"json": "JSON", "textproto": "protobuf text"}
_NOT_WRITTEN = {
    ".ort": "onnxruntime's own format: write a .onnx file, and convert that with onnxruntime's tools",
    **dict.fromkeys((".gz", ".xz", ".bz2", ".zip", ".zst"), "a compressed file: write a .onnx file, and compress that"),
}


def format_of(name: str) -> str | None:
    found = serialization.registry.get_format_from_file_extension(os.path.splitext(name)[1].lower())
    return found if found in _TITLES else None


def require_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a name that promises a format which we do not write."""
    if (meaning := _NOT_WRITTEN.get(os.path.splitext(path)[1].lower())) is not None:
        raise UsageError(f"cannot write {os.fspath(path)}: that name stands for {meaning}")


def deserialized(data: bytes, kind: str, label: str) -> ModelProto:
    try:
        return serialization.registry.get(kind).deserialize_proto(data.decode("utf-8-sig"), ModelProto())
    except (json_format.ParseError, text_format.ParseError, ValueError, TypeError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ModelError(f"{label} is not an ONNX model in {_TITLES[kind]}: {reason}") from None


def serialized(model: ModelProto, kind: str) -> bytes:
    """The model in that format, checked by parsing it again: bad UTF-8 and unknown fields cannot be written."""
    try:
        data: bytes = serialization.registry.get(kind).serialize_proto(model)
        if deserialized(data, kind, "it").SerializeToString() == model.SerializeToString():
            return data
    except (ModelError, json_format.Error, ValueError, TypeError):
        pass
    raise UsageError(f"{_TITLES[kind]} cannot hold this model exactly: write a .onnx file")

"""From bytes to a ModelProto, or to one error that says what the bytes are instead."""

from __future__ import annotations

import re
from collections.abc import Callable

from google.protobuf.message import DecodeError
from onnx import ModelProto

from shapewise.errors import ModelError
from shapewise.io import wire
from shapewise.io.formats import deserialized, format_of
from shapewise.io.sniff import HEAD_BYTES, LFS_POINTER, other_format
from shapewise.io.text import TEXT_SUFFIXES, parse_text, starts_like_text, too_deep

_MODEL_START = re.compile(rb"\x08(?:[\x01-\x7f](?:[\x12\x1a\x22\x28\x32\x3a\x42]|\Z)|\Z)")  # ir_version


def parse_model(data: wire.Buffer, label: str, lighten: Callable[[wire.Buffer], bytes] | None = None) -> ModelProto:
    """Parse either format. `lighten` may drop the weights from a binary model beforehand."""
    head = data[:HEAD_BYTES]
    if not head:
        raise ModelError(f"{label} is empty")
    named_text = label.lower().endswith(TEXT_SUFFIXES) and not _MODEL_START.match(head)
    if starts_like_text(head) or (named_text and not other_format(head)):
        return parse_text(data[:], label)
    kind = None if _MODEL_START.match(head) or head.startswith(LFS_POINTER) else format_of(label)
    try:
        proto = (
            deserialized(data[:], kind, label) if kind else ModelProto.FromString(lighten(data) if lighten else data[:])
        )
    except wire.NestingError:
        raise too_deep(label) from None
    except (wire.WireError, DecodeError, UnicodeDecodeError) as error:
        if "alloc" in str(error):  # how protobuf runs out of memory
            raise MemoryError from None
        # Parse before looking for another format's signature, since a model can contain one: "ORTM" as its producer.
        if not other_format(head) and wire.nests_too_deeply(data):
            raise too_deep(label) from None
        raise ModelError(f"{label} {other_format(head) or _damage(data)}") from None
    if not proto.HasField("graph"):
        no_graph = "is a protobuf message with no graph: not an ONNX model, or one cut near its start"
        raise ModelError(f"{label} {other_format(head) or no_graph}")
    if proto.ir_version >= 3 and not proto.opset_import:  # opsets follow the graph in the file
        raise ModelError(f"{label} imports no operator set: it is cut short, or was written without one")
    return proto


def _damage(data: wire.Buffer) -> str:
    if not _MODEL_START.match(data[:3]):
        return "is not an ONNX model"
    try:
        for _ in wire.fields(data, 0, len(data)):
            pass
    except wire.OverrunError:
        return f"is cut short: it ends in mid-field after {len(data):,} bytes; download or copy it again"
    except wire.WireError:
        pass
    return "is damaged: it starts like an ONNX model but is not valid protobuf"

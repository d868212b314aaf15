"""Write a model, streaming its weights from wherever its Source left them."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from shapewise.errors import LimitError, ModelError, UsageError
from shapewise.io import wire
from shapewise.io.atomic import is_stream, write_atomically
from shapewise.io.datafile import moved_to_data_file
from shapewise.io.formats import format_of, require_writable, serialized
from shapewise.io.source import Source
from shapewise.io.tensors import INLINE_BYTES, all_tensors, drop_reference, is_external, location_of
from shapewise.io.text import TEXT_SUFFIXES, print_text
from shapewise.io.weights import SKIPPED_PREFIX, Span
from shapewise.progress import working_on

__all__ = ["save", "write_atomically"]

PROTOBUF_BYTES = 2**31 - 1  # the largest message that protobuf reads


@working_on("Writing the model")
def save(proto: ModelProto, source: Source, path: str | os.PathLike[str], *, spill_above: int = PROTOBUF_BYTES) -> None:
    """Write `proto`, which is `source.proto` or a changed copy of it, and leave it as it is.

    Inline weights stay inline unless the file would pass `spill_above` bytes. External ones are copied to a data
    file of the result's own. Only references to a missing data file are kept as they are.
    """
    require_writable(target := Path(path))
    protected = source.protected_files()
    protected.check_model_output(target)
    # The data file is undone if the model's own rename fails, so its context is the outer one.
    with ExitStack() as data_file, write_atomically(path) as stream:
        copied = _readable_locations(proto, source)
        pieces = None if copied else _pieces(proto, source, spill_above)
        if pieces is None:
            proto = _copy(proto)
            moving = _tensors_to_move(proto, source, copied, spill_above)
            if moving and is_stream(target):
                raise UsageError(f"cannot write {target}: this model needs a data file beside it")
            if moving:
                data_file.enter_context(moved_to_data_file(moving, source, target, protected))
            pieces = _pieces(proto, source, PROTOBUF_BYTES)
            if pieces is None:
                raise LimitError("the model is over protobuf's 2 GB even without its weights")
        if target.suffix.lower() in TEXT_SUFFIXES:
            stream.write(print_text(source.with_weights(_copy(proto))))
        elif kind := format_of(target.name):
            stream.write(serialized(source.with_weights(_copy(proto)), kind))
        else:
            _stream(pieces, stream)


def _copy(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


def _readable_locations(proto: ModelProto, source: Source) -> set[str]:
    """The data files that the model names and that are there, or were when it was read."""
    external = (each for each in all_tensors(proto) if is_external(each) and not source.skipped_span(each))
    locations = {location_of(tensor) for tensor in external}
    if any(location.startswith(SKIPPED_PREFIX) for location in locations):
        raise ModelError("the model refers to weights that were skipped in another reading of its file")
    return {location for location in locations if location in source.stamps or source.data_file(location)}


def _tensors_to_move(proto: ModelProto, source: Source, copied: set[str], spill_above: int) -> list[TensorProto]:
    spills = _pieces(proto, source, spill_above) is None

    def moves(tensor: TensorProto) -> bool:
        if is_external(tensor):
            return spills if source.skipped_span(tensor) else location_of(tensor) in copied
        return spills and tensor.data_type != TensorProto.STRING and _is_large(tensor)

    return [tensor for tensor in all_tensors(proto) if moves(tensor)]


def _is_large(tensor: TensorProto) -> bool:
    try:
        return tensor.ByteSize() > INLINE_BYTES
    except EncodeError:  # over 2 GB by itself
        return True


def _pieces(proto: ModelProto, source: Source, limit: int) -> list[bytes | Span] | None:
    """The serialised model with a span for each skipped tensor's data; None if it is over `limit` bytes."""
    try:
        data = proto.SerializeToString()
    except (EncodeError, ValueError):  # how protobuf's versions refuse a message over 2 GB
        return None

    def restored(start: int, end: int) -> list[bytes | Span] | None:
        tensor = TensorProto.FromString(data[start:end])
        span = source.skipped_span(tensor)
        if span is None:
            return None
        drop_reference(tensor)
        return [tensor.SerializeToString(), wire.header(span.field, span.length), span]

    pieces: list[bytes | Span] = [data]
    if source.has_skipped:
        token = SKIPPED_PREFIX.encode()
        pieces = wire.replace_tensors(data, lambda start, end: data.find(token, start, end) >= 0, restored)
    return pieces if sum(map(len, pieces)) <= limit else None


def _stream(pieces: list[bytes | Span], stream: BinaryIO) -> None:
    for piece in pieces:
        stream.writelines(piece.chunks() if isinstance(piece, Span) else [piece])

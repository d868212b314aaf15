"""Where a tensor's bytes are when they are not in memory: further on in the model's file, or beside it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from shapewise.errors import ModelError
from shapewise.io import wire
from shapewise.io.sniff import LFS_POINTER
from shapewise.io.tensors import INLINE_BYTES, PACKED_FIELDS, RAW_DATA, extent_of, location_of, point_to

SKIPPED_PREFIX = "shapewise-skipped-"
_CHUNK_BYTES = 1 << 20
_LFS_POINTER_BYTES = 1024  # the most that a pointer file may have
_SEGMENT, _STRING_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 3, 6, 13, 14

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """A key that changes when a file is rewritten or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file, encoded as the TensorProto field with number `field`."""

    file: Path
    stamp: Stamp
    offset: int
    length: int
    field: int = RAW_DATA

    def __len__(self) -> int:
        return self.length

    def chunks(self, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        """The bytes, a bounded number at a time."""
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                for done in range(0, self.length, size):
                    chunk = stream.read(min(size, self.length - done))
                    if stamp_of(os.fstat(stream.fileno())) != self.stamp:
                        raise ModelError(f"{self.file} has changed since it was read: read it again")
                    yield chunk
        except OSError as error:
            raise ModelError(f"cannot read the weights in {self.file}: {error.strerror}") from None

    def read(self) -> bytes:
        """All the bytes at once."""
        return b"".join(self.chunks(max(self.length, 1)))


def new_token() -> str:
    return f"{SKIPPED_PREFIX}{os.urandom(12).hex()}-"


@dataclass(frozen=True)
class SkippedWeights:
    """The large tensors left in a model's own file.

    Each is marked as external data, since other tools copy such references unchanged. Its location holds a random
    token, so that a crafted model cannot contain such a reference.
    """

    file: Path
    stamp: Stamp
    token: str = field(default_factory=new_token)
    fields: dict[str, int] = field(default_factory=dict)  # each location given out, and its field's number

    def skip(self, data: wire.Buffer) -> bytes:
        """The serialised model with references in place of its large tensors' data."""
        pieces: list[bytes] = wire.replace_tensors(
            data,
            lambda start, end: end - start > INLINE_BYTES,
            lambda start, end: self._reference(data, start, end),
        )
        return b"".join(pieces)

    def _reference(self, data: wire.Buffer, start: int, end: int) -> list[bytes] | None:
        """Tensors with anything but one packed run of data stay as they are."""
        found = None
        for number, wire_type, at, body, stop in wire.fields(data, start, end):
            if number in (_SEGMENT, _STRING_DATA, _EXTERNAL_DATA):
                return None
            if number == _DATA_LOCATION and data[body:stop] != b"\0":
                return None
            if number in PACKED_FIELDS:
                if found or wire_type != wire.DELIMITED or stop - body <= INLINE_BYTES:
                    return None
                found = number, at, body, stop
        if found is None:
            return None
        if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            # Reading one header can map megabytes around it, which would add up to much of the file.
            data.madvise(mmap.MADV_DONTNEED)
        number, at, body, stop = found
        reference, location = TensorProto(), f"{self.token}{number}"
        self.fields[location] = number
        point_to(reference, location, body, stop - body)
        return [data[start:at], data[stop:end], reference.SerializeToString()]

    def span(self, tensor: TensorProto) -> Span | None:
        """What an external tensor stands for; None if it is not one of these."""
        number = self.fields.get(location_of(tensor))
        if number is None:
            return None
        offset, length = extent_of(tensor)
        return Span(self.file, self.stamp, offset, length, number)


@dataclass(frozen=True)
class DataFolder:
    """The folder that a model's data files must be in."""

    path: Path
    # A Hugging Face snapshot holds only links: to its repository's blobs, and from there to the cache's shared ones.
    stores: tuple[Path, ...] = ()

    @classmethod
    def of(cls, model_file: Path) -> DataFolder:
        """The folder of the model at this path."""
        folder = model_file.parent.resolve()
        snapshots = (each for each in folder.parents if each.name == "snapshots" and "--" in each.parent.name)
        stores = [place / "blobs" for each in snapshots for place in (each.parent, each.parent.parent)]
        if model_file.is_symlink() and (own := model_file.resolve().parent).name == "blobs":
            stores.append(own)
        return cls(folder, tuple(store.resolve() for store in stores))

    def find(self, location: str) -> Path | None:
        """The real path of a data file; None if it is absent, outside the folder or only an LFS pointer."""
        written = PureWindowsPath(location)  # knows both separators, and drives
        if written.anchor or ".." in written.parts:
            return None
        try:
            file = (self.path / location).resolve()
            if not any(map(file.is_relative_to, (self.path, *self.stores))) or not file.is_file():
                return None
            if file.stat().st_size <= _LFS_POINTER_BYTES and file.read_bytes().startswith(LFS_POINTER):
                return None
        except (OSError, ValueError, RuntimeError):  # too long a name, a NUL in it, a loop of links
            return None
        return file

"""A model as it was handed over, with its large weights left where they are."""

from __future__ import annotations

import math
import mmap
import os
import stat
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from shapewise.errors import ModelError, UsageError
from shapewise.io import wire
from shapewise.io.checkpoint import Checkpoint
from shapewise.io.formulas import Formulas
from shapewise.io.hub import HubAddress, is_hub_address
from shapewise.io.parse import parse_model
from shapewise.io.protected import ProtectedFiles
from shapewise.io.tensors import (
    LEADING_ELEMENTS,
    PLAIN_DTYPES,
    RAW_DATA,
    Array,
    all_tensors,
    corrupt,
    decode,
    drop_reference,
    extent_of,
    is_external,
    leading_bytes,
    location_of,
)
from shapewise.io.traced import Traced
from shapewise.io.training import TrainingStep
from shapewise.io.weights import SKIPPED_PREFIX, DataFolder, SkippedWeights, Span, Stamp, stamp_of

SMALL_FILE_BYTES = 1 << 20  # up to here, parsing the weights is quicker than stepping over them


@dataclass(frozen=True, eq=False)
class Source:
    """A model's protobuf, and the way to the data of each of its tensors. It holds no file open."""

    proto: ModelProto = field(repr=False)
    path: Path | None = None
    skipped: SkippedWeights | None = None
    # By location, with None for all the rest: in an onnx_ir model each tensor has its own base folder.
    folders: Mapping[str | None, DataFolder] = field(default_factory=dict)
    address: HubAddress | None = None  # where it was fetched from
    is_onnx: bool = True  # False for an exported torch program, of which `proto` is only a description
    formulas: Formulas = field(default_factory=Formulas, repr=False)  # of such a program
    checkpoint: Checkpoint | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # of symbols, inputs and outputs, as the user states them
    # A rewrite replaces `proto` and keeps these two, so a result still knows the data files that it no longer names.
    as_read: ModelProto | None = field(default=None, repr=False)
    stamps: dict[str, Stamp] = field(default_factory=dict, repr=False)  # of each data file, when first seen
    traced: Traced | None = field(default=None, repr=False)  # for a module, which other sizes may trace otherwise
    step: TrainingStep | None = field(default=None, repr=False)  # where the graph is a step of training
    finishes: tuple[Callable[[Source], Source], ...] = field(default=(), repr=False)  # those given to `then`
    spilled: tuple[SkippedWeights, ...] = ()  # inline weights that a pass or an export left in a temporary file

    def __post_init__(self) -> None:
        if self.as_read is None:
            object.__setattr__(self, "as_read", self.proto)

    def then(self, finish: Callable[[Source], Source]) -> Source:
        """The source after `finish`, which each further trace of the same module goes through too."""
        return replace(finish(self), finishes=(*self.finishes, finish))

    def with_trace(self, other: Source) -> Source:
        """This source with the graph of another trace of the same module."""
        other.proto.graph.name = self.proto.graph.name
        start = replace(other, checkpoint=self.checkpoint, roles=self.roles)
        return reduce(Source.then, self.finishes, start)

    def stamp_data_files(self) -> None:
        """Record the data files' state, so that one that a later export overwrites is noticed."""
        for location in self._data_locations(self.proto):
            with suppress(OSError):
                if file := self.data_file(location):
                    self.stamps[location] = stamp_of(file.stat())

    @property
    def name(self) -> str:
        """The file's name, or else the graph's."""
        return self.path.name if self.path else os.fsdecode(self.proto.graph.name)

    @property
    def title(self) -> str:
        """A local file's whole path, which tells two files of one name apart. Otherwise the name."""
        return str(self.path) if self.path and not self.address else self.name

    def require_inference(self, action: str) -> None:
        if self.step:
            raise UsageError(f"{action} is for inference, and this is a step of training: leave `train` out")

    def require_onnx(self, action: str) -> None:
        self.require_inference(action)
        if not self.is_onnx:
            raise UsageError(f"{action} needs an ONNX model, not an exported program: use torch.onnx.export first")

    def array(self, tensor: TensorProto) -> Array | None:
        """The tensor's data, wherever it is; None where its data file is missing. It may be read-only."""
        if not is_external(tensor):
            return decode(tensor)
        span = self.span(tensor)
        if span is None:
            return None
        if (dtype := _dtype_as_stored(tensor, span)) is not None:
            return np.frombuffer(span.read(), dtype).reshape(tensor.dims)
        filled = TensorProto()
        filled.CopyFrom(tensor)
        _fill(filled, span)
        return decode(filled)

    def leading_bytes(self, tensor: TensorProto) -> bytes | None:
        """Those of an external tensor's array, which is loaded only if it needs decoding."""
        span = self.span(tensor)
        if span is not None and (dtype := _dtype_as_stored(tensor, span)) is not None:
            return replace(span, length=min(span.length, LEADING_ELEMENTS * dtype.itemsize)).read()
        array = self.array(tensor)
        return None if array is None else leading_bytes(array)

    def files(self) -> list[Path]:
        """The model's own file, then those of its data files that are there."""
        return list(filter(None, [self.path, *map(self.data_file, self._data_locations(self.proto))]))

    def protected_files(self) -> ProtectedFiles:
        """The files of the model as it was read, and any that it has come to name since."""
        locations = self._data_locations(self.proto, self.as_read or self.proto)
        data = tuple(folder.path / location for location in locations if (folder := self._folder_of(location)))
        missing = tuple(location for location in locations if self.data_file(location) is None)
        own_folder = self.folders.get(None)  # made absolute on reading, so the working directory may change
        model = own_folder.path / self.path.name if own_folder and self.path else self.path
        return ProtectedFiles(model, data, missing)

    def missing_files(self) -> list[str]:
        """The data files that the model names and that its folder does not hold."""
        return [location for location in self._data_locations(self.proto) if self.data_file(location) is None]

    def _data_locations(self, *protos: ModelProto) -> list[str]:
        external = (tensor for proto in protos for tensor in all_tensors(proto) if is_external(tensor))
        return sorted({location_of(tensor) for tensor in external if self.skipped_span(tensor) is None})

    def fetch_data_files(self) -> None:
        """Download the data files of a model from the hub, which is first fetched without them."""
        if self.address and self.path:
            self.address.download_beside(self.path, self.missing_files())

    @property
    def has_skipped(self) -> bool:
        """Whether some of its inline weights are not in `proto`."""
        return bool(self.skipped or self.spilled)

    def with_weights(self, proto: ModelProto) -> ModelProto:
        """Fill the skipped tensors back into `proto`, a copy of `self.proto` that may have been changed."""
        if self.has_skipped:
            for tensor in all_tensors(proto):
                span = self.skipped_span(tensor)
                if span is not None:
                    _fill(tensor, span)
        return proto

    def data_file(self, location: str) -> Path | None:
        """The real path of an external data file, if it is there and may be opened."""
        folder = self._folder_of(location)
        return folder.find(location) if folder else None

    def _folder_of(self, location: str) -> DataFolder | None:
        return self.folders.get(location) or self.folders.get(None)

    def skipped_span(self, tensor: TensorProto) -> Span | None:
        """Where the tensor's data is in the model's own file, if it was skipped."""
        spans = (each.span(tensor) for each in (self.skipped, *self.spilled) if each and is_external(tensor))
        return next((span for span in spans if span is not None), None)

    def span(self, tensor: TensorProto) -> Span | None:
        """Where the data of a skipped or external tensor is; None where its data file is missing."""
        span = self.skipped_span(tensor)
        if span is not None:
            return span
        location = location_of(tensor)
        file = self.data_file(location)
        if file is None and location in self.stamps:
            raise ModelError(f"the data file {location!r} has gone since it was read: read the model again")
        if file is None:
            return None
        offset, length = extent_of(tensor)
        status = file.stat()
        if self.stamps.setdefault(location, stamp_of(status)) != stamp_of(status):
            raise ModelError(f"{file} has changed since it was read: read the model again")
        if offset + length > status.st_size:
            raise ModelError(
                f"the data file {location!r} is cut short: it has {status.st_size:,} bytes, "
                f"and tensor {tensor.name!r} ends at {offset + length:,}"
            )
        return Span(file, stamp_of(status), offset, length)


def _dtype_as_stored(tensor: TensorProto, span: Span) -> np.dtype[Any] | None:
    """The type of the tensor's array, if the span holds that array byte for byte."""
    dtype = PLAIN_DTYPES.get(tensor.data_type)
    if dtype is None or span.field != RAW_DATA or min(tensor.dims, default=0) < 0:
        return None
    return dtype if math.prod(tensor.dims) * dtype.itemsize == span.length else None


def _fill(tensor: TensorProto, span: Span) -> None:
    if span.field == RAW_DATA:
        tensor.raw_data = span.read()
    else:
        try:
            tensor.MergeFromString(wire.header(span.field, span.length) + span.read())
        except DecodeError:
            raise corrupt(tensor) from None
    drop_reference(tensor)


def load(model: object) -> Source:
    """Read a path, bytes, a ModelProto or an onnx_ir.Model."""
    if isinstance(model, Source):
        return model
    if isinstance(model, ModelProto):
        if not model.HasField("graph"):
            raise ModelError("the ModelProto has no graph")
        return Source(model)
    if is_hub_address(model):
        address = HubAddress.parse(str(model))
        return replace(_from_file(address.download()), address=address)
    if isinstance(model, str | os.PathLike):
        return _from_file(Path(os.fsdecode(model)))
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(parse_model(bytes(model), "the data"))
    onnx_ir = sys.modules.get("onnx_ir")  # whoever holds such a model has imported it
    if onnx_ir is not None and isinstance(model, onnx_ir.Model):
        return _from_ir(model, onnx_ir)
    raise ModelError(f"expected a path, bytes, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")


def _from_file(path: Path) -> Source:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ModelError(f"{path} is a directory: name the model file in it")
        if not stat.S_ISREG(mode):
            raise ModelError(f"{path} is a pipe or a device: save the model to a file first")
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if status.st_size <= SMALL_FILE_BYTES:
                proto, skipped = parse_model(stream.read(), str(path)), None
            else:
                skipped = SkippedWeights(path.resolve(), stamp_of(status))
                with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    proto = parse_model(data, str(path), skipped.skip)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # a NUL in the name
        raise ModelError(f"cannot read {str(path)!r}: {error}") from None
    source = Source(proto, path, skipped if skipped and skipped.fields else None, {None: DataFolder.of(path)})
    if _may_name_data_files(proto):
        source.stamp_data_files()
    return source


def _may_name_data_files(proto: ModelProto) -> bool:
    """A quick test for external tensors, by searching the bytes for the key that each reference holds.

    It is far quicker than visiting every attribute. Each skipped tensor holds the key too.
    """
    data = proto.SerializeToString()
    return data.count(b"location") > data.count(SKIPPED_PREFIX.encode())


def _from_ir(model: Any, onnx_ir: Any) -> Source:
    try:
        proto = onnx_ir.serde.serialize_model(model)
    except onnx_ir.serde.SerdeError as error:
        raise ModelError(f"the onnx_ir model cannot be serialised: {error.__cause__ or error}") from error
    tensors: list[Any] = []
    for top in (model.graph, *model.functions.values()):
        graphs = [top] if top is model.graph else []
        for node in onnx_ir.traversal.RecursiveGraphIterator(top):
            for attribute in node.attributes.values():
                value = attribute.value
                for each in value if isinstance(value, list | tuple) else [value]:
                    (graphs if isinstance(each, onnx_ir.Graph) else tensors).append(each)
        tensors += [value.const_value for graph in graphs for value in graph.initializers.values()]
    bases = {  # an empty base is the working directory, as it is to onnx_ir
        os.fspath(tensor.location): tensor.base_dir for tensor in tensors if isinstance(tensor, onnx_ir.ExternalTensor)
    }
    source = Source(proto, folders={name: DataFolder(Path(base).resolve()) for name, base in bases.items()})
    source.stamp_data_files()
    return source

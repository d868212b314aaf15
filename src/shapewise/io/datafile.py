"""Write the external data file of a model that is being saved."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto, numpy_helper

from shapewise.io.atomic import copy_permissions, flush_to_disk, temporary_beside
from shapewise.io.protected import ProtectedFiles
from shapewise.io.source import Source
from shapewise.io.tensors import FIXED_WIDTH_FIELDS, corrupt, is_external, point_to
from shapewise.io.weights import Span

_MAPPED_BYTES = 1 << 20  # a runtime may map a tensor this large, from a page boundary
_PAGE_ALIGNMENT = 1 << 16  # Windows's, a multiple of the others'
_ELEMENT_ALIGNMENT = 64
_UNFIT_FOR_LOCATION = re.compile(r"[:\\\ud800-\udfff]")  # what reads as a drive or a folder, or is no UTF-8


@contextmanager
def moved_to_data_file(
    tensors: Sequence[TensorProto], source: Source, model_file: Path, protected: ProtectedFiles
) -> Iterator[None]:
    """Stream the tensors to a file beside `model_file` and point them at it; an error in the block undoes it.

    Another model may need an existing data file, so none is ever overwritten. One with the same bytes is shared, and
    otherwise the name gets a number. The source's data files are never shared, since the next export would overwrite
    them.
    """
    earlier_model = _identity(model_file)
    with temporary_beside(model_file) as temporary:
        with temporary.open("xb") as stream:
            copy_permissions(model_file, temporary)
            extents = _write(tensors, source, stream)
            flush_to_disk(stream)
        file, is_new = _claim_name(temporary, model_file, protected)
        try:
            if is_new:
                temporary.replace(file)
            for tensor, (offset, length) in zip(tensors, extents):
                point_to(tensor, file.name, offset, length)
            yield
        except BaseException:
            # A signal during the model's rename is raised after it. The new model then needs this file, so keep it.
            if is_new and _identity(model_file) == earlier_model:
                file.unlink()
            raise


def _identity(file: Path) -> int | None:
    """A key that changes when another file is renamed to this name."""
    return file.lstat().st_ino if os.path.lexists(file) else None


def _write(tensors: Sequence[TensorProto], source: Source, stream: BinaryIO) -> list[tuple[int, int]]:
    extents = []
    written: dict[Span | bytes, tuple[int, int]] = {}
    for tensor in tensors:
        data = _raw_data(tensor, source)
        extent = written.get(data)
        if extent is None:
            alignment = _PAGE_ALIGNMENT if len(data) >= _MAPPED_BYTES else _ELEMENT_ALIGNMENT
            stream.write(bytes(-stream.tell() % alignment))
            extent = stream.tell(), len(data)
            if isinstance(data, Span):
                written[data] = extent  # tied weights stay one copy
                stream.writelines(data.chunks())
            else:
                stream.write(data)
        extents.append(extent)
    return extents


def _raw_data(tensor: TensorProto, source: Source) -> Span | bytes:
    if is_external(tensor):
        span = source.span(tensor)
        if span is not None and span.field in FIXED_WIDTH_FIELDS:
            return span
    elif tensor.HasField("raw_data"):
        return tensor.raw_data
    array = source.array(tensor)
    if array is None:
        raise corrupt(tensor)
    return numpy_helper.from_array(array).raw_data


def _claim_name(contents: Path, model_file: Path, protected: ProtectedFiles) -> tuple[Path, bool]:
    """A data file's path, and whether it is newly made rather than an equal one that was there."""
    stem = _UNFIT_FOR_LOCATION.sub("_", model_file.name)
    for number in itertools.count():
        file = model_file.with_name(f"{stem}{f'.{number}' if number else ''}.data")
        if protected.is_data_file(file):
            continue
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            if _is_plain_file(file) and filecmp.cmp(contents, file, shallow=False):
                return file, False
        else:
            break
    return file, True


def _is_plain_file(file: Path) -> bool:
    """False for a symbolic or hard link, whose data could be changed through its other name."""
    status = file.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and os.access(file, os.R_OK)

"""Tells an exported program from an ONNX model, without importing torch or the reader for the latter."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from shapewise.io.sniff import HEAD_BYTES, is_exported_program
from shapewise.io.source import Source, load


def load_any(model: object) -> Source:
    """Read what `load` does, or an ExportedProgram, or a .pt2 archive."""
    program = _as_program(model)
    if program is None:
        return load(model)
    from shapewise.torch.reader import read_program

    return read_program(program)


def _as_program(model: object) -> object:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model) if is_exported_program(bytes(model[:HEAD_BYTES])) else None
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        with suppress(OSError, ValueError):  # `load` says what is wrong with the path
            if path.is_file():
                with path.open("rb") as stream:
                    return path if is_exported_program(stream.read(HEAD_BYTES), path.suffix) else None
        return None
    export = sys.modules.get("torch.export")  # whoever holds a program has imported it
    return model if export is not None and isinstance(model, export.ExportedProgram) else None

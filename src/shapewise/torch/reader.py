"""An exported program, live or saved, as a Source that the rest of the package reads like any other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shapewise.errors import ModelError
from shapewise.io.source import Source
from shapewise.io.trace_cache.faults import note_error
from shapewise.torch.archive import describe_archive
from shapewise.torch.live import describe_program
from shapewise.torch.translate import translate

# What reading raises on JSON that does not keep to the schema.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


def read_program(model: object, axes: Sequence[Mapping[int, str]] = ()) -> Source:
    """`model` is the Path or the bytes of an archive, or else an ExportedProgram. `axes` names its inputs' axes."""
    path = model if isinstance(model, Path) else None
    title = str(path or ("the data" if isinstance(model, bytes) else "the program"))
    try:
        described = describe_archive(model, title) if isinstance(model, Path | bytes) else describe_program(model)
        proto, formulas = translate(replace(described, axes=axes), "ExportedProgram")
        return Source(proto, path, is_onnx=False, formulas=formulas)
    except _MALFORMED as error:
        note_error(error)
        detail = f"{type(error).__name__}: {error!s:.200}"
        raise ModelError(f"{title} is damaged, or is a kind of exported program that is not read ({detail})") from error

"""The files that a command reads, which what it writes must not replace."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from shapewise.errors import UsageError
from shapewise.io.atomic import refuse_to_replace


def check_output(output: str | None, needed: Iterable[str | Path | None], option: str = "-o") -> None:
    """Refuse a value of the option that names no file, or one of those that are needed."""
    if output in ("", "-"):
        raise UsageError(f"{option} needs the name of a file")
    if output is not None:
        refuse_to_replace(output, needed)

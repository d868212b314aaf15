"""The files that a command reads, which what it writes must not replace."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from shapewise.errors import UsageError


def check_output(output: str | None, needed: Iterable[str | Path | None]) -> None:
    """Refuse a value of -o that names no file, or one of those that are needed."""
    if output in ("", "-"):
        raise UsageError("-o needs the name of a file")
    if output is not None:
        refuse_to_replace(output, needed)


def refuse_to_replace(output: str, needed: Iterable[str | Path | None]) -> None:
    for file in filter(None, needed):
        if _is_same(output, file):
            raise UsageError(f"cannot write {output}: it is {file}, which this command needs: name another file")


def _is_same(first: str, second: str | Path) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:  # one of them is yet to be written
        return "\0" not in f"{first}{second}" and os.path.realpath(first) == os.path.realpath(second)
    except ValueError:  # a NUL, which reading or writing reports
        return False

"""Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shapewise.render.page import UNLIMITED, Page
from shapewise.render.text import ASCII_SIGNS, SIGNS, safe

_PIPE_WIDTH, _NARROWEST = 100, 40


def tolerate_any_encoding() -> None:
    """A character that the terminal lacks prints as its escape."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def note(message: str, *more_lines: str) -> None:
    print(f"shapewise: {safe(message)}", *map(safe, more_lines), sep="\n", file=sys.stderr)


def print_json(document: dict[str, Any]) -> None:
    """ASCII alone, so that it is safe on any terminal."""
    print(json.dumps(document, indent=2))


@contextmanager
def printed_page(*, uncut_in_pipe: bool = False) -> Iterator[Page]:
    """A page as wide as the terminal, which is printed whole or, after an error, not at all."""
    on_terminal = sys.stdout.isatty()
    width = max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, _NARROWEST)
    signs = SIGNS if (sys.stdout.encoding or "utf-8").lower().startswith("utf") else ASCII_SIGNS
    page = Page(UNLIMITED if uncut_in_pipe and not on_terminal else width, signs)
    yield page
    page.write(sys.stdout, styled=on_terminal and not os.environ.get("NO_COLOR"))

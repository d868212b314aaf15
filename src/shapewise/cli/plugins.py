"""--plugin: a user's Python file that registers rules."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout

from shapewise.errors import UsageError


def load_plugins(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            with redirect_stdout(sys.stderr):  # what it prints is no result
                runpy.run_path(path, run_name="shapewise_plugin")
        except (Exception, SystemExit) as error:  # whatever the user's code raises
            raise UsageError(f"cannot load the plugin {path}: {type(error).__name__}: {error}") from None

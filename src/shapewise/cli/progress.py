"""A line on the terminal for each long task that is under way, which goes when the task ends."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from shapewise.progress import watcher

if TYPE_CHECKING:
    from rich.progress import Progress


@contextmanager
def showing_progress() -> Iterator[None]:
    display = cache(_display)  # a quick command never imports rich

    @contextmanager
    def shown(task: str) -> Iterator[None]:
        progress = display()
        line = progress.add_task(task)
        progress.start()
        try:
            yield
        finally:
            progress.remove_task(line)
            if not progress.tasks:
                progress.stop()

    token = watcher.set(shown if sys.stderr.isatty() else watcher.get())
    try:
        yield
    finally:
        watcher.reset(token)


def _display() -> Progress:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(file=sys.stderr)
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)

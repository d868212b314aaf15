"""Long work says what it is doing, for whoever watches. Unless the command line does, nobody does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

watcher: ContextVar[Callable[[str], AbstractContextManager[object]]] = ContextVar("watcher", default=nullcontext)


@contextmanager
def working_on(task: str) -> Iterator[None]:
    """Also a decorator. Tasks may nest."""
    with watcher.get()(task):
        yield

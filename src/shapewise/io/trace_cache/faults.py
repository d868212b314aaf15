"""Errors that are the machine's and not the model's, such as a full disk.

A tracer takes an error to mean that the model does not run that way, and tries another. So a trace that met such a
fault may well succeed, with an answer that the next process would not give. It must not be kept.
"""

from __future__ import annotations

import re

_KINDS = (OSError, MemoryError, RecursionError, ImportError, SystemError)
_OUT_OF_RESOURCES = re.compile(r"can't allocate memory|not enough memory|bad_alloc|can't start new thread")

_seen: list[str] = []


def note_error(error: BaseException) -> None:
    """For code that turns any error into a refusal. Those that led to this one count too."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    if any(isinstance(each, _KINDS) or _OUT_OF_RESOURCES.search(str(each)) for each in chain):
        _seen.append(type(error).__name__)


def faults_seen() -> int:
    """How many there have been in this process."""
    return len(_seen)

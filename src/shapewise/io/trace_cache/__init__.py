"""Checkpoints' traces, kept in the user's cache folder so that a second question needs neither torch nor transformers.

`recall` answers from the cache and traces on a miss. `encoding` turns an answer into data, `store` keeps that on disk,
and `software` says which code made it. `customising` and `faults` say when an answer would hold for this process alone.
Only the switch is here, so that the command line can set it before it imports anything large.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_on: ContextVar[bool] = ContextVar("trace_cache", default=True)


@contextmanager
def trace_cache_allowed(is_allowed: bool) -> Iterator[None]:
    """False turns it off for each checkpoint that is loaded in the block. True leaves it as it is."""
    token = is_on.set(is_on.get() and is_allowed)
    try:
        yield
    finally:
        is_on.reset(token)

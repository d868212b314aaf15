"""Pausing Python's cycle collector, which would scan a graph again and again while it is being built."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that keeps nearly all that it allocates. A program that has turned the collector off keeps it off."""
    if was_on := gc.isenabled():  # or another thread may turn it on in between, and nobody would do so again
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_young() -> None:
    """Free the cycles that a pause has left so far. The end of the pause would have scanned the same objects."""
    gc.collect(0)


@contextmanager
def importing() -> Iterator[None]:
    """A module's objects live for good, so they go straight to the oldest generation, without being scanned."""
    with collector_paused():
        modules = len(sys.modules)
        yield
        if len(sys.modules) > modules and not gc.get_freeze_count():  # a program's own frozen objects must stay so
            gc.freeze()
            gc.unfreeze()

"""The line of a module's own code that is to blame."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

import torch

_MACHINERY = Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__)


def own_line(stack: Sequence[FrameSummary]) -> str:
    """The innermost frame outside torch and shapewise, as `model.py:12 (x = x.view(8, -1))`, or ""."""
    for frame in reversed(stack):
        if not any(map(Path(frame.filename).is_relative_to, _MACHINERY)):
            return f"{Path(frame.filename).name}:{frame.lineno} ({frame.line})"
    return ""

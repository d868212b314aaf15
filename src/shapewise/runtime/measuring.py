"""The memory that a new process takes to load a model in onnxruntime and run it. It needs Linux's /proc."""

from __future__ import annotations

import ctypes
import pickle
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, UsageError, import_extra
from shapewise.runtime.feeds import make_feeds
from shapewise.runtime.session import child_environment, runnable_file

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_REASON_LENGTH = 240


def measured(model: SizedModel) -> tuple[int, ...]:
    """The session's bytes, the peak while it loads, and the bytes that the inputs and three runs add."""
    if not _RESET.exists():
        raise UsageError("measuring memory needs Linux")
    with runnable_file(model.source.proto, model.source) as path:
        for integers in (1, 0):
            feeds = pickle.dumps(make_feeds(model, integers))
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__, path],
                input=feeds,
                capture_output=True,
                env=child_environment(),
                check=False,
            )
            if done.returncode == 0:
                return tuple(map(int, done.stdout.split()[-3:]))
    reason = " ".join(done.stderr.decode(errors="replace").split())[-_REASON_LENGTH:]
    raise ModelError(f"onnxruntime does not run the model at these sizes: {reason or 'its process was killed'}")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", _STATUS.read_text(encoding="utf-8", errors="replace"))[0])


def _reset_peak() -> int:
    """Reset the peak, and return the resident bytes."""
    _RESET.write_text("5", encoding="ascii")
    return _resident("VmRSS")


def _measure(path: str) -> None:
    feeds, runtime = pickle.load(sys.stdin.buffer), import_extra("onnxruntime", "check")
    with suppress(AttributeError):  # only glibc has it. What is free now would hide a part of the rise
        ctypes.CDLL(None).malloc_trim(0)
    empty = _reset_peak()
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    loading, loaded = _resident("VmHWM") - empty, _reset_peak()
    for _ in range(3):  # the second allocates the block that the first has planned
        session.run(None, feeds)
    inputs = sum(each.nbytes for each in feeds.values())
    print(loaded - empty, loading, _resident("VmHWM") - loaded + inputs)


if __name__ == "__main__":
    _measure(sys.argv[1])

"""Measuring in a new process, where nothing else has used memory, and a crash does no harm."""

from __future__ import annotations

import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, UsageError
from shapewise.runtime.feeds import make_feeds
from shapewise.runtime.runner import Job, RunRefused, watch_memory
from shapewise.runtime.session import child_environment, runnable_file

_Result = TypeVar("_Result")


def in_fresh_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call one of the package's functions. A crash is raised as RunRefused.

    Unlike multiprocessing, it does not import the caller's script again, so that needs no main guard.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-m", "shapewise.runtime.one_call"],
        input=pickle.dumps((function, arguments)),
        capture_output=True,
        env=child_environment(),
        check=False,
    )
    if done.returncode:
        raise RunRefused(_cause_of_death(done.returncode, done.stderr))
    result: _Result = pickle.loads(done.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def _cause_of_death(status: int, errors: bytes) -> str:
    name = next((each.name for each in signal.Signals if each == -status), f"status {status}")
    if name == "SIGKILL":
        return "its process was killed, as happens when memory runs out"
    last_words = errors.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"its process crashed, with {name}", *last_words])


def measured(model: SizedModel) -> tuple[int, int, int]:
    """The session's bytes, the peak while it loads, and the bytes that the inputs and three runs add."""
    with runnable_file(model.source.proto, model.source) as path:
        for integers in (1, 0):
            try:
                memory = in_fresh_process(watch_memory, Job(path, make_feeds(model, integers)))
            except RunRefused as refusal:
                reason = str(refusal)
                continue
            if memory is None or memory.session is None or memory.rise is None:
                raise UsageError("measuring memory needs Linux")
            return memory.session, memory.loading, memory.rise
    raise ModelError(f"onnxruntime does not run the model at these sizes: {reason}")

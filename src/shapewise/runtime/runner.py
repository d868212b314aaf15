"""Runs models as a user would, with onnxruntime's default options, and measures that in this process.

A child process imports this module for each measurement, so it leaves onnx and the analysis out.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from shapewise.errors import ModelError, import_extra
from shapewise.runtime.resident import peak_bytes, release_freed_memory, reset_peak

Feeds: TypeAlias = Mapping[str, NDArray[Any]]
Times: TypeAlias = list[list[float]]  # of one model: for each session, the seconds of each run

FATAL_ONLY = 4  # a level of onnxruntime's log
LEAST_SESSIONS = 5
_SESSIONS_IN_BUDGET = 16  # where loading takes no time
_LONGEST_SESSION = 1.0  # seconds. More sessions narrow the ratio's interval, and longer ones hardly do
_WARM_UP_RUNS = 2  # the second allocates the block that the first has planned
_REASON_LENGTH = 240  # onnxruntime ends its message with what matters


class RunRefused(Exception):
    """onnxruntime does not run the model on these inputs."""


@dataclass(frozen=True)
class Job:
    path: str | os.PathLike[str]
    feeds: Feeds
    shared: Mapping[str, str] = field(default_factory=dict)  # inputs, each with the output to write into its array


@dataclass(frozen=True)
class ProcessMemory:
    """In bytes, beyond Python and onnxruntime's library. The inputs count in `rise` and `peak`.

    `session` and `rise` are None where the platform cannot reset a process's peak.
    """

    loading: int  # the peak while the model loads
    session: int | None  # once it has loaded
    rise: int | None  # what the runs add to that
    peak: int
    inputs: int


def reason_of(error: Exception) -> str:
    return " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ")


def default_session(path: str | os.PathLike[str], *, takes_turns: bool = False) -> Any:
    runtime = import_extra("onnxruntime", "check")
    options = runtime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    if takes_turns:  # the idle threads of one session would otherwise spin while the next one is timed
        options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return runtime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise ModelError(f"onnxruntime cannot load the model: {reason_of(error)}") from None


class Runner:
    """A loaded model with its inputs. It leaves out the feeds for which the model has no input."""

    def __init__(self, job: Job, *, takes_turns: bool = False) -> None:
        session = default_session(job.path, takes_turns=takes_turns)
        names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self.feeds = {name: job.feeds[name] for name in names if name in job.feeds}
        if job.shared:
            self._run = partial(session.run_with_iobinding, _binding(session, self.feeds, job.shared))
        else:
            self._run = partial(session.run, None, self.feeds)

    def run(self) -> float:
        """The seconds that one run takes."""
        start = time.perf_counter()
        try:
            self._run()
        except Exception as error:
            reason = reason_of(error)
            ending = "... " + reason[-_REASON_LENGTH:].partition(" ")[2]
            raise RunRefused(ending if len(reason) > _REASON_LENGTH else reason) from None
        return time.perf_counter() - start


def _binding(session: Any, feeds: Feeds, shared: Mapping[str, str]) -> Any:
    wrap, binding = import_extra("onnxruntime", "check").OrtValue.ortvalue_from_numpy, session.io_binding()
    values = {name: wrap(array) for name, array in feeds.items()}  # they use the arrays' own memory
    buffers = {output: values[name] for name, output in shared.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in buffers:
            binding.bind_ortvalue_output(output.name, buffers[output.name])
        else:
            binding.bind_output(output.name)
    return binding


def take_turns(jobs: Sequence[Job], seconds: float, least_rounds: int = 2) -> list[list[float]]:
    """For each job, the seconds of its runs in one session. A drift of the machine meets them all alike."""
    runners = [Runner(job, takes_turns=len(jobs) > 1) for job in jobs]
    for runner in runners * _WARM_UP_RUNS:
        runner.run()
    rounds, end = list[list[float]](), time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < end:
        rounds.append([runner.run() for runner in runners])
    return [list(times) for times in zip(*rounds)]


def time_sessions(jobs: Sequence[Job], seconds: float) -> list[Times]:
    """Load the models again and again, with another one first, and let them take turns each time.

    Two sessions of one model differ for as long as they live, by where their memory and their threads fell. No number
    of runs averages that out.
    """
    times: list[Times] = [[] for _ in jobs]
    each, end = min(seconds / _SESSIONS_IN_BUDGET, _LONGEST_SESSION), time.perf_counter() + seconds
    order = list(range(len(jobs)))
    while len(times[0]) < LEAST_SESSIONS or time.perf_counter() < end:
        for at, runs in zip(order, take_turns([jobs[at] for at in order], each)):
            times[at].append(runs)
        order.reverse()
    return times


def watch_memory(job: Job, trim_after_loading: bool = False) -> ProcessMemory | None:
    """It takes a process that has done nothing else. None where the platform has no figure."""
    import_extra("onnxruntime", "check")
    release_freed_memory()
    empty = reset_peak() or peak_bytes()
    runner = Runner(job)
    loading = peak_bytes()
    if trim_after_loading:
        release_freed_memory()
    loaded = reset_peak()
    for _ in range(_WARM_UP_RUNS + 1):
        runner.run()
    running = peak_bytes()
    if empty is None or loading is None or running is None:
        return None
    inputs = sum(array.nbytes for array in runner.feeds.values())  # they were resident from the start
    session, rise = (None, None) if loaded is None else (loaded - empty, running - loaded + inputs)
    return ProcessMemory(loading - empty, session, rise, max(loading, running + inputs) - empty, inputs)

"""Models in onnxruntime with its default settings: their time, in turn, and the rise of their process's memory."""

import statistics

from shapewise.runtime.measuring import in_fresh_process
from shapewise.runtime.runner import Job, default_session, take_turns, watch_memory

MIB = 2**20
LEAST_ROUNDS, LEAST_SECONDS = 3, 10


def session(path):
    return default_session(path, takes_turns=True)


def memory_rise(path, feeds):
    """In MiB, over three runs in a new process, without the inputs. What loading freed is released first."""
    memory = in_fresh_process(watch_memory, Job(path, feeds), True)
    return (memory.rise - memory.inputs) / MIB


def times_in_turn(paths, feeds):
    """Median milliseconds. The models take turns, so that a drift of the machine meets them all."""
    times = take_turns([Job(path, feeds) for path in paths], LEAST_SECONDS, LEAST_ROUNDS)
    return [1000 * statistics.median(seconds) for seconds in times]

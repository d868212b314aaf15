"""Models in onnxruntime with its default settings: their time, in turn, and the rise of their process's memory."""

import ctypes
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
from common import reset_high_water, resident

MIB = 2**20
LEAST_ROUNDS, LEAST_SECONDS = 3, 10


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads of one session would otherwise spin while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(path), options)


def _fed(runner, feeds):
    return {each.name: feeds[each.name] for each in runner.get_inputs()}


def _rise(path, feeds):
    runner = session(path)
    ctypes.CDLL(None).malloc_trim(0)  # what loading freed would otherwise hide the first part of the rise
    before = reset_high_water()
    for _ in range(2):  # the second run allocates by the pattern that the first recorded
        runner.run(None, _fed(runner, feeds))
    return (resident("VmHWM") - before) / MIB


def memory_rise(path, feeds):
    """In MiB, over two runs in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_rise, path, feeds).result()


def times_in_turn(paths, feeds):
    """Median milliseconds. The models take turns, so that a drift of the machine meets them all."""
    times = {session(path): [] for path in paths}
    end, rounds = time.perf_counter() + LEAST_SECONDS, 0
    while (rounds := rounds + 1) <= LEAST_ROUNDS + 1 or time.perf_counter() < end:
        for runner, seconds in times.items():
            start = time.perf_counter()
            runner.run(None, _fed(runner, feeds))
            seconds.append(time.perf_counter() - start)
    return [1000 * statistics.median(seconds[1:]) for seconds in times.values()]

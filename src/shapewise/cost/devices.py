"""A device as the roofline model sees it: two rates."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from shapewise.errors import UsageError
from shapewise.units import quantities_in


class Device(NamedTuple):
    name: str
    flops_per_second: float
    bytes_per_second: float


# Dense float16 on tensor cores, and memory bandwidth. docs/latency.md gives the source of each figure.
PRESETS = {
    "t4": Device("NVIDIA T4", 65e12, 320e9),
    "v100": Device("NVIDIA V100 SXM", 125e12, 900e9),
    "a100-40gb": Device("NVIDIA A100 40GB SXM", 312e12, 1555e9),
    "a100": Device("NVIDIA A100 80GB SXM", 312e12, 2039e9),
    "h100": Device("NVIDIA H100 SXM", 989e12, 3350e9),
}

_BITS = re.compile(r"[KMGTP]i?b(?:/s|ps)")
_FASTEST = 1e30
_SECONDS_PER_PROBE = 0.3


def read_device(text: str) -> Device:
    """A preset, `local`, or two rates such as `100TFLOPS,2TB/s` or `1e14,2e12`."""
    word = " ".join(text.lower().split())
    if word == "local":
        return measure_local()
    for key, preset in PRESETS.items():
        name = _squeezed(preset.name)
        if _squeezed(word) in (_squeezed(key), name, name.removesuffix("sxm")):
            return preset
    if _BITS.search(text):
        raise UsageError(f"{text!r} has a rate in bits: give the bandwidth in bytes, as in 900GB/s")
    rates, rest = quantities_in(word)
    if len(rates) == 2 and not rest.strip(",;: "):
        compute, bandwidth = sorted(rates, key=lambda rate: rate.unit == "b")
        is_plausible = all(1 <= rate.value() < _FASTEST for rate in rates)
        if is_plausible and compute.unit != "b" and bandwidth.unit != "f":
            return Device("the given device", float(compute.value()), float(bandwidth.value()))
    raise UsageError(f"{text!r} is no device: give two rates (100TFLOPS,2TB/s), local, or {', '.join(PRESETS)}")


def _squeezed(name: str) -> str:
    return re.sub(r"nvidia|[\s_-]", "", name.lower())


def measure_local() -> Device:
    """The best rates seen here, with all cores: for float32 products, and for copies of what fits in the caches."""
    side = 1024
    matrix, result = np.ones((2, side, side), np.float32)
    compute = 2 * side**3 / _best_time(lambda: np.matmul(matrix, matrix, out=result))
    cores, chunk, repeats = os.cpu_count() or 1, 1 << 20, 32

    def copy(pair: np.ndarray) -> None:
        for _ in range(repeats):
            np.copyto(pair[0], pair[1])

    pairs = np.ones((cores, 2, chunk), np.uint8)
    with ThreadPoolExecutor(cores) as pool:
        bandwidth = cores * repeats * 2 * chunk / _best_time(lambda: list(pool.map(copy, pairs)))
    return Device("this machine", compute, bandwidth)


def _best_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS_PER_PROBE or len(times) < 3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

"""A device as the roofline model sees it, by its rates and its memory, and as a step of training does."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from shapewise.errors import UsageError
from shapewise.graph.dtypes import FLOAT, name_of
from shapewise.units import quantities_in, read_bytes


class Device(NamedTuple):
    name: str
    flops_per_second: float  # for 16-bit floats, and for any type that has no rate of its own
    bytes_per_second: float
    memory: int | None = None
    rates: Mapping[str, float] = MappingProxyType({})  # by "float32", "float8", "int8" and "float4"

    def rate_for(self, kind: str) -> float:
        """The flops a second for this type. The rate for float32 is that of tf32, where the device has it."""
        return self.rates.get(kind, self.flops_per_second)

    def to_dict(self) -> dict[str, object]:
        return {**self._asdict(), "rates": dict(self.rates)}


class Accelerator(NamedTuple):
    """A GPU, as far as it decides which kernels torch runs."""

    name: str
    capability: tuple[int, int]  # CUDA's compute capability
    memory: int | None = None
    is_assumed: bool = False  # whether the capability is only that of a typical recent NVIDIA card

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= _AMPERE

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= _AMPERE


def _card(name: str, mebibytes: int, bandwidth: float, half: float, **rates: float) -> Device:
    others = {kind: rate * 1e12 for kind, rate in rates.items()}
    return Device(name, half * 1e12, bandwidth * 1e9, mebibytes * 2**20, others)


# Memory as the driver reports it, GB/s, and dense rates in TFLOP/s. docs/cost.md gives the source of each figure.
PRESETS = {
    "t4": _card("NVIDIA T4", 15_360, 320, 65, int8=130),
    "v100": _card("NVIDIA V100 SXM", 16_160, 900, 125),
    "a100-40gb": _card("NVIDIA A100 40GB SXM", 40_960, 1555, 312, int8=624),
    "a100": _card("NVIDIA A100 80GB SXM", 81_920, 2039, 312, int8=624),
    "a100-pcie": _card("NVIDIA A100 80GB PCIe", 81_920, 1935, 312, int8=624),
    "a40": _card("NVIDIA A40", 46_068, 696, 149.7, float32=74.8, int8=299.3),
    "a6000": _card("NVIDIA RTX A6000", 49_140, 768, 154.8, float32=77.4, int8=309.7),
    "l4": _card("NVIDIA L4", 23_034, 300, 121, float8=242, int8=242),
    "l40s": _card("NVIDIA L40S", 46_068, 864, 362.05, float8=733, int8=733),
    "h100": _card("NVIDIA H100 SXM", 81_559, 3350, 989, float32=494.5, float8=1979, int8=1979),
    "h100-pcie": _card("NVIDIA H100 PCIe", 81_559, 2000, 756.5, float8=1513, int8=1513),
    "h200": _card("NVIDIA H200 SXM", 143_771, 4800, 989.5, float32=494.5, float8=1979, int8=1979),
    "h200-nvl": _card("NVIDIA H200 NVL", 143_771, 4800, 835.5, float32=417.5, float8=1670.5, int8=1670.5),
    "b200": _card("NVIDIA B200", 183_359, 8000, 2250, float32=1125, float8=4500, int8=4500, float4=9000),
    "mi300x": _card("AMD MI300X", 196_592, 5300, 1307.4, float32=653.7, float8=2614.9, int8=2614.9),
}
_AMPERE = (8, 0)
_CAPABILITIES = {  # an AMD card has none
    PRESETS[key].name: capability
    for capability, keys in {
        (7, 0): ("v100",),
        (7, 5): ("t4",),
        (8, 0): ("a100-40gb", "a100", "a100-pcie"),
        (8, 6): ("a40", "a6000"),
        (8, 9): ("l4", "l40s"),
        (9, 0): ("h100", "h100-pcie", "h200", "h200-nvl"),
        (10, 0): ("b200",),
    }.items()
    for key in keys
}
_ANY_GPU = re.compile(r"(cuda|gpu)(:\d+)?")
_KINDS = {
    "fp32": "float32",
    "tf32": "float32",
    "fp8": "float8",
    "fp4": "float4",
    "fp16": "",
    "bf16": "",
    "float16": "",
    "bfloat16": "",
}
_NAMED = re.compile(r"\b(memory|int8|b?float\d+|[bt]f\d+|fp\d+)\s*=\s*([^,;]+)")

_BITS = re.compile(r"[KMGTP]i?b(?:/s|ps)")
_FASTEST = 1e30
_SECONDS_PER_PROBE = 0.3
_NUMPY_EFFICIENCY = 0.8  # of the cores' peak, which a bound needs: onnxruntime's convolutions beat numpy by a tenth


def read_device(text: str) -> Device:
    """A preset, `local`, or two rates such as `100TFLOPS,2TB/s` or `1e14,2e12`.

    After either may come `memory=24GB`, and rates for other types, as `int8=200TOPS`.
    """
    plain, named = _parts_of(text)
    device = _plain_device(plain)
    memory = read_bytes(named.pop("memory")) if "memory" in named else device.memory
    rates = dict(device.rates)
    for kind, value in named.items():
        found, rest = quantities_in(value)
        if len(found) != 1 or rest.strip() or found[0].unit == "b" or not 1 <= found[0].value() < _FASTEST:
            raise UsageError(f"{value!r} is no rate for {kind}, such as 200TFLOPS")
        rates[kind] = float(found[0].value())
    return device._replace(memory=memory, rates=rates)


def accelerator_of(text: str | None) -> Accelerator | None:
    """The GPU that the text names, or None for a CPU. Beside what `read_device` takes, it may be `cpu` or `cuda`."""
    if text is None:
        return None
    plain, named = _parts_of(text)
    word = plain.strip().lower()
    if word in ("cpu", "local"):
        return None
    if _ANY_GPU.fullmatch(word):
        memory = read_bytes(named["memory"]) if "memory" in named else None
        return Accelerator("a recent NVIDIA GPU", _AMPERE, memory, is_assumed=True)
    try:
        device = read_device(text)
    except UsageError as error:
        raise UsageError(f"{error}. For another NVIDIA card, give cuda and its memory") from None
    capability = _CAPABILITIES.get(device.name)
    return Accelerator(device.name, capability or _AMPERE, device.memory, is_assumed=capability is None)


def has_rates(text: str) -> bool:
    """False for the words that only say which kernels run, from which no time follows."""
    word = _parts_of(text)[0].strip().lower()
    return word != "cpu" and not _ANY_GPU.fullmatch(word)


def _parts_of(text: str) -> tuple[str, dict[str, str]]:
    """The text without its `name=value` parts, and those."""
    named = {_KINDS.get(kind, kind): value for kind, value in _NAMED.findall(text.lower())}
    rest = re.sub(_NAMED.pattern, "", text, flags=re.IGNORECASE)
    return f"{named.pop('', '')},{rest}".strip(",; ") if named else text, named


def kind_of(dtype: int) -> str:
    """The name under which a device may have a rate for this type."""
    name = name_of(dtype)
    kinds = (kind for kind in ("float8", "int8", "float4") if kind in name)
    return "float32" if dtype == FLOAT else next(kinds, "float16")


def _plain_device(text: str) -> Device:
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
    fault = "is no device" if has_rates(text) else "does not say how fast the device is, which a time needs"
    described = "two rates, with or without the memory (100TFLOPS,2TB/s,memory=48GB)"
    raise UsageError(f"{text!r} {fault}: give {described}, local, or {', '.join(PRESETS)}")


def _squeezed(name: str) -> str:
    return re.sub(r"nvidia|[\s_-]", "", name.lower())


def measure_local() -> Device:
    """The best rates seen here, with all cores: for float32 products, and for copies of what fits in the caches."""
    side = 1024
    matrix, result = np.ones((2, side, side), np.float32)
    compute = 2 * side**3 / _best_time(lambda: np.matmul(matrix, matrix, out=result)) / _NUMPY_EFFICIENCY
    cores, chunk, repeats = os.cpu_count() or 1, 1 << 20, 32

    def copy(pair: np.ndarray) -> None:
        for _ in range(repeats):
            np.copyto(pair[0], pair[1])

    pairs = np.ones((cores, 2, chunk), np.uint8)
    from concurrent.futures import ThreadPoolExecutor  # it imports logging, which nothing else needs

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

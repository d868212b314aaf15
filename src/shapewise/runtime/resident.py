"""The memory that this process holds, and that the machine has left, as far as the platform tells."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")
# A container's limit, in the second and in the first version of control groups.
_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def peak_bytes() -> int | None:
    """The most that has been resident since the process began, or since `reset_peak`."""
    if sys.platform == "win32":
        return _peak_on_windows()
    if sys.platform == "linux":  # where getrusage would give the parent's peak
        return _field("self/status", "VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak() -> int | None:
    """Lower the peak to what is resident now, and return that. Only Linux can."""
    try:
        (_PROC / "self/clear_refs").write_text("5", encoding="ascii")
    except OSError:
        return None
    return _field("self/status", "VmRSS")


def release_freed_memory() -> None:
    """What the allocator holds free would hide a part of the next rise."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def volunteer_to_be_killed() -> None:
    """If memory runs out, Linux should end this process, and not the notebook that started it."""
    with suppress(OSError):
        (_PROC / "self/oom_score_adj").write_text("1000", encoding="ascii")


def available_bytes() -> int | None:
    """The most that a new process could take without swapping. Outside Linux it is all of the machine's memory."""
    amounts = [_field("meminfo", "MemAvailable")]
    for name in _LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            amounts.append(int((_CGROUP / name).read_text(encoding="ascii")))
    with suppress(AttributeError, OSError, ValueError):
        amounts.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((each for each in amounts if each is not None and each > 0), default=None)


def _field(file: str, name: str) -> int | None:
    try:
        found = re.search(rf"{name}:\s+(\d+)", (_PROC / file).read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return None
    return 1024 * int(found[1]) if found else None


if sys.platform == "win32":

    def _peak_on_windows() -> int | None:
        class Counters(ctypes.Structure):  # PROCESS_MEMORY_COUNTERS, whose first size is PeakWorkingSetSize
            _fields_ = (("header", ctypes.c_uint32 * 2), ("sizes", ctypes.c_size_t * 8))

        counters, this_process = Counters(), ctypes.c_void_p(-1)
        read = ctypes.windll.kernel32.K32GetProcessMemoryInfo
        return counters.sizes[0] if read(this_process, ctypes.byref(counters), ctypes.sizeof(counters)) else None

"""Which code a trace is made by. All of it is found without importing torch or transformers."""

from __future__ import annotations

import hashlib
import logging
import os
import platform
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec

# Their source files count one by one, since an editable install or a fix in place changes no version.
_TRACING = ("shapewise", "torch", "transformers", "timm")
_SETTINGS = re.compile(r"(PY)?TORCH|TRANSFORMERS_|TIMM_|USE_HUB_KERNELS|CUDA_VISIBLE_DEVICES")
_OF_NO_BEARING = re.compile(r".*_(DIR|HOME|CACHE|LOGS|VERBOSITY)")  # torch sets one of these as it is imported

_first_sources: list[str | None] = []


def software_key() -> str | None:
    """A digest of Python, every installed package and the environment's settings for them.

    None once a source file has changed under this process, which may then hold the old code or the new.
    """
    files = {name: list(_source_files(name)) for name in _TRACING}
    # Size and time are what Python's own cache of bytecode goes by.
    sources = digest_of([(path, x.st_size, x.st_mtime_ns) for each in files.values() for path, x in each])
    if not _first_sources:
        imported = (status for name, each in files.items() if name in sys.modules for _, status in each)
        _first_sources.append(None if _any_newer_than_process(imported) else sources)
    if sources != _first_sources[0]:
        return None
    settings = {
        name: value
        for name, value in os.environ.items()
        if _SETTINGS.match(name) and not _OF_NO_BEARING.fullmatch(name)
    }
    python = sys.version, sys.flags.optimize, sys.platform, platform.machine()
    return digest_of([sources, python, list(dict.fromkeys(_distributions())), sorted(settings.items())])


def digest_of(value: object) -> str:
    """For plain values, whose `repr` is whole and has a fixed order."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _any_newer_than_process(files: Iterable[os.stat_result]) -> bool:
    """As after an upgrade from within a notebook, which goes on running the code that it had imported."""
    # Python does not say when it started. But these packages import `logging`, which knows when it was imported.
    record = logging.makeLogRecord({})
    start, now = record.created - record.relativeCreated / 1000, time.time()
    return any(start < moment <= now for each in files for moment in (each.st_mtime, each.st_ctime))


def _distributions() -> Iterator[str]:
    """Names such as `torch-2.13.0.dist-info`. All count, since transformers adapts to whatever is installed."""
    for folder in sys.path:
        if not str(folder).endswith("_vendor"):  # setuptools adds its own as it is imported
            with suppress(OSError, ValueError):
                yield from sorted(x for x in os.listdir(folder or ".") if x.endswith((".dist-info", ".egg-info")))


def _folders_of(package: str) -> list[str]:
    """Where it was imported from, or would be. An editable install may have an import hook of its own."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _source_files(package: str) -> Iterator[tuple[str, os.stat_result]]:
    folders = _folders_of(package)
    for folder in folders:
        with suppress(OSError):
            files = {each.name: each for each in os.scandir(folder)}
            for name in sorted(files) if "__init__.py" in files else ():
                if name.endswith(".py"):
                    yield files[name].path, files[name].stat()
                elif name != "__pycache__" and files[name].is_dir():
                    folders.append(files[name].path)

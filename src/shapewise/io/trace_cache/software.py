"""Which code a trace is made by. All of it is found without importing torch or transformers."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec

# Their source files count one by one, since an editable install or a fix in place changes no version.
_TRACING = ("shapewise", "torch", "transformers", "timm")
_SETTINGS = re.compile(r"(PY)?TORCH|TRANSFORMERS_|TIMM_|USE_HUB_KERNELS|CUDA_VISIBLE_DEVICES")
_OF_NO_BEARING = re.compile(r".*_(DIR|HOME|CACHE|LOGS|VERBOSITY)")  # torch sets one of these as it is imported

_first_sources: list[str] = []


def software_key() -> str | None:
    """A digest of Python, every installed package and the environment's settings for them.

    None once a source file has changed under this process, which may then hold the old code or the new.
    """
    sources = digest_of([list(_source_files(name)) for name in _TRACING])
    if not _first_sources:
        _first_sources.append(sources)
    if sources != _first_sources[0]:
        return None
    settings = {
        name: value
        for name, value in os.environ.items()
        if _SETTINGS.match(name) and not _OF_NO_BEARING.fullmatch(name)
    }
    python = sys.version, sys.flags.optimize, sys.platform, platform.machine()
    return digest_of([sources, python, sorted(set(_distributions())), sorted(settings.items())])


def digest_of(value: object) -> str:
    """For plain values, whose `repr` is whole and has a fixed order."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _distributions() -> Iterator[str]:
    """Names such as `torch-2.13.0.dist-info`. All count, since transformers adapts to whatever is installed."""
    for folder in sys.path:
        if not str(folder).endswith("_vendor"):  # setuptools adds its own as it is imported
            with suppress(OSError, ValueError):
                yield from (name for name in os.listdir(folder or ".") if name.endswith(".dist-info"))


def _folders_of(package: str) -> list[str]:
    """Where it was imported from, or would be. An editable install may have an import hook of its own."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _source_files(package: str) -> Iterator[tuple[str, int, int]]:
    """The path, size and time of each, which is what Python's own cache of bytecode goes by."""
    folders = _folders_of(package)
    for folder in folders:
        with suppress(OSError):
            files = {each.name: each for each in os.scandir(folder)}
            for name in sorted(files) if "__init__.py" in files else ():
                if name.endswith(".py"):
                    status = files[name].stat()
                    yield files[name].path, status.st_size, status.st_mtime_ns
                elif name != "__pycache__" and files[name].is_dir():
                    folders.append(files[name].path)

"""Importing a library without a large one that it imports, and that it needs only for features that we never use."""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType
from typing import Any


def import_deferring(wanted: str, deferred: str) -> None:
    """Import `wanted`, which gets a proxy for `deferred`. The proxy imports the real module when it is first used."""
    if wanted in sys.modules or deferred in sys.modules or threading.active_count() > 1:  # others must not get it
        return
    sys.modules[deferred] = proxy = _Module(deferred)
    try:
        importlib.import_module(wanted)
    finally:
        if sys.modules.get(deferred) is proxy:
            del sys.modules[deferred]


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        is_importing = sys.modules.get(self.__name__) is self
        return _Attribute(self, name) if is_importing and not name.startswith("_") else getattr(self.load_real(), name)

    def load_real(self) -> ModuleType:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return importlib.import_module(self.__name__)


class _Attribute:
    """A function or class that the importer puts in a table."""

    def __init__(self, module: _Module, name: str) -> None:
        self._module, self._name = module, name

    def _real(self) -> Any:
        return getattr(self._module.load_real(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._real(),)

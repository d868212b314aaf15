"""A module's state at one moment, in which it can be run later on, whatever has become of it since."""

from __future__ import annotations

import copy
import sys
import threading
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from shapewise.torch.leaks import OuterCaches
from shapewise.torch.patches.internals import is_fake, known_value, storage_identity

_DEPTH = 2  # of objects other than modules, such as a configuration and its parts
_COPIED_BYTES = 2**28  # of an array that a run may write to, such as a table of counts
_one_at_a_time = threading.RLock()  # torch's exporter has global state, and so has a module that is being run


class Snapshot:
    """It holds the attributes of each submodule, by default in evaluation mode. Weights share their memory.

    A run swaps these attributes into the original objects. A deep copy would miss closures and hooks that refer to
    those objects, and fails on whatever cannot be pickled.
    """

    def __init__(self, module: torch.nn.Module, *, keeps_mode: bool = False) -> None:
        self._keeps_mode = keeps_mode
        self._states: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        with _one_at_a_time:
            self._kept(module, _DEPTH)
        self._outer_caches = OuterCaches(module.modules())

    @contextmanager
    def restored(
        self, stand_ins: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]] | None = None
    ) -> Iterator[None]:
        """What a run changes, such as a cached table, is dropped with the context. `stand_ins` replaces the tensors."""
        tensors = list(self._tensors.values())
        others = dict(zip(map(id, tensors), stand_ins(tensors))) if stand_ins else {}
        with _one_at_a_time, self._outer_caches.kept_real():
            current = [(owner, vars(owner)) for owner, _ in self._states.values()]
            try:
                for owner, state in self._states.values():
                    object.__setattr__(owner, "__dict__", copied(state, lambda each: others.get(id(each), each)))
                yield
            finally:
                for owner, state in current:
                    object.__setattr__(owner, "__dict__", state)

    def fingerprint(self) -> list[object]:
        """Within `restored`. It changes with an attribute, a cache's entries, a tensor's memory or a known value."""
        own = (mark for owner, _ in self._states.values() for mark in _marks(vars(owner)))
        return [*own, *self._outer_caches.marks()]

    def _kept(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = _alias(value, keeps_gradient=self._keeps_mode)
            return self._tensors[id(value)]
        if isinstance(value, MethodType):  # as a hook that collects features in its object
            self._kept(value.__self__, depth)
        is_module = isinstance(value, torch.nn.Module)
        if id(value) not in self._states and (is_module or (depth and _holds_settings(value))):
            state: dict[str, Any] = {}
            self._states[id(value)] = value, state
            state.update(copied(vars(value), lambda each: self._kept(each, _DEPTH if is_module else depth - 1)))
            if "training" in state and is_module and not self._keeps_mode:
                state["training"] = False
        return value


def _marks(value: Any) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set | deque | SimpleNamespace):
        entries = vars(value) if isinstance(value, SimpleNamespace) else value
        yield len(entries)
        for each in entries.values() if isinstance(entries, dict) else entries:
            yield from _marks(each)
    elif is_fake(value):
        yield storage_identity(value), repr(known_value(value))
    else:
        yield id(value)


def copy_state(module: torch.nn.Module) -> None:
    """A snapshot shares its tensors' memory, and `forward` may write to a counter or a cache."""
    for each in module.modules():
        for holder in (vars(each), vars(each).get("_buffers")):
            if isinstance(holder, dict):
                holder.update({name: x.clone() for name, x in holder.items() if type(x) is torch.Tensor})


def _holds_settings(value: object) -> bool:
    """The standard library's objects, such as loggers and queues, serve the whole process and are left alone."""
    is_own = type(value).__module__.partition(".")[0] not in sys.stdlib_module_names
    if is_own and not isinstance(value, type | Enum | type(sys)):
        return type(getattr(value, "__dict__", None)) is dict
    return type(value).__name__ == "Namespace" and not isinstance(value, SimpleNamespace)


def copied(value: Any, leaf: Callable[[Any], Any] = lambda each: each) -> Any:
    """New built-in containers and arrays, around what `leaf` makes of everything else."""
    kind = type(value)
    if kind in (dict, OrderedDict, defaultdict):
        entries = value.copy()
        for key, each in value.items():
            # Most of a module's attributes are tables of hooks, and empty.
            entries[key] = OrderedDict() if type(each) is OrderedDict and not each else copied(each, leaf)
        return entries
    if kind in (list, tuple):
        return kind(copied(each, leaf) for each in value)
    if kind is SimpleNamespace:
        return SimpleNamespace(**{name: _copied_leaf(each, leaf) for name, each in vars(value).items()})
    return _copied_leaf(value, leaf)


def _copied_leaf(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """An array that is too large to copy for each run is read-only there, so that a write is refused."""
    if not isinstance(value, np.ndarray):
        return copy.copy(value) if type(value) in (set, deque, bytearray, array) else leaf(value)
    if value.flags.writeable and value.nbytes <= _COPIED_BYTES:
        return value.copy(order="K")
    view = value.view()
    view.flags.writeable = False
    return view


def _alias(tensor: torch.Tensor, *, keeps_gradient: bool) -> torch.Tensor:
    """A second tensor on the same memory, which `half` and `to` on the module's parameter leave unchanged."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor
    with torch.inference_mode(tensor.is_inference()):  # only there may such a tensor require a gradient
        if type(tensor) is torch.nn.Parameter:
            alias: torch.Tensor = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
        else:
            alias = tensor.detach().requires_grad_(keeps_gradient and tensor.is_leaf and tensor.requires_grad)
    vars(alias).update(vars(tensor))
    return alias

"""Every tensor of one run of a model, with the node that made it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
from onnx import NodeProto

_IN_MEMORY = 1 << 28  # bytes, for all recordings together
_ALWAYS_IN_MEMORY = 1 << 12


class _OnDisk(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Store:
    """Keeps values in memory up to a limit, and the rest in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._held = file, 0

    def keep(self, value: Any) -> Callable[[], Any]:
        """Returns a function that gives the value back."""
        kept = self._written(value)
        return lambda: self._read(kept)

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """What is kept meanwhile must not be read afterwards."""
        held, end = self._held, self._file.seek(0, os.SEEK_END)
        yield
        self._held = held
        self._file.truncate(end)

    def _written(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._written, value))
        if not isinstance(value, np.ndarray):
            return value
        if value.nbytes <= _ALWAYS_IN_MEMORY or self._held + value.nbytes <= _IN_MEMORY or value.dtype.hasobject:
            self._held += value.nbytes
            return value.copy()  # the original may be changed later, or keep a session's whole arena alive
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(value).data)
        return _OnDisk(offset, value.dtype, value.shape)

    def _read(self, kept: Any) -> Any:
        if isinstance(kept, list):
            return list(map(self._read, kept))
        if not isinstance(kept, _OnDisk):
            return kept
        array = np.empty(kept.shape, kept.dtype)
        self._file.seek(kept.offset)
        self._file.readinto(array.data)  # type: ignore[attr-defined]
        return array


@contextmanager
def open_store() -> Iterator[Store]:
    with tempfile.TemporaryFile(prefix="shapewise-") as file:
        yield Store(file)


@dataclass(frozen=True, eq=False)
class Origin:
    """A node of an ONNX graph, or one call of a torch function."""

    name: str
    op_type: str
    inputs: tuple[str, ...] = ()
    module: str = ""
    line: str = ""  # as file:number
    proto: NodeProto | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Recorded:
    name: str
    origin: Origin | None  # None for an input
    load: Callable[[], Any] | None  # None where the value cannot be read, as in a type that numpy lacks
    shape: tuple[int, ...] | None  # None unless it is one array

    @property
    def op_type(self) -> str:
        return self.origin.op_type if self.origin else ""

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.origin.inputs if self.origin else ()

    @property
    def value(self) -> Any:
        return self.load() if self.load else None


@dataclass(eq=False)
class Recording:
    store: Store
    weight: Callable[[str], Any] = lambda name: None  # the value of a tensor that is stored in the model
    tensors: dict[str, Recorded] = field(default_factory=dict)  # in the order in which they were computed
    outputs: dict[str, str] = field(default_factory=dict)  # the tensor that each output is
    replaced: set[str] = field(default_factory=set)  # the tensors that were given another value
    failed: Origin | None = None  # the node at which the run ended

    def add(self, name: str, origin: Origin | None, value: Any) -> None:
        shape = value.shape if isinstance(value, np.ndarray) else None
        self.tensors[name] = Recorded(name, origin, None if value is None else self.store.keep(value), shape)

    def output(self, name: str) -> Recorded | None:
        found = self.tensors.get(self.outputs.get(name, ""))
        return found if found and found.load else None

    def computed_from(self, names: Iterable[str]) -> set[str]:
        sources, found = set(names), set()
        for name, tensor in self.tensors.items():
            if not sources.isdisjoint(tensor.inputs):
                sources.add(name)
                found.add(name)
        return found

"""A checkpoint's Source from the cache, with all that is later asked of its tracer.

Each entry answers one question, and its key holds the question with all that led to it. The first question is the
checkpoint's trace. A Source may then be asked for other settings of training, and its tracer about other sizes. Those
questions go to the cache too, and only a miss builds the model.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

from onnx import ModelProto

from shapewise.dims import Size
from shapewise.dims.solver.conditions import Clause
from shapewise.errors import LimitError, ModelError, ShapeError, UndecidedError, UsageError
from shapewise.io import trace_cache
from shapewise.io.checkpoint import Location
from shapewise.io.checkpoint_files import CheckpointFiles, read_files
from shapewise.io.headers import fetch_headers
from shapewise.io.hub import HubAddress, hub_endpoint
from shapewise.io.source import Source
from shapewise.io.trace_cache import store
from shapewise.io.trace_cache.customising import accept_imported_code, is_customised
from shapewise.io.trace_cache.encoding import EncodingError, decode, encode
from shapewise.io.trace_cache.faults import faults_seen, note_error
from shapewise.io.trace_cache.software import digest_of, software_key
from shapewise.io.traced import Traced
from shapewise.io.training import Training, TrainingStep

Data = dict[str, Any]

# A refusal of other sizes or settings is an answer too. A subclass comes before its base.
_REFUSALS = {kind.__name__: kind for kind in (ShapeError, LimitError, ModelError, UsageError, UndecidedError)}


def traced_once(location: Location, training: Training | None, trace: Callable[[CheckpointFiles], Source]) -> Source:
    """What `trace` gives for the checkpoint's files. Its errors are not kept, since they may be the machine's."""
    folder = store.user_store() if trace_cache.is_on.get() and not is_customised() else None
    if folder is None or (software := software_key()) is None:
        return trace(read_files(location))
    root = _Entry(folder, _Process(software), software)
    files = read_files(location, partial(_hub_headers, root))
    entry = root.then("checkpoint", files.digest, training)
    live = cache(partial(trace, files))
    if (data := entry.get()) is None:
        with root.process.tracing():
            source = live()
        if not (source.checkpoint and source.checkpoint.is_self_contained):
            return source
        entry.put(data := _data_of(source))
    return _Recalled(entry, location, live, data).source


class _Process:
    """Whether this process still answers as any other with the same keys would. A program may run long after a hit."""

    def __init__(self, software: str) -> None:
        self._software: str | None = software  # None once the answers are this process's own
        self._faults = faults_seen()

    @property
    def is_as_keyed(self) -> bool:
        return self._software is not None and faults_seen() == self._faults

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """A trace imports packages, which may set environment variables and add to `sys.path`. That is no change."""
        if self.is_as_keyed and (is_customised() or software_key() != self._software):
            self._software = None
        was_as_keyed, modules = self.is_as_keyed, len(sys.modules)
        try:
            yield
        except BaseException:  # such as Ctrl-C, which leaves a tracer in a state that no key describes
            self._software = None
            raise
        finally:
            if was_as_keyed and len(sys.modules) != modules:
                accept_imported_code()
                self._software = self._software and software_key()


@dataclass(frozen=True)
class _Entry:
    """The place of one answer."""

    folder: store.Store
    process: _Process
    key: str

    def then(self, *question: object) -> _Entry:
        """The place of the answer to a question that follows this one."""
        return replace(self, key=digest_of([self.key, encode(question)]))

    def get(self) -> Data | None:
        content = self.folder.get(self.key) if self.process.is_as_keyed else None
        with suppress(EncodingError):
            if content and isinstance(data := decode(content), dict):
                return data
        return None

    def put(self, data: Data) -> None:
        if self.process.is_as_keyed:
            with suppress(EncodingError):
                self.folder.put(self.key, encode(data))

    def answer(self, find: Callable[[], Data]) -> Data:
        if (data := self.get()) is None:
            with self.process.tracing():
                data = find()
            self.put(data)
        return data


def _hub_headers(root: _Entry, address: HubAddress, commit: str) -> list[bytes]:
    """A commit never changes, so its headers are fetched once. That it has none may be a fault of the server's."""
    key = root.then("headers", hub_endpoint(), str(replace(address, revision=commit))).key
    if lines := root.folder.get(key):
        return lines.split(b"\n")
    if headers := fetch_headers(address, commit):
        root.folder.put(key, b"\n".join(headers))
    return headers


def _data_of(source: Source) -> Data:
    """All but what is alive, and what comes from the checkpoint's address: a copy in another folder shares an entry."""
    proto = ModelProto()
    proto.CopyFrom(source.proto)
    proto.graph.name = ""
    return {
        "proto": proto,
        "formulas": source.formulas,
        "checkpoint": source.checkpoint and replace(source.checkpoint, address=""),
        "traced": source.traced and _fields_of(source.traced, without="tracer"),
        "step": source.step and _fields_of(source.step, without="again"),
    }


def _fields_of(record: Any, without: str) -> Data:
    return {each.name: getattr(record, each.name) for each in fields(record) if each.name != without}


def _outcome(find: Callable[[], object]) -> Data:
    try:
        return {"value": find()}
    except tuple(_REFUSALS.values()) as error:
        note_error(error)
        name = next(name for name, kind in _REFUSALS.items() if isinstance(error, kind))
        return {"refusal": name, "message": str(error)}


def _value_of(outcome: Data) -> Any:
    if "refusal" in outcome:
        raise _REFUSALS[outcome["refusal"]](outcome["message"])
    return outcome["value"]


class _Recalled:
    """A trace, and its `Tracer`. `live` makes the same trace with torch, and is called only on a miss.

    A live tracer's answer may depend on the paths that it has traced before. So the questions that changed it are part
    of each later key, and are put to a new live tracer before any other.
    """

    def __init__(
        self, entry: _Entry, location: Location, live: Callable[[], Source], data: Data, first: _Recalled | None = None
    ) -> None:
        self._start = self._latest = entry
        self._location, self._live, self._data = location, live, data
        self._first = first or self  # of a step: the one under the settings that the user gave
        self._changes: list[tuple[str, tuple[Any, ...]]] = []
        self._changes_made = 0  # of those, to the live tracer
        self._live_paths: list[Traced] = []  # in the order of `_paths`
        self._lock = threading.RLock()
        self._paths = [self._source_of(data)]

    @property
    def source(self) -> Source:
        return self._paths[0]

    def _source_of(self, data: Data) -> Source:
        proto = ModelProto()
        proto.CopyFrom(data["proto"])
        proto.graph.name = self._location.name
        return Source(
            proto,
            is_onnx=False,
            formulas=data["formulas"],
            checkpoint=data["checkpoint"] and replace(data["checkpoint"], address=self._location.address),
            traced=data["traced"] and Traced(self, **data["traced"]),
            step=data["step"] and TrainingStep(again=self._first.again, **data["step"]),
        )

    def again(self, training: Training) -> Source:
        """The step under other settings, with a tracer of its own."""

        @cache
        def live() -> Source:
            step = self._live().step
            assert step is not None
            return step.again(training)

        def find() -> Data:
            self._live()  # it has worked before, so its failure says nothing of these settings
            return _outcome(lambda: _data_of(live()))

        entry = self._start.then("again", training)
        data = _value_of(entry.answer(find))
        return _Recalled(entry, self._location, live, data, self).source

    # The Tracer

    def trace(
        self, sizes: Mapping[str, Size], near: Mapping[str, int], outputs: Sequence[str], *, as_numbers: bool = False
    ) -> Source:
        with self._lock:
            path = self._ask("trace", dict(sizes), dict(near), list(outputs), as_numbers)
            if isinstance(path, int):
                return self._paths[path]
            self._paths.append(self._source_of(path))
            return self._paths[-1]

    def runs(self, point: Mapping[str, int]) -> bool:
        return bool(self._ask("runs", dict(point)))

    def does_as_much(self, point: Mapping[str, int], other: Mapping[str, int]) -> bool:
        return bool(self._ask("does_as_much", dict(point), dict(other)))

    def integers(self) -> list[int]:
        return list(self._ask("integers"))

    def failing_region(self, point: Mapping[str, int]) -> list[Clause]:
        return list(self._ask("failing_region", dict(point)))

    @property
    def progress(self) -> object:
        return len(self._changes)

    def _ask(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            entry = self._latest.then(method, *arguments)
            outcome = entry.answer(partial(self._ask_live, method, arguments))
            if outcome["is_change"]:
                self._latest = entry
                self._changes.append((method, arguments))
            return _value_of(outcome)

    def _ask_live(self, method: str, arguments: tuple[Any, ...]) -> Data:
        if not self._live_paths:
            self._live_paths.append(self._revived())
        while self._changes_made < len(self._changes):
            if not self._call_live(*self._changes[self._changes_made])["is_change"]:
                raise self._changed()
        if len(self._live_paths) != len(self._paths):
            raise self._changed()
        return self._call_live(method, arguments)

    def _revived(self) -> Traced:
        """Where the code has changed since the hit, the new trace must at least be the old one."""
        source = self._live()
        is_same = self._start.process.is_as_keyed or _data_of(source)["proto"] == self._data["proto"]
        if source.traced is None or not is_same:
            raise self._changed()
        return source.traced

    def _changed(self) -> ModelError:
        return ModelError(f"{self._location.address} no longer runs as it did when it was analysed: analyse it again")

    def _call_live(self, method: str, arguments: tuple[Any, ...]) -> Data:
        tracer = self._live_paths[0].tracer
        before = tracer.progress, len(self._live_paths)
        outcome = _outcome(partial(self._trace_live if method == "trace" else getattr(tracer, method), *arguments))
        is_change = (tracer.progress, len(self._live_paths)) != before
        self._changes_made += is_change
        return outcome | {"is_change": is_change}

    def _trace_live(
        self, sizes: Mapping[str, Size], near: Mapping[str, int], outputs: Sequence[str], as_numbers: bool
    ) -> int | Data:
        """The number of a path that is known, or else the new one, finished as the first was."""
        source = self._live_paths[0].tracer.trace(sizes, near, outputs, as_numbers=as_numbers)
        assert source.traced is not None
        if source.traced in self._live_paths:
            return self._live_paths.index(source.traced)
        data = _data_of(self._live().with_trace(source))
        self._live_paths.append(source.traced)
        return data

"""`bench`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

from shapewise.analysis.derivation import WhatIf
from shapewise.api.analysis import analyze
from shapewise.api.optimizing import Optimized
from shapewise.cost.devices import read_device
from shapewise.errors import ShapeError, UsageError, blamed_on, import_extra
from shapewise.results.bench.result import Bench
from shapewise.results.bench.workload import LETTERS, Entrant, Workload
from shapewise.units import read_share

_LONGEST = 3600


def bench(
    a: object,
    b: object = None,
    *,
    at: Mapping[str, object] | None = None,
    inputs: Mapping[str, object] | None = None,
    padding: float | str | None = None,
    device: str | None = None,
    seconds: float = 10,
) -> Bench:
    """Measure the time and the memory of one ONNX model, or of two in turn, in onnxruntime with its default options.

    Each is given as for `analyze`, or as an Analysis, with its sizes, or as an Optimized. Both get the same inputs.
    `at` and `inputs` must settle every size between them. In `inputs` an array is fed as it is, and a tuple is a shape.
    The other inputs are made up, and `padding`, such as 0.5, is the share of their masks that is padding.
    `device`, as for `Analysis.latency`, adds a lower bound. The timing takes about `seconds`, or more for a slow model.
    """
    if not isinstance(at, Mapping | None) or not isinstance(inputs, Mapping | None):
        raise UsageError("at and inputs are mappings, such as {'batch': 1} and {'x': array}")
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 <= float(seconds) <= _LONGEST:
        raise UsageError(f"seconds must be a number from 0 to {_LONGEST}, not {seconds!r}")
    share = None if padding is None else read_share(padding)
    import_extra("onnxruntime", "check")
    entrants = [_entrant(a, "")] if b is None else list(map(_entrant, (a, b), LETTERS))
    if b is not None and entrants[0].name == entrants[1].name:  # every export is a model.onnx in its own folder
        entrants = [replace(each, name=each.model.source.title) for each in entrants]
    workload = Workload(entrants, at or {}, dict(inputs or {}), share)
    return Bench(workload, None if device is None else read_device(str(device)), float(seconds))


def _entrant(given: object, letter: str) -> Entrant:
    if isinstance(given, Optimized):
        return Entrant(given.after.inner, f"{given.inner.source.name}, optimised", letter)
    with blamed_on(os.fsdecode(given) if isinstance(given, str | os.PathLike) else letter or "the model", ShapeError):
        model = analyze(given).inner
    model.source.require_onnx("measuring in onnxruntime")
    if model.derivation.what_if != WhatIf():
        raise UsageError("a measurement is of the model as it is written, so it takes no what-if such as with_dtype")
    return Entrant(model, model.source.name, letter)

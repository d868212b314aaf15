"""`compare`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shapewise.analysis.derivation import WhatIf
from shapewise.analysis.loading import checkpoint_at, load_any
from shapewise.api.analysis import Analysis, analyze
from shapewise.api.optimizing import Optimized
from shapewise.errors import ShapeError, UsageError, import_extra
from shapewise.io.checkpoint import Location
from shapewise.results.compare.result import Compare
from shapewise.results.compare.sides import ModuleSide, OnnxSide, Side
from shapewise.runtime.terms import read_tolerance


def compare(
    a: object,
    b: object,
    *,
    inputs: Mapping[str, object] | None = None,
    at: Mapping[str, object] | None = None,
    tolerance: float | None = None,
) -> Compare:
    """Run two models on the same inputs, and find the first tensor from which a difference in their outputs comes.

    Each is an ONNX model, given as for `analyze`, or as an Analysis or an Optimized. One may be a torch module,
    or a checkpoint, which is called as `export` calls it.
    In `inputs` an array or a torch tensor is fed as it is, a tuple is a shape, and any other argument of a module's
    `forward` is passed on. The other inputs are made up, at the sizes of `at` or else at a few.
    `tolerance` replaces the error that is allowed for floats, which is relative to an element's and a typical size.
    """
    if not isinstance(at, Mapping | None) or not isinstance(inputs, Mapping | None):
        raise UsageError("at and inputs are mappings, such as {'batch': 1} and {'x': array}")
    tolerance = read_tolerance(tolerance)
    models, given = {"A": a, "B": b}, {name: _without_torch(value) for name, value in (inputs or {}).items()}
    checkpoints = {letter: found for letter, each in models.items() if (found := checkpoint_at(each, "export"))}
    import_extra("onnxruntime", "export" if checkpoints else "check")
    in_torch = {*checkpoints, *(letter for letter, each in models.items() if _is_module(each))}
    in_onnx = {letter: _onnx_side(letter, each) for letter, each in models.items() if letter not in in_torch}
    if not in_onnx:
        raise UsageError("one of the two must be an ONNX model: torch.testing.assert_close compares two modules")
    if not any(side.model for side in in_onnx.values()):
        with (side := next(iter(in_onnx.values()))).blamed():
            analyze(side.source)  # it says why the model cannot run
    sides: dict[str, Side] = dict(in_onnx)
    for letter in models.keys() - in_onnx:
        (export,) = in_onnx.values()
        settings = {name: x for name, x in given.items() if name not in export.names and not isinstance(x, np.ndarray)}
        module, title = models[letter], type(models[letter]).__name__
        if checkpoint := checkpoints.get(letter):
            module, title = _checkpoint_like(export, checkpoint), checkpoint.address
        sides[letter] = ModuleSide(letter, title, module, {name: (inputs or {})[name] for name in settings})
        given = {name: value for name, value in given.items() if name not in settings}
    return Compare(sides["A"], sides["B"], at or {}, given, tolerance)


def _checkpoint_like(export: OnnxSide, checkpoint: Location) -> object:
    import_extra("torch", "export")
    from shapewise.exporting.architectures import module_like

    graph = export.source.proto.graph
    return module_like({each.name for each in (*graph.input, *graph.output)}, checkpoint)


def _is_module(model: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    return torch is not None and isinstance(model, torch.nn.Module)


def _without_torch(value: Any) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from shapewise.torch.running import as_array

        return as_array(value)
    return value


def _onnx_side(letter: str, given: object) -> OnnxSide:
    if isinstance(given, Optimized):
        return OnnxSide(letter, f"{given.inner.source.name}, optimised", given.after.inner.source, given.after.inner)
    source = given.inner.source if isinstance(given, Analysis) else load_any(given)
    source.require_onnx("comparing")
    try:
        model = analyze(given if isinstance(given, Analysis) else source).inner
    except ShapeError:  # a run will show where it fails
        model = None
    if model and model.derivation.what_if != WhatIf():
        raise UsageError("a comparison is of the models as they are written, so it takes no what-if such as with_dtype")
    return OnnxSide(letter, source.title, source, model)

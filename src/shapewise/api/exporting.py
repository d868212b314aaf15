"""`export`, and its result."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import Aliased, read_ranges, read_sizes
from shapewise.api.analysis import Analysis
from shapewise.api.optimizing import Optimized, list_rules, optimize
from shapewise.dims import symbol
from shapewise.errors import UsageError, import_extra
from shapewise.exporting.companions import Placement, model_file_for, require_room_for
from shapewise.graph.metadata import COMPANIONS, write_entries
from shapewise.runtime.terms import Terms
from shapewise.runtime.varied import Arrays

if TYPE_CHECKING:
    from shapewise.exporting.exporter import Export


class Exported(Optimized):
    """`export` has the comparison of torch with the model before it was optimised, and `verification` the next one.

    After `save`, `path` is the model's file. `copied` names the checkpoint's files beside it, and `not_copied` those
    whose names other files had taken.
    """

    def __init__(self, optimized: Optimized, export: Export) -> None:
        super().__init__(replace(optimized.inner, reports=[export.report, *optimized.inner.reports]))
        self.export, self._companions = export.report, export.companions
        self.path: Path | None = None
        self.copied: list[str] = []
        self.not_copied: list[str] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file, or as model.onnx in a folder, with a checkpoint's configuration and tokenizer."""
        require_room_for(file := model_file_for(path, self.export.part))
        placement = Placement(self._companions, file)
        write_entries(self.inner.source.proto, {COMPANIONS: placement.record})
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {file}: {error.strerror}") from None
        super().save(file)
        placement.write()
        self.path, self.not_copied = file, placement.taken
        self.copied = [name for name in self._companions if name not in self.not_copied]

    def written(self) -> dict[str, Any]:
        return {**super().written(), "copied": self.copied, "not_copied": self.not_copied}


def export(model: object, inputs: object = None, *, part: str | None = None, **options: Any) -> Exported:
    """Export to ONNX, lint, optimise, and verify against torch at several sizes.

    `model` is a checkpoint's folder, `hf://owner/repo`, or an nn.Module. A module needs `inputs`, as for `analyze`,
    unless it is one of transformers'. They may also be a list of example calls: axes in which those differ are dynamic.
    `part` is "encoder" or "decoder", for an encoder-decoder with its KV cache. The options are those of `optimize`, but
    `verify` is on unless it is False.

    Raises ShapeError where the module bakes a size in, and VerificationError where the result differs from torch.
    """
    options = {"verify": True, **options}
    made = unoptimized(model, inputs, part, options, lambda _: options["verify"])
    options |= {key: made.report.not_fixed(options.get(key) or {}) for key in ("at", "fix")}
    return Exported(optimize(Analysis(made.model), **options), made)


def unoptimized(
    model: object, inputs: object, part: str | None, options: Mapping[str, Any], verify: Callable[[Analysis], object]
) -> Export:
    """`options` are those of `optimize`. What can be checked of them is checked before the long work.

    `verify` gives that argument once the export's inputs are known.
    """
    inspect.signature(optimize).bind(model, **options)
    list_rules(options.get("rules", "default"), target=options.get("target", "onnx"))
    at, fix = options.get("at") or {}, options.get("fix") or {}
    if not isinstance(at, Mapping) or not isinstance(fix, Mapping):
        raise UsageError("at and fix are mappings, such as {'batch': 1}")
    if part and options.get("shared_cache"):
        raise UsageError("a shared cache is for decoders alone, and not for a part of an encoder-decoder")
    for package in ("torch", "onnxscript", "onnxruntime"):
        import_extra(package, "export")
    terms = Terms.read(options["verify"], options.get("tolerance"))
    from shapewise.exporting.exporter import OPSETS, ExportRequest, exported

    if not isinstance(opset := options.get("opset") or OPSETS[-1], int) or opset < OPSETS[0]:
        raise UsageError(f"torch exports opsets from {OPSETS[0]} on, and not {opset!r}")

    def arrays(made: SizedModel) -> Arrays:
        own = Terms.read(verify(Analysis(made)), None)
        return own.arrays if own else {}

    fixed = partial(_numbers, at=at, fix=fix)
    return exported(ExportRequest(model, inputs, part, min(opset, OPSETS[-1]), terms, fixed, arrays))


def _numbers(names: list[str], at: Mapping[str, object], fix: Mapping[str, object]) -> dict[str, int]:
    """The sizes of `fix` that are numbers. They are traced as such, so that the module may bake them in."""
    free = Aliased({name: symbol(name, 0) for name in names}, {})
    numbers = {name: size for name, size in read_sizes(fix, free).items() if isinstance(size, int)}
    ranges, single = read_ranges(at, free)
    for name, size in (ranges | read_sizes(single, free)).items():
        if numbers.get(name, size) != size:
            raise UsageError(f"{name} is fixed to {fix[name]}, so it cannot be judged at {at[name]}")
    return numbers

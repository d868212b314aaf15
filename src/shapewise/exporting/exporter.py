"""One export: convert, lint, and hold the result against torch. The optimiser takes over from there."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import LazyModel
from shapewise.analysis.loading import checkpoint_at
from shapewise.analysis.sizes import spelt
from shapewise.errors import ModelError, ShapeError, ShapewiseError, UsageError, VerificationError
from shapewise.exporting.agreement import agreement
from shapewise.exporting.architectures import exportable_of
from shapewise.exporting.cases import BranchError, Cases, cases_for
from shapewise.exporting.conversion import BakedError, converted
from shapewise.exporting.exportable import Exportable, Point
from shapewise.exporting.modules import CalledModule
from shapewise.exporting.repeats import RepeatedLayers
from shapewise.exporting.storing import declare_outputs, stored
from shapewise.exporting.weights import Loading, load_checkpoint
from shapewise.results.export import ExportReport
from shapewise.results.lint import Finding
from shapewise.rewrite.reshaping.diagnosis import lint_of
from shapewise.runtime.resident import release_freed_memory
from shapewise.runtime.terms import Terms
from shapewise.runtime.varied import Arrays
from shapewise.torch.patches.lowering import is_transformers_model, unwrapped
from shapewise.torch.recording import SizeTest

OPSETS = range(18, 21)  # torch's exporter writes none before, and from 23 on it hides attention from our rules
_FEW_BRANCHES = 3
_READABLE = 60  # characters. Longer requirements are left to `lint`


@dataclass(frozen=True)
class ExportRequest:
    model: object
    inputs: object
    part: str | None
    opset: int
    terms: Terms | None  # None where nothing is to be run
    fixed: Callable[[list[str]], Point]  # given the symbols, those to trace as numbers
    arrays: Callable[[SizedModel], Arrays]  # given the export, the user's own inputs for it


class Export(NamedTuple):
    model: SizedModel
    report: ExportReport
    companions: Mapping[str, bytes]  # a checkpoint's configuration and tokenizer, by file name


class _Plan(NamedTuple):
    """How one attempt traces the module."""

    repeats_layers: bool
    example: Point | None = None
    fixed: Point = MappingProxyType({})  # beside those that the user fixed
    note: str = ""


def exported(request: ExportRequest) -> Export:
    """After a failure it tries other traces. If they all fail, the first error stands."""
    exporter, plan = _Exporter(request), _Plan(repeats_layers=request.terms is not None)
    try:
        return exporter.attempt(plan)
    except (ShapeError, ModelError, VerificationError) as error:
        if made := exporter.from_other_sides(error, plan) or exporter.at_stated_sizes(error, plan):
            return made
        raise


class _Exporter:
    def __init__(self, request: ExportRequest) -> None:
        self._request = request
        # Of the last trace:
        self._example: Point = {}
        self._stated: Point = {}
        self._branches = 0
        self._repeated: Mapping[str, str] = {}  # the layers that it left out

    def attempt(self, plan: _Plan) -> Export:
        try:
            return self._verified(plan)
        except (BakedError, BranchError):
            raise
        except (ModelError, VerificationError):
            if not self._repeated:
                raise
        return self._verified(plan._replace(repeats_layers=False))

    def from_other_sides(self, error: ShapewiseError, plan: _Plan) -> Export | None:
        """The other side of a test may be the general one, as after `if length % 8: pad`."""
        if self._stated and self._branches > _FEW_BRANCHES:  # such traces are long, and seldom general
            return None
        moved: set[str] = set()
        while isinstance(error, BranchError) and error.other_side and not error.symbols <= moved:
            moved |= error.symbols
            try:
                example = {**self._example, **{name: error.other_side[name] for name in error.symbols}}
                return self.attempt(plan._replace(example=example))
            except ShapewiseError as later:
                error = later
        return None

    def at_stated_sizes(self, error: ShapewiseError, plan: _Plan) -> Export | None:
        """Nobody asked for the size of a checkpoint's image to be dynamic."""
        reason, symbols = "its export fails with other sizes", self._stated.keys()
        if isinstance(error, BakedError | BranchError):
            reason = f"{error.line} bakes that size in"
            if not error.symbols <= symbols:
                return None
        note = f"It takes only its configuration's {spelt(self._stated)}, since {reason}"
        with suppress(ShapewiseError):
            return self.attempt(plan._replace(fixed=self._stated, note=note)) if symbols else None
        return None

    def _verified(self, plan: _Plan) -> Export:
        export, cases = self._traced(plan)
        gc.collect()
        release_freed_memory()
        if (terms := self._request.terms) is None:
            return export
        verification = agreement(export.model.source, cases, terms.tolerance)
        return export._replace(report=replace(export.report, verification=verification))

    def _traced(self, plan: _Plan) -> tuple[Export, Cases]:
        """Nothing of torch's outlives this, so its weights are freed before onnxruntime loads its own."""
        request = self._request
        exportable, checkpoint = _opened(request)
        fixed = {**plan.fixed, **request.fixed(list(exportable.example))}
        exportable.fix(fixed)
        self._example = exportable.example = dict(plan.example or exportable.example)
        layers = RepeatedLayers(exportable.module) if plan.repeats_layers else None
        self._stated = exportable.stated if fixed.keys().isdisjoint(exportable.stated) else {}
        self._repeated = layers.templates if layers else {}
        result = converted(exportable, request.opset, layers)
        self._branches = len({each.line for each in result.tests if each.is_branch})
        source = stored(result.model, checkpoint.name, exportable.inputs, result.outputs)
        if made_up := sorted(checkpoint.missing & {each.name for each in source.proto.graph.initializer}):
            self._repeated = {}  # another trace would not help
            lacking = f"{checkpoint.name} has no weights for {made_up[0]}{' and more' * (len(made_up) > 1)}"
            raise ModelError(f"{lacking}, which {exportable.name} needs: check `architectures` in its config.json")
        model: SizedModel = LazyModel(source)
        declare_outputs(model)
        findings = _linted(model, result.tests)
        cases = Cases(unchecked=list(_unverified(result.tests)))
        if request.terms:
            judge = partial(agreement, source, tolerance=request.terms.tolerance)
            cases = cases_for(exportable, result, model, request.arrays(model), judge)
        warnings = list(filter(None, [plan.note, *checkpoint.notes, *exportable.notes, *cases.unchecked]))
        report = ExportReport(exportable.name, request.part, exportable.example, fixed, findings, warnings)
        return Export(model, report, checkpoint.companions), cases


def _linted(model: SizedModel, tests: Iterable[SizeTest]) -> list[str]:
    """What the export needs of its inputs. The rest of lint's notes are about its insides."""
    lint = lint_of(model)
    for defect in (each for each in lint.defects if each.kind == "pinned"):
        place = next((each.line for each in tests if not each.is_branch), f"node {defect.node!r}")
        raise ShapeError(f"the export bakes in a size at {place}: {defect.problem}", node=defect.node)

    def is_for_callers(note: Finding) -> bool:
        if note.requirement is None:
            return note.kind in ("values", "limit")
        return len(note.problem) <= _READABLE and set(model.symbols) >= set(note.requirement.symbols)

    return [each.problem for each in (*lint.defects, *filter(is_for_callers, lint.notes))]


def _opened(request: ExportRequest) -> tuple[Exportable, Loading]:
    model, has_inputs = request.model, request.inputs is not None
    if isinstance(model, torch.nn.Module):
        model = unwrapped(model)
        if not has_inputs and is_transformers_model(model):
            return exportable_of(model, request.part), Loading(type(model).__name__)
        if request.part:
            raise UsageError("a part goes with a transformers encoder-decoder, and without `inputs`")
        return CalledModule(model, request.inputs), Loading(type(model).__name__)
    if (location := checkpoint_at(model, "export")) is None:
        raise ModelError(
            f"cannot export {model!r:.200}: give an nn.Module, a folder with config.json, or hf://owner/repo"
        )
    if has_inputs:
        raise UsageError("inputs go with an nn.Module: those of a checkpoint follow from its configuration")
    loaded, loading = load_checkpoint(location)
    return exportable_of(loaded, request.part), loading


def _unverified(tests: Iterable[SizeTest]) -> Iterator[str]:
    yield "It was not compared with torch"
    for line in dict.fromkeys(each.line for each in tests):
        yield f"It follows one side of the test of a size at {line}"

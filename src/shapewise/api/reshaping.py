"""`reshape`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from shapewise.analysis import SizedModel
from shapewise.api.analysis import analyze
from shapewise.api.optimizing import Optimized
from shapewise.errors import UsageError
from shapewise.graph.records import Graph
from shapewise.results.optimization import Optimization, Reshaping
from shapewise.rewrite.reshaping.doubts import Choices
from shapewise.rewrite.reshaping.repairing import repaired
from shapewise.rewrite.reshaping.request import request_of
from shapewise.rewrite.reshaping.reshaper import followable, reshaped
from shapewise.runtime.terms import Terms


def reshape(
    model: object,
    inputs: Mapping[str, Sequence[int | str]] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    values: Mapping[str, object] | None = None,
    keep: str | Iterable[str] = (),
    follow: str | Iterable[str] = (),
    verify: bool | Mapping[str, object] = False,
    tolerance: float | None = None,
) -> Optimized:
    """A copy of a model with other input shapes, in which each dimension is a size or a name.

    `rename` gives symbols other names, and `values` turns inputs into constants. `verify` and `tolerance` are as for
    `optimize`, and `verify` also compares a new batch with its rows.

    Raises DoubtError where constants may or may not stand for an old size. `keep` and `follow` settle those, by the
    names of their nodes or with "all". Raises ShapeError, naming the node, where a size cannot be freed.
    """
    if not all(isinstance(each, Mapping | None) for each in (inputs, rename, values)):
        raise UsageError("inputs, rename and values are mappings, such as {'x': ('batch', 3, 224, 224)}")
    if not (inputs or rename or values):
        raise UsageError("nothing to change: give an input's shape, a new name or a value")
    general = analyze(model).inner.as_written
    request = request_of(general, inputs or {}, rename or {})
    choices = _choices(general, keep, follow)
    return _with_idle_names(reshaped(general, request, values or {}, choices, Terms.read(verify, tolerance)), choices)


def repair(
    model: object,
    *,
    at: Mapping[str, object] | None = None,
    keep: str | Iterable[str] = (),
    follow: str | Iterable[str] = (),
    verify: bool | Mapping[str, object] = False,
    tolerance: float | None = None,
) -> Optimized:
    """A copy of a model without the defects that `lint` finds.

    `at` has the sizes that it was exported at, for where the model does not show them. The other options and the
    errors are those of `reshape`.
    """
    general = analyze(model).inner.as_written
    sized = general.at(at) if at else general
    sized.require_no_ranges("an export")
    exported = {name: int(size) for name, size in sized.sizes.items()}
    choices = _choices(general, keep, follow)
    return _with_idle_names(repaired(general, exported, choices, Terms.read(verify, tolerance)), choices)


def _choices(model: SizedModel, keep: object, follow: object) -> Choices:
    """A doubt may lie in a local function, whose nodes get their names when it is inlined."""
    has_functions = model.source.is_onnx and model.source.proto.functions and (keep or follow)
    models = [model, followable(model, has_lengths=True)[0]] if has_functions else [model]
    return Choices.of(
        keep, follow, {*model.outputs, *(name for each in models for name in _node_names(each.program.graph))}
    )


def _with_idle_names(result: Optimization, choices: Choices) -> Optimized:
    report = result.report(Reshaping)
    if report and (idle := choices.named - {each.node for each in report.settled}):
        note = f"there is no doubt at {', '.join(map(repr, sorted(idle)))}, so naming it changed nothing"
        result.reports = [replace(report, notes=(*report.notes, note))]
    return Optimized(result)


def _node_names(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield node.name
        for body in node.signature.bodies.values():
            yield from _node_names(body)

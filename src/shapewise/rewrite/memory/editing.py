"""What both tilers do around their own nodes: finding the places to try, and checking the result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.analysis.lazy import opset_of
from shapewise.dims import Size, maximum
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import atoms_of
from shapewise.errors import LimitError, UsageError
from shapewise.graph.dtypes import FLOAT16
from shapewise.graph.records import Node
from shapewise.infer.derive import certain_trace
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.results.optimization import TiledRegion
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.memory.body_checks import check_bodies
from shapewise.rewrite.memory.places import Place, places_in
from shapewise.rewrite.memory.runs import runs_in
from shapewise.rewrite.memory.tiled import Tiled
from shapewise.rewrite.options import FIRST_OPSET

_NONEMPTY_KEY = "shapewise.nonempty"  # in the model's metadata: the symbols that must be at least 1


def places_to_try(whole: Tiled) -> Iterator[list[Place]]:
    """For up to two traces. Sizes that may be 0 can hide an axis in a long formula, so the second excludes 0."""
    general, shapes = whole.model, list[Shape | None]()
    if opset_of(general) < FIRST_OPSET:
        raise UsageError(f"tiling needs opset {FIRST_OPSET}: give --opset {FIRST_OPSET}, or a later one")
    with suppress(LimitError):
        places = places_in(whole.sized, certain_trace(general.program))
        shapes += {fact.dims for place in places for fact in place.flow.facts.values()}
    if shapes:
        yield places
    atoms = (atom for shape in shapes for size in shape or () for atom in atoms_of(size))
    if not shapes or Extreme in map(type, atoms):
        nonempty = {name for fact in general.trace.outputs for name in emptying(fact.dims or ())}
        if nonempty := nonempty & set(general.symbols):
            yield places_in(whole.sized, certain_trace(general.program, nonempty), nonempty)


def finished(
    editor: Editor,
    whole: Tiled,
    main: Place,
    edited: Collection[Place],
    regions: Iterable[TiledRegion],
    variant: Callable[[], SizedModel],
) -> Tiled:
    """`whole` with these regions tiled too. Raises Rejected, or DroppedChecks if tiles would accept invalid sizes."""
    if nonempty := tuple(sorted({*main.flow.nonempty, *whole.nonempty})):
        editor.metadata[_NONEMPTY_KEY] = ",".join(nonempty)
    model = named_as(whole.model, editor.finish(partial(check_bodies, whole.model, main.flow, edited)))
    regions, variants = (*whole.regions, *regions), (*whole.variants, variant)
    return replace(whole, model=model, regions=regions, nonempty=nonempty, variants=variants)


def kept_in_its_type(editor: Editor, part: ir.Value, of: Tensor) -> ir.Value:
    """For a part that a body gathers from a whole tensor.

    onnxruntime runs a lone float16 node among float kernels in float too, and would cast the whole for each part.
    """
    return editor.add("Reshape", part, [0] * of.rank) if of.dtype == FLOAT16 else part


def bar(places: Sequence[Place], nodes: Collection[Node]) -> bool:
    """Keep these nodes whole from now on. False where they all were already."""
    flows = [(place.flow, node) for place in places for node in nodes if node in place.flow.position]
    is_new = any(node.index not in flow.barred for flow, node in flows)
    for flow, node in flows:
        flow.barred.add(node.index)
    return is_new


def length_of(model: SizedModel, place: Place, name: str, axis: int) -> Size:
    """An axis as users know it, in its longest iteration. There is no formula where only an empty input reaches it."""
    runs = (run for run in runs_in(model) if run.trace.graph is place.flow.trace.graph)
    lengths = [length for run in runs if (shape := run.trace.facts[name].dims) for length in run.at_ends(shape[axis])]
    return maximum(*lengths) if lengths else place.shapes[name][axis]

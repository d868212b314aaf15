"""For `--skip-padding`: outputs that show padded positions become 0 there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.analysis.roles.masks import HIDING
from shapewise.analysis.roles.record import ADDITIVE
from shapewise.graph.dtypes import BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.rules.attention.bias import scalar

_TYPES = (FLOAT, FLOAT16, DOUBLE, INT32, INT64, BOOL)


def places_to_zero(grid: Grid, output: str) -> list[Place]:
    """Where an output has the batch and the tokens as axes of their own."""
    places = grid.places.get(output, ()) if grid.flow.facts[output].dtype in _TYPES else ()
    return [place for place in places if place.token and all(part.is_whole for part in place.parts)]


def zeroed(model: SizedModel, mask: str, padding: str, outputs: Mapping[str, Sequence[Place]], key: str) -> SizedModel:
    """`padding` is the mask's value that means padding. The metadata lists the outputs under `key`."""
    editor = Editor(model, model.trace)
    editor.go_to(model.program.graph, f"{mask}/is_real")
    is_real = _is_real(editor, mask, padding)
    for name, places in outputs.items():
        editor.go_to(model.program.graph, f"{name}/real")
        dtype, rank = model.dtype(name), len(model.shape(name) or ())
        keep = reduce(partial(editor.add, "And"), (_laid_out(editor, is_real, place, rank) for place in places))
        new = (
            editor.add("And", keep, name)
            if dtype == BOOL
            else editor.add("Where", keep, name, scalar(editor, 0, dtype))
        )
        editor.replace_output(list(model.outputs).index(name), new)
    editor.metadata[key] = ",".join(outputs)
    return editor.finish()


def _is_real(editor: Editor, mask: str, padding: str) -> ir.Value:
    if padding == ADDITIVE:
        return editor.add("Greater", editor.cast(editor.value(mask), FLOAT), HIDING / 2)
    is_set = editor.cast(editor.value(mask), BOOL)
    return is_set if padding == "0" else editor.add("Not", is_set)


def _laid_out(editor: Editor, flags: ir.Value, place: Place, rank: int) -> ir.Value:
    batch, token = (part.axis for part in place.parts)
    flags = flags if batch < token else editor.add("Transpose", flags)
    others = [axis for axis in range(rank) if axis not in (batch, token)]
    return editor.add_with_axes("Unsqueeze", flags, others) if others else flags

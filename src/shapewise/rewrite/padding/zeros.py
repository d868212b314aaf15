"""For `--skip-padding`: outputs that show padded positions become 0 there."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial, reduce

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.analysis.roles.record import ADDITIVE
from shapewise.graph.dtypes import BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.padding.kept import HIDDEN
from shapewise.rewrite.padding.needs import Needs
from shapewise.rewrite.rules.attention.bias import scalar

_TYPES = (FLOAT, FLOAT16, DOUBLE, INT32, INT64, BOOL)


def places_to_zero(grid: Grid, needs: Needs, paddings: Mapping[str, str | None], output: str) -> dict[Place, str]:
    """Where an output has the batch and the tokens as axes of their own, each with the one mask of those tokens."""
    flow, found = grid.flow, {}
    for place, inputs in grid.places.get(output, {}).items() if flow.facts[output].dtype in _TYPES else ():
        masks = {mask for name in inputs for mask in needs.masks_of.get(name, ())}
        if len(masks) == 1 and place.token and all(part.is_whole for part in place.parts):
            (mask,) = masks
            if paddings.get(mask) and flow.dims(mask) == flow.dims(grid.like):
                found[place] = mask
    return found


def zeroed(
    model: SizedModel, outputs: Mapping[str, Mapping[Place, str]], paddings: Mapping[str, str | None], key: str
) -> SizedModel:
    """`paddings` has each mask's value that means padding. The metadata lists the outputs under `key`."""
    editor = Editor(model, model.trace)
    is_real = cache(lambda mask: _is_real(editor, mask, paddings[mask]))
    for name, masks in outputs.items():
        editor.go_to(model.program.graph, f"{name}/real")
        dtype, rank = model.dtype(name), len(model.shape(name) or ())
        flags = (_laid_out(editor, is_real(mask), place, rank) for place, mask in masks.items())
        keep = reduce(partial(editor.add, "And"), flags)
        if dtype == BOOL:
            new = editor.add("And", keep, name)
        else:
            new = editor.add("Where", keep, name, scalar(editor, 0, dtype))
        editor.replace_output(list(model.outputs).index(name), new)
    editor.metadata[key] = ",".join(outputs)
    return editor.finish()


def _is_real(editor: Editor, mask: str, padding: str | None) -> ir.Value:
    if padding == ADDITIVE:
        return editor.add("Greater", editor.cast(editor.value(mask), FLOAT), HIDDEN)
    is_set = editor.cast(editor.value(mask), BOOL)
    return is_set if padding == "0" else editor.add("Not", is_set)


def _laid_out(editor: Editor, flags: ir.Value, place: Place, rank: int) -> ir.Value:
    batch, token = (part.axis for part in place.parts)
    flags = flags if batch < token else editor.add("Transpose", flags)
    others = [axis for axis in range(rank) if axis not in (batch, token)]
    return editor.add_with_axes("Unsqueeze", flags, others) if others else flags

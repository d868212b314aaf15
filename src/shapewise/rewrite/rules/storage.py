"""What no output needs, and weights that the model has twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from hashlib import sha256
from typing import cast

import numpy as np
import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, is_read
from shapewise.rewrite.engine.workspace import content_of


@rule("DeadCode", whole_graph=True)
def dead_code(edit: Edit) -> Replacements:
    """Remove nodes and initializers that no output needs."""
    unread = [node.outputs[0] for node in edit.graph if node.outputs and not any(map(is_read, node.outputs))]
    return dict.fromkeys([*unread, *(x for x in edit.initializers if edit.is_constant(x) and not is_read(x))])


@rule("DuplicateInitializer", whole_graph=True)
def duplicate_initializer(edit: Edit) -> Replacements:
    """Keep one copy of weights that are equal."""
    refusals: list[Refusal] = []

    def split(groups: Iterable[list[ir.Value]], key: Callable[[Edit, ir.Value], Hashable]) -> list[list[ir.Value]]:
        parts: dict[Hashable, list[ir.Value]] = {}
        for at, group in enumerate(groups):
            for value in group:
                try:
                    parts.setdefault((at, _kept(edit, value, key)), []).append(value)
                except Refusal as refusal:
                    refusals.append(refusal)
        return [part for part in parts.values() if len(part) > 1]

    alike = [[value for value in edit.initializers if edit.is_constant(value) and not value.is_graph_output()]]
    for key in (_type_and_shape, Edit.leading_bytes, _digest):  # the cheapest first
        alike = split(alike, key)
    replacements: Replacements = {value: first for first, *others in alike for value in others if is_read(value)}
    if refusals and not replacements:
        raise refusals[-1]
    return replacements


def _kept(edit: Edit, value: ir.Value, key: Callable[[Edit, ir.Value], Hashable]) -> Hashable:
    """Kept with the value, so that a weight is read once and not in every sweep."""
    notes = value.meta
    if key.__name__ not in notes:
        notes[key.__name__] = key(edit, value)
    return cast(Hashable, notes[key.__name__])


def _type_and_shape(edit: Edit, value: ir.Value) -> Hashable:
    return edit.fact(value).dtype, edit.fact(value).dims


def _digest(edit: Edit, value: ir.Value) -> Hashable:
    array = np.asarray(edit.constant(value))
    return content_of(array) if array.dtype.kind == "O" else sha256(array.reshape(-1).view("u1").data).digest()

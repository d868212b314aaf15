"""What no output needs, and weights that the model has twice."""

from __future__ import annotations

from collections.abc import Hashable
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
    alike: dict[Hashable, list[ir.Value]] = {}
    for value in edit.initializers:
        if edit.is_constant(value) and not value.is_graph_output():
            alike.setdefault((edit.fact(value).dtype, edit.fact(value).dims), []).append(value)
    replacements: Replacements = {}
    missing = None
    for values in (values for values in alike.values() if len(values) > 1):
        first: dict[Hashable, ir.Value] = {}
        for value in values:
            try:
                original = first.setdefault(_digest(edit, value), value)
            except Refusal as refusal:
                missing = refusal
                continue
            if original is not value and is_read(value):
                replacements[value] = original
    if missing and not replacements:
        raise missing
    return replacements


def _digest(edit: Edit, value: ir.Value) -> Hashable:
    """Kept with the value, so that a weight is read once and not in every pass."""
    if "digest" not in value.meta:
        array = np.asarray(edit.constant(value))
        is_text = array.dtype.kind == "O"
        value.meta["digest"] = content_of(array) if is_text else sha256(array.reshape(-1).view("u1").data).digest()
    return cast(Hashable, value.meta["digest"])

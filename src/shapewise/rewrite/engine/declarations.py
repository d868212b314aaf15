"""Declared shapes that are provably wrong. A runtime may overlook one until a rewrite exposes the conflict."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from shapewise.dims import Size, eq, symbols_of
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.workspace import Scope, Workspace


def correct_declarations(workspace: Workspace, conflicting: Collection[str]) -> dict[str, str]:
    """Correct the wrong shapes of outputs, and drop other wrong ones. Returns a note on each model output changed.

    `conflicting` are the tensors of the main graph for which the analysis reports a conflict.
    """
    main, said = workspace.model.graph, {}
    for graph, scope in workspace.scopes.items():
        for value in (value for node in graph for value in node.outputs if value.shape is not None):
            fact, is_reported = workspace.fact_of(value), graph is main and value.name in conflicting
            if not isinstance(fact, Tensor) or value.shape is None:
                continue
            right = None if fact.dims is None else _corrected(workspace, scope, value.shape, fact.dims, is_reported)
            if not value.is_graph_output() and (right is not None or is_reported):
                value.shape = value.type = None
            elif right is not None:
                if graph is main:
                    said[value.name or ""] = f"was declared as {_spelt(value.shape)}, and is now {_spelt(right)}"
                value.shape = right
    return said


def _corrected(
    workspace: Workspace, scope: Scope, declared: ir.Shape, derived: tuple[Size, ...], is_reported: bool
) -> ir.Shape | None:
    """The corrected shape, or None where no number in it is wrong. A name may stand for anything, so it stays."""

    def written(size: Size) -> int | str | None:
        is_named = symbols_of(size) <= workspace.program.symbols.keys()
        return size if isinstance(size, int) else str(size) if is_named else None

    def is_wrong(old: object, new: Size) -> bool:
        if not isinstance(old, int) or old < 0:
            return False
        same = scope.decide(eq(old, new))
        return same is False or (same is None and is_reported and written(new) is not None)

    if len(declared) != len(derived):
        return ir.Shape(list(map(written, derived)))
    if not any(map(is_wrong, declared, derived)):
        return None
    dims = [written(new) if is_wrong(old, new) else old for old, new in zip(declared, derived)]
    return ir.Shape(dims, denotations=[declared.get_denotation(axis) for axis in range(len(dims))])


def _spelt(shape: ir.Shape) -> str:
    return f"[{','.join(str(dim) if isinstance(dim, int) or dim.value else '?' for dim in shape)}]"

"""The fallback where a node cannot be batched: a Loop runs the whole graph once for each row."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.dims import symbols_of
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import axis_size
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.repairs import Stuck


def row_by_row(editor: Editor, model: SizedModel, inputs: Mapping[str, int], cause: Stuck) -> dict[str, int]:
    """Wrap the graph in a Loop over the rows. Returns each output's batch axis, which is its first of size 1."""
    axes = {name: _axis_for_batch(model, name, set(inputs.values()), cause) for name in model.outputs}
    ranks = {name: len(model.shape(name) or ()) for name in axes}

    def body(iteration: ir.Value) -> list[ir.Value]:
        row = editor.add_with_axes("Unsqueeze", iteration, [0])
        editor.move_graph_here({name: editor.add("Gather", name, row, axis=axis) for name, axis in inputs.items()})
        return [editor.add("Gather", name, 0, axis=axis) for name, axis in axes.items()]

    editor.go_to(model.program.graph, "rows")
    rows = [Tensor(model.dtype(name), [1] * (rank - 1)) for name, rank in ranks.items()]
    loop = editor.loop(axis_size(editor, *next(iter(inputs.items()))), body, rows)
    for stack, (name, axis) in zip(loop.outputs, axes.items()):
        order = [*range(1, axis + 1), 0, *range(axis + 1, ranks[name])]
        editor.replace_output(list(model.outputs).index(name), editor.add("Transpose", stack, perm=order))
    return axes


def _axis_for_batch(model: SizedModel, output: str, of_inputs: set[int], cause: Stuck) -> int:
    shape = model.shape(output) or ()
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    unknowns = {each.name for each in model.unknowns}
    if any(symbols_of(size) & unknowns for size in shape):
        raise Stuck(cause.place, f"{cause.reason}, and the shape of output {output!r} may differ from row to row")
    if output in model.inputs or not ones or (ones[0] not in of_inputs and ones[1:]):
        raise Stuck(cause.place, f"{cause.reason}, and output {output!r} has no clear axis for the rows")
    return ones[0]

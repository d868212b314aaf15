"""The nodes of a plan, written for the packed tokens: each tensor becomes a batch of one long row."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.padding.grid import Grid, Place
from shapewise.rewrite.padding.kept import Kept, is_batch_first
from shapewise.rewrite.padding.kernels import VALUES, nan_guard
from shapewise.rewrite.padding.plan import Packed, Plan
from shapewise.rewrite.padding.rows import Operand, RowAttention, most_worth_packing
from shapewise.rewrite.rules.input_sizes import replace_measures


def pack(editor: Editor, grid: Grid, plan: Plan, size_names: tuple[str, str]) -> None:
    """`size_names` are for the number of tokens in the batch, and in one row."""
    flow = grid.flow
    nodes = [node for node in flow.nodes if node in plan.packed or node in plan.by_row]
    editor.go_to(nodes[0], "padding")
    most = min((most_worth_packing(grid, node) for node in plan.by_row), default=None)
    kept = Kept(editor, grid, plan.demands, size_names[0], most)
    # An activation that is read only for its shape would have to be scattered, and the mask might wait for it.
    for node in flow.nodes:
        if grid.is_sizes(node) and node.inputs[0] in grid.activations:
            editor.go_to(node)
            replace_measures(editor, kept.sizes, flow, [node])
    packer, attention = _Packer(editor, grid, kept), RowAttention(editor, grid, kept, size_names[1])
    for node in nodes:
        editor.go_to(node)
        if node in plan.packed:
            packer.copy(node, plan.packed[node])
        else:
            operands = [packer.operand(name) for name in node.inputs[: VALUES + 1]]
            last = guard[-1] if (guard := nan_guard(flow, node)) else node
            editor.replace(last.outputs[0], attention.write(node, operands))


class _Packer:
    def __init__(self, editor: Editor, grid: Grid, kept: Kept) -> None:
        self._editor, self._grid, self._kept = editor, grid, kept
        self._packed: dict[tuple[str, Place], ir.Value] = {}
        self._by_column: dict[tuple[str, Part], ir.Value] = {}

    def copy(self, node: Node, packed: Packed) -> None:
        editor = self._editor
        inputs = {at: self._tokens_of(node.inputs[at], place) for at, place in packed.inputs.items()}
        inputs |= {at: self._columns_of(node.inputs[at], part) for at, part in packed.by_column.items()}
        if self._grid.flow.node_map(node).is_view:
            outputs: Sequence[ir.Value] = [self._as_packed(inputs[0], node.outputs[0], packed.outputs[0])]
        else:
            outputs = editor.copy(node, inputs)
        for at, (name, new) in enumerate(zip(node.outputs, outputs)):
            if at in packed.outputs:
                self._replace(name, packed.outputs[at], new)
            elif name:
                editor.replace(name, new)

    def _replace(self, name: str, place: Place, packed: ir.Value) -> None:
        """Every packed tensor is scattered again, and those nodes go if nothing reads them."""
        add, numbers = self._editor.add, self._kept.numbers
        self._packed[name, place] = packed
        if not is_batch_first(place):
            numbers = add("Transpose", numbers)
        if _is_merged(place):
            numbers = add("Reshape", numbers, [-1])
        self._editor.replace(name, add("Gather", self._as_matrix(packed, name, place), numbers))

    def operand(self, name: str) -> Operand:
        place, kept = self._grid.at(0, 1), self._kept
        packed = self._packed.get((name, place))
        matrix = self._as_matrix(packed or self._editor.value(name), name, place)
        return Operand(matrix, kept.numbers if packed else kept.all_positions, int(self._grid.flow.dims(name)[2]))

    def _tokens_of(self, name: str, place: Place) -> ir.Value:
        if (name, place) not in self._packed:
            add, positions, sizes = self._editor.add, self._kept.positions, self._kept.sizes
            if not is_batch_first(place):
                batch, seq = sizes.scalar(self._grid.batch), sizes.scalar(self._grid.seq)
                positions = add("Add", add("Mul", add("Mod", positions, seq), batch), add("Div", positions, seq))
            tokens = add("Gather", self._as_matrix(self._editor.value(name), name, place), positions)
            self._packed[name, place] = tokens if place == self._grid.at(0, 1) else self._as_packed(tokens, name, place)
        return self._packed[name, place]

    def _columns_of(self, name: str, part: Part) -> ir.Value:
        if (name, part) not in self._by_column:
            self._by_column[name, part] = self._editor.add("Gather", name, self._kept.columns, axis=part.axis)
        return self._by_column[name, part]

    def _as_packed(self, x: ir.Value, name: str, place: Place) -> ir.Value:
        return self._editor.add("Reshape", x, list(map(int, self._grid.packed_shape(name, place, -1))))

    def _as_matrix(self, x: ir.Value, name: str, place: Place) -> ir.Value:
        """With one axis for the positions."""
        if _is_merged(place):
            return x
        rest = list(map(int, self._grid.flow.dims(name)[2:]))
        # After quantize_static, onnxruntime aborts on loading where a subgraph reads a Reshape, and not a Flatten.
        return self._editor.add("Flatten", x, axis=2) if len(rest) == 1 else self._editor.add("Reshape", x, [-1, *rest])


def _is_merged(place: Place) -> bool:
    return len({part.axis for part in place.parts}) == 1

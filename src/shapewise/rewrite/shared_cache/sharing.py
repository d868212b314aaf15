"""The edit: kernels get the buffers, and every other node sees the tokens in them alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.dims import maximum
from shapewise.graph.dtypes import FLOAT
from shapewise.rewrite.engine.building import converted
from shapewise.rewrite.engine.edit import qualified_name
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.workspace import bodies_of
from shapewise.rewrite.options import Release
from shapewise.rewrite.rules.operands import operand
from shapewise.rewrite.shared_cache.calls import Calls
from shapewise.rewrite.shared_cache.decoder import LENGTH_AXIS, Decoder
from shapewise.rewrite.shared_cache.kernels import Fill, Kernel, fill_after, kernels_of
from shapewise.rewrite.shared_cache.lengths import Lengths

_Uses: TypeAlias = Sequence[tuple[ir.Node, int]]


class Sharing:
    def __init__(self, decoder: Decoder, release: Release) -> None:
        self._decoder, self._release, self._graph = decoder, release, decoder.model.program.graph
        self.editor = Editor(decoder.model, decoder.model.trace)
        self._producers = {name: node for node in self._graph.nodes for name in node.outputs}
        self.kernels = kernels_of(self.editor, decoder)
        in_place = {past.name for kernel in self.kernels for past in kernel.pasts}
        self.copied = [past for past in decoder.pairs if past not in in_place]

    def result(self) -> SizedModel:
        editor, decoder = self.editor, self._decoder
        fills = [fill_after(editor, each) if each.heads else None for each in self.kernels]
        taken = {node for kernel in self.kernels for node in _nodes_of(kernel)} | {each.mean for each in fills if each}
        pasts, presents = list(map(editor.value, decoder.pairs)), [x for each in self.kernels for x in each.presents]
        readers = {value: [use for use in value.uses() if use.node not in taken] for value in (*pasts, *presents)}
        self._go_to_start()
        lengths = Lengths(editor, decoder)
        guard = lengths.guard(is_grouped=any(kernel.is_grouped for kernel in self.kernels))
        for buffer, uses in readers.items():
            self._show_only_tokens(lengths, buffer, lengths.past if buffer in pasts else lengths.total, uses)
        for kernel, fill in zip(self.kernels, fills):
            self._replace(lengths, kernel, fill, guard if kernel is self.kernels[0] else None)
        for past in self.copied:
            editor.go_to(self._graph, past)
            whole = lengths.with_spare_rows(editor.value(decoder.pairs[past]), editor.value(past))
            editor.replace_output(decoder.model.outputs.index(decoder.pairs[past]), whole)
        self._declare_shapes()
        return editor.finish()

    def _go_to_start(self) -> None:
        self.editor.go_to(self._graph.nodes[0], "shared_cache")

    def _show_only_tokens(self, lengths: Lengths, buffer: ir.Value, length: ir.Value, uses: _Uses) -> None:
        """A Shape gives the length that the mask says, and any other node reads a copy of that many rows."""
        editor, tokens = self.editor, None
        for node, at in uses:
            self._go_to_start()
            sizes = editor.fact(node.outputs[0])
            if qualified_name(node) not in ("Shape", "Size") or node.graph is not editor.main_graph:
                tokens = tokens or lengths.first(buffer, length)
                editor.rewire(node, {at: tokens})
            elif any(map(self._decoder.depends_on_past, sizes.elements)):
                editor.replace(node.outputs[0].name or "", lengths.sizes.tensor(sizes.map(self._decoder.from_mask)))

    def _replace(self, lengths: Lengths, kernel: Kernel, fill: Fill | None, guard: ir.Value | None) -> None:
        """A kernel with features of its own stays as it is, since it now gets its lengths from the mask."""
        editor, queries = self.editor, operand(kernel.call)
        editor.go_to(self._producers[kernel.node.outputs[0].name or ""])
        if guard is not None:
            queries = editor.add("Add", queries, converted(editor, guard, FLOAT, editor.fact(queries).dtype))
        if kernel.heads is None:
            editor.rewire(kernel.call, {0: queries})
            return
        outputs = Calls(editor, self._decoder, lengths, self._release, kernel, kernel.heads).outputs(queries, fill)
        for old, new in zip((kernel.node.outputs[0], *kernel.presents), outputs):
            editor.replace(old.name or "", new)
        if fill:
            editor.go_to(self._producers[name := fill.result.name or ""])
            editor.replace(name, outputs[0] if fill.unfilled is kernel.node.outputs[0] else fill.unfilled)

    def _declare_shapes(self) -> None:
        decoder, editor = self._decoder, self.editor
        declared = [each.name for each in decoder.model.source.proto.graph.value_info if each.name in self._producers]
        for name in (*declared, *decoder.model.outputs):
            for axis, size in enumerate(decoder.model.shape(name) or ()):
                if decoder.depends_on_past(size):
                    # An output's size is checked. That of any other tensor is only a label, since the tensor may go.
                    new = decoder.from_mask(size)
                    editor.resize(name, axis, new if name in decoder.model.outputs else str(new))
        for past, present in decoder.pairs.items():
            editor.resize(past, LENGTH_AXIS, decoder.capacity(past))  # it keeps its name, but means another thing
            editor.resize(present, LENGTH_AXIS, maximum(decoder.capacity(past), decoder.total))


def _nodes_of(kernel: Kernel) -> list[ir.Node]:
    """Those that go when it is replaced: itself, the nodes in its bodies, and Casts of the pasts."""
    sources = (value.producer() for value in kernel.call.inputs if value)
    casts = [node for node in sources if node and node.op_type == "Cast" and node.inputs[0] in kernel.pasts]
    inner = [node for _, body in bodies_of(kernel.node) for node in body.all_nodes()]
    return [kernel.node, *inner, *casts]

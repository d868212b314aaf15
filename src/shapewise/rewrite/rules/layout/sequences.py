"""Sequences that are only built and taken apart."""

from __future__ import annotations

from itertools import accumulate, pairwise

import onnx_ir as ir

from shapewise.graph.dtypes import INT64
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.rules.layout.parts import joined
from shapewise.rewrite.rules.layout.slices import Cut, sliced
from shapewise.rewrite.rules.operands import input_at, operand


def _items(edit: Edit, sequence: ir.Value | None) -> list[ir.Value | None] | None:
    """The tensors in a sequence that this graph builds one by one."""
    insertions = []
    while (node := edit.producer(sequence, "SequenceInsert", shared=True)) is not None:
        insertions.append(node)
        sequence = node.inputs[0]
    first = edit.producer(sequence, "SequenceConstruct", "SequenceEmpty", shared=True)
    if first is None:
        return None
    items = list(first.inputs)
    for node in reversed(insertions):
        position = edit.ints(node, "position", 2, [len(items)])
        if not position:
            return None
        items.insert(position[0], node.inputs[1])
    return items


@rule("SequenceItem", "SequenceAt", "ConcatFromSequence")
def sequence_item(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Read the tensors themselves instead of a sequence that was built from them."""
    items = _items(edit, node.inputs[0])
    if not items:
        return None
    if node.op_type == "ConcatFromSequence":
        stacks = node.attributes.get_int("new_axis", 0)
        return None if stacks else joined(edit, items, node.attributes["axis"].as_int())
    position = edit.fact(node.inputs[1]).item
    return items[position] if isinstance(position, int) and -len(items) <= position < len(items) else None


def _cut_at(edit: Edit, node: ir.Node, position: int) -> Cut | None:
    """Where one item of a SplitToSequence with fixed sizes lies."""
    sizes = edit.fact(node.inputs[1])
    if not sizes.ints:
        return None
    if sizes.rank:
        cuts = [Cut(*bounds) for bounds in pairwise(accumulate(sizes.ints, initial=0))]
        return cuts[position] if -len(cuts) <= position < len(cuts) else None
    chunk, length = sizes.ints[0], edit.fact(node.inputs[0]).shape[node.attributes.get_int("axis", 0)]
    if position < 0:
        if not isinstance(length, int) or chunk < 1:
            return None
        position += -(-length // chunk)
    return Cut(position * chunk, (position + 1) * chunk)


@rule("SequenceSplit", "SplitToSequence")
def sequence_split(edit: Edit, node: ir.Node) -> Replacements | None:
    """Cut a tensor directly where a SplitToSequence is read only at fixed positions."""
    x, sequence, axis = operand(node), node.outputs[0], node.attributes.get_int("axis", 0)
    positions: dict[ir.Value, int] = {}
    for consumer in sequence.consumers():
        position = edit.fact(consumer.inputs[-1]).item
        is_pick = qualified_name(consumer) == "SequenceAt" and consumer.graph is edit.graph
        if not is_pick or not isinstance(position, int):
            return None
        positions[consumer.outputs[0]] = position
    if sequence.is_graph_output() or not positions:
        return None
    keeps_axis = node.attributes.get_int("keepdims", 1)
    if input_at(node, 1) is None:
        return {item: edit.add("Gather", x, [at] if keeps_axis else at, axis=axis) for item, at in positions.items()}
    sizes = edit.fact(node.inputs[1])
    if not keeps_axis and not sizes.rank:  # the standard ignores `keepdims` here, and onnxruntime may not
        return None
    if sizes.ints is None and sizes.rank == 1 and sizes.dtype == INT64 and edit.opset >= 13:
        count = len(sizes.elements)
        if not all(-count <= position < count for position in positions.values()):
            return None
        outputs = edit.add_node("Split", node.inputs, {"axis": axis}, count).outputs
        return {item: outputs[position] for item, position in positions.items()}
    cuts = {item: cut for item, position in positions.items() if (cut := _cut_at(edit, node, position))}
    return {item: sliced(edit, x, {axis: cut}) for item, cut in cuts.items()} if len(cuts) == len(positions) else None

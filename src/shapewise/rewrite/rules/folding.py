"""Constant folding that does not inflate the file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from shapewise.infer.kernels import OPERATORS, Array, compute, has_kernel, may_round
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, dead_after, is_read
from shapewise.rewrite.rules.operands import FREE_BYTES

_WORK_BYTES = 16 << 20  # how much larger than its constants an intermediate tensor may be
_MAX_CHAIN = 200


@rule("ConstantFolding", *sorted(OPERATORS))
def constant_folding(edit: Edit, node: ir.Node) -> Replacements | None:
    """Compute what depends only on constants, unless that inflates the file or undoes quantisation."""
    if edit.opset < 7 or not _is_computable(edit, node):
        return None
    # If its result is too large to store, a later node may still shrink it, and the two are then folded together.
    edit.remembered("computable", set()).add(node)
    for group in ([node], _with_siblings(edit, node)):
        values = [value for each in group for value in each.outputs if is_read(value)]
        if values and _growth(edit, values) <= 0:
            return _folded(edit, values)
    return None


def _inputs(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in node.inputs if value is not None))


def _is_computable(edit: Edit, node: ir.Node) -> bool:
    kept = edit.memory.get("computable", ())
    for value in node.inputs:
        if not (value is None or edit.is_constant(value) or value.producer() in kept):
            return False
    inputs, outputs = list(map(edit.fact, _inputs([node]))), list(map(edit.fact, node.outputs))
    if node.domain or node.graph is not edit.graph or not inputs or not has_kernel(node.op_type, inputs, outputs):
        return False
    if may_round(node.op_type, outputs[0]) and not edit.may_round(node.outputs[0]):  # floor(log(49)/log(7))
        return False
    return all(_bytes(edit, value) is not None for value in node.outputs)


def _bytes(edit: Edit, value: ir.Value) -> int | None:
    """An upper bound, where there is one."""
    size, node = edit.fact(value).nbytes, value.producer()
    if not isinstance(size, int) and node is not None and node.op_type == "NonZero":
        source = edit.fact(node.inputs[0])
        size = 8 * source.size * max(source.rank, 1)
    return size if isinstance(size, int) else None


def _total(edit: Edit, values: Iterable[ir.Value]) -> int:
    return sum(_bytes(edit, value) or 0 for value in values)


def _with_siblings(edit: Edit, node: ir.Node) -> list[ir.Node]:
    """All the consumers of the node's largest input, such as the Slices of one weight, if they can go together."""
    consumers = list(max(_inputs([node]), key=lambda value: _bytes(edit, value) or 0).consumers())
    return consumers if len(consumers) > 1 and all(_is_computable(edit, consumer) for consumer in consumers) else []


def _growth(edit: Edit, values: Sequence[ir.Value]) -> int:
    """The bytes that storing these values adds, less those of the nodes and constants that it removes."""
    dead = set(dead_after(dict.fromkeys(values)))

    def is_needed(value: ir.Value) -> bool:
        return value.is_graph_output() or not dead.issuperset(value.consumers())

    freed = (value for value in _inputs(dead) if edit.is_constant(value) and not is_needed(value))
    return _total(edit, filter(is_needed, values)) - _total(edit, freed) - FREE_BYTES * len(dead)


def _chain(values: Sequence[ir.Value]) -> list[ir.Node] | None:
    """The nodes that make these values from constants, in running order. None where they are too many."""
    ordered: dict[ir.Node, None] = {}

    def visit(node: ir.Node | None, depth: int) -> bool:
        if node is None or node in ordered or node.op_type == "Constant":
            return True
        if depth > _MAX_CHAIN or not all(visit(value.producer(), depth + 1) for value in _inputs([node])):
            return False
        ordered[node] = None
        return True

    return list(ordered) if all(visit(value.producer(), 0) for value in values) else None


def _folded(edit: Edit, values: Sequence[ir.Value]) -> Replacements | None:
    chain = _chain(values)
    if chain is None:
        return None
    constants = list(filter(edit.is_constant, _inputs(chain)))
    if max(_total(edit, node.outputs) for node in chain) > _WORK_BYTES + 2 * _total(edit, constants):
        return None
    arrays: dict[ir.Value | None, Array | None] = {value: edit.constant(value) for value in constants}
    for node in chain:
        inputs, facts = list(map(arrays.get, node.inputs)), list(map(edit.fact, node.outputs))
        results = compute(ir.serde.serialize_node(node), inputs, facts, edit.opset)
        if results is None:
            edit.remembered("computable", set()).discard(node)
            return None
        arrays.update(zip(node.outputs, results))
    return {value: edit.store_result(value, array) for value in values if (array := arrays[value]) is not None}

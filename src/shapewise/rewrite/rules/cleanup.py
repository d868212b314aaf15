"""Nodes and weights that are not needed, or that the model has twice."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from shapewise.ops.registry import find_operator
from shapewise.rewrite.edit import Edit, Refusal
from shapewise.rewrite.registry import Stage, rule
from shapewise.rewrite.surgery import Replacements, is_read, move_out
from shapewise.rewrite.workspace import SMALL_BYTES, bodies_of, content_of

_COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Xor", "Equal"])


def is_repeatable(edit: Edit, node: ir.Node) -> bool:
    """Whether we know that the same inputs give the same outputs."""
    program = edit._workspace.program
    operator = find_operator(node.domain, node.op_type, program.opsets.get(node.domain, 1))
    if operator is None or operator.random or node.op_identifier() in program.functions:
        return False
    return all(is_repeatable(edit, inner) for _, body in bodies_of(node) for inner in body)


@rule("DeadCode", stage=Stage.CLEAN, whole_graph=True)
def dead_code(edit: Edit) -> Replacements:
    """Remove nodes and initializers that no output needs."""
    unread = [node.outputs[0] for node in edit.graph if node.outputs and not any(map(is_read, node.outputs))]
    stored = (value for value in edit.graph.initializers.values() if value not in edit._workspace.orphans)
    return dict.fromkeys([*unread, *(value for value in stored if edit.is_constant(value) and not is_read(value))])


@rule("Constant", "Constant", stage=Stage.CLEAN)
def constant(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Store a Constant node's value as an initializer."""
    value = node.outputs[0]
    tensor = edit._workspace.tensor_of(value)
    if tensor is None or value.is_graph_output():
        return None
    array = edit._workspace.array_of(value) if tensor.size <= SMALL_BYTES else None
    return edit.store(array) if array is not None and array.nbytes <= SMALL_BYTES else edit.store_tensor(tensor)


@rule("Identity", "Identity", "Dropout", stage=Stage.CLEAN)
def identity(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove Identity, and Dropout outside training."""
    if node.op_type == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        if edit.opset < 7 or any(map(is_read, node.outputs[1:])) or (training and edit.fact(training).item != 0):
            return None
    return node.inputs[0]


@rule("CommonSubexpression", stage=Stage.CLEAN)
def common_subexpression(edit: Edit, node: ir.Node) -> Replacements | None:
    """Compute once what two nodes compute alike."""
    inputs = frozenset(node.inputs) if node.op_type in _COMMUTATIVE and edit.opset >= 7 else tuple(node.inputs)
    wanted = tuple(bool(value.name) for value in node.outputs)
    alike: list[ir.Node] = edit.remembered(("node", node.op_identifier(), inputs, wanted), [])
    if not node.inputs or (alike and (any(bodies_of(node)) or not is_repeatable(edit, node))):
        return None
    for other in alike:
        if edit.is_live(other) and set(other.inputs) == set(node.inputs) and _attributes(other) == _attributes(node):
            return {old: new for old, new in zip(node.outputs, other.outputs) if old.name}
    alike.append(node)
    return None


def _attributes(node: ir.Node) -> dict[str, bytes]:
    return {name: ir.serde.serialize_attribute(each).SerializeToString() for name, each in node.attributes.items()}


@rule("DuplicateInitializer", stage=Stage.CLEAN, whole_graph=True)
def duplicate_initializer(edit: Edit) -> Replacements:
    """Store once the weights that are equal."""
    alike: dict[Hashable, list[ir.Value]] = {}
    for value in edit.graph.initializers.values():
        if edit.is_constant(value) and value not in edit._workspace.orphans and not value.is_graph_output():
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
        plain = array.dtype.kind != "O"
        value.meta["digest"] = (
            hashlib.sha256(array.reshape(-1).view("u1").data).digest() if plain else content_of(array)
        )
    digest: Hashable = value.meta["digest"]
    return digest


@rule("KnownBranch", "If", stage=Stage.CLEAN)
def known_branch(edit: Edit, node: ir.Node) -> list[ir.Value] | None:
    """Replace an If whose condition is known by the nodes of that branch."""
    flag = edit.fact(node.inputs[0]).item
    if not isinstance(flag, int):
        return None
    return move_out(edit, node.attributes["then_branch" if flag else "else_branch"].as_graph(), node)

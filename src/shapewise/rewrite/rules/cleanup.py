"""Nodes that are not needed, or that the model has twice."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from itertools import filterfalse
from typing import cast

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.structure import are_computed_alike, attribute_bytes
from shapewise.rewrite.engine.surgery import Replacements, is_read
from shapewise.rewrite.engine.workspace import bodies_of
from shapewise.rewrite.rules.operands import input_at

_FEW_USES = 8


def is_repeatable(edit: Edit, node: ir.Node) -> bool:
    """Whether we know that the same inputs give the same outputs."""
    if (operator := edit.operator(node)) is None or operator.random:
        return False
    return all(is_repeatable(edit, inner) for _, body in bodies_of(node) for inner in body)


@rule("Constant", "Constant")
def constant(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Store a Constant node's value as an initializer."""
    return None if node.outputs[0].is_graph_output() else edit.store_constant(node.outputs[0])


@rule("Identity", "Identity", "Dropout")
def identity(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Remove Identity, and Dropout outside training."""
    if node.op_type == "Dropout":
        training = input_at(node, 2)
        if edit.opset < 7 or any(map(is_read, node.outputs[1:])) or (training and edit.fact(training).item != 0):
            return None
    return node.inputs[0]


@rule("CommonSubexpression")
def common_subexpression(edit: Edit, node: ir.Node) -> Replacements | None:
    """Merge two nodes that have the same operator, inputs and attributes."""
    shared = []
    for value in filter(None, node.inputs):
        if len(uses := value.uses()) < 2:
            return None
        shared.append(uses)
    if not shared or bodies_of(node):
        return None
    uses = min(shared, key=len)
    for other in [use.node for use in uses] if len(uses) <= _FEW_USES else _with_same_attributes(edit, node, uses):
        if other is node or other.op_type != node.op_type or not _is_twin(edit, node, other):
            continue
        if edit.is_live(other) and is_repeatable(edit, node) and edit.comes_earlier(other):
            return {old: new for old, new in zip(node.outputs, other.outputs) if old.name}
    return None


def _with_same_attributes(edit: Edit, node: ir.Node, uses: Collection[tuple[ir.Node, int]]) -> list[ir.Node]:
    """Among many consumers of one value. They are indexed once in a sweep, and not compared in pairs."""

    def key(each: ir.Node) -> Hashable:
        return each.op_type, () if bodies_of(each) else frozenset(attribute_bytes(each).items())

    first, at = next(iter(uses))
    indexed, by_key = edit.memory.setdefault(("consumers", first.inputs[at]), (set(), {}))
    for use in filterfalse(indexed.__contains__, uses):
        indexed.add(use)
        by_key.setdefault(key(use[0]), []).append(use[0])
    return cast(list[ir.Node], by_key.get(key(node), []))


def _is_twin(edit: Edit, node: ir.Node, other: ir.Node) -> bool:
    if edit.opset < 7 and node.inputs != other.inputs:  # broadcasting then goes one way
        return False
    wanted, given = ([bool(value.name) for value in each.outputs] for each in (node, other))
    return wanted == given != [] and are_computed_alike(node.outputs[0], other.outputs[0])


@rule("KnownBranch", "If")
def known_branch(edit: Edit, node: ir.Node) -> list[ir.Value] | None:
    """Replace an If whose condition is known by the nodes of that branch."""
    flag = edit.fact(node.inputs[0]).item
    if not isinstance(flag, int):
        return None
    return edit.inline(node.attributes["then_branch" if flag else "else_branch"].as_graph())

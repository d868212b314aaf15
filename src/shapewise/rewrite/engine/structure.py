"""Proofs from the graph's structure, for values whose rank or type the analysis does not know.

`Relu(Neg(x))` has the shape and the type of `x`, whatever those are.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir
from onnx import defs

from shapewise.graph.dtypes import UNDEFINED
from shapewise.opkit.registry import elementwise_operators
from shapewise.rewrite.engine.edit import Edit, Proposal, qualified_name
from shapewise.rewrite.engine.workspace import bodies_of
from shapewise.rewrite.pattern.matcher import COMMUTATIVE

_BROADCASTING = frozenset(elementwise_operators(broadcasting=True))
_KEEPING_SHAPE = frozenset([*elementwise_operators(), "Dropout"]) - _BROADCASTING
_BROADCASTS_FROM = 7  # opset

_Step: TypeAlias = Callable[[Edit, ir.Value], Sequence[ir.Value]]  # one step towards the inputs; empty at an end


def are_computed_alike(left: ir.Value, right: ir.Value) -> bool:
    """Whether they are the same output of one operator on the same inputs."""
    first, second = left.producer(), right.producer()
    if first is None or second is None or left.index() != right.index():
        return False
    in_any_order = qualified_name(first) in COMMUTATIVE
    inputs = [set(node.inputs) if in_any_order else tuple(node.inputs) for node in (first, second)]
    if first.op_identifier() != second.op_identifier() or inputs[0] != inputs[1]:
        return False
    has_bodies = any(bodies_of(first)) or any(bodies_of(second))
    return not has_bodies and attribute_bytes(first) == attribute_bytes(second)


def attribute_bytes(node: ir.Node) -> dict[str, bytes]:
    return {name: ir.serde.serialize_attribute(each).SerializeToString() for name, each in node.attributes.items()}


def matching_nodes(proposal: Proposal, old: ir.Value, new: ir.Value) -> set[ir.Node | None]:
    """The old and the new nodes that are proved to give one shape and to require the same. Empty without a proof.

    Either the two values are computed alike, or both are a broadcast of the same shapes.
    """
    if are_computed_alike(old, new):
        return {old.producer(), new.producer()}
    edit = proposal.edit
    after = dict(walk_back(edit, new, _shape_step, proposal.nodes))
    before = dict(walk_back(edit, old, _shape_step, ends={value for value, is_end in after.items() if is_end}))

    def shapes(walk: Mapping[ir.Value, bool]) -> set[Hashable]:
        ends = (value for value, is_end in walk.items() if is_end)
        found: set[Hashable] = {value if (dims := edit.fact(value).dims) is None else dims for value in ends}
        return found - {()}  # a scalar changes no broadcast

    if shapes(before) != shapes(after):
        return set()
    return {value.producer() for value, is_end in (before | after).items() if not is_end}


def takes_any_shape(edit: Edit, node: ir.Node) -> bool:
    return _keeps_any_shape(edit, node) or qualified_name(node) in ("Shape", "Size")


def _keeps_any_shape(edit: Edit, node: ir.Node) -> bool:
    """Further inputs, such as Clip's bounds, must have one element. That is stated only where their rank is known."""
    scalars = () if node.op_type == "CastLike" else filter(None, node.inputs[1:])
    return qualified_name(node) in _KEEPING_SHAPE and all(edit.fact(each).dims is not None for each in scalars)


def have_one_type(proposal: Proposal, old: ir.Value, new: ir.Value) -> bool:
    """Whether the operators' definitions tie both to one value, or to one known type."""
    edit = proposal.edit
    reads = {value for value, _ in walk_back(edit, new, _type_step, proposal.nodes)}
    types = {edit.fact(value).dtype for value in reads} - {UNDEFINED}
    return any(value in reads or edit.fact(value).dtype in types for value, _ in walk_back(edit, old, _type_step))


def walk_back(
    edit: Edit, start: ir.Value, step: _Step, within: Container[ir.Node] | None = None, ends: Container[ir.Value] = ()
) -> Iterator[tuple[ir.Value, bool]]:
    """The values that repeated `step`s reach from `start`, the nearest first, each with whether the walk ends there."""
    pending, seen = [start], {start}
    for value in pending:
        goes_on = value not in ends and (within is None or value.producer() in within)
        earlier = step(edit, value) if goes_on else ()
        yield value, not earlier
        pending += [each for each in dict.fromkeys(earlier) if each not in seen]
        seen.update(earlier)


def _shape_step(edit: Edit, value: ir.Value) -> Sequence[ir.Value]:
    """The values whose shapes broadcast to its own."""
    node = value.producer()
    if node is None or edit.fact(value).dims is not None:
        return ()
    if _keeps_any_shape(edit, node):
        return list(filter(None, node.inputs[:1]))
    if qualified_name(node) in _BROADCASTING and edit.opset >= _BROADCASTS_FROM:
        return list(filter(None, node.inputs))
    return _from_known_branch(edit, node, value)


def _type_step(edit: Edit, value: ir.Value) -> Sequence[ir.Value]:
    """The values that must have its type."""
    node = value.producer()
    if node is None or node.domain or edit.fact(value).dtype != UNDEFINED or not defs.has(node.op_type, edit.opset):
        return ()
    if any(bodies_of(node)):
        return _from_known_branch(edit, node, value)
    schema = defs.get_schema(node.op_type, edit.opset)
    own = _type_name(schema.outputs, value.index() or 0)
    return [each for at, each in enumerate(node.inputs) if each and own and _type_name(schema.inputs, at) == own]


def _type_name(parameters: Sequence[defs.OpSchema.FormalParameter], at: int) -> str | None:
    """The last parameter stands for any further ones."""
    parameter = parameters[min(at, len(parameters) - 1)] if parameters else None
    return parameter.type_str if parameter and parameter.is_homogeneous else None


def _from_known_branch(edit: Edit, node: ir.Node, value: ir.Value) -> Sequence[ir.Value]:
    if qualified_name(node) != "If" or not isinstance(flag := edit.fact(node.inputs[0]).item, int):
        return ()
    return [node.attributes["then_branch" if flag else "else_branch"].as_graph().outputs[value.index() or 0]]

"""Changing the graph: new values take the place of old ones, and what only the old ones needed goes."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import TypeAlias

import onnx_ir as ir

from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.engine.workspace import bodies_of

Replacements: TypeAlias = dict[ir.Value, ir.Value | None]  # None removes a value that nothing reads
_COPIES_CONTAINERS = 16  # the opset from which Identity takes sequences and optionals


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def dead_after(replacements: Replacements) -> list[ir.Node]:
    """The nodes that nothing would need after these replacements."""
    survivors = set(replacements.values())
    dead: dict[ir.Node, None] = {}
    pending = [value.producer() for value in replacements]
    while pending:
        node = pending.pop()
        if node is None or node in dead or node.graph is None or not survivors.isdisjoint(node.outputs):
            continue
        kept = (value for value in node.outputs if value not in replacements)
        if all(not value.is_graph_output() and all(use.node in dead for use in value.uses()) for value in kept):
            dead[node] = None
            pending += [value.producer() for value in node.inputs if value is not None]
    return list(dead)


def discard(edit: Edit) -> None:
    """Undo a proposal: its nodes already count as consumers of their inputs."""
    edit.inner.scope.nonempty = edit.inner.nonempty_before
    edit.inner.workspace.all_ones = edit.inner.all_ones_before
    if not (edit.inner.nodes or edit.inner.stored):
        return
    workspace = edit.inner.workspace
    for node in edit.inner.nodes:
        _detach(node)
    for value in (*edit.inner.stored.values(), *(value for node in edit.inner.nodes for value in node.outputs)):
        workspace.names.release(value.name)
        workspace.forget(value)
    edit.inner.begin("", edit.inner.matched)


def commit(edit: Edit, anchor: ir.Node | None, replacements: Replacements) -> None:
    """A graph output keeps its name and its declared type."""
    graph, facts = edit.graph, edit.inner.workspace.facts
    if anchor is not None and edit.inner.inlined is not None:
        _move_out(edit, edit.inner.inlined, anchor)
    edit.inner.workspace.enforced.update(edit.inner.handed_on)
    for key, value in edit.inner.stored.items():
        graph.register_initializer(value)
        edit.inner.scope.literals[key] = value
    _insert(edit, anchor)
    for reach, node in product(edit.inner.workspace.reaches, edit.inner.nodes):
        reach.include(node)
    fresh = {*edit.inner.stored.values(), *(value for node in edit.inner.nodes for value in node.outputs)}
    for old, new in replacements.items():
        if new is None:
            continue
        if old.is_graph_output() and not _can_be_output(edit, new):
            copy = ir.node(
                "Identity", [new], outputs=[ir.Value()], name=edit.inner.workspace.names.fresh(f"{old.name}_copy")
            )
            graph.insert_before(old.producer() or graph[0], copy)
            fresh.add(new := copy.outputs[0])
        if new in fresh or old.is_graph_output():
            fresh.discard(new)
            _inherit(edit, old, new)
            if old in facts and not new.is_initializer():  # whose own fact has its values too
                facts[new] = facts[old]
        edit.inner.workspace.hand_over(old, new)
        for consumer, index in old.uses():
            if consumer not in edit.inner.nodes:
                consumer.replace_input_with(index, new)
        while old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = new
    _remove_unread(edit, [*replacements, *(node.outputs[0] for node in edit.inner.nodes)])
    edit.inner.begin("", edit.inner.matched)


def put_in_order(edit: Edit) -> bool:
    """False where the graph has a cycle."""
    edit.inner.workspace.sweep()
    edit.inner.memory.clear()  # what came earlier may now come later
    try:
        edit.graph.sort()
    except ValueError:
        return False
    return True


def _move_out(edit: Edit, body: ir.Graph, owner: ir.Node) -> None:
    """Move a body's nodes and weights in front of its node."""
    edit.inner.workspace.sweep()
    nodes, stored = list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    named: list[ir.Value | ir.Node] = [*stored, *nodes, *(value for node in nodes for value in node.outputs)]
    for each in named:
        if each.name and edit.inner.workspace.names.is_ambiguous(each.name):  # another body has it too
            each.name = edit.inner.workspace.names.fresh(each.name)
    for value in stored:
        edit.graph.register_initializer(value)
    edit.graph.insert_before(owner, nodes)


def is_progress(edit: Edit, old: ir.Value, new: ir.Value | None) -> bool:
    """An output that cannot hand its name on stays a copy, which is no gain where it is one already."""
    if new is None or not old.is_graph_output():
        return new is not old
    if edit.opset < _COPIES_CONTAINERS and not isinstance(edit.inner.workspace.fact_of(old), Tensor):
        return new is not old and _can_be_output(edit, new)
    return new is not old and (_can_be_output(edit, new) or not _is_bare_copy(edit, old, new))


def _is_bare_copy(edit: Edit, output: ir.Value, new: ir.Value) -> bool:
    """Whether it copies a value that stays in any case, so that a copy of `new` would save nothing."""
    node = output.producer()
    if node is None:
        return True
    if qualified_name(node) != "Identity" or (source := node.inputs[0]) is None:
        return False
    return source is new or source.producer() is None or source.is_graph_output() or edit.is_constant(source)


def _can_be_output(edit: Edit, value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and (node in edit.inner.nodes or node.graph is edit.graph) and not value.is_graph_output()


def _inherit(edit: Edit, old: ir.Value, new: ir.Value) -> None:
    name, old.name = old.name, edit.inner.workspace.names.fresh(f"{old.name}_replaced")
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)


def _insert(edit: Edit, anchor: ir.Node | None) -> None:
    graph, nodes = edit.graph, list(edit.inner.nodes)
    if not nodes:
        return
    producer = None if edit.inner.after is None else edit.inner.after.producer()
    if producer is not None and producer.graph is graph:
        graph.insert_after(producer, nodes)
    else:
        graph.insert_before(graph[0] if anchor is None or edit.inner.after is not None else anchor, nodes)
    for node in nodes if anchor is not None else ():  # so that cost by module still finds them
        node.metadata_props.update(anchor.metadata_props if anchor else {})
        if anchor and anchor.name and "/" in anchor.name and node.name == node.outputs[0].name:  # or a rule named it
            node.name = edit.inner.workspace.names.fresh(f"{anchor.name.rpartition('/')[0]}/{node.op_type}")


def _remove_unread(edit: Edit, values: Iterable[ir.Value]) -> None:
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input() and value.graph is not None:
                edit.inner.workspace.orphans.add(value)
        elif (
            node.graph is not None and node not in edit.inner.workspace.removed and not any(map(is_read, node.outputs))
        ):
            pending += _detach(node)
            edit.inner.workspace.removed.add(node)


def _detach(node: ir.Node) -> list[ir.Value]:
    """Stop a node, and those in its bodies, from reading anything. Gives what they read."""
    read = [value for value in node.inputs if value is not None]
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for _, body in bodies_of(node):
        read += [value for inner in body for value in _detach(inner) if value.graph is not body]
    return read

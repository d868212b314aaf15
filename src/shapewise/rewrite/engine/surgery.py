"""Changing the graph: new values take the place of old ones, and what only the old ones needed goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import TypeAlias

import onnx_ir as ir

from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Proposal, Rewiring, qualified_name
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


def discard(proposal: Proposal) -> None:
    """Undo a proposal: its nodes already count as consumers of their inputs."""
    proposal.scope.nonempty = proposal.nonempty_before
    proposal.workspace.all_ones = proposal.all_ones_before
    if not (proposal.nodes or proposal.stored or proposal.rewired or proposal.evaluated):
        proposal.after = proposal.inlined = None
        return
    workspace = proposal.workspace
    for node in proposal.nodes:
        _detach(node)
    for value in (*proposal.stored.values(), *(value for node in proposal.nodes for value in node.outputs)):
        workspace.names.release(value.name)
        workspace.forget(value)
    proposal.clear()


def commit(proposal: Proposal, anchor: ir.Node | None, replacements: Replacements) -> list[ir.Value]:
    """Apply the proposal, and return the values that may now be unread. An output keeps its name and type."""
    graph, facts = proposal.scope.graph, proposal.workspace.facts
    if anchor is not None and proposal.inlined is not None:
        _move_out(proposal, proposal.inlined, anchor)
    proposal.workspace.enforced.update(proposal.handed_on)
    for key, value in proposal.stored.items():
        graph.register_initializer(value)
        proposal.scope.literals[key] = value
    _insert(proposal, anchor)
    for reach, node in product(proposal.workspace.reaches, proposal.nodes):
        reach.include(node)
    loose = [value for node, rewiring in proposal.rewired.items() for value in _rewire(node, rewiring)]
    fresh = {*proposal.stored.values(), *(value for node in proposal.nodes for value in node.outputs)}
    for old, new in replacements.items():
        if new is None:
            continue
        if old.is_graph_output() and not _can_be_output(proposal, new):
            name = proposal.workspace.names.fresh(f"{old.name}_copy")
            copy = ir.node("Identity", [new], outputs=[ir.Value()], name=name)
            graph.insert_before(old.producer() or graph[0], copy)
            fresh.add(new := copy.outputs[0])
        if new in fresh or old.is_graph_output():
            fresh.discard(new)
            inherit(proposal, old, new)
            if old in facts and not new.is_initializer():  # an initializer's own fact has its values too
                facts[new] = facts[old]
        proposal.workspace.hand_over(old, new)
        for consumer, index in old.uses():
            if consumer not in proposal.nodes:
                consumer.replace_input_with(index, new)
        while old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = new
    loose += [*replacements, *(node.outputs[0] for node in proposal.nodes)]
    proposal.begin(proposal.hint, proposal.matched)
    proposal.clear()
    return loose


def _rewire(node: ir.Node, rewiring: Rewiring) -> Iterator[ir.Value]:
    """Change the node's inputs and attributes, and yield the inputs that were replaced."""
    for at, value in rewiring.inputs.items():
        if (old := node.inputs[at]) is not None:
            yield old
        node.replace_input_with(at, value)
    for name, attribute in rewiring.attributes.items():
        if attribute is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, attribute)


def put_in_order(proposal: Proposal) -> bool:
    """Sort the graph topologically. False where it has a cycle."""
    proposal.workspace.sweep()
    proposal.edit.memory.clear()  # what came earlier may now come later
    proposal.passed.clear()
    try:
        proposal.scope.graph.sort()
    except ValueError:
        return False
    return True


def _move_out(proposal: Proposal, body: ir.Graph, owner: ir.Node) -> None:
    """Move a body's nodes and weights in front of its node."""
    proposal.workspace.sweep()
    nodes, stored = list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    named: list[ir.Value | ir.Node] = [*stored, *nodes, *(value for node in nodes for value in node.outputs)]
    for each in named:
        if each.name and proposal.workspace.names.is_ambiguous(each.name):  # another body has it too
            each.name = proposal.workspace.names.fresh(each.name)
    for value in stored:
        proposal.scope.graph.register_initializer(value)
    proposal.scope.graph.insert_before(owner, nodes)


def is_progress(proposal: Proposal, old: ir.Value, new: ir.Value | None) -> bool:
    """Whether the replacement gains anything. Replacing one Identity at a graph output by another does not."""
    if new is None or not old.is_graph_output():
        return new is not old
    if proposal.edit.opset < _COPIES_CONTAINERS and not isinstance(proposal.workspace.fact_of(old), Tensor):
        return new is not old and _can_be_output(proposal, new)
    return new is not old and (_can_be_output(proposal, new) or not _is_bare_copy(proposal, old, new))


def _is_bare_copy(proposal: Proposal, output: ir.Value, new: ir.Value) -> bool:
    """Whether the output is an Identity of a value that stays anyway, so that copying `new` would save nothing."""
    node = output.producer()
    if node is None:
        return True
    if qualified_name(node) != "Identity" or (source := node.inputs[0]) is None:
        return False
    return source is new or source.producer() is None or source.is_graph_output() or proposal.edit.is_constant(source)


def _can_be_output(proposal: Proposal, value: ir.Value) -> bool:
    node = value.producer()
    return (
        node is not None
        and (node in proposal.nodes or node.graph is proposal.scope.graph)
        and not value.is_graph_output()
    )


def inherit(proposal: Proposal, old: ir.Value, new: ir.Value) -> None:
    name, old.name = old.name, proposal.workspace.names.fresh(f"{old.name}_replaced")
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)


def _insert(proposal: Proposal, anchor: ir.Node | None) -> None:
    graph = proposal.scope.graph
    nodes = [node for node in proposal.nodes if node.graph is None]  # the others are in the body of a new node
    if not nodes:
        return
    producer = None if proposal.after is None else proposal.after.producer()
    if producer is not None and producer.graph is graph:
        graph.insert_after(producer, nodes)
    elif not len(graph):
        graph.extend(nodes)
    else:
        graph.insert_before(graph[0] if anchor is None or proposal.after is not None else anchor, nodes)
    for node in nodes if anchor is not None else ():  # so that cost by module still finds them
        node.metadata_props.update(anchor.metadata_props if anchor else {})
        if anchor and anchor.name and "/" in anchor.name and node.name == node.outputs[0].name:  # or a rule named it
            node.name = proposal.workspace.names.fresh(f"{anchor.name.rpartition('/')[0]}/{node.op_type}")


def remove_unread(proposal: Proposal, values: Iterable[ir.Value]) -> list[ir.Value]:
    """Remove the nodes that only these values needed. Returns every value that may have lost a consumer."""
    pending = list(values)
    for value in pending:
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input() and value.graph is not None:
                proposal.workspace.orphans.add(value)
        elif node.graph is not None and node not in proposal.workspace.removed and not any(map(is_read, node.outputs)):
            pending += _detach(node)
            proposal.workspace.removed.add(node)
    return pending


def _detach(node: ir.Node) -> list[ir.Value]:
    """Stop a node, and those in its bodies, from reading anything. Gives what they read."""
    read = [value for value in node.inputs if value is not None]
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for _, body in bodies_of(node):
        read += [value for inner in body for value in _detach(inner) if value.graph is not body]
    return read

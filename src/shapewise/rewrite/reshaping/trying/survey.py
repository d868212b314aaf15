"""A survey: what would stop each of many pins alone, found by walking only the nodes that it reaches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.dims import Substitution, symbols_of
from shapewise.graph.records import Node
from shapewise.infer.program import Program
from shapewise.rewrite.passes.freezing import frozen
from shapewise.rewrite.reshaping.batching import Batcher, NoRule
from shapewise.rewrite.reshaping.doubts import Choices, Entry
from shapewise.rewrite.reshaping.freeing import Freeing, flow_of, follow_lengths, live_entries
from shapewise.rewrite.reshaping.lengths import Part, editor_freeing, sizes_in
from shapewise.rewrite.reshaping.repairs import Stuck
from shapewise.rewrite.reshaping.request import Freed
from shapewise.rewrite.reshaping.visit import is_known

_Names = tuple[str, ...]  # the symbols of one pin


class _Walk(NamedTuple):
    result: Freeing
    reached: list[Node]
    visited: set[Node]


def _findings(result: Freeing) -> object:
    """What lint tells of it."""
    return result.changes, list(map(str, result.stuck)), [(each.node, each.constant) for each in result.doubts]


class Survey:
    """The model is frozen at all the pins and loaded once. No edit is finished, so no result's `model` is freed."""

    def __init__(self, model: SizedModel, freed: Mapping[str, Freed]) -> None:
        self._general, self._freed = model, freed
        self._model = frozen(model, {name: each.old for name, each in freed.items()})
        self._flow, self._editor = flow_of(self._model), editor_freeing(self._model, freed)
        self._live = self._model.trace.graph.live_nodes()

    def of_lengths(self, pins: Sequence[_Names], joint: Freeing) -> list[Freeing | None]:
        """For pins that `joint` has tried together. None where only a trial of its own can tell."""
        nodes = {node.index: node for node in self._flow.nodes}  # the trial read the same file into records of its own
        asking = {nodes[each.index] for each in joint.asking if each.index in nodes}
        reaching = {nodes[node.index]: names & self._freed.keys() for node, names in joint.reaching.items()}
        # A constant that the trial has matched with one pin may be a doubt to another, which does not reach it.
        asking.update(node for node, names in reaching.items() if names and self._has_a_constant(node))
        alike: dict[object, list[_Names]] = {}
        for pin in pins:
            alike.setdefault((tuple(self._freed[name].old for name in pin), joint.old_sizes_of(pin)), []).append(pin)
        found: dict[_Names, _Walk] = {}
        for group in alike.values():
            shared = self._with_shared_doubts(group, asking, reaching) if asking and group[2:] else {}
            found |= shared or {pin: self._walk(pin, asking) for pin in group}
        return [None if self._has_other_pins(found[pin].reached, pin) else found[pin].result for pin in pins]

    def _has_a_constant(self, node: Node) -> bool:
        """Other than a Reshape's target, which is looked at only where its input varies."""
        reads = node.reads[:1] if node.op_type == "Reshape" else node.reads
        return any(name in self._flow.fixed or is_known(self._flow.facts[name]) for name in reads)

    def _walk(self, pin: _Names, asking: Collection[Node]) -> _Walk:
        own, result = {name: self._freed[name] for name in pin}, Freeing(self._model)
        others = Substitution({name: each.old for name, each in self._freed.items() if name not in own})
        inputs = {name: self._program.inputs[name].map(others) for each in own.values() for name, _ in each.axes}
        follower = follow_lengths(result, self._flow, own, Choices(), Part(self._editor, self._program, inputs, asking))
        result.entries, reached = live_entries(follower, self._live), follower.reached
        return _Walk(result, reached, {*reached, *asking})

    def _with_shared_doubts(
        self, pins: Sequence[_Names], asking: set[Node], reaching: Mapping[Node, set[str]]
    ) -> dict[_Names, _Walk]:
        """For pins with the same old sizes, which raise the same doubts at the nodes that they do not reach.

        Only the first and the last visit those nodes. Empty unless each then finds what the other does there.
        """
        near = {pin: self._walk(pin, asking & self._feeding(pin, reaching)) for pin in pins}
        ends = {pin: self._walk(pin, asking).result for pin in (pins[0], pins[-1])}
        afar: dict[Node, list[Entry]] = {}
        for pin, end in ends.items():
            for node, entries in groupby(end.entries, attrgetter("node")):
                if node not in near[pin].visited:
                    afar[node] = list(entries)
        for result, _, visited in near.values():
            result.entries += [entry for node, entries in afar.items() if node not in visited for entry in entries]
            result.entries.sort(key=lambda entry: self._flow.position.get(entry.node, len(self._flow.nodes)))
        return near if all(_findings(near[pin].result) == _findings(end) for pin, end in ends.items()) else {}

    def _feeding(self, pin: _Names, reaching: Mapping[Node, set[str]]) -> set[Node]:
        """The nodes that the pin reaches, and those that lead to them without passing another pin's."""
        found, needed = set[Node](), set[str]()
        for node in reversed(self._flow.nodes):
            if not reaching[node].isdisjoint(pin) or (not reaching[node] and not needed.isdisjoint(node.outputs)):
                found.add(node)
                needed.update(node.reads)
        return found

    def of_batch(self, name: str) -> Freeing | None:
        """For a batch of 1. None where only a trial can tell."""
        axes = self._freed[name].axes
        if len(inputs := dict(axes)) < len(axes):
            return None
        tensors, reached = set(inputs), []
        for node in self._flow.nodes:
            if not tensors.isdisjoint(node.reads):
                tensors.update(node.outputs)
                reached.append(node)
        if self._has_other_pins(reached, [name]):
            return None
        try:
            return Freeing(self._model, Batcher.of_model(self._flow, self._editor, inputs, reached).changes)
        except NoRule:
            return None
        except Stuck as stuck:
            return Freeing(self._model, stuck=[stuck])

    @cached_property
    def _program(self) -> Program:
        return Program(self._editor.draft())

    @cached_property
    def _pins_in(self) -> dict[str, set[str]]:
        """By tensor, in the model as it was given."""
        facts = self._general.trace.facts.items()
        found = {
            name: {x for size in sizes_in(fact) for x in symbols_of(size) if x in self._freed} for name, fact in facts
        }
        return {name: pins for name, pins in found.items() if pins}

    def _has_other_pins(self, nodes: Iterable[Node], own: Collection[str]) -> bool:
        """A trial of one pin sees the others as symbols, where the survey sees their old sizes."""
        return any(
            self._pins_in[name].difference(own) for node in nodes for name in node.reads if name in self._pins_in
        )

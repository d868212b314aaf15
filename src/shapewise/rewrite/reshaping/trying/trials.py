"""Trials: what comes of freezing a model at some sizes and freeing those symbols again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.lazy import opset_of
from shapewise.dims import symbols_of
from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import atom_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapewiseError
from shapewise.graph.records import Node
from shapewise.infer.provenance import Provenance
from shapewise.rewrite.options import FIRST_OPSET
from shapewise.rewrite.reshaping.repairs import is_layer
from shapewise.rewrite.reshaping.request import Freed, axes_with, batches_apart, lengths_of, role_of

if TYPE_CHECKING:
    from shapewise.rewrite.reshaping.doubts import Choices
    from shapewise.rewrite.reshaping.freeing import Freeing
    from shapewise.rewrite.reshaping.trying.survey import Survey

_Pin = tuple[tuple[str, int], ...]  # the symbols of one suspect, with their sizes
_MOST_ALONE = 3  # as many as a batch, a height and a width


def freed_in(model: SizedModel, sizes: Mapping[str, int]) -> dict[str, Freed]:
    return {name: Freed(old, axes_with(model, name), role_of(model, name)) for name, old in sizes.items()}


class Trials:
    """A trial rewrites the whole model. So many pins are tried at once, and each gets its share of the outcome."""

    def __init__(self, model: SizedModel) -> None:
        self.model = model
        self._expected: list[_Pin] = []
        self._groups: dict[_Pin, tuple[Sequence[_Pin], Freeing]] = {}  # the pins that one trial has freed, and that

    def expect(self, pins: Sequence[Mapping[str, int]]) -> None:
        """Name the pins whose outcomes will be asked for."""
        uses = Counter(name for sizes in pins for name in sizes)
        self._expected = [tuple(x.items()) for x in pins if all(uses[name] == 1 for name in x) and self._can_try(x)]

    def outcome(self, sizes: Mapping[str, int]) -> Freeing | None:
        """None where they cannot be tried."""
        if not self._can_try(sizes):
            return None
        return self._shares.get(tuple(sizes.items())) or self._tried(sizes)

    def freed_with(self, sizes: Mapping[str, int], choices: Choices) -> dict[str, int]:
        """These sizes, and all that one trial has freed together with them.

        Pins with doubts go one by one unless all are kept, since a constant is followed as a formula in one pin.
        """
        shares = self._shares
        if (own := tuple(sizes.items())) in self._groups:
            pins, joint = self._groups[own]
            doubted = {x.node.name for each in (joint, *(shares[pin] for pin in pins)) for x in each.entries}
            if all(map(choices.keeps, doubted)):
                return _sizes_of(pins)
        return dict(sizes)

    @cached_property
    def layers(self) -> set[str]:
        """The names of the nodes whose stored inputs are learnt weights."""
        flow = Flow(self.model.trace)
        return {each.name for each in flow.nodes if is_layer(flow, each)}

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.model.trace)

    @cached_property
    def _in_formulas(self) -> frozenset[str]:
        formulas = (size for size in self.model.axes_by_size if not isinstance(atom_of(size), Symbol))
        return frozenset[str]().union(*map(symbols_of, formulas))

    def _can_try(self, sizes: Mapping[str, int]) -> bool:
        is_editable = self.model.source.is_onnx and opset_of(self.model) >= FIRST_OPSET
        return bool(sizes) and is_editable and self._in_formulas.isdisjoint(sizes)

    def _tried(self, sizes: Mapping[str, int]) -> Freeing | None:
        # Every summary runs lint, and most models have no suspect that is worth importing the editor for.
        from shapewise.rewrite.passes.freezing import frozen
        from shapewise.rewrite.reshaping.doubts import Choices
        from shapewise.rewrite.reshaping.freeing import freeing

        try:
            return freeing(frozen(self.model, sizes), freed_in(self.model, sizes), Choices())
        except ShapewiseError:
            return None

    @cached_property
    def _shares(self) -> dict[_Pin, Freeing]:
        """Lengths are followed together. Batches of 1 are added together where they never meet."""
        if len(self._expected) <= _MOST_ALONE:
            return {}
        freed = freed_in(self.model, _sizes_of(self._expected))
        lengths = lengths_of(freed)
        apart = batches_apart(self.model.trace.graph.nodes, {x: each for x, each in freed.items() if x not in lengths})
        of_lengths, of_apart, batches = (
            [pin for pin in self._expected if all(name in kind for name, _ in pin)]
            for kind in (lengths, apart, freed.keys() - lengths.keys())
        )
        found = self._together(of_lengths, may_survey=True) | self._together(of_apart)
        return found | self._surveyed_batches([pin for pin in batches if pin not in found and len(pin) == 1])

    def _together(self, pins: Sequence[_Pin], *, may_survey: bool = False) -> dict[_Pin, Freeing]:
        """Pins that get stuck are set aside, and the others are tried again, since only then is the result checked.

        A survey tells whose each finding is where the joint trial cannot: a doubt may be about any size, wherever
        it is, and pins that meet would each pin the other.
        """
        found: dict[_Pin, Freeing] = {}
        while len(pins) > _MOST_ALONE and (joint := self._tried(_sizes_of(pins))):
            shares = _shared_out(joint, pins)
            is_freed = bool(shares) and not joint.stuck
            if joint.entries or not shares:
                shares = self._surveyed_lengths(joint, pins) if may_survey else {}
            if is_freed and len(shares) == len(pins) and _stand(shares.values(), joint):
                self._groups |= dict.fromkeys(pins, (pins, joint))
                return found | shares
            if not (stuck := {pin: share for pin, share in shares.items() if share.stuck}):
                break
            found |= stuck
            pins = [pin for pin in pins if pin not in found]
        return found

    def _survey(self, pins: Sequence[_Pin]) -> Survey:
        from shapewise.rewrite.reshaping.trying.survey import Survey

        return Survey(self.model, freed_in(self.model, _sizes_of(pins)))

    def _surveyed_lengths(self, joint: Freeing, pins: Sequence[_Pin]) -> dict[_Pin, Freeing]:
        with suppress(ShapewiseError):
            found = self._survey(pins).of_lengths([tuple(dict(pin)) for pin in pins], joint)
            return {pin: share for pin, share in zip(pins, found) if share}
        return {}

    def _surveyed_batches(self, pins: Sequence[_Pin]) -> dict[_Pin, Freeing]:
        """A survey checks no result. So the first and the last batch that it frees are tried, and must bear it out."""
        if len(pins) > _MOST_ALONE:
            with suppress(ShapewiseError):
                survey = self._survey(pins)
                found = {pin: share for pin in pins if (share := survey.of_batch(pin[0][0]))}
                free = [pin for pin, share in found.items() if not share.stuck]
                if all(_agree(found[pin], self._tried(dict(pin))) for pin in {*free[:1], *free[-1:]}):
                    return found
        return {}


def _sizes_of(pins: Sequence[_Pin]) -> dict[str, int]:
    return dict(size for pin in pins for size in pin)


def _stand(shares: Collection[Freeing], joint: Freeing) -> bool:
    """Whether none is stuck, and the edit has left each doubtful node in use. Otherwise its doubt may have lapsed."""
    live = {node.name for node in joint.model.trace.graph.live_nodes()}
    return all(not share.stuck and live.issuperset(each.node.name for each in share.entries) for share in shares)


def _agree(share: Freeing, alone: Freeing | None) -> bool:
    """Whether a pin's own trial frees it, at the nodes that its share says."""
    if alone is None or alone.stuck:
        return False
    return {each.node.name for each in share.changes} == {each.node.name for each in alone.changes}


def _shared_out(joint: Freeing, pins: Sequence[_Pin]) -> dict[_Pin, Freeing]:
    """Each pin with the nodes that its symbols reach. Empty where it is not clear whose a finding is."""
    pin_of = {name: pin for pin in pins for name, _ in pin}
    for clause in () if joint.stuck else joint.model.clauses:
        if len({pin_of[name] for name in names_in(clause) if name in pin_of}) > 1:  # alone, each would pin the other
            return {}
    shares = {pin: replace(joint, changes=[], stuck=[]) for pin in pins}

    def reaching(node: Node) -> set[_Pin]:
        return {pin_of[name] for name in joint.reaching.get(node, ()) if name in pin_of}

    for change in joint.changes:
        if not (owners := reaching(change.node)):
            return {}
        for pin in owners:
            shares[pin].changes.append(change)
    for stuck in joint.stuck:
        if len(owners := reaching(stuck.place)) != 1:
            return {}
        shares[owners.pop()].stuck.append(stuck)
    return shares

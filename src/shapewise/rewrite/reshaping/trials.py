"""Trials: what comes of freezing a model at some sizes and freeing those symbols again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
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
    from shapewise.rewrite.reshaping.freeing import Freeing

_Pin = tuple[tuple[str, int], ...]  # the symbols of one suspect, with their sizes
_MOST_ALONE = 3  # as many as a batch, a height and a width


def freed_in(model: SizedModel, sizes: Mapping[str, int]) -> dict[str, Freed]:
    return {name: Freed(old, axes_with(model, name), role_of(model, name)) for name, old in sizes.items()}


class Trials:
    """A trial rewrites the whole model. So many pins are tried at once, and each gets its share of the outcome."""

    def __init__(self, model: SizedModel) -> None:
        self.model = model
        self._expected: list[_Pin] = []

    def expect(self, pins: Sequence[Mapping[str, int]]) -> None:
        """Name the pins whose outcomes will be asked for."""
        uses = Counter(name for sizes in pins for name in sizes)
        self._expected = [tuple(x.items()) for x in pins if all(uses[name] == 1 for name in x) and self._can_try(x)]

    def outcome(self, sizes: Mapping[str, int]) -> Freeing | None:
        """None where they cannot be tried."""
        if not self._can_try(sizes):
            return None
        return self._shares.get(tuple(sizes.items())) or self._tried(sizes)

    def freed_with(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """These sizes, and all that one trial has freed together with them."""
        if (own := self._shares.get(tuple(sizes.items()))) is None or own.stuck:
            return dict(sizes)
        return dict(size for pin, share in self._shares.items() if share.model is own.model for size in pin)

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
        freed = freed_in(self.model, dict(size for pin in self._expected for size in pin))
        lengths = lengths_of(freed)
        apart = batches_apart(self.model.trace.graph.nodes, {x: each for x, each in freed.items() if x not in lengths})
        kinds = ([pin for pin in self._expected if all(x in kind for x, _ in pin)] for kind in (lengths, apart))
        return {pin: share for pins in kinds for pin, share in self._together(pins).items()}

    def _together(self, pins: Sequence[_Pin]) -> dict[_Pin, Freeing]:
        """Pins that get stuck are set aside, and the others are tried again, since only then is the result checked."""
        found: dict[_Pin, Freeing] = {}
        while len(pins) > _MOST_ALONE:
            joint = self._tried(dict(size for pin in pins for size in pin))
            if joint is None or not (shares := _shared_out(joint, pins)):
                break
            found |= {pin: share for pin, share in shares.items() if share.stuck or not joint.stuck}
            pins = [pin for pin in pins if pin not in found]
        return found


def _shared_out(joint: Freeing, pins: Sequence[_Pin]) -> dict[_Pin, Freeing]:
    """Each pin with the nodes that its symbols reach. Empty where it is not clear whose a finding is."""
    if joint.entries:  # a doubtful constant may stand for any size, wherever it is
        return {}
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

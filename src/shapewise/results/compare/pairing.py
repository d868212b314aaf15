"""Which tensor of the reference each tensor of the subject stands for.

The subject is the model in which a fault is sought: B, unless B is a torch module or only A refuses the inputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shapewise.graph.recording import Recorded, Recording
from shapewise.results.compare.likeness import FAR, Layout, Likeness, Match, laid_out, size_of
from shapewise.runtime.comparison import Comparison

_NEAR = 0.1  # a distance that chance does not explain
_CANDIDATES = 6
_REACH = 16  # the most nodes that one fused node is taken to replace, in a row
_GUESSED_REACH = 3
_MOST_ALIKE = 64
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}  # the input that sets only the result's shape


@dataclass(frozen=True)
class Judge:
    """It keeps its outcomes, since most tensors are the same from one test to the next."""

    compare: Callable[[Any, Any], Comparison]
    too_far: float = 1  # the distance from which two tensors need no comparing
    outcomes: dict[Hashable, Comparison] = field(default_factory=dict)


class _Sources(NamedTuple):
    values: frozenset[Hashable]  # those that a tensor is made from, of the ones that both models have
    steps: int  # the nodes in a row since then


@dataclass(frozen=True, eq=False)
class Pair:
    reference: Recorded
    subject: Recorded
    by: str  # "name", "value" or "place"
    distance: float
    layout: Layout
    judge: Judge
    is_exact: bool = False  # the two are read in the same way, so their shapes must be equal too

    @property
    def expected(self) -> Any:
        """The reference's value, with the subject's order of axes, and its shape if that can be."""
        value = self.reference.value
        if self.subject.shape is None or size_of(self.reference) != size_of(self.subject) or self.is_exact:
            return value
        return laid_out(value, self.layout).reshape(self.subject.shape)

    @property
    def outcome(self) -> Comparison:
        key = self.reference, self.subject, self.layout, self.is_exact and self.reference.shape != self.subject.shape
        if key not in self.judge.outcomes:
            self.judge.outcomes[key] = self.judge.compare(self.expected, self.subject.value)
        return self.judge.outcomes[key]

    @cached_property
    def agrees(self) -> bool:
        return self.distance < self.judge.too_far and self.outcome.difference is None

    @property
    def is_same_node(self) -> bool:
        if self.reference.op_type == self.subject.op_type:
            return self.by == "name" or self.distance < FAR
        return self.by == "name" and self.reference.inputs == self.subject.inputs

    @property
    def is_sure(self) -> bool:
        """That the two are meant to be equal."""
        return self.is_same_node or self.distance < (FAR if self.is_exact else _NEAR)

    @property
    def is_beyond_doubt(self) -> bool:
        """Not so where only their operator is the same: an optimiser may have moved a factor into the node."""
        return self.is_sure and (self.by == "name" or self.is_exact or self.distance < _NEAR)


class Pairing:
    """`pairs` are by the subject's names. No pair is made of the two names in any of `barred`."""

    def __init__(
        self,
        reference: Recording,
        subject: Recording,
        likeness: Likeness,
        judge: Judge,
        barred: Collection[tuple[str, str]] = (),
    ) -> None:
        self._reference, self._subject = reference.tensors, subject.tensors
        self._likeness, self._judge, self._barred = likeness, judge, barred
        self._order = {name: at for at, name in enumerate(self._reference)}
        self.pairs: dict[str, Pair] = {}
        readable = [each for each in self._subject.values() if each.load]
        named = {each.name: pair for each in readable if (pair := self._namesake(each))}
        for each in readable:
            if pair := self._equal(each, named.get(each.name)):
                self.pairs[each.name] = pair
        self._by_sources: dict[Hashable, list[Recorded]] = defaultdict(list)
        self._subjects_sources: dict[str, _Sources] = {}
        self._pair_the_rest([each for each in readable if each.name not in self.pairs], named)

    def _pair(self, match: Match, subject: Recorded, by: str) -> Pair:
        return Pair(match.tensor, subject, by, match.distance, match.layout, self._judge)

    def _namesake(self, subject: Recorded) -> Pair | None:
        own = self._reference.get(subject.name)
        if own is None or own.load is None or (own.name, subject.name) in self._barred:
            return None
        if own.shape == subject.shape and own.shape is not None and np.array_equal(own.value, subject.value):
            return self._pair(Match(0, own), subject, "name")
        if size_of(own) != size_of(subject) and own.op_type != subject.op_type:
            return None
        return self._pair(self._likeness.match(own, subject), subject, "name")

    def _equal(self, subject: Recorded, named: Pair | None) -> Pair | None:
        if named and named.distance < FAR and named.agrees:
            return named
        if named and named.reference.op_type == subject.op_type and self._reads_the_same(named):
            return None  # whatever else it may equal, it is the same node
        nearest = self._likeness.nearest(subject, _CANDIDATES)
        pair = self._pair(nearest[0], subject, "value") if nearest and nearest[0].distance < _NEAR else None
        return pair if pair and pair.agrees else None

    def _reads_the_same(self, pair: Pair) -> bool:
        computed = [name for name in pair.subject.inputs if name in self._subject]
        is_kept = all(name in self.pairs and self.pairs[name].by == "name" for name in computed)
        return is_kept and pair.subject.inputs == pair.reference.inputs

    def unsure_before(self, names: Iterable[str]) -> list[str]:
        """These, and the tensors that lead to them, back to those that agree. In the order of the run."""
        return self._back_to(names, lambda pair: pair.agrees)

    def faded_before(self, pair: Pair) -> list[Pair]:
        """The pairs that differ, and that lead to this one through tensors that agree but are not equal."""
        names = self._back_to(pair.subject.inputs, lambda each: each.agrees and not each.outcome.error)
        return [each for name in names if (each := self.pairs.get(name)) and each.is_same_node and not each.agrees]

    def _back_to(self, names: Iterable[str], stops: Callable[[Pair], bool]) -> list[str]:
        wanted, found = set(names), []
        for name, tensor in reversed(self._subject.items()):
            if name in wanted and not (name in self.pairs and stops(self.pairs[name])):
                wanted.update(tensor.inputs)
                found.append(name)
        return found[::-1]

    def _identity(self, tensor: Recorded) -> Hashable:
        """It is the same for a tensor and its views and transposes."""
        sketch = self._likeness.sketch(tensor)
        return (size_of(tensor), f"{sketch.norm:.10g}", sketch.greatest) if sketch else tensor

    def _pair_the_rest(self, subjects: list[Recorded], named: Mapping[str, Pair]) -> None:
        """Each gets one partner at most, and the likeliest pairs are made first."""
        agreed = {self._identity(pair.reference) for pair in self.pairs.values()}
        own_agreed = {name: x for name, x in self._reference.items() if x.load and self._identity(x) in agreed}
        for name, (values, _) in self._sources(self._reference, own_agreed).items():
            if self._reference[name].load:
                self._by_sources[values, self._kind(self._reference[name])].append(self._reference[name])
        self._subjects_sources = self._sources(self._subject, {name: x.reference for name, x in self.pairs.items()})

        def candidates(subject: Recorded) -> Iterator[Pair]:
            if pair := named.get(subject.name):
                yield pair
                if pair.is_sure and pair.distance < _NEAR:
                    return
            if self._likeness.is_distinctive(subject):
                near = (each for each in self._likeness.nearest(subject, _CANDIDATES) if each.distance < FAR)
                yield from (self._pair(each, subject, "value") for each in near if each.tensor.name not in own_agreed)
            for own in self._with_same_sources(subject):
                yield self._pair(self._likeness.match(own, subject), subject, "place")

        taken = set()
        for pair in sorted((pair for each in subjects for pair in candidates(each)), key=_unlikeliness):
            names = pair.reference.name, pair.subject.name
            if names[0] not in taken and names[1] not in self.pairs and names not in self._barred:
                taken.add(names[0])
                self.pairs[names[1]] = pair

    def _kind(self, tensor: Recorded) -> Hashable:
        sketch = self._likeness.sketch(tensor)
        return size_of(tensor), sketch and sketch.is_float

    def _with_same_sources(self, subject: Recorded) -> list[Recorded]:
        found = self._subjects_sources.get(subject.name)
        return self._by_sources[found.values, self._kind(subject)][:_MOST_ALIKE] if found else []

    def _sources(self, tensors: Mapping[str, Recorded], agreed: Mapping[str, Recorded]) -> dict[str, _Sources]:
        """For each tensor that closely follows those on which the models agree."""
        found: dict[str, _Sources] = {}
        for name, tensor in tensors.items():
            if name in agreed:
                is_telling = self._likeness.is_distinctive(agreed[name]) or tensor.origin is None
                found[name] = _Sources(frozenset([self._identity(agreed[name])] if is_telling else []), 0)
            elif all(each in found for each in tensor.inputs if each in tensors):
                reads = [found[each] for each in tensor.inputs if each in tensors and found[each].values]
                if (steps := max((each.steps for each in reads), default=0)) < _REACH:
                    found[name] = _Sources(frozenset[Hashable]().union(*(each.values for each in reads)), steps + 1)
        return {name: each for name, each in found.items() if each.values and name not in agreed}

    def guesses(self, names: Iterable[str]) -> list[Pair]:
        """Partners to test for those of these tensors that closely follow agreeing ones, the likeliest first.

        A node that the reference lacks may change a value in place, so its input's partner is among them.
        """
        found: list[tuple[bool, int, Pair]] = []
        for name in names:
            subject, sources, known = self._subject[name], self._subjects_sources.get(name), self.pairs.get(name)
            if not (subject.load and sources and sources.steps <= _GUESSED_REACH):
                continue
            if known and known.is_sure:
                found.append((False, sources.steps, known))
                continue
            before = [self.pairs[each] for each in subject.inputs if each in self.pairs and self.pairs[each].agrees]
            kept = [x for x in before if x.subject.shape == subject.shape and self._likeness.is_distinctive(x.subject)]
            for pair in kept[:1]:
                is_related = self._likeness.are_related(pair.subject, subject)
                guess = Pair(pair.reference, subject, "place", FAR, pair.layout, self._judge)
                found.append((not is_related, sources.steps, guess))
            for own in [each for each in self._with_same_sources(subject) if each.shape == subject.shape][:1]:
                guess = self._pair(self._likeness.match(own, subject), subject, "place")
                found.append((not self._likeness.are_related(own, subject), sources.steps, guess))
        return [guess for *_, guess in sorted(found, key=lambda each: each[:2]) if not guess.agrees]

    def suspects(self, outputs: Mapping[str, str], needed: Collection[str] = ()) -> list[Pair]:
        """The pairs that differ, and from which a path of no agreeing tensor leads to one of these, earliest first.

        `outputs` maps the subject's names to the reference's. `needed` are more of the subject's tensors.
        """
        for name, own in outputs.items():
            self._place(self._reference[own], self._subject[name])
        wanted, found = {*outputs, *needed}, []
        for name, tensor in reversed(self._subject.items()):
            pair = self.pairs.get(name)
            if name not in wanted or (pair and pair.agrees):
                continue
            reads = list(tensor.inputs)
            if pair:
                found.append(pair)
                self.pair_inputs(pair.reference, tensor.op_type, tensor.inputs)
                if tensor.op_type in _SHAPE_INPUTS and pair.reference.shape == tensor.shape:
                    del reads[_SHAPE_INPUTS[tensor.op_type] :]
            wanted.update(reads)
        return found[::-1]

    def _place(self, own: Recorded, subject: Recorded) -> None:
        by, match = "name" if own.name == subject.name else "place", self._likeness.match(own, subject, as_it_lies=True)
        self.pairs[subject.name] = Pair(own, subject, by, match.distance, None, self._judge, is_exact=True)

    def pair_inputs(self, own: Recorded, op_type: str, inputs: tuple[str, ...]) -> None:
        """Two nodes of one kind read tensors that stand for each other, however far apart their values are."""
        if own.op_type != op_type or len(own.inputs) != len(inputs):
            return
        facing = [(self._reference.get(first), self._subject.get(second)) for first, second in zip(own.inputs, inputs)]
        computed = [(x, y) for x, y in facing if x and y and x.load and y.load and (x.name, y.name) not in self._barred]
        if any(self._is_another(x, self.pairs.get(y.name), own) for x, y in computed):
            return  # the node reads other tensors, or the same in another order
        for first, second in computed:
            is_other_constant = not second.inputs and first.shape != second.shape
            if second.origin and not is_other_constant and not self._is_better(self.pairs.get(second.name), first, own):
                self._place(first, second)

    def _is_another(self, facing: Recorded, pair: Pair | None, reader: Recorded) -> bool:
        """Whether the subject's tensor is clearly one that the reference has too, and not the one that faces it."""
        if pair is None or not pair.agrees or self._identity(pair.reference) == self._identity(facing):
            return False
        if pair.reference.op_type == pair.subject.op_type:
            return pair.by == "name" or self._likeness.is_distinctive(pair.subject)
        others = (self._reference.get(name) for name in reader.inputs)
        return any(each and self._identity(each) == self._identity(pair.reference) for each in others)

    def _is_better(self, pair: Pair | None, facing: Recorded, reader: Recorded) -> bool:
        """Whether a pair is to be kept, and not replaced by one with the tensor that faces its subject."""
        if pair is None or (pair.reference is facing and not pair.agrees):
            return False
        if pair.agrees:
            return pair.reference is facing and pair.layout is None and facing.shape == pair.subject.shape
        if pair.by == "name" and pair.is_sure:
            return True
        is_alike = (facing.op_type, facing.shape) == (pair.subject.op_type, pair.subject.shape)
        if self._order[pair.reference.name] >= self._order[reader.name] or (
            is_alike and pair.reference.name not in reader.inputs
        ):
            return False
        return pair.distance < min(self._likeness.match(facing, pair.subject).distance, FAR)


def _unlikeliness(pair: Pair) -> tuple[float, bool, bool]:
    """Far values say nothing, so the name and the operator decide among those."""
    is_alike = pair.reference.op_type == pair.subject.op_type
    weight = (0.25 if pair.by == "name" else 1) * (0.5 if is_alike else 1)
    return min(pair.distance, FAR) * weight, not is_alike, pair.reference.shape != pair.subject.shape

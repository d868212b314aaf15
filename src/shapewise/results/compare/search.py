"""The first tensor that differs and that the outputs' difference comes from.

A tensor can differ and do no harm, as a mask with another large number does, and a name can be used again for another
value. So each suspect is put to a test: the subject runs on with the reference's value in its place.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from shapewise.graph.recording import Origin, Recorded, Recording
from shapewise.results.compare.likeness import Likeness, distance
from shapewise.results.compare.pairing import Judge, Pair, Pairing
from shapewise.runtime.stages import Stages

ALL, PART = "all", "part"  # of the outputs' difference
_ROUNDS, _SOLE_CAUSES, _GUESSES = 10, 3, 4  # each takes a run of a part of the model
_FAIR_SHARE = 0.1
_WORSE, _SLIGHTLY_BETTER, _BETTER = 1.25, 0.99, 0.9  # factors on the outputs' distance


@dataclass(frozen=True)
class Finding:
    pairing: Pairing
    subject: Recording
    first: Pair | None  # None where the subject fails at a node whose inputs agree
    suspects: Sequence[Pair] = ()
    explains: str | None = None
    twin: Recorded | None = None  # the reference's counterpart of a node that fails


class _Effect(NamedTuple):
    """What a repair does to the subject's outputs."""

    cures: bool
    moves: bool  # further than the tolerance, or by a fair share of their distance from the reference's
    factor: float  # on their distance from the reference's


class Search:
    """`outputs` maps the names of the subject's outputs that differ to the reference's."""

    def __init__(self, reference: Recording, stages: Stages, outputs: Mapping[str, str], judge_output: Judge) -> None:
        self._reference, self._stages, self._judge_output = reference, stages, judge_output.compare
        self._likeness = Likeness(reference.tensors.values())
        self._subject = stages.record()
        self._effects: dict[Hashable, _Effect] = {}
        self._expected = {name: own for name, each in outputs.items() if (own := reference.output(each))}
        self.is_equal = len(self._expected) == len(outputs) and not self._differs(self._subject)

    def find(self, judge: Judge, strict: Judge) -> Finding | None:
        """None where these runs show neither a differing output nor, in place of that, the failure.

        A fault may be within the tolerance where it starts. So what `strict` finds counts too, if it explains all.
        """
        if self.is_equal or bool(self._expected) == bool(self._subject.failed):
            return None
        pairing, suspects = self._suspects(self._subject, strict, ())
        cause = self._sole_cause(self._subject, suspects)
        found = Finding(pairing, self._subject, cause, suspects, ALL) if cause else self._tested(judge)
        if found is None or found.first is None:
            return found
        # A node such as an ArgMax may magnify a difference that had faded to within the tolerance.
        faded = found.pairing.faded_before(found.first) if found.first.is_same_node else []
        if cause := self._sole_cause(found.subject, faded):
            return replace(found, first=cause, suspects=[*faded, *found.suspects], explains=ALL)
        return self._narrowed(found)

    def _sole_cause(self, subject: Recording, suspects: Sequence[Pair]) -> Pair | None:
        """Of the first few suspects that follow from no other, the one whose repair makes the outputs agree."""
        spoilt = subject.computed_from(each.subject.name for each in suspects)
        roots = [each for each in suspects if each.subject.name not in spoilt]
        return next((each for each in roots[:_SOLE_CAUSES] if self._effect(subject, each).cures), None)

    def _tested(self, judge: Judge) -> Finding | None:
        """Goes through the suspects in order. `slight` is the first that did harm, but too little to show alone."""
        subject, barred, slight = self._subject, set[tuple[str, str]](), None
        for _ in range(_ROUNDS):
            pairing, suspects = self._suspects(subject, judge, barred)
            if not suspects:
                failed = subject.failed
                return Finding(pairing, subject, None, twin=self._twin(failed, pairing)) if failed else slight
            first = suspects[0]
            cures, moves, factor = self._effect(subject, first)
            if cures:
                return Finding(pairing, subject, first, suspects, PART if slight else ALL)
            is_output = self._expected.get(first.subject.name) is first.reference
            if is_output or (moves and factor < (_WORSE if first.is_beyond_doubt else _BETTER)):
                cause = self._sole_cause(subject, suspects)
                return Finding(pairing, subject, cause or first, suspects, ALL if cause and not slight else PART)
            barred.add((first.reference.name, first.subject.name))
            if not moves:
                if first.is_sure and factor < _SLIGHTLY_BETTER:
                    slight = slight or Finding(pairing, subject, first, suspects, PART)
                subject = self._repaired(subject, first)  # what it spoilt is then no suspect either
        if slight:
            return slight
        pairing, suspects = self._suspects(subject, judge, barred)
        return next((Finding(pairing, subject, each, suspects) for each in suspects if each.is_sure), None)

    def _narrowed(self, found: Finding) -> Finding:
        """The cause may lie among the tensors without a partner that lead to the one found.

        Or that one may be only near its partner, as a product is before its bias is added, and the cause just after it.
        """
        assert found.first is not None
        is_doubtful = found.explains != ALL and not (found.first.is_same_node or found.first.is_exact)
        ends = [each.subject.name for each in (found.suspects if is_doubtful else [found.first])]
        guesses = found.pairing.guesses(found.pairing.unsure_before(ends))
        is_settled = found.explains == ALL and (found.first.is_sure or found.first.by == "name")
        for guess in guesses[:_GUESSES]:
            if is_settled and guess.subject is found.first.subject:
                break
            effect, is_rival = self._effect(found.subject, guess), guess.subject is found.first.subject
            if effect.cures and not (is_rival and self._effect(found.subject, found.first).factor < effect.factor):
                return replace(found, first=guess, explains=ALL)
        return found

    def _suspects(
        self, subject: Recording, judge: Judge, barred: Collection[tuple[str, str]]
    ) -> tuple[Pairing, list[Pair]]:
        pairing = Pairing(self._reference, subject, self._likeness, judge, barred)
        if failed := subject.failed:
            if twin := self._twin(failed, pairing):
                pairing.pair_inputs(twin, failed.op_type, failed.inputs)
            return pairing, pairing.suspects({}, failed.inputs)
        return pairing, pairing.suspects({name: x.name for name, x in self._expected.items() if subject.output(name)})

    def _twin(self, failed: Origin, pairing: Pairing) -> Recorded | None:
        """The reference's node that stands where the subject's fails."""
        reads = {pairing.pairs[name].reference.name for name in failed.inputs if name in pairing.pairs}
        alike = [each for each in self._reference.tensors.values() if each.op_type == failed.op_type]
        scores = {x: len(reads.intersection(x.inputs)) + bool(x.origin and x.origin.name == failed.name) for x in alike}
        return max((each for each in alike if scores[each]), key=scores.__getitem__, default=None)

    def _repaired(self, subject: Recording, pair: Pair) -> Recording:
        return self._stages.replay(subject, pair.subject.name, _replacement(pair))

    def _effect(self, subject: Recording, pair: Pair) -> _Effect:
        key = subject, pair.reference.name, pair.subject.name, pair.layout
        if key not in self._effects:
            with subject.store.temporarily():
                repaired = self._repaired(subject, pair)
                before, after = self._distance(subject), self._distance(repaired)
                factor = 1.0 if after == before else after / before if before else inf
                self._effects[key] = _Effect(not self._differs(repaired), self._moves(subject, repaired), factor)
        return self._effects[key]

    def _values(self, run: Recording) -> dict[str, Any]:
        return {name: found.value for name in self._expected if (found := run.output(name))}

    def _differs(self, run: Recording) -> bool:
        outcomes = (self._judge_output(self._expected[name].value, x) for name, x in self._values(run).items())
        return run.failed is not None or any(each.difference for each in outcomes)

    def _distance(self, run: Recording) -> float:
        if run.failed:
            return inf
        return sum(distance(self._expected[name].value, value) for name, value in self._values(run).items())

    def _moves(self, before: Recording, after: Recording) -> bool:
        if before.failed or after.failed:
            return (before.failed and before.failed.name) != (after.failed and after.failed.name)
        old = self._values(before)
        both = [(old[name], new) for name, new in self._values(after).items()]
        is_felt = sum(distance(*each) for each in both) > _FAIR_SHARE * self._distance(before)
        return is_felt or any(self._judge_output(*each).difference for each in both)


def _replacement(pair: Pair) -> Any:
    value, own = pair.expected, pair.subject.value
    if not all(isinstance(each, np.ndarray) and not each.dtype.hasobject for each in (value, own)):
        return value
    with np.errstate(over="ignore", invalid="ignore"):
        return value.astype(own.dtype, order="C")

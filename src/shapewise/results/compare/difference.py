"""The first difference, in the terms of A and B: its tensor and node, and how the error grows after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from shapewise.graph.recording import Origin, Recorded, Recording, open_store
from shapewise.progress import working_on
from shapewise.results.compare.likeness import FAR, distance
from shapewise.results.compare.pairing import Judge, Pair
from shapewise.results.compare.search import Finding, Search
from shapewise.results.compare.sides import OnnxSide, Side
from shapewise.results.compare.verdict import ComparedOutput, Verdict, judged
from shapewise.runtime.comparison import NOISE_FACTOR, TOLERANCES, Comparison

_LONGEST_VALUE = 40
_STRICTLY_FAR = 10 * TOLERANCES[4]
_GROWTH_STEPS, _GROWTH_JUMPS = 90, 10


@dataclass(frozen=True)
class Place:
    """A tensor in one of the models. A module's `node` is a call of a torch function, which has its `line`."""

    tensor: str
    node: str | None = None
    op_type: str | None = None
    module: str | None = None
    line: str | None = None


@dataclass(frozen=True)
class Growth:
    tensor: str
    op_type: str
    error: float | None  # None where a number cannot say it, as for integers, NaNs or two shapes
    difference: str


@dataclass(frozen=True)
class FirstDifference:
    """`tensor` and `node` are A's, or B's where A is a module or has no node for it."""

    tensor: str
    node: str | None
    op_type: str | None
    a: Place | None
    b: Place | None
    difference: str
    error: float | None = None
    paired_by: str | None = None  # "name", "value" or "place"
    explains: str | None = None  # "all" or "part" of the outputs' difference, as a run with the right value showed
    causes: Sequence[str] = ()  # what is unlike in the two nodes
    unpaired_before: Sequence[Place] = ()  # tensors that lead to it and that only one model has
    growth: Sequence[Growth] = ()


@working_on("Looking for the first difference")
def first_difference(a: Side, b: Side, verdict: Verdict, notes: list[str]) -> FirstDifference | None:
    """None where a model refuses the inputs, and no node can be named."""
    assert verdict.case is not None
    tolerance = verdict.tolerance
    differing = [each for each in verdict.outputs if not each.passed]
    paired = [each for each in differing if each.a and each.b]
    refuser = verdict.refusal and verdict.refusal.model
    subject, reference = (a, b) if refuser == "A" or (not refuser and not isinstance(b, OnnxSide)) else (b, a)
    if isinstance(subject, OnnxSide) and (paired or refuser):
        outputs = {str(x.b): str(x.a) for x in paired} if subject is b else {str(x.a): str(x.b) for x in paired}
        noise = NOISE_FACTOR * max((each.noise or 0 for each in paired), default=0)
        with open_store() as store:
            recording = reference.record(verdict.case.feeds[reference.letter], store)
            stages = subject.stages(verdict.case.feeds[subject.letter], store)
            search = Search(recording, stages, outputs, Judge(partial(judged, tolerance=max(tolerance, noise))))
            inside = Judge(partial(_judged_inside, tolerance=tolerance))
            finding = search.find(inside, Judge(partial(_judged_strictly, tolerance=tolerance), _STRICTLY_FAR))
            if finding and (finding.first or refuser):
                return _Description(finding, recording, subject is b, isinstance(a, OnnxSide)).difference()
            if search.is_equal:
                notes.append("They agree with onnxruntime's optimisations off, so one of those changes the result.")
            elif paired:
                notes.append("No tensor inside could be shown to cause the difference.")
    return _of_output(a, b, (paired or differing)[0]) if differing else None


def telling_steps(errors: Sequence[float], steps: int, jumps: int) -> list[int]:
    """The places of evenly spaced errors, and of those that rise furthest above all that came before."""
    peaks = list(accumulate(errors, max))
    rises = {at: after / before for at, (before, after) in enumerate(pairwise(peaks), 1) if after > 2 * before > 0}
    even = (round(step * (len(errors) - 1) / (steps - 1)) for step in range(steps))
    return sorted({*even, *sorted(rises, key=rises.__getitem__)[-jumps:]})


def _judged_inside(expected: Any, actual: Any, tolerance: float) -> Comparison:
    """Quantised values stand for floats, and may round either way."""
    if all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize == 1 for x in (expected, actual)):
        expected, actual = expected.astype(np.float32), actual.astype(np.float32)
    return judged(expected, actual, tolerance=tolerance)


def _judged_strictly(expected: Any, actual: Any, tolerance: float) -> Comparison:
    """To float32's tolerance at most, and with no allowance for small values, which a later norm may scale up."""
    found = _judged_inside(expected, actual, tolerance := min(tolerance, TOLERANCES[4]))
    if found.error and not found.difference and distance(expected, actual) > _STRICTLY_FAR:
        return judged(expected, actual, tolerance=0)
    return found


def _of_output(a: Side, b: Side, output: ComparedOutput) -> FirstDifference:
    def place(side: Side, name: str | None) -> Place | None:
        nodes = side.source.proto.graph.node if isinstance(side, OnnxSide) else ()
        node = next((each for each in nodes if name in each.output), None)
        return None if name is None else Place(name, node.name or name, node.op_type) if node else Place(name)

    return _difference(place(a, output.a), place(b, output.b), isinstance(a, OnnxSide), str(output.difference))


def _difference(a: Place | None, b: Place | None, prefers_a: bool, text: str) -> FirstDifference:
    places = [each for each in ((a, b) if prefers_a else (b, a)) if each]
    named = next((each for each in places if each.node), places[0])  # an input is never at fault
    return FirstDifference(named.tensor, named.node, named.op_type, a, b, text)


def _place(tensor: str, origin: Origin | None) -> Place:
    if origin is None:
        return Place(tensor)
    return Place(tensor, origin.name, origin.op_type, origin.module or None, origin.line or None)


class _Description:
    def __init__(self, finding: Finding, reference: Recording, subject_is_b: bool, prefers_a: bool) -> None:
        self._finding, self._reference = finding, reference
        self._subject_is_b, self._prefers_a = subject_is_b, prefers_a

    def _in_order(self, reference: Any, subject: Any) -> tuple[Any, Any]:
        return (reference, subject) if self._subject_is_b else (subject, reference)

    def difference(self) -> FirstDifference:
        finding, first = self._finding, self._finding.first
        if first is None:
            return self._failure()
        places = (_place(each.name, each.origin) for each in (first.reference, first.subject))
        step = self._growth(first)
        return replace(
            _difference(*self._in_order(*places), self._prefers_a, step.difference),
            error=step.error,
            paired_by=first.by,
            explains=finding.explains,
            causes=tuple(self._causes(first.reference.origin, first.subject.origin)),
            unpaired_before=self._unpaired_before(first.subject.inputs),
            growth=tuple(map(self._growth, self._after(first))),
        )

    def _failure(self) -> FirstDifference:
        failed, twin = self._finding.subject.failed, self._finding.twin
        assert failed is not None and failed.proto is not None
        places = twin and _place(twin.name, twin.origin), _place(next(filter(None, failed.proto.output)), failed)
        text = f"cannot be computed in {'B' if self._subject_is_b else 'A'}"
        return replace(
            _difference(*self._in_order(*places), self._prefers_a, text),
            causes=tuple(self._causes(twin.origin if twin else None, failed)),
            unpaired_before=self._unpaired_before(failed.inputs),
        )

    def _growth(self, pair: Pair) -> Growth:
        outcome = pair.outcome if self._subject_is_b else pair.judge.compare(pair.subject.value, pair.expected)
        named: Recorded = self._in_order(pair.reference, pair.subject)[0 if self._prefers_a else 1]
        return Growth(named.name, named.op_type, outcome.error or None, outcome.difference or "differs")

    def _after(self, first: Pair) -> list[Pair]:
        """Those suspects that are computed from it, and of whose partners we are sure enough."""
        spoilt = self._finding.subject.computed_from([first.subject.name])
        later = (each for each in self._finding.suspects if each.subject.name in spoilt)
        pairs = [first, *(each for each in later if each.is_exact or each.is_sure or each.distance < FAR)]
        return [pairs[at] for at in telling_steps([each.distance for each in pairs], _GROWTH_STEPS, _GROWTH_JUMPS)]

    def _unpaired_before(self, reads: Sequence[str]) -> tuple[Place, ...]:
        pairing, tensors = self._finding.pairing, self._finding.subject.tensors
        names = [name for name in pairing.unsure_before(reads) if name not in pairing.pairs and tensors[name].inputs]
        return tuple(_place(name, tensors[name].origin) for name in names)

    def _causes(self, reference: Origin | None, subject: Origin | None) -> Iterator[str]:
        if not (reference and subject and reference.proto and subject.proto):
            return
        a, b = self._in_order(reference, subject)
        if a.op_type != b.op_type:
            return
        old, new = ({each.name: each for each in node.proto.attribute} for node in (a, b))
        for name in old | new:
            if any(each.HasField("g") for each in (old.get(name), new.get(name)) if each):
                yield f"The tensors inside its {name} were not compared."
            elif len({_shown(old.get(name)), _shown(new.get(name))}) > 1:
                yield f"Its {name} is {_shown(old.get(name))} in A, and {_shown(new.get(name))} in B."
        runs = self._in_order(self._reference, self._finding.subject)
        for names in zip(a.inputs, b.inputs):
            first, second = (run.weight(name) for run, name in zip(runs, names))
            if first is not None and second is not None and (text := judged(first, second).difference):
                yield f"Its weight {names[0]} {text}."


def _shown(attribute: AttributeProto | None) -> str:
    if attribute is None:
        return "not set"
    value = helper.get_attribute_value(attribute)
    if not isinstance(value, int | float | bytes | list) or attribute.tensors:
        return "a tensor"
    text = f"{value:.7g}" if isinstance(value, float) else str(value).removeprefix("b")
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."

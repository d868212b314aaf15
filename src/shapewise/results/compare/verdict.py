"""Whether two models give the same outputs, as users run them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import permutations
from math import inf
from typing import Any

import numpy as np

from shapewise.analysis.roles.record import ADDITIVE
from shapewise.analysis.sizes import spelt
from shapewise.errors import UsageError
from shapewise.graph.metadata import ZEROED
from shapewise.progress import working_on
from shapewise.results.compare.inputs import Case, Inputs
from shapewise.results.compare.interface import paired_outputs
from shapewise.results.compare.sides import Noise, OnnxSide, Side, Values
from shapewise.runtime.comparison import NOISE_FACTOR, TOLERANCES, Comparison, compare, count_finite, is_blank
from shapewise.runtime.judge import COARSE, NOTABLE, VACUOUS, WIDE_FACTOR
from shapewise.runtime.session import REASON_LENGTH, RunRefused


def judged(expected: Any, actual: Any, least: float = 0, tolerance: float | None = None, **noise: Any) -> Comparison:
    """As `compare`, but two types of floats, or of integers, may hold the same values."""
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.dtype != actual.dtype:
        kinds = {expected.dtype.kind, actual.dtype.kind}
        if kinds == {"f"} or kinds <= set("biu"):
            least = max(least, TOLERANCES.get(min(expected.itemsize, actual.itemsize), 0))
            common = np.promote_types(expected.dtype, actual.dtype)
            expected, actual = expected.astype(common), actual.astype(common)
    return compare(expected, actual, least, tolerance=tolerance, **noise)


@dataclass(frozen=True)
class ComparedOutput:
    a: str | None  # its name there, or None where that model lacks it
    b: str | None
    passed: bool
    error: float | None = None  # the greatest, relative to an element's size plus its tensor's typical size
    noise: float | None = None  # the same of A against itself, where the tolerance alone was not met
    difference: str | None = None


@dataclass(frozen=True)
class Refusal:
    model: str  # "A" or "B"
    reason: str


@dataclass
class Verdict:
    """`case` is the first on which they differ. `outputs` are of that one, or else each at its worst."""

    tolerance: float
    case: Case | None = None
    refusal: Refusal | None = None
    outputs: list[ComparedOutput] = field(default_factory=list)
    runs: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # outputs that differ in every run, and so does A from itself


class Judge:
    def __init__(self, a: Side, b: Side, inputs: Inputs, tolerance: float | None, *, is_backed: bool = False) -> None:
        self._a, self._b, self._inputs, self._given_tolerance = a, b, inputs, tolerance
        self._least = max(a.tolerance, b.tolerance)
        # Noise has a long tail. Room for it is safe where it is small, or where a sharper comparison follows.
        self._factor = WIDE_FACTOR if is_backed or self._least < COARSE else NOISE_FACTOR
        self._pairs: dict[str, str] = {}
        self._is_backed, self._is_informative = is_backed, False
        self._noisy: dict[str, float] = {}  # by output, the least fault that some run would have shown
        self._shown: set[str] = set()  # the outputs that were not blank in some run
        self._verdict = Verdict(self._least if tolerance is None else tolerance)

    @working_on("Running both models")
    def verdict(self) -> Verdict:
        with closing(self._a), closing(self._b):
            return self._run_cases()

    def _run_cases(self) -> Verdict:
        verdict, refused = self._verdict, list[tuple[Case, dict[str, RunRefused]]]()
        for case in self._inputs.cases():
            results = {side.letter: self._outputs(side, case) for side in (self._a, self._b)}
            a, b = results.values()
            refusals = {letter: each for letter, each in results.items() if isinstance(each, RunRefused)}
            if isinstance(a, dict) and isinstance(b, dict):
                self._compare(case, a, b)
            elif isinstance(case.outputs, RunRefused):  # the inputs may not suit it
                refused.append((case, refusals))
            else:
                self._refuse(case, refusals)
            if verdict.case:
                return verdict
        if not verdict.runs:
            self._refuse(*min(refused, key=lambda each: len(each[1])))
            return verdict
        for case, refusals in refused:
            verdict.notes.append(f"{' and '.join(refusals)} did not run on the inputs made up at {spelt(case.sizes)}.")
        verdict.unjudged = [name for name, hidden in self._noisy.items() if hidden > VACUOUS]
        if not (self._is_informative or verdict.unjudged):
            why = verdict.notes[0] if verdict.notes else "no output holds a finite number."
            raise UsageError(f"cannot compare: {why} Give inputs under which that is not so")
        verdict.notes += self._limits()
        return verdict

    def _limits(self) -> Iterator[str]:
        for name, hidden in self._noisy.items():
            if NOTABLE < hidden <= VACUOUS:
                yield f"A's {name} is so noisy that a fault below {hidden:.0e} would not show."
            elif name not in self._shown:
                yield f"A's {name} is empty, next to 0 or not finite in every run, which shows little."

    def _outputs(self, side: Side, case: Case) -> Values | RunRefused:
        try:
            return case.outputs if side is self._inputs.leader else side.run(case.feeds[side.letter])
        except RunRefused as refusal:
            return refusal

    def _refuse(self, case: Case, refusals: Mapping[str, RunRefused]) -> None:
        letter, refusal = next(iter(refusals.items()))
        reason = str(refusal)[-REASON_LENGTH * 2 :]
        if len(refusals) > 1:
            raise UsageError(f"neither model runs on these inputs, so give others with --inputs or --value: {reason}")
        self._verdict.case, self._verdict.refusal, self._verdict.outputs = case, Refusal(letter, reason), []
        self._verdict.runs.append(case._replace(outputs={}))

    def _compare(self, case: Case, a: Values, b: Values) -> None:
        verdict = self._verdict
        if not self._pairs:
            self._pairs = paired_outputs(a, b)
            renamed = {name: other for name, other in self._pairs.items() if name != other}
            if list(renamed.values()) != [name for name in b if name in renamed.values()]:
                verdict.notes.append("Outputs of other names were paired by their values, and B has another order.")
        found = [*self._compared(case, a, b), *self._unpaired(a, b)]
        verdict.runs.append(case := case._replace(outputs={}))
        if not all(each.passed for each in found):
            verdict.case, verdict.outputs = case, found
            return
        worst = {(each.a, each.b): each for each in verdict.outputs}
        for each in found:
            worst[each.a, each.b] = max(each, worst.get((each.a, each.b), each), key=lambda x: x.error or 0)
        verdict.outputs = list(worst.values())

    def _compared(self, case: Case, a: Values, b: Values) -> Iterator[ComparedOutput]:
        """The user's tolerance stands in place of A's noise."""
        noise = None
        for name, other in self._pairs.items():
            expected, actual = self._without_skipped(case, name, other, a[name], b[other])
            found = judged(expected, actual, self._least, self._given_tolerance)
            if found.difference:
                noise = noise or self._noise(case, a)
                if name in noise.random:
                    self._skip(f"A draws {name} at random, so it was not compared.")
                    continue
                if self._given_tolerance is None:
                    found = judged(expected, actual, self._least, noise=noise.others.get(name, ()), factor=self._factor)
            hidden = inf if found.is_unsteady else 0 if self._is_backed else self._factor * found.noise
            self._noisy[name] = min(hidden, self._noisy.get(name, inf))
            self._shown.update([] if is_blank(expected) else [name])
            if found.is_unsteady or (hidden > VACUOUS and not found.difference):
                self._skip(f"Rounding alone changes A's {name} at {spelt(case.sizes)}, so it was not compared there.")
                continue
            self._is_informative |= count_finite(expected) > 0
            yield ComparedOutput(name, other, not found.difference, found.error, found.noise or None, found.difference)

    def _noise(self, case: Case, outputs: Values) -> Noise:
        for side in self._a, self._b:  # so that no more than two copies of the weights are loaded
            side.close()
        return self._a.noise(case.feeds["A"], outputs, self._b)

    def _skip(self, note: str) -> None:
        if note not in self._verdict.notes:
            self._verdict.notes.append(note)

    def _unpaired(self, a: Values, b: Values) -> Iterator[ComparedOutput]:
        """B may have more outputs than A, and a module more than its export."""
        is_export = not isinstance(self._a, OnnxSide)
        for name in (name for name in a if name not in self._pairs):
            yield ComparedOutput(name, None, is_export, difference="is only in A")
        for name in (name for name in b if name not in self._pairs.values()):
            yield ComparedOutput(None, name, not is_export, difference="is only in B")

    def _without_skipped(self, case: Case, name: str, other: str, expected: Any, actual: Any) -> tuple[Any, Any]:
        """A model that skips padding says which of its outputs are 0 there. The other's are then set to 0 too."""
        for side, own, skipping in (self._a, name, expected), (self._b, other, actual):
            if (
                not isinstance(side, OnnxSide)
                or own not in side.metadata(ZEROED)
                or np.shape(expected) != np.shape(actual)
            ):
                continue
            for padded in self._padded_places(case, np.shape(skipping)):
                if not np.any(skipping, where=padded):
                    expected, actual = (np.where(padded, np.zeros((), x.dtype), x) for x in (expected, actual))
                    self._skip(f"{side.letter} skips padding, so {own} was not compared at padded positions.")
        return expected, actual

    def _padded_places(self, case: Case, shape: tuple[int, ...]) -> Iterator[Any]:
        """Each mask's padding, on each two axes of this shape that it fits."""
        leader = self._inputs.leader
        for name, value in leader.model.roles.masks.items() if leader.model else ():
            mask = case.feeds[leader.letter].get(name)
            if mask is None or mask.ndim != 2:
                continue
            padded = mask != 0 if value in ("1", ADDITIVE) else mask == 0
            for axes in permutations(range(len(shape)), 2):
                if padded.any() and tuple(shape[axis] for axis in axes) == mask.shape:
                    yield np.moveaxis(padded.reshape(*mask.shape, *[1] * (len(shape) - 2)), (0, 1), axes)

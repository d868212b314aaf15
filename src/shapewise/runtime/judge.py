"""Whether a rewritten model gives the original's outputs, or differs by no more than the original's own noise."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import spelt
from shapewise.errors import ModelError, VerificationError
from shapewise.graph.dtypes import BITS, FLOATS
from shapewise.io.source import Source
from shapewise.progress import working_on
from shapewise.runtime.buffers import Buffers, runs_of
from shapewise.runtime.comparison import NOISE_FACTOR, TOLERANCES, Comparison, compare
from shapewise.runtime.pins import Pins
from shapewise.runtime.reference import Case, Reference
from shapewise.runtime.session import REASON_LENGTH, RunRefused, Session
from shapewise.runtime.trials import Expectation
from shapewise.runtime.unrounded import round_alike, rounds_activations
from shapewise.runtime.varied import Outputs

COARSE = TOLERANCES[2]  # allowed where activations are rounded to 8 bits
NOTABLE = 1e-2  # noise that would hide a fault of this size calls for a sharper comparison
VACUOUS = 0.25  # where it would hide one of this size, a comparison shows nothing
WIDE_FACTOR = 10  # times the noise, in a comparison that backs up a sharper one. Noise has a long tail


class Check(NamedTuple):
    """One of the ways in which the two models are compared."""

    form: Reference
    optimised: bool = False  # the result runs with onnxruntime's optimisations on
    is_backup: bool = False  # another check is the sharp one

    def where(self, case: Case) -> str:
        parts = [f"at {spelt(case.sizes)}"]
        if self.form.is_unrounded:
            parts.append("with both models' activations kept in float")
        if self.form.cut:
            parts.append("compared in stretches")
        if self.optimised:
            parts.append("with onnxruntime's optimisations on")
        return ", ".join(parts)


class Difference(VerificationError):
    """It knows the check that showed it, so that a search for its cause need repeat no other."""

    def __init__(self, check: Check, case: Case, what: str) -> None:
        super().__init__(f"{check.where(case)}, {what}")
        self.check, self.case = check, case


class Noisy(NamedTuple):
    """An output that misses the tolerance, but no further than the original's noise explains."""

    case: Case
    name: str
    found: Comparison

    @property
    def hidden(self) -> float:
        """The size of a fault that would pass."""
        return inf if self.found.is_unsteady else NOISE_FACTOR * self.found.noise


@dataclass
class Findings:
    """Of one comparison that showed no fault."""

    error: float = 0
    noisy: list[Noisy] = field(default_factory=list)
    random: set[str] = field(default_factory=set)  # outputs that could not be compared
    unrunnable: bool = False  # with onnxruntime's optimisations on, the original fails where the result does
    pinned: Findings | None = None  # of the noisy cases, compared in stretches


class Verdict(NamedTuple):
    written: Findings  # of both models as they are written
    optimised: Findings  # with onnxruntime's optimisations on
    unrounded: Findings | None = None  # with activations in float, where that was needed and possible

    @property
    def pinned(self) -> Findings | None:
        return (self.unrounded or self.written).pinned

    @property
    def sharpest(self) -> Findings:
        return self.pinned or self.unrounded or self.written


class _Misses(NamedTuple):
    """What a run of the result leaves to be explained, once it is unloaded."""

    error: float  # of the other outputs
    values: list[tuple[Case, str, Any]]
    refusals: Mapping[Case, str]


def least_tolerance(model: SizedModel) -> float:
    """An output is only as exact as the narrowest type on the way to it. A weight is exact, however it is stored."""
    stored = model.program.graph.initializers
    computed = (fact for name, fact in model.trace.facts.items() if name not in stored)
    widths = [BITS[fact.dtype] // 8 for fact in computed if fact.dtype in FLOATS]
    return TOLERANCES[max(min(widths, default=8), 2)]


class Judge:
    """Only one model is loaded at a time, and the original again only to explain a difference."""

    def __init__(self, model: SizedModel, tolerance: float | None, buffers: Buffers | None) -> None:
        self.reference, self._tolerance, self._buffers = Reference(model), tolerance, buffers
        self._model, self._is_quantised = model, rounds_activations(model.source.proto)
        self._unrounded = Reference(model, is_unrounded=True)
        self._least = least_tolerance(model)

    def verdict(self, after: Source, cases: Sequence[Case]) -> Verdict:
        """Raises Difference."""
        written, optimised = self._misses(self.reference, after, cases, (False, True))
        sharp = None
        if self._is_quantised and (written.values or optimised.values) and not written.refusals:
            sharp = self._without_rounding(after, cases)
        if sharp:
            found = self._explained(Check(self.reference, is_backup=True), written)
        else:
            found = self._strictly(self.reference, after, written)
        return Verdict(found, self._explained(Check(self.reference, optimised=True, is_backup=True), optimised), sharp)

    def repeats(self, difference: Difference, after: Source) -> bool:
        """Whether the check and the case that showed a difference show one in this model too."""
        check = difference.check
        try:
            (misses,) = self._misses(check.form, after, [difference.case], [check.optimised])
            self._explained(check, misses)
        except Difference:
            return True
        return False

    def _without_rounding(self, after: Source, cases: Sequence[Case]) -> Findings | None:
        """None where either model has no such form that runs, or where that form would hide another rounding."""
        if not round_alike(self._model.source.proto, after.proto):
            return None
        cases = [case for case in cases if case.expectation is not Expectation.FAILS]
        try:
            self._unrounded.run(cases)
        except (ModelError, RunRefused):
            return None
        if self._tolerance is not None:  # the user's is for the models as they are
            return None
        return self._sharply(self._unrounded, after, cases)

    def _strictly(self, form: Reference, after: Source, misses: _Misses) -> Findings:
        """The check that decides. Where the noise is great, it leaves that to one in stretches, if there is one."""
        wide = self._explained(Check(form, is_backup=True), misses)
        if not form.cut and any(each.hidden > NOTABLE for each in wide.noisy):
            cases = list(dict.fromkeys(each.case for each in wide.noisy))
            if pinned := self._in_stretches(after, cases, is_unrounded=form.is_unrounded):
                return replace(wide, pinned=pinned)
        return self._explained(Check(form), misses)

    def _in_stretches(self, after: Source, cases: Sequence[Case], *, is_unrounded: bool) -> Findings | None:
        """None where the models share no node that could be the cause of the noise."""
        if not (pins := Pins(self._model, after.proto)) or any(case.derive for case in cases):
            return None
        tapped, pinned = (Reference(self._model, is_unrounded=is_unrounded, cut=x) for x in (pins.tapped, pins.pinned))
        try:
            tapped.run(cases)
        except (ModelError, RunRefused):
            return None
        for case, outputs in tapped.outputs.items():
            pinned.outputs[replace(case, feeds=case.feeds | pins.feeds(outputs))] = outputs
        return self._sharply(pinned, after, list(pinned.outputs))

    def _sharply(self, form: Reference, after: Source, cases: Sequence[Case]) -> Findings | None:
        """In a form of our own making, so that a failure to run is not the result's fault."""
        written, optimised = self._misses(form, after, cases, (False, True))
        if written.refusals:
            return None
        found = self._strictly(form, after, written)
        self._explained(Check(form, optimised=True, is_backup=True), optimised._replace(refusals={}))
        return found

    @working_on("Running the rewritten model")
    def _misses(self, form: Reference, after: Source, cases: Sequence[Case], modes: Sequence[bool]) -> list[_Misses]:
        """For each mode: with onnxruntime's optimisations off (False) or on."""
        usual, found = [case for case in cases if case.expectation is Expectation.RUNS], list[_Misses]()
        try:
            with form.open(after, optimised=modes[0]) as session:
                for optimised in modes:
                    session.load(optimised)
                    found.append(self._run(form, session, after, usual if optimised else cases))
        except ModelError as error:
            broken = _Misses(0, [], dict.fromkeys(usual or cases, f"the optimised model is broken: {error}"))
            found += [broken] * (len(modes) - len(found))
        return found

    def _run(self, form: Reference, session: Session, after: Source, cases: Sequence[Case]) -> _Misses:
        error, values, refusals = 0.0, [], {}
        for case in cases:
            try:
                for run in runs_of(session, after.proto, self._buffers if case in form.outputs else None):
                    actual = run(case.feeds)
                    if case not in form.outputs:
                        raise Difference(Check(form), case, "the original fails, but the result runs")
                    for name, value in form.outputs[case].items():
                        found = compare(value, actual[name], self._least, tolerance=self._tolerance)
                        if found.difference:
                            values.append((case, name, actual[name]))
                        else:
                            error = max(error, found.error)
            except RunRefused as refusal:
                if case in form.outputs:
                    refusals[case] = f"only the original runs: {str(refusal)[-REASON_LENGTH:]}"
        return _Misses(error, values, refusals)

    def _explained(self, check: Check, misses: _Misses) -> Findings:
        """Raises Difference at the first miss that the original does not show against itself."""
        findings, cases = Findings(misses.error), list(dict.fromkeys(case for case, _, _ in misses.values))
        for case, reason in misses.refusals.items():
            if not check.optimised or check.form.optimised(misses.refusals)[case] is not None:
                raise Difference(check, case, reason)
            findings.unrunnable = True
        for case, name, value in misses.values:
            if check.form.may_be_random and name in check.form.noise(cases)[case].random:
                findings.random.add(name)
                continue
            others = (each[name] for each in self._other_outputs(check, cases, case) if name in each)
            found = self._against_noise(check, check.form.outputs[case][name], value, others)
            if found.difference and not found.is_unsteady:
                raise Difference(check, case, f"output {name!r} {found.difference}{_figures(found)}")
            findings.error = max(findings.error, found.error)
            findings.noisy += [Noisy(case, name, found)] if found.noise or found.is_unsteady else []
        return findings

    def _against_noise(self, check: Check, expected: Any, actual: Any, others: Iterator[Any]) -> Comparison:
        """Each of `others` may cost a load of the original, so no more are taken than it needs."""
        least = COARSE if self._is_quantised and not check.form.is_unrounded else self._least
        factor = WIDE_FACTOR if check.is_backup else NOISE_FACTOR
        against = partial(compare, expected, actual, least, tolerance=self._tolerance, factor=factor)
        noise, found = [], against()
        while found.difference and (taken := list(islice(others, 1))):
            noise += taken
            excused = against(noise=noise)
            # An original that meets the tolerance against itself is held to it.
            is_steady = not check.is_backup and excused.noise <= least
            found = excused._replace(difference=found.difference) if is_steady else excused
        return found

    def _other_outputs(self, check: Check, cases: Sequence[Case], case: Case) -> Iterator[Outputs]:
        """What else the original may give. The user's tolerance excuses only what onnxruntime's optimisations do."""
        if self._tolerance is not None and not check.optimised:
            return
        if not check.form.is_unrounded:  # one last bit may tip any rounding, though it tips none in a few runs
            yield self._unrounded.outputs.get(case, {})
        yield check.form.noise(cases)[case].farthest
        if check.optimised:  # these may be coarse, so they excuse nothing in a model as it is written
            yield check.form.optimised(cases)[case] or {}


def _figures(found: Comparison) -> str:
    if not found.error:
        return ""
    noise = f", where the original's own noise is {found.noise:.0e}" if found.noise else ""
    return f". The error is {found.error:.0e}{noise}"

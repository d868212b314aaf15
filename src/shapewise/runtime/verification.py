"""Running a model and its rewritten form on the same inputs, and saying what that shows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import product

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size
from shapewise.errors import ModelError, UsageError, VerificationError
from shapewise.io.source import Source
from shapewise.opkit.tensor import Fact
from shapewise.progress import working_on
from shapewise.runtime.buffers import Buffers, runs_of
from shapewise.runtime.comparison import count_finite, is_blank
from shapewise.runtime.feeds import feeds_like
from shapewise.runtime.judge import NOTABLE, VACUOUS, Difference, Judge, Noisy, Verdict
from shapewise.runtime.reference import Case
from shapewise.runtime.session import REASON_LENGTH, RunRefused, open_session
from shapewise.runtime.terms import Terms
from shapewise.runtime.trials import Expectation, Trial, trials_for
from shapewise.runtime.varied import Arrays, InputMaker, count_lost

_ORDINARY_CASES = 2  # the second has no sizes of 1


@dataclass(frozen=True)
class Verification:
    """An error is the greatest difference, relative to an element's size plus its tensor's typical size."""

    runs: tuple[Mapping[str, Size], ...]  # the sizes at which the outputs agreed
    error: float
    limits: tuple[str, ...]  # what the comparison does not show
    is_of_float: bool = False  # `error` is of the model before it was quantised. The quantised one ran at those sizes
    noise: float = 0  # the original's error against itself, where the tolerance alone was not met
    unrounded_error: float | None = None  # with the activations of both models kept in float, where that was needed
    pinned_error: float | None = None  # in stretches between the nodes that magnify rounding, likewise
    same_draws: bool = False  # the model draws random numbers, and both got the same ones


class Verifier:
    """Runs the original once, so that any number of rewritten models can be compared with it.

    Raises UsageError where it runs on none of the inputs that we make up.
    """

    def __init__(
        self,
        before: SizedModel,
        at: Mapping[str, Size],
        terms: Terms,
        *,
        all_ones: Collection[str] = (),
        excused: Set[str] = frozenset(),
        long: Set[str] = frozenset(),
        buffers: Buffers | None = None,
    ) -> None:
        analysis = terms.narrowed(before)
        missing = before.source.missing_files()
        self._limits = ["the weights' file is missing, so both models ran with made-up weights"] if missing else []
        trials = trials_for(before, analysis, at, self._limits, excused, long)
        if buffers and not (trials := buffers.trials(analysis, trials)):
            raise UsageError(f"cannot verify: {buffers.mask} must be as long as the past and the new tokens")
        feeds_like(trials[0].inputs, 1)  # an input that we cannot make is refused before the model is loaded
        self._outputs, self._buffers, self._judge = before.outputs, buffers, Judge(before, terms.tolerance, buffers)
        self.original = self._judge.reference
        self.maker = InputMaker(before, terms.arrays, all_ones, ends_in_token=buffers is not None)
        self.cases = list(self._cases_for(trials))
        if not self.original.outputs:
            raise UsageError(f"cannot verify: {self._limits[-1]}; give inputs that suit it with --inputs or --value")
        if masks := self.maker.unpadded([case.feeds for case in self.original.outputs]):
            self._limits.append(f"no run had padding in {', '.join(masks)}: give a padded batch with --inputs")

    def verify(self, after: Source) -> Verification:
        """Raises VerificationError on a difference, and UsageError where the comparison shows too little."""
        verdict = self._judge.verdict(after, self.cases)
        written = verdict.written
        return Verification(
            tuple(case.sizes for case in self.cases if case in self.original.outputs),
            written.error,
            (*self._limits, *self._uncompared(verdict), *_hidden_by_noise(verdict.sharpest.noisy)),
            noise=max((each.found.noise for each in written.noisy if not each.found.is_unsteady), default=0),
            unrounded_error=verdict.unrounded.error if verdict.unrounded else None,
            pinned_error=verdict.pinned.error if verdict.pinned else None,
            same_draws=self.original.draws.are_stored,
        )

    def repeats(self, error: VerificationError, after: Source) -> bool:
        """Whether this model fails as the one did for which `verify` raised that error."""
        return isinstance(error, Difference) and self._judge.repeats(error, after)

    @working_on("Running the quantised model")
    def require_running(self, after: Source) -> None:
        """For a result whose values are only close: it must run where the original does, and lose none to NaN."""
        try:
            with open_session(self.original.draws.fixed(after.proto), after, optimised=True) as session:
                runs = runs_of(session, after.proto, self._buffers)
                for (case, outputs), run in product(self.original.outputs.items(), runs):
                    if count_lost(run(case.feeds)) > count_lost(outputs):
                        raise VerificationError(f"at {spelt(case.sizes)}, the quantised model gives NaNs or infinities")
        except (ModelError, RunRefused) as error:
            raise VerificationError(f"the quantised model is broken: {str(error)[-REASON_LENGTH:]}") from None

    @property
    def ordinary(self) -> Case:
        """A case that the original runs, with no sizes of 1 if there is one."""
        return list(self.original.outputs)[:_ORDINARY_CASES][-1]

    def feeds_for(self, inputs: Mapping[str, Fact]) -> Arrays:
        """Inputs of other sizes, filled with the elements of some that the original ran on."""
        return {name: np.resize(self.ordinary.feeds[name], x.shape) for name, x in feeds_like(inputs, 1).items()}

    @working_on("Running the original model")
    def _cases_for(self, trials: Sequence[Trial]) -> list[Case]:
        cases = []
        with self.original.open() as session:
            for seed, (sizes, inputs, expectation) in enumerate(trials):
                try:
                    feeds, outputs = self.maker.varied(inputs, session.run, seed)
                except RunRefused as refusal:
                    if expectation is Expectation.FAILS:
                        cases.append(Case(sizes, self.maker.plain(inputs, 1, seed), expectation))
                    elif expectation is Expectation.RUNS:
                        reason = str(refusal)[-REASON_LENGTH:]
                        self._limits.append(f"the original does not run at {spelt(sizes)} ({reason})")
                else:
                    cases.append(
                        Case(sizes, feeds, Expectation.MAY_RUN if expectation is Expectation.FAILS else expectation)
                    )
                    self.original.outputs[cases[-1]] = outputs
        return cases

    def _uncompared(self, verdict: Verdict) -> Iterator[str]:
        random = [name for name in self._outputs if name in verdict.written.random]
        limit = f"the model draws random numbers, so these outputs were not compared: {', '.join(random)}"
        values = (x for outputs in self.original.outputs.values() for name, x in outputs.items() if name not in random)
        if not any(map(count_finite, values)):
            reason = limit if random else "the outputs hold no finite number on these inputs"
            raise UsageError(f"cannot verify: {reason}; give inputs under which that is not so, with --inputs")
        if random:
            yield limit
        yield from blank_outputs(self._outputs, self.original.outputs.values())
        if unsteady := dict.fromkeys(each.name for each in verdict.written.noisy if each.found.is_unsteady):
            yield f"these outputs differ in integers or in shape, as rounding alone makes them: {', '.join(unsteady)}"
        if verdict.optimised.unrunnable:
            yield "with onnxruntime's optimisations on, the original and the result both fail at some of these sizes"


def blank_outputs(names: Iterable[str], runs: Collection[Mapping[str, object]]) -> Iterator[str]:
    if blank := [name for name in names if all(is_blank(outputs.get(name)) for outputs in runs)]:
        yield f"these outputs show little, being empty, next to 0 or not finite in every run: {', '.join(blank)}"


def _hidden_by_noise(noisy: Sequence[Noisy]) -> Iterator[str]:
    """Raises UsageError where the original's noise would hide even a gross fault."""
    if not noisy or (worst := max(noisy, key=lambda each: each.hidden)).hidden <= NOTABLE:
        return
    where = f"at {spelt(worst.case.sizes)}, output {worst.name!r}"
    if worst.hidden <= VACUOUS:
        yield f"{where} is so noisy in the original that a fault below {worst.hidden:.0e} would not show"
        return
    moved = "changes" if worst.found.is_unsteady else f"moves by {worst.found.noise:.0e}"
    raise UsageError(
        f"cannot verify: {where} differs, but this may be rounding: the original's own {moved} when only last bits"
        " change, which would hide a fault. Give real inputs with --inputs, or a --tolerance, or use --rules exact"
    )

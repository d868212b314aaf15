"""Running a model and its rewritten form on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis import SizedModel
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size
from shapewise.errors import ModelError, UsageError, VerificationError
from shapewise.graph.build import standard
from shapewise.graph.dtypes import BITS, FLOATS
from shapewise.io.source import Source
from shapewise.opkit.registry import find_operator
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.progress import working_on
from shapewise.runtime.buffers import Buffers, has_shared_cache
from shapewise.runtime.comparison import TOLERANCES, compare, count_finite
from shapewise.runtime.feeds import feeds_like
from shapewise.runtime.session import RunRefused, Session, open_session, operators_in
from shapewise.runtime.trials import Expectation, Trial, trials_for
from shapewise.runtime.varied import InputMaker, count_lost

_Feeds: TypeAlias = dict[str, NDArray[Any]]

_ORDINARY_CASES = 2  # the second has no sizes of 1
_REPEATS = 24  # a fair coin repeats one side this often once in 16 million tries
_QUANTISERS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
_COMPARABLE = 100  # a rewrite may move an output this many times further than a last-bit change of the inputs
_ROUNDING_NOTE = (
    ". This may be rounding: the original's output also differs when only the last bit of its float inputs changes,"
    " so a comparison cannot confirm rules that regroup arithmetic"
)
REASON_LENGTH = 200  # onnxruntime ends its message with what matters


@dataclass(frozen=True)
class Verification:
    runs: tuple[Mapping[str, Size], ...]  # the sizes at which the outputs agreed
    error: float  # the greatest difference, relative to an element's size plus its tensor's typical size
    limits: tuple[str, ...]  # what the comparison does not show
    is_of_float: bool = False  # `error` is of the model before it was quantised. The quantised one ran at those sizes


class _Case(NamedTuple):
    sizes: Mapping[str, Size]
    feeds: _Feeds
    outputs: dict[str, Any] | None  # None where the original refuses them


@contextmanager
def verifier(
    before: SizedModel,
    at: Mapping[str, Size],
    inputs: Mapping[str, object],
    *,
    all_ones: Collection[str] = (),
    excused: Set[str] = frozenset(),
    long: Set[str] = frozenset(),
    buffers: Buffers | None = None,
) -> Iterator[Verifier]:
    """Runs the original. Raises UsageError where it runs on none of the inputs that we make up."""
    source, analysis = before.source, before.with_inputs(inputs) if inputs else before
    given = {name: np.asarray(value) for name, value in inputs.items() if not isinstance(value, tuple | list)}
    limits = ["the weights' file is missing, so both models ran with made-up weights"] if source.missing_files() else []
    trials = trials_for(before, analysis, at, limits, excused, long)
    if buffers and not (trials := buffers.trials(analysis, trials)):
        raise UsageError(f"cannot verify: {buffers.mask} must be as long as the past and the new tokens")
    feeds_like(trials[0].inputs, 1)  # an input that we cannot make is refused before the model is loaded
    with open_session(source.proto, source) as original:
        yield Verifier(before, original, given, trials, limits, all_ones, buffers)


class Verifier:
    """Holds the original's outputs, so that any number of rewritten models can be compared with them."""

    def __init__(
        self,
        analysis: SizedModel,
        original: Session,
        given: _Feeds,
        trials: list[Trial],
        limits: list[str],
        all_ones: Collection[str],
        buffers: Buffers | None = None,
    ) -> None:
        self._outputs, self._masks, self._limits = analysis.outputs, analysis.roles.masks, limits
        self._original, self._given, self._all_ones, self._buffers = original, given, all_ones, buffers
        self._maker = InputMaker(analysis, given, all_ones, ends_in_token=buffers is not None)
        self.error = 0.0
        self.random: set[str] = set()  # outputs that differ between runs of the original
        self.informative: set[str] = set()  # outputs that held something other than NaNs and infinities
        opsets = analysis.program.opsets
        used = {(standard(domain), name) for domain, name in operators_in(analysis.source.proto)}
        operators = (find_operator(domain, name, opsets.get(domain, 1)) for domain, name in used)
        self._may_be_random = any(operator is None or operator.random for operator in operators)
        names = {name for _, name in used}
        # An output is only as exact as the narrowest type on the way to it.
        widths = [BITS[fact.dtype] // 8 for fact in analysis.trace.facts.values() if fact.dtype in FLOATS]
        self._tolerance = TOLERANCES[2 if names & _QUANTISERS else max(min(widths, default=8), 2)]

        self._cases = [case for seed, trial in enumerate(trials) if (case := self._case(trial, seed))]
        if all(case.outputs is None for case in self._cases):
            raise UsageError(f"cannot verify: {limits[-1]}; give inputs that suit it with --value")

    def verify(self, after: Source) -> Verification:
        """Raises VerificationError on a difference, and UsageError where nothing could be compared."""
        self._compare_all(after)
        limits = list(self._limits)
        if random := ", ".join(name for name in self._outputs if name in self.random):
            limits.append(f"the model draws random numbers, so these outputs were not compared: {random}")
        if not self.informative - self.random:
            reason = limits[-1] if random else "the outputs hold no finite number on made-up inputs"
            raise UsageError(f"cannot verify: {reason}; give inputs with --value under which that is not so")
        runs = tuple(case.sizes for case in self._cases if case.outputs is not None)
        return Verification(runs, self.error, tuple(limits))

    def rows(
        self, count: int, varied: Collection[str]
    ) -> tuple[Mapping[str, Size], list[tuple[_Feeds, dict[str, Any]]]]:
        """Runs of the original, at one size, that differ in the inputs named."""
        case = [each for each in self._cases if each.outputs is not None][:_ORDINARY_CASES][-1]
        facts = {name: Tensor(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in case.feeds.items()}
        others = (
            self._maker.varied(facts, self._original.run, seed)[0]
            for seed in range(len(self._cases), len(self._cases) + count)
        )
        feeds = [case.feeds | {name: each[name] for name in varied} for each in others]
        return case.sizes, [(each, self._original.run(each)) for each in feeds]

    def compare(self, after: Source, sizes: Mapping[str, Size], feeds: _Feeds, expected: dict[str, Any]) -> None:
        """Compare the result with `expected`, on inputs that the original does not accept."""
        with open_session(after.proto, after) as session:
            self._compare(
                session.run, sizes, feeds, {k: v for k, v in expected.items() if k not in self.random}, is_own=False
            )

    def feeds_for(self, inputs: Mapping[str, Fact]) -> _Feeds:
        """Inputs of other sizes, filled with the elements of some that the original ran on."""
        case = [each for each in self._cases if each.outputs is not None][:_ORDINARY_CASES][-1]
        shapes = {name: x.shape for name, x in feeds_like(inputs, 1).items()}
        return {name: np.resize(case.feeds[name], shape) for name, shape in shapes.items()}

    @working_on("Running the quantised model")
    def require_running(self, after: Source) -> None:
        """For a result whose values are only close: it must run where the original does, and lose none to NaN."""
        try:
            with open_session(after.proto, after, optimised=True) as session:
                runs: list[Callable[[_Feeds], dict[str, Any]]] = [session.run]
                runs += [partial(self._buffers.run_in_place, session)] if self._buffers else []
                for (sizes, feeds, outputs), run in product(self._cases, runs):
                    if outputs is not None and count_lost(run(feeds)) > count_lost(outputs):
                        raise VerificationError(f"at {spelt(sizes)}, the quantised model gives NaNs or infinities")
        except (ModelError, RunRefused) as error:
            raise VerificationError(f"the quantised model is broken: {str(error)[-REASON_LENGTH:]}") from None

    def fails(self, after: Source) -> bool:
        try:
            self._compare_all(after)
        except VerificationError:
            return True
        return False

    @working_on("Running the rewritten model")
    def _compare_all(self, after: Source) -> None:
        try:
            with open_session(after.proto, after) as optimised:
                for sizes, feeds, outputs in self._cases:
                    if outputs is not None:
                        self._compare(optimised.run, sizes, feeds, outputs)
                        if self._buffers and has_shared_cache(after.proto):
                            self._compare(partial(self._buffers.run_in_place, optimised), sizes, feeds, outputs)
                    elif _runs(optimised, feeds):
                        raise VerificationError(f"at {spelt(sizes)}, the original fails, but the result runs")
        except ModelError as error:
            raise VerificationError(f"the optimised model is broken: {error}") from None

    @working_on("Running the original model")
    def _case(self, trial: Trial, seed: int) -> _Case | None:
        try:
            return _Case(trial.sizes, *self._maker.varied(trial.inputs, self._original.run, seed))
        except RunRefused as refusal:
            if trial.expectation is Expectation.RUNS:
                reason = str(refusal)[-REASON_LENGTH:]
                self._limits.append(f"the original does not run at {spelt(trial.sizes)} ({reason})")
        must_fail = trial.expectation is Expectation.FAILS
        return _Case(trial.sizes, self._maker.plain(trial.inputs, 1, seed), None) if must_fail else None

    def _compare(
        self,
        run: Callable[[_Feeds], dict[str, Any]],
        sizes: Mapping[str, Size],
        feeds: _Feeds,
        expected: dict[str, Any],
        *,
        is_own: bool = True,
    ) -> None:
        try:
            actual = run(feeds)
        except RunRefused as refusal:
            reason = str(refusal)[-REASON_LENGTH:]
            raise VerificationError(f"at {spelt(sizes)}, only the original runs: {reason}") from None
        for name, value in expected.items():
            difference, error, _ = compare(value, actual[name], self._tolerance)
            if difference is None:
                self.error = max(self.error, error)
                self.informative.update([name] if count_finite(value) else [])
            elif name in self.random or (is_own and self._varies(name, feeds, value)):
                self.random.add(name)
            else:
                doubt = _ROUNDING_NOTE if self._amplifies_rounding(name, feeds, value, error) else ""
                raise VerificationError(f"at {spelt(sizes)}, output {name!r} {difference}{doubt}")

    def _amplifies_rounding(self, name: str, feeds: _Feeds, expected: Any, error: float) -> bool:
        """Whether the least change to the float inputs moves the original's output about as far as `error`."""
        floats = {key: x for key, x in feeds.items() if x.dtype.kind == "f" and key not in self._given}
        nudged = {key: np.asarray(np.nextafter(x, np.full_like(x, np.inf))) for key, x in floats.items()}
        try:
            moved = compare(expected, self._original.run(feeds | nudged)[name], self._tolerance)
        except RunRefused:
            return False
        return moved.difference is not None and 0 < error <= _COMPARABLE * moved.error

    def _varies(self, name: str, feeds: _Feeds, first: Any) -> bool:
        repeats = (self._original.run(feeds)[name] for _ in range(_REPEATS if self._may_be_random else 0))
        try:
            return any(compare(first, again, self._tolerance).difference for again in repeats)
        except RunRefused:  # it ran on these inputs before
            return True


def _runs(session: Session, feeds: _Feeds) -> bool:
    try:
        session.run(feeds)
    except RunRefused:
        return False
    return True

"""Running a model and its rewritten form on the same inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import Analysis
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, at_least
from shapewise.errors import ModelError, ShapeError, UsageError, VerificationError
from shapewise.graph.build import standard
from shapewise.graph.dtypes import BITS, FLOATS
from shapewise.graph.source import Source
from shapewise.memory.caches import cache_pairs
from shapewise.ops.registry import find_operator
from shapewise.runtime.comparison import TOLERANCES, arrays_in, compare, count_finite
from shapewise.runtime.feeds import make_feeds, sample_sizes
from shapewise.runtime.session import RunRefused, Session, open_session, operators_in

_Feeds: TypeAlias = dict[str, NDArray[Any]]

_SAMPLES = 3
_AFFORDABLE_FLOPS, _AFFORDABLE_BYTES = 10**11, 2**31
_REPEATS = 24  # a fair coin shows one side so often once in 16 million times
_INTEGER_RANGES = ((1, 9), (0, 2))  # small, since an integer may be a size or a count of turns
_QUANTISERS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
_COMPARABLE = 100  # a rewrite may change many roundings, and a nudge changes one
_ROUNDING_NOTE = (
    ". This may be rounding: the original's output also differs when only the last bit of its float inputs changes,"
    " so a comparison cannot confirm rules that regroup arithmetic"
)
_REASON_LENGTH = 200  # onnxruntime ends its message with what matters


@dataclass(frozen=True)
class Verification:
    runs: tuple[Mapping[str, Size], ...]  # the sizes at which the outputs agreed
    error: float  # the greatest difference, relative to an element's size plus its tensor's typical size
    limits: tuple[str, ...]  # what the comparison does not show


def verified(before: Analysis, after: Source, at: Mapping[str, Size], inputs: Mapping[str, object]) -> Verification:
    """Raises VerificationError on a difference, and UsageError where nothing could be compared."""
    source, analysis = before._program.source, before.with_inputs(inputs) if inputs else before
    given = {name: np.asarray(value) for name, value in inputs.items() if not isinstance(value, tuple | list)}
    limits = ["the weights' file is missing, so both models ran with made-up weights"] if source.missing_files() else []
    trials = _trials(before, analysis, at, limits)
    make_feeds(trials[0], 1)  # an input that we cannot make is refused before the model is loaded
    with open_session(source.proto, source) as original:
        judge = _Judge(before, original, given)
        cases = list(judge.cases(trials, limits))
        if not cases:
            raise UsageError(f"cannot verify: {limits[-1]}; give inputs that suit it with --value")
        try:
            with open_session(after.proto, after) as optimised:
                for case in cases:
                    judge.compare(optimised, *case)
        except ModelError as error:
            raise VerificationError(f"the optimised model is broken: {error}") from None
    if random := ", ".join(name for name in before.outputs if name in judge.random):
        limits.append(f"the model draws random numbers, so these outputs were not compared: {random}")
    if not judge.informative - judge.random:
        reason = limits[-1] if random else "the outputs hold no finite number on made-up inputs"
        raise UsageError(f"cannot verify: {reason}; give inputs with --value under which that is not so")
    return Verification(tuple(sizes for sizes, *_ in cases), judge.error, tuple(limits))


def _trials(general: Analysis, analysis: Analysis, at: Mapping[str, Size], limits: list[str]) -> list[Analysis]:
    """The analysis at a few small sizes, with an empty cache, and at the sizes of `at`."""
    trials = [analysis.at(sizes) for sizes in sample_sizes(analysis, _SAMPLES)]
    for wanted in (dict.fromkeys(_cache_lengths(general), 0), at):
        if sizes := {name: size for name, size in wanted.items() if name in analysis.symbols}:
            with suppress(ShapeError, UsageError):  # the model does not run there, or not with the given inputs
                partly = analysis.at(sizes)
                sized = partly.at(sample_sizes(partly, 2)[-1])
                if wanted is at and not _is_affordable(sized):
                    limits.append(f"{spelt(sizes)} is too large to run")
                else:
                    trials.append(sized)
    return list({frozenset(trial._given.sizes.items()): trial for trial in trials}.values())


def _cache_lengths(analysis: Analysis) -> Iterator[str]:
    for past, present in cache_pairs(analysis._trace, analysis.inputs).items():
        sizes = zip(analysis.shape(past) or (), analysis.shape(present) or ())
        yield from (str(old) for old, new in sizes if old != new and at_least(new, old))


def _is_affordable(sized: Analysis) -> bool:
    figures = ((sized.flops, _AFFORDABLE_FLOPS), (sized.peak_memory, _AFFORDABLE_BYTES))
    return not any(at_least(known_part(figure), limit) for figure, limit in figures)


class _Judge:
    def __init__(self, analysis: Analysis, original: Session, given: _Feeds) -> None:
        self._original, self._given = original, given
        self.error = 0.0
        self.random: set[str] = set()  # outputs that differ between runs of the original
        self.informative: set[str] = set()  # outputs that held something other than NaNs and infinities
        opsets = analysis._program.opsets
        used = {(standard(domain), name) for domain, name in operators_in(analysis._program.source.proto)}
        operators = (find_operator(domain, name, opsets.get(domain, 1)) for domain, name in used)
        self._may_be_random = any(operator is None or operator.random for operator in operators)
        names = {name for _, name in used}
        self._masks_are_lengths = "GroupQueryAttention" in names
        # An output is only as exact as the narrowest type on the way to it.
        widths = [BITS[fact.dtype] // 8 for fact in analysis._trace.facts.values() if fact.dtype in FLOATS]
        self._tolerance = TOLERANCES[2 if names & _QUANTISERS else max(min(widths, default=8), 2)]

    def cases(
        self, trials: list[Analysis], limits: list[str]
    ) -> Iterator[tuple[Mapping[str, Size], _Feeds, dict[str, Any]]]:
        for seed, sized in enumerate(trials):
            try:
                yield sized._given.sizes, *self._varied(sized, seed)
            except RunRefused as refusal:
                reason = str(refusal)[-_REASON_LENGTH:]
                limits.append(f"the original does not run at {spelt(sized._given.sizes)} ({reason})")

    def _plain(self, sized: Analysis, integers: int, seed: int) -> tuple[_Feeds, dict[str, Any]]:
        feeds = make_feeds(sized, integers, seed)
        feeds |= {name: value.astype(feeds[name].dtype) for name, value in self._given.items()}
        return feeds, self._original.run(feeds)

    def _varied(self, sized: Analysis, seed: int) -> tuple[_Feeds, dict[str, Any]]:
        """Plain inputs that the original accepts, each then varied if it still runs and gives no more NaNs."""
        try:
            feeds, outputs = self._plain(sized, 1, seed)
        except RunRefused:
            feeds, outputs = self._plain(sized, 0, seed)
        rng = np.random.default_rng(seed)
        free = {name: x for name, x in feeds.items() if name not in self._given and x.size}
        floats = {name: rng.standard_normal(x.shape) for name, x in free.items() if x.dtype.kind == "f"}
        groups = [[floats]] if floats else []
        groups += [self._integers(name, x, rng) for name, x in free.items() if x.dtype.kind in "iub"]
        for choices in groups:
            for choice in choices:
                changed = feeds | {name: np.asarray(x, feeds[name].dtype) for name, x in choice.items()}
                with suppress(RunRefused):
                    if _count_lost(results := self._original.run(changed)) <= _count_lost(outputs):
                        feeds, outputs = changed, results
                        break
        return feeds, outputs

    def _integers(self, name: str, plain: NDArray[Any], rng: np.random.Generator) -> list[dict[str, Any]]:
        if "mask" not in name.lower() or plain.ndim == 0:
            ranges = _INTEGER_RANGES[plain.dtype.kind == "b" :]
            return [{name: rng.integers(low, high, plain.shape)} for low, high in ranges]
        # A row that is masked whole gives nothing but rounding errors.
        holes = (rng.random(plain.shape) < 0.3) & (np.arange(plain.shape[-1]) > 0)
        return [] if self._masks_are_lengths else [{name: ~holes}]

    def compare(self, optimised: Session, sizes: Mapping[str, Size], feeds: _Feeds, expected: dict[str, Any]) -> None:
        try:
            actual = optimised.run(feeds)
        except RunRefused as refusal:
            reason = str(refusal)[-_REASON_LENGTH:]
            raise VerificationError(f"at {spelt(sizes)}, only the original runs: {reason}") from None
        for name, value in expected.items():
            difference, error = compare(value, actual[name], self._tolerance)
            if difference is None:
                self.error = max(self.error, error)
                self.informative.update([name] if count_finite(value) else [])
            elif name in self.random or self._varies(name, feeds, value):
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


def _count_lost(outputs: dict[str, Any]) -> int:
    return sum(x.size - count_finite(x) for x in arrays_in(list(outputs.values())))

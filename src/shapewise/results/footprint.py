"""What a process takes to run the model in onnxruntime, with its default settings. docs/memory.md has the method."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import SampleSizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, maximum, symbols_of
from shapewise.errors import UsageError, not_found
from shapewise.memory.onnxruntime.arena import FIRST_REGION, live_bytes, resident_bytes
from shapewise.memory.onnxruntime.rounding import Replays, replays_of
from shapewise.memory.onnxruntime.runs import requests_of
from shapewise.results.many_sizes import ANY_ORDER, ManySizes

Evaluate = Callable[[Size], int]

_SAMPLED_BYTES = range(2**24, 2**34)
_SAMPLED_FACTORS = [8**power for power in range(10)]
_UNEVEN = 3  # less, for a size that strides do not divide. Tensors that were equal then differ a little
_MOST_SAMPLES, _MOST_DIRECTIONS = 3, 4  # along one direction; symbols that are scaled alone
# For the buffers that the model of the runtime misses, by whether outputs are kept. That replay is the higher only
# where the outputs are most of the memory, and their sizes are exact.
_ALLOWANCES = {False: 1 + 1 / 8, True: 1 + 1 / 32}
_SHARE = 64  # a formula's factor is in these parts


@dataclass(frozen=True)
class Footprint:
    """In bytes. `rise` is what inputs and runs add to a loaded session, and lies between `rise_low` and `rise_high`."""

    name: str
    session: Size  # the weights, what is made of them at load, and the runtime's own
    loading: Size  # the brief peak while the model loads
    rise: Size
    rise_low: Size
    rise_high: Size
    rise_without_pattern: Size  # the upper end, with `enable_mem_pattern = False`
    rise_with_outputs_dropped: Size  # the upper end, where each run's outputs are released before the next

    @property
    def at_most(self) -> Size:
        return maximum(self.loading, self.session + self.rise_high)


@dataclass(frozen=True)
class Measured:
    session: int
    loading: int
    rise: int


def footprint_of(model: SizedModel, runtime: str, many: ManySizes | None = None) -> Footprint:
    if runtime != "onnxruntime":
        raise not_found("runtime", runtime, ["onnxruntime"])
    found = estimate_for(model, many)
    options = found.upper_end(has_pattern=False), found.upper_end(keeps_outputs=False)
    return Footprint(runtime, found.session, found.loading, found.rise, found.rise_low, found.rise_high, *options)


def estimate_for(model: SizedModel, many: ManySizes | None = None) -> Estimate:
    """With `many`, the upper ends are for a session that also runs at the other sizes of a range."""
    model.source.require_onnx("an estimate for onnxruntime")
    if model.derivation.what_if.shared:
        raise UsageError("the estimate for onnxruntime is for its default settings, in which no KV cache is shared")
    return Estimate(model, many)


class Estimate:
    """A footprint's figures, each worked out when it is asked for.

    At given sizes they come from a replay of the allocations. While sizes are free, they are the live bytes times the
    worst ratio that replays at sample sizes show.
    """

    def __init__(self, model: SizedModel, many: ManySizes | None = None) -> None:
        general, self._many = model.narrowing.general, many
        self._model, self._process = model, model.derivation.process(general)
        # A session loads both branches of an If, and only the walk with every symbol free has both.
        load = general.process(general).load
        unseen = 2 * maximum(0, model.weight_bytes - load.stored)  # as read, and as packed
        self.session, self.loading = model.sized(load.resident + unseen), model.sized(load.peak + unseen)
        self._inputs = model.figure(self._process.input_bytes)

    @property
    def allocated(self) -> Size:
        """The inputs, the first run's peak and the later runs' blocks, without the arena's gaps."""
        return self._inputs + self._both_peaks

    @cached_property
    def rise_high(self) -> Size:
        return self.upper_end()

    @property
    def rise(self) -> Size:
        if self._evaluate is None:
            return self.allocated
        requests = requests_of(self._process.schedules[0], self._evaluate)
        return self._inputs + resident_bytes(requests) + self._tables(self._evaluate)

    @property
    def rise_low(self) -> Size:
        if self._evaluate is None:
            return self._inputs + self._process.live.peak_at(self._model.figure)
        requests = requests_of(self._process.schedules[0], self._evaluate, has_pattern=False)
        return self._inputs + live_bytes(requests)

    def upper_end(self, *, has_pattern: bool = True, keeps_outputs: bool = True) -> Size:
        """With `keeps_outputs`, it also holds for a caller who keeps one run's outputs during the next."""
        many, schedules, fixed = self._many, self._process.schedules, self._inputs
        if many and has_pattern:
            fixed += max(map(many.patterns_bytes, schedules))

        def replayed(evaluate: Evaluate, measure: Callable[[Replays, float], int]) -> int:
            arena, ways = 0, sorted({False, keeps_outputs})
            for schedule in schedules:
                orders = (tuple(requests_of(schedule, evaluate, has_pattern, is_kept)) for is_kept in ways)
                arena = max(arena, *map(measure, replays_of(*orders), map(_ALLOWANCES.__getitem__, ways)))
            if many:
                in_turn = (many.arena_bytes(each, evaluate, has_pattern, keeps_outputs) for each in schedules)
                arena = max(ceil(ANY_ORDER * arena), *in_turn)
            return arena + self._tables(evaluate)

        if self._evaluate:
            return fixed + replayed(self._evaluate, Replays.safe_bytes)
        ratio = max(replayed(x, Replays.worst_bytes) / max(x(self._both_peaks), FIRST_REGION) for x in self._samples())
        return fixed + FIRST_REGION + ceil(_SHARE * max(ratio, 1)) * self._both_peaks // _SHARE

    def _tables(self, evaluate: Evaluate) -> int:
        return max(map(evaluate, self._process.tables))

    @cached_property
    def _both_peaks(self) -> Size:
        process, figure = self._process, self._model.figure
        return process.live.peak_at(figure) + known_part(process.live_in_patterns.peak_at(figure))

    @cached_property
    def _evaluate(self) -> Evaluate | None:
        """Gives each size as a number, unless the peak depends on a free one."""
        model, sizes = self._model, self._process.sizes
        is_sized = sizes is not None and all(isinstance(model.sized(size), int) for size in sizes)
        if not (is_sized or isinstance(self._both_peaks, int)):
            return None
        return partial(self._evaluated, SampleSizes(model))

    def _samples(self) -> Iterator[Evaluate]:
        """Sizes at which the peak is of a usual size, with all the free symbols grown together, and each alone."""
        sample = SampleSizes(self._model)
        names = sorted(symbols_of(self._both_peaks) & sample.sizes.keys())
        for grown in dict.fromkeys([tuple(names), *((name,) for name in names[:_MOST_DIRECTIONS])]):
            usual = [x for x in _SAMPLED_FACTORS if sample.scaled(grown, x)(self._both_peaks) in _SAMPLED_BYTES]
            factors = usual[:: ceil(len(usual) / _MOST_SAMPLES)] if usual else _SAMPLED_FACTORS[:1]
            for factor in factors:
                yield partial(self._evaluated, sample.scaled(grown, factor))
            yield partial(self._evaluated, sample.scaled(grown, factors[-1], _UNEVEN))

    def _evaluated(self, sample: Evaluate, size: Size) -> int:
        return sample(self._model.sized(size))

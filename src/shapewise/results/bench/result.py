"""The time and the memory that one or two models take in onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.devices import Device
from shapewise.cost.placeholders import known_part
from shapewise.errors import ModelError, UsageError, import_extra
from shapewise.graph.dtypes import name_of
from shapewise.progress import working_on
from shapewise.results.bench.bound import bound_for
from shapewise.results.bench.noise import Speedup, Timing
from shapewise.results.bench.shared_cache import shared_pairs, with_room
from shapewise.results.bench.workload import Entrant, Workload
from shapewise.results.documents import document
from shapewise.results.footprint import estimate_for
from shapewise.runtime.measuring import in_fresh_process
from shapewise.runtime.resident import available_bytes
from shapewise.runtime.runner import Feeds, Job, ProcessMemory, RunRefused, time_sessions, watch_memory
from shapewise.runtime.session import runnable_file
from shapewise.runtime.typical import GIVEN, Fed
from shapewise.units import duration, in_bytes


@dataclass(frozen=True)
class BenchInput:
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: str  # "given", or what was made up
    is_guess: bool  # it holds integers or booleans, and nothing shows which values are usual


@dataclass(frozen=True)
class Measurement:
    model: str
    time: Timing
    memory: ProcessMemory | None  # None where the platform has no figure
    bound: float | None  # the least seconds on the device, if one is given
    left_out: int  # the nodes that the bound does not count, since their cost is not known
    unknowns: Mapping[str, int | None]  # with a device, the sizes that depend on the data, as they were in the run
    shared_cache: bool  # each past and its present were bound to one buffer
    missing_files: Sequence[str]  # of weights, which were made up


class Bench:
    """`models` has a Measurement for each model, and `feeds` the arrays that they ran on.

    `speedup` is how many times as fast the second is as the first, or None where that is within the noise.
    `speedup_interval` holds the true ratio with 99.9% confidence, in either case.
    """

    def __init__(self, workload: Workload, device: Device | None, seconds: float) -> None:
        self.onnxruntime: str = import_extra("onnxruntime", "check").__version__
        self.inner, self.sizes, self.device = workload.entrants[0].model, workload.sizes, device
        _require_room(workload, sum(_estimated_bytes(each.model) for each in workload.entrants))
        fed = workload.inputs(1)
        entrants = [each.with_inputs(_indices(fed)) for each in workload.entrants]
        with ExitStack() as files:
            paths = [files.enter_context(_file_of(each)) for each in entrants]
            try:
                jobs, memories = _each_alone(entrants, paths, fed)
            except RunRefused as refusal:
                fed, entrants, jobs, memories = _with_zeros(workload, paths, fed, refusal)
            _require_room(workload, sum(each.peak for each in memories if each))
            try:
                with working_on("Timing"):
                    times = in_fresh_process(time_sessions, jobs, seconds)
            except RunRefused as refusal:
                raise ModelError(f"onnxruntime failed while it was timed: {refusal}") from None
        self.feeds, self.sessions = _arrays(fed), len(times[0])
        self.inputs = [_described(name, each) for name, each in fed.items()]
        self.models = [
            _measurement(entrant, self.feeds, Timing.of(own), memory, device)
            for entrant, own, memory in zip(entrants, times, memories)
        ]
        ratio = Speedup.of(*times) if len(times) > 1 else None
        self.speedup = ratio.estimate if ratio and ratio.is_beyond_noise else None
        self.speedup_interval = (ratio.low, ratio.high) if ratio else None

    def __repr__(self) -> str:
        times = ", ".join(f"{each.model!r} {duration(each.time.median)}" for each in self.models)
        if self.speedup_interval is None:
            return f"<Bench: {times}>"
        return f"<Bench: {times}; {f'speedup {self.speedup:.2f}' if self.speedup else 'within the noise'}>"

    def to_dict(self) -> dict[str, Any]:
        keys = ("sizes", "inputs", "models", "speedup", "speedup_interval", "sessions", "onnxruntime")
        return document({key: getattr(self, key) for key in keys} | {"device": self.device and self.device.to_dict()})


def _estimated_bytes(model: SizedModel) -> int:
    estimate = estimate_for(model)
    return SampleSizes(model)(known_part(estimate.session + estimate.rise))


def _require_room(workload: Workload, needed: int) -> None:
    available = available_bytes()
    if available is not None and needed > available:
        subject = "the two models together need" if len(workload.entrants) > 1 else "the model needs"
        amounts = f"about {in_bytes(needed)}, and {in_bytes(available)} of memory is available"
        raise UsageError(f"at {spelt(workload.sizes)}, {subject} {amounts}")


def _arrays(fed: Mapping[str, Fed]) -> dict[str, np.ndarray]:
    return {name: each.array for name, each in fed.items()}


def _indices(fed: Mapping[str, Fed]) -> Feeds:
    """The made-up values that the analysis can use: to pick a branch, or to refuse a position beyond its table."""
    return {name: x.array for name, x in fed.items() if x.array.dtype.kind in "iub" and not x.is_guess}


@contextmanager
def _file_of(entrant: Entrant) -> Iterator[Path]:
    with ExitStack() as stack:
        with entrant.blamed():
            path = stack.enter_context(runnable_file(entrant.model.source.proto, entrant.model.source))
        yield path


@working_on("Measuring memory")
def _each_alone(
    entrants: Sequence[Entrant], paths: Sequence[Path], fed: Mapping[str, Fed]
) -> tuple[list[Job], list[ProcessMemory | None]]:
    """This comes before the timing, so that a failure can be laid at one model's door."""
    jobs, memories, feeds = [], [], _arrays(fed)
    for entrant, path in zip(entrants, paths):
        try:
            with entrant.blamed():
                pairs = shared_pairs(entrant.model)
                jobs.append(Job(path, with_room(feeds, entrant.model, pairs), pairs))
                memories.append(in_fresh_process(watch_memory, jobs[-1]))
        except RunRefused as refusal:
            raise RunRefused(f"onnxruntime does not run {entrant.title}: {refusal}") from None
    return jobs, memories


def _with_zeros(
    workload: Workload, paths: Sequence[Path], refused: Mapping[str, Fed], refusal: RunRefused
) -> tuple[dict[str, Fed], list[Entrant], list[Job], list[ProcessMemory | None]]:
    """A second try, with 0 in the integers that were guessed. If that fails too, the first failure is reported."""
    fed = workload.inputs(0)
    if any(each.values != refused[name].values for name, each in fed.items()):
        with suppress(RunRefused):
            entrants = [each.with_inputs(_indices(fed)) for each in workload.entrants]
            return fed, entrants, *_each_alone(entrants, paths, fed)
    is_made_up = any(each.values != GIVEN for each in refused.values())
    advice = ". If the made-up inputs do not suit it, give your own with --inputs or --value" if is_made_up else ""
    raise ModelError(f"{str(refusal).rstrip('.')}{advice}") from None


def _described(name: str, fed: Fed) -> BenchInput:
    dtype = name_of(helper.np_dtype_to_tensor_dtype(fed.array.dtype))
    return BenchInput(name, dtype, fed.array.shape, fed.values, fed.is_guess)


def _measurement(
    entrant: Entrant, feeds: Feeds, time: Timing, memory: ProcessMemory | None, device: Device | None
) -> Measurement:
    model, pairs = entrant.model, shared_pairs(entrant.model)
    found = Measurement(entrant.name, time, memory, None, 0, {}, bool(pairs), model.source.missing_files())
    if device is None:
        return found
    with working_on("Working out the bound"):
        bound = bound_for(model, feeds, pairs, device)
    return replace(found, bound=bound.seconds, left_out=bound.left_out, unknowns=bound.unknowns)

"""A module that is traced once for each path through its code.

A symbolic trace can be silently wrong: `type(n) is int` is false in it and leaves no guard, and torch reasons as though
no size were 1. So a trace answers for a point only once a dry run there has made the same calls.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from onnx import ModelProto

from shapewise.dims import Size, Substitution, eq, ge, simplify, symbol
from shapewise.dims.solver.conditions import mapped, names_in
from shapewise.dims.solver.regions import contains, is_pinning, outside, points_near
from shapewise.errors import ModelError, ShapeError
from shapewise.io.source import Source
from shapewise.io.traced import TESTS_NODE, Traced
from shapewise.opkit.trace import Clause
from shapewise.torch.arguments import Input
from shapewise.torch.dry_runs import dry_run
from shapewise.torch.exporting import Calling, ModuleError, blaming_its_line, empty_inputs, exported
from shapewise.torch.patches import torch_export_patches
from shapewise.torch.patches.internals import needs_data
from shapewise.torch.patches.python import integers_in, sizes_as_integers
from shapewise.torch.recording import Calls, Recording
from shapewise.torch.renaming import rename_outputs
from shapewise.torch.snapshot import Snapshot
from shapewise.torch.translate import EXACT_FLOATS, assumptions_node, guard_node

Point = Mapping[str, int]

_BATCH = 2
# Lengths to trace at. The first rows give each symbol a different one, so that no equality holds by chance.
_EXAMPLES = (
    (64, 96, 128, 160),
    (224, 256, 288, 320),
    (6, 10, 14, 18),
    *((each,) for each in (224, 32, 256, 384, 16, 3)),
)
_UNUSUAL = (3, (67, 101, 131, 163)), (5, (192, 352, 416, 480))  # a batch and lengths that code seldom singles out
_LARGE = 4099
_MOST_FAILURES = 6  # paths to an error that are ruled out in the search for sizes that run
_LONG_LOOP = 24  # calls
_MANY_REMAINDERS = 400  # tests of a remainder in one trace
_RUNS_KEPT = 256


@dataclass(frozen=True)
class _Path:
    traced: Traced
    source: Source
    region: Sequence[Clause]
    calls: Calls
    fixed: Collection[str]


class ModuleTracer:
    """The `Tracer` of a module. `examples` are the points to try first."""

    _least_symbolic = 1  # a smaller size gets a trace of its own

    def __init__(
        self,
        calling: Calling,
        inputs: Mapping[str, Input],
        device: Any,
        examples: Iterable[Point] = (),
        snapshot: Snapshot | None = None,
    ) -> None:
        self._calling, self._inputs, self._device = calling, inputs, device
        self._snapshot, self._title = snapshot or Snapshot(calling.module), type(calling.module).__name__
        self._axes = calling.axes = [each.named_axes for each in inputs.values()]
        self._names = list(dict.fromkeys(name for axes in self._axes for name in axes.values()))
        self._lengths = [x for x in self._names if "batch" not in x.lower() and x not in ("b", "B", "N")]
        self._examples = [*examples, *(self._point(_BATCH, row) for row in _EXAMPLES)]
        self._paths: list[_Path] = []
        self._runs_without_export = False  # whether a dry run has ever come through
        self._is_slow = False  # whether formulas for its lengths take torch too long
        self._remembered_run = lru_cache(_RUNS_KEPT)(self._run_at)

    @property
    def progress(self) -> object:
        return len(self._paths), self._is_slow, self._runs_without_export

    def first(self) -> Source:
        try:
            return self.trace({}, self._examples[0], ())
        except ShapeError:
            error = self._failure(self._examples[0])
        raise error

    def running_point(self) -> Point:
        """Sizes at which it runs, and which its code is unlikely to single out, if there are such."""
        unusual = [self._point(_BATCH, lengths) for _, lengths in _UNUSUAL[:1] if len(self._examples) == len(_EXAMPLES)]
        return next(filter(self.runs, unusual), None) or self._running_point({}, self._examples[0])

    def trace(
        self, sizes: Mapping[str, Size], near: Point, outputs: Sequence[str], *, as_numbers: bool = False
    ) -> Source:
        numbers = [name for name, size in sizes.items() if isinstance(size, int) and as_numbers]
        path = self._path_at(self._running_point(sizes, near), numbers)
        for batch, lengths in _UNUSUAL:  # the example may have hit a special case, such as `n == 64`
            if special := _special_cases(path, sizes):
                point = _completed(sizes, _away_from_one(sizes, self._point(batch, lengths)))
                if point and self.runs(point):
                    with suppress(ModelError):
                        other = self._path_at(point, numbers)
                        path = other if _special_cases(other, sizes) < special else path
                    break
        proto = ModelProto()
        proto.CopyFrom(path.source.proto)
        rename_outputs(proto.graph, outputs)
        return replace(path.source, proto=proto, as_read=proto, traced=path.traced)

    def runs(self, point: Point) -> bool:
        run = self._run(point)
        return isinstance(run, Calls) or needs_data(run.__cause__)

    def does_as_much(self, point: Point, other: Point) -> bool:
        run, least = self._run(point), self._run(other)
        return isinstance(run, Calls) and isinstance(least, Calls) and run.cover(least)

    def integers(self) -> list[int]:
        with self._snapshot.restored():
            return sorted(integers_in(self._calling.module))

    def failing_region(self, point: Point) -> list[Clause]:
        fixed = {name for name in self._names if point[name] < 2}
        recording = Recording(self._axes)
        try:
            self._export(point, fixed, recording)
        except ModelError as error:
            if _place_of(error) == _place_of(self._run(point)):
                region = [*recording.branches(), *recording.conversions(), *recording.guards()]
                region += _pinned(point, fixed | recording.unreadable)
                for ones in self._ones([name for name in self._names if name not in fixed]):  # these leave no guard
                    if contains(region, other := {**point, **ones}) and self.runs(other):
                        region.append(tuple(ge(symbol(name), 2) for name in ones))
                return region
        return _pinned(point, self._names)

    # Sizes at which it runs

    def _point(self, batch: int, lengths: Sequence[int]) -> Point:
        own = {name: lengths[at % len(lengths)] for at, name in enumerate(self._lengths)}
        return dict.fromkeys(self._names, batch) | own

    def _running_point(self, sizes: Mapping[str, Size], near: Point) -> Point:
        failed: list[Point] = []
        free = {name: near[name] for name in self._names if name not in sizes}
        for candidate in self._candidates(sizes, free, failed):
            if (point := _completed(sizes, candidate)) is not None and point not in failed:
                if self.runs(point):
                    return point
                failed.append(point)
        if not failed:
            raise ShapeError(f"{self._title} cannot run at these sizes, which make another negative")
        error = self._failure(failed[0])
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        tried = ", ".join(f"{name}={size}" for name, size in failed[0].items() if name not in sizes)
        start = f"{self._title} cannot run at {given}" + (f" (tried with {tried})" if tried else "")
        raise ShapeError(start + error.detail if isinstance(error, ModuleError) else str(error)) from error.__cause__

    def _candidates(self, sizes: Mapping[str, Size], near: Point, failed: Sequence[Point]) -> Iterator[Point]:
        """Sizes for the free symbols, the likeliest first. The caller adds to `failed` as it goes."""
        yield _away_from_one(sizes, near)
        if not near:
            return
        yield near
        put = Substitution(sizes)
        for path in self._paths[:1]:
            yield from points_near([mapped(clause, put) for clause in path.region], near)
        for size in [each for each in sizes.values() if isinstance(each, int) and each > 1]:  # two may have to be equal
            yield from ({**near, name: size} for name in near)
            yield {**near, **dict.fromkeys(self._lengths, size)}
        yield from (_away_from_one(sizes, each) for each in self._examples)
        yield from self._past_failures(put, near, failed)
        # Last, since a size of 1 is traced as a number.
        yield from ({**near, **ones} for ones in self._ones(near))
        yield from (self._point(1, row) for row in _EXAMPLES)

    def _past_failures(self, put: Substitution, near: Point, failed: Sequence[Point]) -> Iterator[Point]:
        """Points that avoid the code paths on which earlier points failed."""
        untried: list[Clause] = []
        for point in failed[:1]:
            for _ in range(_MOST_FAILURES):
                untried.append(mapped(outside(self.failing_region(point), point), put))
                if not (found := points_near(untried, near)):
                    return
                yield found[-1]
                point = failed[-1]

    def _ones(self, names: Collection[str]) -> list[Point]:
        """Ways to set some of these to 1: each alone, the lengths together, and all."""
        groups = [*((x,) for x in names), tuple(x for x in names if x in self._lengths), tuple(names)]
        return [dict.fromkeys(group, 1) for group in dict.fromkeys(groups) if group]

    # Dry runs

    def _run(self, point: Point) -> Calls | ModelError:
        return self._remembered_run(tuple(point[name] for name in self._names))

    def _run_at(self, sizes: tuple[int, ...]) -> Calls | ModelError:
        point, recording = dict(zip(self._names, sizes)), Recording(self._axes)
        try:
            self._dry_run(point, recording)
            self._runs_without_export = True
        except ModelError as error:
            if self._runs_without_export:
                return error
            try:  # some code, such as torch.cond's, takes fake tensors only in an export
                self._export(point, self._names, recording := Recording(self._axes))
            except ModelError as failure:
                return failure
        return recording.calls()

    def _dry_run(self, point: Point, recording: Recording) -> None:
        with self._watched(recording), blaming_its_line(f"cannot export {self._title}"), dry_run():
            self._calling(empty_inputs(self._inputs, point, self._device))

    def _failure(self, point: Point) -> ModelError:
        error = self._run(point)
        assert isinstance(error, ModelError)
        return error

    def _agrees(self, calls: Calls, point: Point) -> bool:
        run = self._run(point)
        return isinstance(run, Calls) and calls.match(run, point)

    @contextmanager
    def _watched(self, recording: Recording) -> Iterator[None]:
        with self._snapshot.restored():
            self._calling.watching = recording.watching
            try:
                yield
            finally:
                self._calling.watching = nullcontext

    # Traces

    def _export(self, point: Point, fixed: Collection[str], recording: Recording) -> Source:
        with self._watched(recording), torch_export_patches(), sizes_as_integers(self._calling.module):
            return exported(self._calling, self._inputs, point, self._device, fixed)

    def _path_at(self, point: Point, numbers: Collection[str]) -> _Path:
        for path in self._paths:
            small = (name for name in self._names if point[name] < self._least_symbolic)
            is_inside = contains(path.region, point) and all(name in path.fixed for name in small)
            if is_inside and all(name in path.fixed for name in numbers) and self._agrees(path.calls, point):
                return path
        self._require_unchanged()
        fixed = {*numbers, *(name for name in self._names if point[name] < 2), *self._quicker_as_numbers(point)}
        self._paths.append(path := self._new_path(point, fixed))
        return path

    def _quicker_as_numbers(self, point: Point) -> Collection[str]:
        """The symbols over which a loop runs long at this point, or all lengths where each layer pads them anew."""
        run, first = self._run(point), self._paths[:1]
        if self._is_slow:
            return self._lengths
        if first and isinstance(run, Calls) and len(run.kinds) > len(first[0].calls.kinds) + _LONG_LOOP:
            return {name for path in self._paths for name in path.traced.numbers}
        return ()

    def _require_unchanged(self) -> None:
        """Refuse if something outside the snapshot has changed the run: a global, a class or torch's default type."""
        for path in self._paths[:1]:
            example = path.traced.example
            run = self._run_at(tuple(example[name] for name in self._names))
            if not (isinstance(run, Calls) and path.calls.match(run, example)):
                raise ModelError(f"{self._title} no longer runs as it did when it was analysed: analyse it again")

    def _new_path(self, point: Point, least: set[str]) -> _Path:
        """A trace that matches the dry run at the point, with as few symbols fixed as that takes."""
        run = self._run(point)
        free = sorted((name for name in self._names if name not in least), key=lambda name: name not in self._lengths)
        choices = [(), *((name,) for name in free), self._lengths] if isinstance(run, Calls) else []
        tried = [set(self._names)]
        for choice in choices:
            fixed = least.union(choice)
            while fixed not in tried:
                tried.append(fixed)
                recording = Recording(self._axes)
                with suppress(ModelError):
                    source = self._export(point, fixed, recording)
                    path = self._path(source, point, fixed, recording)
                    if not recording.unreadable and self._is_faithful(path):
                        return path
                    fixed = fixed | recording.unreadable
                if recording.gave_up:
                    self._is_slow, fixed = True, fixed.union(self._lengths)
        source = self._export(point, self._names, recording := Recording(self._axes))
        return self._path(source, point, self._names, recording)

    def _path(self, source: Source, point: Point, fixed: Collection[str], recording: Recording) -> _Path:
        calls, branches, conversions = recording.calls(), recording.branches(), recording.conversions()
        tests = [*branches, *conversions, *recording.roundings(point), *_pinned(point, fixed)]
        unreadable = set(recording.unreadable)
        region = [*tests, *recording.guards()]
        recording.unreadable = unreadable  # a guard without a formula is listed as an assumption
        if not unreadable and self._agrees(calls, point):
            tests += self._tests_of_one(calls, region, point, [name for name in self._names if name not in fixed])
        if recording.used_floats:
            source.proto.graph.node.append(assumptions_node("float_sizes", [EXACT_FLOATS]))
        if tests:
            source.proto.graph.node.insert(0, guard_node(TESTS_NODE, tests, source.formulas))
        numbers = frozenset(x for x in fixed if point[x] > 1).union(*map(names_in, conversions))
        traced = Traced(self, point, tuple(branches), numbers)
        self._is_slow |= recording.remainders > _MANY_REMAINDERS
        return _Path(traced, source, list(dict.fromkeys([*tests, *region])), calls, fixed)

    def _tests_of_one(self, calls: Calls, region: list[Clause], point: Point, free: Sequence[str]) -> Iterator[Clause]:
        """Clauses that exclude a size of 1 from the region, where a dry run at 1 differs from the trace."""
        for name in free:
            several, alone = ge(symbol(name), 2), {**point, name: 1}
            is_inside = contains(region, alone)
            if is_inside and self._agrees(calls, alone):
                continue
            # It may be 1 only along with others, as the target of a broadcast may.
            groups = [x for x in self._ones([x for x in free if x != name]) if contains(region, {**alone, **x})]
            if not is_inside:
                if groups and not self._agrees(calls, {**alone, **groups[0]}):
                    yield (several,)
            elif not self.runs(alone) and (
                ones := next((x for x in groups if self._agrees(calls, {**alone, **x})), None)
            ):
                yield from ((several, eq(symbol(other), 1)) for other in ones)
            else:
                yield (several,)

    def _is_faithful(self, path: _Path) -> bool:
        """Whether dry runs match the trace at its example, and at a large size, where an unguarded test may differ."""
        example = path.traced.example
        candidate = {
            x: size if x in path.fixed or x in path.traced.numbers else size + _LARGE for x, size in example.items()
        }
        large = [each for each in points_near(path.region, candidate)[-1:] if isinstance(self._run(each), Calls)]
        return all(self._agrees(path.calls, point) for point in chain([example], large))


def _completed(sizes: Mapping[str, Size], candidate: Point) -> Point | None:
    """The candidate with the given sizes, which may be formulas in the others. None if one is negative or undefined."""
    put = Substitution({name: size for name, size in candidate.items() if name not in sizes})
    try:
        point = {**candidate, **{name: int(put(size)) for name, size in sizes.items()}}
    except ZeroDivisionError:
        return None
    return None if any(size < 0 for size in point.values()) else point


def _away_from_one(sizes: Mapping[str, Size], candidate: Point) -> Point:
    """The nearest point at which no given formula is 0 or 1, if any. A trace at 0 or 1 holds at that size alone."""
    formulas = [size for size in sizes.values() if not isinstance(size, int)]
    for least in (2, 1):
        with suppress(ZeroDivisionError):
            if found := points_near([(ge(size, least),) for size in formulas], candidate):
                return found[-1]
    return candidate


def _pinned(point: Point, names: Collection[str]) -> list[Clause]:
    return [(eq(symbol(name, min(size, 1)), size),) for name, size in point.items() if name in names]


def _special_cases(path: _Path, sizes: Mapping[str, Size]) -> int:
    """How many of its branches are taken only where a free symbol has one size, or a few."""
    put = Substitution(sizes)
    return sum(is_pinning(each.relations) for each, _ in simplify([mapped(x, put) for x in path.traced.branches]))


def _place_of(error: object) -> tuple[type, str]:
    """The kind of an error from `blaming_its_line`, and its line."""
    return type(getattr(error, "__cause__", None)), error.line if isinstance(error, ModuleError) else ""

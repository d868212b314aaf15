"""The inputs that both models get: the user's, and made-up ones for the rest, at a few sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.analysis.followers import followers
from shapewise.analysis.samples import SampleSizes, small_sizes
from shapewise.dims import Dim, Size
from shapewise.errors import ShapeError, UsageError, not_found
from shapewise.graph.dtypes import FLOATS, UNDEFINED
from shapewise.graph.metadata import NO_PADDING
from shapewise.opkit.containers import TensorSequence
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.results.bench.workload import require_numpy_types, shape_or_array
from shapewise.results.compare.interface import paired_inputs
from shapewise.results.compare.sides import OnnxSide, Side, Values
from shapewise.runtime.buffers import has_shared_cache
from shapewise.runtime.session import RunRefused
from shapewise.runtime.trials import Expectation, Trial, trials_for
from shapewise.runtime.typical import typical_inputs
from shapewise.runtime.varied import InputMaker


class Case(NamedTuple):
    sizes: Mapping[str, Size]
    feeds: dict[str, Values]  # by each model's letter
    outputs: Values | RunRefused  # the leader's


class Inputs:
    """The leader is the first ONNX model that can run. The inputs are made for it, and go by its names."""

    def __init__(self, a: Side, b: Side, sizes: Mapping[str, object], inputs: Mapping[str, object]) -> None:
        leaders = [(side, side.model) for side in (a, b) if isinstance(side, OnnxSide) and side.model]
        for side, model in leaders:
            with side.blamed():
                require_numpy_types(model)
        self.leader, model = leaders[0]
        self.other = other = b if self.leader is a else a
        self.pairs = {name: name for name in self.leader.inputs}  # the other's name for each input
        aliases: Mapping[str, str | None] = self.pairs
        if isinstance(other, OnnxSide):
            aliases = self.pairs = paired_inputs(self.leader, other)
        else:
            aliases = other.runner.parameters_for(list(self.pairs))
        self.given: Values = {}
        self._others_given: Values = {}  # for the inputs that the leader lacks
        shapes = self._read(model, inputs, {alias: name for name, alias in aliases.items() if alias})
        self._general, self._model = model, self._narrowed(model, sizes, shapes)

    def _read(self, model: SizedModel, inputs: Mapping[str, object], by_alias: Mapping[str, str]) -> dict[str, object]:
        """Keeps the arrays, and returns what the leader's analysis is to be told."""
        other, told = self.other, dict[str, object]()
        for key, value in inputs.items():
            name = key if key in self.leader.names else by_alias.get(key)
            if name in told or name in self.given:
                raise UsageError(f"input {name!r} is given twice, under each model's name for it")
            if name is None and isinstance(other, OnnxSide) and other.model and key in other.names:
                self._others_given[key] = shape_or_array(other.model, key, np.asarray(value))
            elif name is None and not isinstance(other, OnnxSide) and key in other.runner.keywords:
                self._others_given[key] = np.asarray(value)
            elif name is None:
                raise not_found("input", key, list(dict.fromkeys([*self.leader.inputs, *by_alias])))
            elif isinstance(self.leader.inputs.get(name), TensorSequence) and isinstance(value, list | tuple):
                self.given[name] = list(map(np.asarray, value))
            else:
                told[name] = shape_or_array(model, name, value)
        self.given |= {name: value for name, value in told.items() if isinstance(value, np.ndarray)}
        return told

    def _narrowed(self, model: SizedModel, sizes: Mapping[str, object], inputs: Mapping[str, object]) -> SizedModel:
        """A size that the other model declares, or is given under its own name, holds for the leader too."""
        other = self.other.model if isinstance(self.other, OnnxSide) else None
        known = [*model.symbols, *(other.symbols if other else ())]
        if strangers := [name for name in sizes if name not in known]:
            raise not_found("symbol", strangers[0], list(dict.fromkeys(known)))
        own = {name: size for name, size in sizes.items() if name in model.symbols}
        with self.leader.blamed():
            try:
                model = model.narrowed(own, inputs)
            except ShapeError:
                if not self.given.keys() >= self.leader.inputs.keys():
                    raise
                return model  # a run will show whether it refuses them, and whether the other does
        model.require_no_ranges("a comparison")
        if other:
            other = other.at({name: size for name, size in sizes.items() if name not in own})
            other.require_no_ranges("a comparison")
            for name in (name for name in model.inputs if self.pairs.get(name) in other.inputs):
                for axis, fixed in enumerate(other.fact(self.pairs[name]).dims or ()):
                    size = (model.fact(name).dims or ())[axis : axis + 1]
                    if isinstance(fixed, int) and size and isinstance(size[0], Dim) and str(size[0]) in model.symbols:
                        with suppress(ShapeError):
                            model = model.at({str(size[0]): fixed})
        return model

    def cases(self) -> Iterator[Case]:
        """The first has no padding and, where it can, no size of 1: a difference is easiest to trace there."""
        if self.given.keys() >= self.leader.inputs.keys():
            yield self._case(self._model.sizes, self.given, self._attempt(self.given))
            return
        maker, masks = self._maker(), self._model.roles.masks
        with self.leader.blamed():
            trials = self._trials()
        if len(trials) == 1:
            trials *= 2  # for both values of a flag, and for a mask with and without padding
        for seed, trial in enumerate(trials):
            fixed = self._only_the_leaders(trial) | self.given
            free = {name: self._for_both(name, fact) for name, fact in trial.inputs.items() if name not in fixed}
            if not seed:
                fixed |= {name: x for name, x in self._typical(trial).items() if name in masks and name in free}
            with self.leader.blamed():
                plain = maker.plain(free, 1, seed)
            try:
                made, outputs = maker.varied(free, partial(self._run_with, fixed), seed)
            except RunRefused as refusal:
                yield self._case(trial.sizes, plain | fixed, refusal)
            else:
                yield self._case(trial.sizes, made | fixed, outputs)

    def _for_both(self, name: str, fact: Fact) -> Fact:
        """Whole numbers, where the other model takes no fractions."""
        other = self.other.inputs.get(self.pairs.get(name, "")) if isinstance(self.other, OnnxSide) else None
        is_narrower = other and fact.dtype in FLOATS and other.dtype not in (*FLOATS, UNDEFINED)
        return fact.blank(other.dtype) if other and is_narrower and isinstance(fact, Tensor) else fact

    def _run_with(self, fixed: Values, made: Values) -> Values:
        return self.leader.run(made | fixed)

    def _attempt(self, feeds: Values) -> Values | RunRefused:
        try:
            return self.leader.run(feeds)
        except RunRefused as refusal:
            return refusal

    def _maker(self) -> InputMaker:
        """Masks suit both models."""
        sides = [side for side in (self.leader, self.other) if isinstance(side, OnnxSide)]
        whole = {name for side in sides for name in side.metadata(NO_PADDING)}
        ones = [name for name in self.leader.inputs if {name, self.pairs.get(name)} & whole]
        return InputMaker(self._model, {}, ones, ends_in_token=any(has_shared_cache(side.proto) for side in sides))

    def _trials(self) -> list[Trial]:
        model = self._model
        with suppress(ShapeError, UsageError):  # as a mask's length follows from the past's
            model = model.at(followers(model))
        typical = {name: size for name, size in SampleSizes(model).sizes.items() if name in model.symbols}
        every = trials_for(self._general, model, typical, [], set(model.symbols), set())
        smallest, *larger = (each for each in every if each.expectation is Expectation.RUNS)
        return [*larger[:2], smallest, *larger[2:]]

    def _typical(self, trial: Trial) -> Values:
        sized = self._model.with_inputs({x: fact.dims for x, fact in trial.inputs.items() if fact.dims is not None})
        return _typical(sized, self.given)

    def _only_the_leaders(self, trial: Trial) -> Values:
        """The other model does without these, so they get the values that it is likely to assume."""
        alone = [name for name in self.leader.inputs if name not in self.pairs and name not in self.given]
        return {name: array for name, array in self._typical(trial).items() if name in alone} if alone else {}

    def _case(self, sizes: Mapping[str, Size], feeds: Values, outputs: Values | RunRefused) -> Case:
        other = self.other
        feeds = {name: feeds[name] for name in self.leader.names if name in feeds}
        others = {self.pairs[name]: value for name, value in feeds.items() if name in self.pairs} | self._others_given
        if isinstance(other, OnnxSide) and other.inputs.keys() - others and (sized := other.at_shapes_of(others)):
            with other.blamed():
                sized = sized.at(followers(sized))
                others = _typical(sized.at(small_sizes(sized, 1)[0]), others) | others
        return Case(sizes, {self.leader.letter: feeds, other.letter: others}, outputs)


def _typical(sized: SizedModel, given: Values) -> Values:
    return {name: fed.array for name, fed in typical_inputs(sized, sized.roles, given, None, 1).items()}

"""Made-up inputs on which a model runs, and that are varied enough to show a difference between two models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.opkit.tensor import Fact
from shapewise.runtime.comparison import arrays_in, count_finite
from shapewise.runtime.feeds import feeds_like
from shapewise.runtime.masks import Padder, is_padding
from shapewise.runtime.session import RunRefused

Arrays: TypeAlias = dict[str, NDArray[Any]]
Outputs: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[Arrays], Outputs]  # raises RunRefused

_INTEGER_RANGES = ((1, 9), (0, 2))  # small, since an integer may be a size or a count of iterations
_RUNS_PER_SOFT_MASK = 3  # a float mask may hold any numbers, so in one run of these it is drawn like any float


@dataclass(frozen=True)
class InputMaker:
    """`InputMaker(model).at(sizes, session.run)` gives inputs, and the outputs for them."""

    model: SizedModel
    given: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # these are used as they are
    all_ones: Collection[str] = ()
    ends_in_token: bool = False  # no row of a mask may end in padding

    def at(self, sizes: Mapping[str, object], run: Run, seed: int = 0) -> tuple[Arrays, Outputs]:
        """`sizes` has every free symbol, as those of `small_sizes` do."""
        sized = self.model.at(sizes)
        return self.varied({name: sized.fact(name) for name in sized.inputs}, run, seed)

    def plain(self, inputs: Mapping[str, Fact], integers: int, seed: int) -> Arrays:
        """Positive floats, and one value for all integers."""
        feeds = feeds_like(inputs, integers, seed)
        feeds |= {name: np.ones_like(x) for name, x in feeds.items() if name in self.all_ones}
        with np.errstate(over="ignore"):  # a given float becomes infinite, as it would for any caller
            return feeds | {name: x.astype(feeds.get(name, x).dtype) for name, x in self.given.items()}

    def varied(self, inputs: Mapping[str, Fact], run: Run, seed: int) -> tuple[Arrays, Outputs]:
        """Random inputs. Where the model refuses those or gives NaNs, as many are random as it can take.

        Raises RunRefused where it does not run on plain ones either.
        """
        feeds = self.plain(inputs, 1, seed)
        groups = self._choices(feeds, seed)
        with suppress(RunRefused):
            usual = _with(feeds, {name: x for choices in groups if choices for name, x in choices[0].items()})
            if not count_lost(outputs := run(usual)):
                return usual, outputs
        try:
            outputs = run(feeds)
        except RunRefused:
            outputs = run(feeds := self.plain(inputs, 0, seed))
        for choices in groups:
            for choice in choices:
                changed = _with(feeds, choice)
                with suppress(RunRefused):
                    if count_lost(results := run(changed)) <= count_lost(outputs):
                        feeds, outputs = changed, results
                        break
        return feeds, outputs

    def unpadded(self, runs: Collection[Arrays]) -> list[str]:
        """The made-up masks that had padding in none of these runs, though they could have."""
        masks = self.model.roles.masks
        made_up = (name for name in masks if self._is_free(name) and name in self.model.inputs)
        return [
            name
            for name in made_up
            if self._padder.has_room(name)
            and not any(is_padding(feeds[name], masks[name]).any() for feeds in runs if name in feeds)
        ]

    def _is_free(self, name: str) -> bool:
        return name not in self.given and name not in self.all_ones

    def _choices(self, plain: Arrays, seed: int) -> list[list[dict[str, Any]]]:
        """Values to try, the best first: for all floats together, and for each mask and each input of integers."""
        rng = np.random.default_rng(seed)
        free = {name: x for name, x in plain.items() if self._is_free(name) and x.size and x.dtype.kind in "fiub"}
        masks = [name for name in self.model.roles.masks if name in free and free[name].ndim]
        if seed % _RUNS_PER_SOFT_MASK == _RUNS_PER_SOFT_MASK - 1 and not self._padder.reads_masks_as_lengths:
            masks = [name for name in masks if free[name].dtype.kind != "f"]
        others = {name: x for name, x in free.items() if name not in masks}
        floats = {name: rng.standard_normal(x.shape) for name, x in others.items() if x.dtype.kind == "f"}
        alone = {
            name: self._padder.masks(name, plain, rng) if name in masks else self._integers(name, plain, rng, seed)
            for name in free
            if name not in floats
        }
        groups = [[{name: x} for x in values] for name, values in alone.items()]
        return [[floats], *groups] if floats else groups

    def _integers(self, name: str, plain: Arrays, rng: np.random.Generator, seed: int) -> list[NDArray[Any]]:
        shape, is_bool = plain[name].shape, plain[name].dtype.kind == "b"
        if is_bool and plain[name].size == 1:  # a flag, which may pick a branch
            return [np.full(shape, seed % 2)]
        ranges = _INTEGER_RANGES[1:] if is_bool else _INTEGER_RANGES
        drawn = [rng.integers(low, high, shape) for low, high in ranges]
        if name in self.model.roles.tokens and shape and (ids := self._padder.pad_ids(name)):
            return [np.where(self._padder.holes(name, plain, rng), rng.choice(ids, shape), drawn[0]), *drawn]
        return drawn

    @cached_property
    def _padder(self) -> Padder:
        return Padder(self.model, self.ends_in_token)


def _with(feeds: Arrays, values: Mapping[str, Any]) -> Arrays:
    return feeds | {name: np.asarray(x, feeds[name].dtype) for name, x in values.items()}


def count_lost(outputs: Outputs) -> int:
    return sum(x.size - count_finite(x) for x in arrays_in(list(outputs.values())))

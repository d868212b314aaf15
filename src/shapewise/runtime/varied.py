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
from shapewise.runtime.session import RunRefused, operators_in

Arrays: TypeAlias = dict[str, NDArray[Any]]
Outputs: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[Arrays], Outputs]  # raises RunRefused

_INTEGER_RANGES = ((1, 9), (0, 2))  # small, since an integer may be a size or a count of iterations
_PADDING = 0.3  # the share of a mask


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

    def _choices(self, plain: Arrays, seed: int) -> list[list[dict[str, Any]]]:
        """Values to try, the best first: for all floats together, and for each input of integers."""
        rng = np.random.default_rng(seed)
        free = {name: x for name, x in plain.items() if name not in (*self.given, *self.all_ones) and x.size}
        floats = {name: rng.standard_normal(x.shape) for name, x in free.items() if x.dtype.kind == "f"}
        integers = [self._integers(name, x, rng, seed) for name, x in free.items() if x.dtype.kind in "iub"]
        return [[floats], *integers] if floats else integers

    def _integers(self, name: str, plain: NDArray[Any], rng: np.random.Generator, seed: int) -> list[dict[str, Any]]:
        masks = self.model.roles.masks
        if name not in masks or plain.ndim == 0:
            if plain.dtype.kind == "b" and plain.size == 1:  # a flag, which may pick a branch
                return [{name: np.full(plain.shape, seed % 2)}]
            ranges = _INTEGER_RANGES[1:] if plain.dtype.kind == "b" else _INTEGER_RANGES
            return [{name: rng.integers(low, high, plain.shape)} for low, high in ranges]
        # Keep each row's first position: a fully masked row gives nothing but rounding errors.
        holes = (rng.random(plain.shape) < _PADDING) & (np.arange(plain.shape[-1]) > 0)
        if self.ends_in_token:
            holes[..., -1] = False
        return [] if self._reads_masks_as_lengths else [{name: holes if masks[name] == "1" else ~holes}]

    @cached_property
    def _reads_masks_as_lengths(self) -> bool:
        return any(name == "GroupQueryAttention" for _, name in operators_in(self.model.source.proto))


def _with(feeds: Arrays, values: Mapping[str, Any]) -> Arrays:
    return feeds | {name: np.asarray(x, feeds[name].dtype) for name, x in values.items()}


def count_lost(outputs: Outputs) -> int:
    return sum(x.size - count_finite(x) for x in arrays_in(list(outputs.values())))

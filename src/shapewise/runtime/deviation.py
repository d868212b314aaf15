"""How far a model that is only meant to be close, as a quantised one is, lies from its original."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis import Roles, SizedModel
from shapewise.analysis.roles.record import BATCH, PAST, SEQUENCE, TOTAL
from shapewise.analysis.samples import SampleSizes, small_sizes
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, at_least
from shapewise.errors import ModelError, ShapeError, UsageError
from shapewise.runtime.comparison import MASKED, arrays_in
from shapewise.runtime.draws import Draws
from shapewise.runtime.session import RunRefused, open_session
from shapewise.runtime.terms import Terms
from shapewise.runtime.trials import is_affordable
from shapewise.runtime.typical import typical_inputs
from shapewise.runtime.varied import Arrays, Outputs, Run

_USUAL_SIZES = {BATCH: 4, SEQUENCE: 32, TOTAL: 32, PAST: 0}  # a made-up past would be unlike any real one
_MANY_ROWS = 128  # for a batch of single rows, of which four would say little
_PART = 1 << 20  # elements that are compared at a time
_FLOPS_A_WEIGHT = 400  # those of 200 tokens, which any model is given
_ROUNDS, _TEMPERATURE = 2, 0.7  # of choosing likely tokens. More rounds change the error little


class Unmeasured(Exception):
    """Says why."""


class Sample(NamedTuple):
    sizes: Mapping[str, Size]
    feeds: Arrays
    outputs: Outputs


@dataclass(frozen=True)
class OutputError:
    """What does not apply to the output is None, as all three figures are where its shape has changed."""

    name: str
    error: float | None = None  # the length of the difference, over that of the original
    cosine: float | None = None
    agreement: float | None = None  # the share of equal integers, or of rows of logits with the same greatest one


@dataclass(frozen=True)
class Deviation:
    sizes: Mapping[str, Size]
    given: tuple[str, ...]  # the inputs that are the user's
    outputs: tuple[OutputError, ...]  # without the KV cache

    @property
    def worst(self) -> OutputError | None:
        return max((x for x in self.outputs if x.error is not None), key=lambda x: x.error or 0, default=None)


def deviation(original: SizedModel, result: SizedModel, inputs: Mapping[str, object]) -> Deviation:
    """The models are loaded one after the other. Raises Unmeasured."""
    draws, roles = Draws(original.source.proto), original.roles
    try:
        with open_session(draws.fixed(original.source.proto), original.source) as session:
            sizes, feeds, expected = sample_run(original, inputs, session.run)
        with open_session(draws.fixed(result.source.proto), result.source, optimised=True) as session:
            actual = session.run(feeds)
    except (ModelError, RunRefused) as refusal:
        raise Unmeasured(str(refusal)) from None
    names = [name for name in expected if name not in roles.cache.values()] or list(expected)
    errors = (_error_of(name, expected[name], actual[name], is_logits=name == roles.logits) for name in names)
    return Deviation(sizes, tuple(Terms(inputs).arrays), tuple(errors))


def sample_run(model: SizedModel, inputs: Mapping[str, object], run: Run) -> Sample:
    """On the user's inputs, and typical ones for the rest. Raises Unmeasured."""
    analysis, given = model.with_inputs(inputs) if inputs else model, Terms(inputs).arrays
    reason = "no size was found at which the model runs"
    for sized in _sample_sizes(analysis):
        for integers in (1, 0):
            try:
                feeds = {name: x.array for name, x in typical_inputs(sized, model.roles, given, None, integers).items()}
                feeds |= {name: _as_input(model, name, array) for name, array in given.items()}
                sample = Sample(sized.sizes, feeds, run(feeds))
                for _ in range(_ROUNDS):
                    sample = _with_likely_tokens(sample, model.roles, given, run)
                return sample
            except (RunRefused, UsageError) as refusal:
                reason = f"the model does not run on these inputs ({refusal})"
    raise Unmeasured(reason)


def _with_likely_tokens(sample: Sample, roles: Roles, given: Arrays, run: Run) -> Sample:
    """A decoder's made-up tokens give way to those that it predicts. Random ones show far more error than text does."""
    name, logits = next(iter(roles.tokens), ""), sample.outputs.get(roles.logits or "")
    if not roles.cache or logits is None or name in given or name not in sample.feeds:
        return sample
    ids, rng = sample.feeds[name].copy(), np.random.default_rng(0)
    if ids.ndim != 2 or ids.shape != logits.shape[:-1] or ids.shape[1] < 2:
        return sample
    for row, scores in zip(ids, logits[:, :-1]):
        row[1:] = np.argmax(scores + _TEMPERATURE * rng.gumbel(size=scores.shape), -1)
    try:
        return Sample(sample.sizes, feeds := {**sample.feeds, name: ids}, run(feeds))
    except RunRefused:  # it predicts tokens that it cannot read
        return sample


def _as_input(model: SizedModel, name: str, array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(helper.tensor_dtype_to_np_dtype(model.dtype(name)))


def _sample_sizes(model: SizedModel) -> Iterator[SizedModel]:
    """Many rows or short sequences with no past, then the sizes of the reports, then the smallest."""
    usual = {name: _USUAL_SIZES[role] for name, role in model.roles.symbols.items() if role in _USUAL_SIZES}
    single = {name: size for name, size in usual.items() if model.roles.symbols[name] != BATCH}
    many = [dict.fromkeys(usual, _MANY_ROWS)] if usual and not single else []
    for wanted in *many, usual, single, {}:
        with suppress(ShapeError, UsageError):
            partly = model.at({name: size for name, size in wanted.items() if name in model.symbols})
            sized = partly.at({name: SampleSizes(partly).sizes[name] for name in partly.symbols})
            is_light = at_least(_FLOPS_A_WEIGHT * sized.parameters, known_part(sized.flops))
            if is_light or (wanted not in many and is_affordable(sized)):
                yield sized
    with suppress(ShapeError, UsageError):
        yield model.at(small_sizes(model, 2)[-1])


def _error_of(name: str, expected: Any, actual: Any, *, is_logits: bool) -> OutputError:
    olds, news = list(arrays_in(expected)), list(arrays_in(actual))
    if [x.shape for x in olds] != [x.shape for x in news] or not any(x.size for x in olds):
        return OutputError(name)
    floats = [(old, new) for old, new in zip(olds, news) if old.dtype.kind == "f" and old.size]
    if not floats:
        equal = np.concatenate([np.ravel(old == new) for old, new in zip(olds, news)])
        return OutputError(name, agreement=float(equal.mean()))
    is_scores = is_logits and olds[0].ndim > 0 and olds[0].shape[-1] > 1
    agreement = float(np.mean(olds[0].argmax(-1) == news[0].argmax(-1))) if is_scores else None
    parts = (part for pair in floats for part in _ordinary(*pair, is_scores))
    sums = np.sum([(old @ old, new @ new, old @ new, (new - old) @ (new - old)) for old, new in parts], axis=0)
    old_square, new_square, inner, difference = map(float, sums)
    if not old_square:
        return OutputError(name, agreement=agreement)
    cosine = inner / sqrt(old_square * new_square) if new_square else 0.0
    return OutputError(name, sqrt(difference / old_square), cosine, agreement)


def _ordinary(old: NDArray[Any], new: NDArray[Any], is_scores: bool) -> Iterator[list[NDArray[np.float64]]]:
    """In parts, where the original is finite and no mask. Scores lose their row's mean, which a Softmax ignores."""
    width = old.shape[-1] if is_scores else 1
    step = max(_PART // width, 1) * width
    for start in range(0, old.size, step):
        pair = [x.reshape(-1)[start : start + step].astype(float).reshape(-1, width) for x in (old, new)]
        kept = np.abs(pair[0]) < MASKED
        pair = [np.where(kept, np.nan_to_num(x, nan=MASKED).clip(-MASKED, MASKED), 0) for x in pair]
        if is_scores:
            pair = [x - x.sum(1, keepdims=True) / np.maximum(kept.sum(1, keepdims=True), 1) for x in pair]
        yield [x[kept] for x in pair]

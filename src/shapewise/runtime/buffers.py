"""Comparing a model whose KV cache is shared with its original, which knows only the tokens in the buffers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import small_sizes
from shapewise.dims import Size, Substitution, symbols_of
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.metadata import SHARED_CACHE
from shapewise.opkit.tensor import Tensor
from shapewise.runtime.session import Session
from shapewise.runtime.trials import Trial, is_affordable
from shapewise.runtime.varied import Run

_SPARE_ROWS = 131  # more than the heads that share a key, each of which a long step needs one for


def has_shared_cache(proto: ModelProto) -> bool:
    return any(entry.key == SHARED_CACHE for entry in proto.metadata_props)


def runs_of(session: Session, proto: ModelProto, buffers: Buffers | None) -> list[Run]:
    """The ways to run a model: plainly, and in place if its cache is shared."""
    if buffers and has_shared_cache(proto):
        return [session.run, partial(buffers.run_in_place, session)]
    return [session.run]


def mask_of_shared_cache(model: SizedModel) -> str | None:
    """The input that, by the model's metadata, says how full its buffers are."""
    stated = {entry.key: entry.value for entry in model.source.proto.metadata_props}
    with suppress(ValueError, TypeError, KeyError):
        if (mask := json.loads(stated[SHARED_CACHE])["mask"]) in model.inputs and model.shape(mask):
            return str(mask)
    return None


@dataclass(frozen=True)
class Buffers:
    pairs: Mapping[str, str]  # each past, as [batch, heads, length, width], and its present
    mask: str  # whose last axis is as long as the past and the new tokens
    new: Size  # the number of those
    long: int  # the tokens from which a step runs other nodes

    def trials(self, analysis: SizedModel, others: Sequence[Trial]) -> list[Trial]:
        """Those others with the mask at its exact length, and steps of one token."""
        exact = (self._with_exact_mask(analysis, each) for each in (*others, *self._steps(analysis)))
        return [each for each in exact if each]

    def _steps(self, analysis: SizedModel) -> Iterator[Trial]:
        batch, _, past, _ = analysis.shape(next(iter(self.pairs))) or ()
        for rows, tokens in (2, 3), (1, self.long), (2, self.long):
            wanted = {str(batch): rows, str(past): tokens, str(self.new): 1}
            with suppress(ShapeError, UsageError):  # the model does not run there
                partly = analysis.at({name: size for name, size in wanted.items() if name in analysis.symbols})
                if is_affordable(sized := partly.at(small_sizes(partly, 1)[0])):
                    yield Trial(sized.sizes, {name: sized.fact(name) for name in sized.inputs})

    def _with_exact_mask(self, analysis: SizedModel, trial: Trial) -> Trial | None:
        """None where the pasts differ in length, which one mask cannot say."""
        tensors = {name: fact for name, fact in trial.inputs.items() if isinstance(fact, Tensor)}
        pasts = {tensors[name].shape[2] for name in self.pairs}
        if len(pasts) > 1 or not symbols_of(self.new) <= trial.sizes.keys():
            return None
        total, length = pasts.pop() + Substitution(trial.sizes)(self.new), (analysis.shape(self.mask) or ())[-1]
        if isinstance(length, int):  # the user gave the mask
            return trial if length == total else None
        masks = [name for name in analysis.inputs if (analysis.shape(name) or ())[-1:] == (length,)]
        inputs = {name: tensors[name].with_shape([*tensors[name].shape[:-1], total]) for name in masks}
        sizes = {name: total if name == str(length) else size for name, size in trial.sizes.items()}
        return Trial(sizes, {**trial.inputs, **inputs}, trial.expectation)

    def run_in_place(self, session: Session, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """With each past in a longer buffer that is NaN beyond it. A present is what that buffer then holds."""
        total = feeds[self.mask].shape[-1]
        buffers = {}
        for name in self.pairs:
            spare = total + _SPARE_ROWS - feeds[name].shape[2]
            buffers[name] = np.pad(feeds[name], [(0, 0), (0, 0), (0, spare), (0, 0)], constant_values=np.nan)
        outputs = session.run_in_place({**feeds, **buffers}, self.pairs)
        return outputs | {name: outputs[name][:, :, :total] for name in self.pairs.values()}

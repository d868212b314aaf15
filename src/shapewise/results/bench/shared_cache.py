"""Running a result of `--shared-cache` as it is meant to run: each past and its present in one buffer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, UsageError
from shapewise.graph.metadata import SHARED_CACHE
from shapewise.runtime.runner import Feeds


def shared_pairs(model: SizedModel) -> Mapping[str, str]:
    """The inputs to bind, each with its output. Empty unless the model's metadata says that they may be."""
    stated = next((entry.value for entry in model.source.proto.metadata_props if entry.key == SHARED_CACHE), None)
    if stated is None:
        return {}
    with suppress(ValueError, TypeError, KeyError):
        pairs = dict(json.loads(stated)["pairs"])
        if all(past in model.inputs and present in model.outputs for past, present in pairs.items()):
            return pairs
    raise ModelError(f"its metadata {SHARED_CACHE} does not name pairs of its inputs and outputs")


def with_room(feeds: Feeds, model: SizedModel, pairs: Mapping[str, str]) -> Feeds:
    """The feeds, with each past at the start of a buffer that is as long as its present."""
    buffers = {}
    for past, present in pairs.items():
        shape, array = model.shape(present), feeds[past]
        if shape is None or len(shape) != array.ndim or not all(isinstance(size, int) for size in shape):
            raise UsageError(f"cannot bind {past!r} and {present!r} to one buffer, since its shape is not known")
        buffers[past] = np.pad(array, [(0, max(int(size) - own, 0)) for size, own in zip(shape, array.shape)])
    return {**feeds, **buffers}

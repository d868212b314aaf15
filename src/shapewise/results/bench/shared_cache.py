"""Running a result of `--shared-cache` as it is meant to run: each past and its present in one buffer."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shapewise.analysis import SizedModel
from shapewise.errors import UsageError
from shapewise.runtime.runner import Feeds

_KEY = "shapewise.shared_cache"


def shared_pairs(model: SizedModel) -> Mapping[str, str]:
    """The inputs to bind, each with its output. Empty unless the model's metadata says that they may be."""
    proto = model.source.proto
    is_shared = any(entry.key.startswith(_KEY) for entry in (*proto.metadata_props, *proto.graph.metadata_props))
    return model.roles.cache if is_shared else {}


def with_room(feeds: Feeds, model: SizedModel, pairs: Mapping[str, str]) -> Feeds:
    """The feeds, with each past at the start of a buffer that is as long as its present."""
    buffers = {}
    for past, present in pairs.items():
        shape, array = model.shape(present), feeds[past]
        if shape is None or len(shape) != array.ndim or not all(isinstance(size, int) for size in shape):
            raise UsageError(f"cannot bind {past!r} and {present!r} to one buffer, since its shape is not known")
        buffers[past] = np.pad(array, [(0, max(int(size) - own, 0)) for size, own in zip(shape, array.shape)])
    return {**feeds, **buffers}

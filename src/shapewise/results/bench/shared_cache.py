"""Running a result of `--shared-cache` as it is meant to run: each past and its present in one buffer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from onnx import GraphProto

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, UsageError
from shapewise.graph.metadata import SHARED_CACHE, subgraphs
from shapewise.runtime.buffers import mask_of_shared_cache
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
    """The feeds, with each past at the start of a buffer that can hold its present.

    A past that is too short gets the spare rows too that a long step needs to run as it does in a real buffer.
    """
    buffers, spare = {}, _most_heads_for_a_key(model.source.proto.graph) - 1 if pairs else 0
    for past, present in pairs.items():
        shape, array = model.shape(present), feeds[past]
        if shape is None or len(shape) != array.ndim or not all(isinstance(size, int) for size in shape):
            raise UsageError(f"cannot bind {past!r} and {present!r} to one buffer, since its shape is not known")
        missing = (int(size) - own for size, own in zip(shape, array.shape))
        buffers[past] = np.pad(array, [(0, rows + spare if rows > 0 else 0) for rows in missing])
    return {**feeds, **buffers}


def _most_heads_for_a_key(graph: GraphProto) -> int:
    counts = [1]
    for node in graph.node:
        counts += [_most_heads_for_a_key(body) for _, body in subgraphs(node.attribute)]
        if node.op_type == "GroupQueryAttention":
            numbers = {each.name: each.i for each in node.attribute}
            counts.append(numbers.get("num_heads", 1) // (numbers.get("kv_num_heads") or 1))
    return max(counts)


def require_same_tokens(shared: SizedModel, other: SizedModel) -> None:
    """One model counts its tokens by the mask, and the other by its past, so the two must agree."""
    mask = mask_of_shared_cache(shared)
    if mask is None or shared_pairs(other):
        return
    total = (shared.shape(mask) or ())[-1]
    for present in shared_pairs(shared).values():
        shape = other.shape(present) if present in other.outputs else None
        if shape and len(shape) == 4 and isinstance(shape[2], int) and shape[2] != total:
            raise UsageError(
                f"the models would not do the same work: the one with a shared KV cache would attend to the {total}"
                f" tokens that {mask!r} covers, and the other to {shape[2]}. Leave out the mask's length"
            )

"""What a checkpoint says of itself, beside its graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shapewise.io.hub import HubAddress

NO_CACHE_KEY = "shapewise.no_cache"  # on the graph of a language model: why it was traced without its KV cache


class Location(NamedTuple):
    config: Path  # its config.json, on this machine
    name: str
    address: str  # the folder, file or hub address, as its user gave it
    on_hub: HubAddress | None = None  # of its config.json


class Stored(NamedTuple):
    """What a checkpoint's files hold for one weight, or for several."""

    nbytes: int = 0
    scale_bytes: int = 0  # the part of `nbytes` that is scales, zero points and group indices
    floats: int = 0  # the elements that are plain floats, and so change size with another float type
    float_bytes: int = 0

    @property
    def is_quantized(self) -> bool:
        return self.float_bytes < self.nbytes

    @staticmethod
    def total(parts: Iterable[Stored]) -> Stored:
        return Stored(*map(sum, zip(*parts)))


NOTHING = Stored()


@dataclass(frozen=True)
class Storage:
    """How a checkpoint stores its weights, and how an engine would store its KV cache."""

    source: str  # "headers" or "configuration"
    # By the path of each parameter and saved buffer. None where its quantisation is not understood.
    weights: Mapping[str, Stored | None] = field(repr=False)
    unused: Stored = NOTHING  # tensors of the files that the model's class does not load
    scale_bytes: int = 0  # of all the weights
    quantization: str | None = None  # in words, such as "AWQ int4"
    narrow_types: tuple[str, ...] = ()  # those below 16 bits in which its products may be computed
    cache_type: str | None = None  # None for that of the activations
    weights_refusal: str | None = None  # why some weights are None
    cache_refusal: str | None = None  # why the cache's type is not known
    notes: tuple[str, ...] = ()  # the defaults that were assumed, and what is not counted


@dataclass(frozen=True)
class Checkpoint:
    address: str  # the folder, file or hub address, as its user gave it
    architecture: str
    context_limit: int | None
    storage: Storage
    is_self_contained: bool = True  # False where building it read another checkpoint's files, such as a backbone's

"""The names, types and bytes of a checkpoint's tensors, from its safetensors headers. No weight is read.

The hub's client can read local files too, but importing it takes longer than a whole analysis from the trace cache.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from shapewise.errors import ModelError
from shapewise.io.hub import HubAddress

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MALFORMED = (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError)


class Header(NamedTuple):
    dtype: str  # as safetensors spells it: BF16, I32, F8_E4M3
    elements: int
    nbytes: int


def read_headers(folder: Path, *, is_whole: bool = True) -> dict[str, Header]:
    """Empty where it has no safetensors files. Raises ModelError where it has some, but one is missing or damaged.

    Without the standard file names, every file but an adapter's is read. That needs `is_whole`: the hub's local cache
    holds only the files that have been fetched.
    """
    try:
        return _headers(tensor for path in _files_in(folder, is_whole) for tensor in _tensors_in(path))
    except FileNotFoundError as error:
        raise ModelError(f"{Path(error.filename or '').name} is missing") from None
    except _MALFORMED:
        raise ModelError("a safetensors file or its index is damaged, or is only a Git LFS pointer") from None


def fetch_headers(config: HubAddress, commit: str) -> dict[str, Header]:
    """Those of the checkpoint on the hub that has this config.json. They come in any order, and are sorted."""
    tensors = [each for file in config.safetensors_beside(commit) for each in file.tensors.items()]
    tensors.sort(key=lambda pair: pair[0])
    return _headers((name, each.dtype, each.parameter_count, each.data_offsets) for name, each in tensors)


def _files_in(folder: Path, is_whole: bool) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = json.loads((folder / INDEX).read_bytes()).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(shards))]
    if not is_whole:
        raise ModelError("they are not in the cache")
    return [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith("adapter")]


def _tensors_in(path: Path) -> Iterator[tuple[str, Any, Any, Any]]:
    """A file starts with its header's length in 8 bytes, and the header is JSON."""
    if path.exists() and not path.is_file():  # a pipe would never end
        raise ValueError(path)
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _LONGEST_HEADER or len(text := stream.read(length)) < length:
            raise ValueError(path)
    for name, tensor in json.loads(text.decode(errors="ignore")).items():
        if name != "__metadata__":
            is_shape = all(type(size) is int for size in tensor["shape"])
            yield name, tensor["dtype"], prod(tensor["shape"]) if is_shape else None, tensor["data_offsets"]


def _headers(tensors: Iterable[tuple[str, Any, Any, Any]]) -> dict[str, Header]:
    """From each tensor's name, type, count of elements and offsets."""
    headers = {}
    for name, dtype, elements, offsets in tensors:
        numbers = [*offsets, elements]
        if list(map(type, numbers)) != [int, int, int] or not 0 <= numbers[0] <= numbers[1]:
            raise ModelError(f"the header of {name!r:.80} is damaged")
        if name in headers:
            raise ModelError(f"two safetensors files hold {name!r:.80}")
        headers[name] = Header(str(dtype), elements, numbers[1] - numbers[0])
    return headers

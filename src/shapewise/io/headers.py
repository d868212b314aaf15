"""The names, types and bytes of a checkpoint's tensors, from its safetensors headers. No weight is read.

The hub's client can read local files too, but importing it takes longer than a whole analysis from the trace cache.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

from shapewise.errors import ModelError
from shapewise.io.hub import HubAddress

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MALFORMED = (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError)


class Header(NamedTuple):
    dtype: str  # as safetensors spells it: BF16, I32, F8_E4M3
    elements: int
    nbytes: int


def read_headers(folder: Path, *, is_whole: bool = True) -> list[bytes]:
    """Each safetensors file's header, as JSON. Raises ModelError where a file is missing or cut short.

    Without the standard file names, every file but an adapter's is read. That needs `is_whole`: the hub's local cache
    holds only the files that have been fetched.
    """
    with _naming_the_fault():
        return list(map(_header_of, _files_in(folder, is_whole)))


def fetch_headers(config: HubAddress, commit: str) -> list[bytes]:
    """The same for the checkpoint on the hub that has this config.json, each on one line. They arrive in any order."""
    keys = "dtype", "shape", "data_offsets"
    files = (file.tensors.items() for file in config.safetensors_beside(commit))
    headers = ({name: {key: getattr(tensor, key) for key in keys} for name, tensor in file} for file in files)
    return sorted(json.dumps(each).encode() for each in headers)


def tensors_in(headers: Iterable[bytes]) -> dict[str, Header]:
    """Raises ModelError where a header is damaged."""
    tensors = {}
    with _naming_the_fault():
        for name, tensor in (each for text in headers for each in json.loads(text.decode(errors="ignore")).items()):
            if name == "__metadata__":
                continue
            shape, offsets = tensor["shape"], tensor["data_offsets"]
            if {*map(type, [*shape, *offsets])} != {int} or len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1]:
                raise ModelError(f"the header of {name!r:.80} is damaged")
            if name in tensors:
                raise ModelError(f"two safetensors files hold {name!r:.80}")
            tensors[name] = Header(str(tensor["dtype"]), prod(shape), offsets[1] - offsets[0])
    return tensors


@contextmanager
def _naming_the_fault() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ModelError(f"{Path(error.filename or '').name} is missing") from None
    except _MALFORMED:
        raise ModelError("a safetensors file or its index is damaged, or is only a Git LFS pointer") from None


def _files_in(folder: Path, is_whole: bool) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = json.loads((folder / INDEX).read_bytes()).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(shards))]
    if not is_whole:
        raise ModelError("they are not in the cache")
    return [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith("adapter")]


def _header_of(path: Path) -> bytes:
    """A file starts with its header's length, in 8 bytes."""
    if path.exists() and not path.is_file():  # a pipe would never end
        raise ValueError(path)
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _LONGEST_HEADER or len(header := stream.read(length)) < length:
            raise ValueError(path)
    return header

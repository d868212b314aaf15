"""The names, types and bytes of a checkpoint's tensors, from its safetensors headers. No weight is read."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shapewise.errors import ModelError, import_extra
from shapewise.io.hub import HubAddress

# What the hub's client raises on a header that is JSON, but of another form.
_MALFORMED = (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError)


class Header(NamedTuple):
    dtype: str  # as safetensors spells it: BF16, I32, F8_E4M3
    elements: int
    nbytes: int


def read_headers(folder: Path, address: HubAddress | None) -> dict[str, Header]:
    """Empty where it has no safetensors files. `address` is that of its config.json, if that came from the hub.

    Raises ModelError where it has some, but one is missing or damaged.
    """
    try:
        return _headers(_in_folder(folder, is_whole=address is None))
    except ModelError:
        if address is None:
            raise
    return _headers(address.safetensors_beside(folder))


def _in_folder(folder: Path, *, is_whole: bool) -> list[Any]:
    """The headers of the folder's safetensors files.

    Without the standard file names, every file but an adapter's is read. That needs `is_whole`: the hub's local cache
    holds only the files that have been fetched.
    """
    hub, errors = (import_extra(name, "hub") for name in ("huggingface_hub", "huggingface_hub.errors"))
    try:
        with suppress(errors.NotASafetensorsRepoError):
            return list(hub.get_local_safetensors_metadata(folder).files_metadata.values())
        if not is_whole:
            raise ModelError("they are not in the cache")
        others = (path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith("adapter"))
        return list(map(hub.parse_local_safetensors_file_metadata, others))
    except FileNotFoundError as error:
        raise ModelError(f"{Path(error.filename or '').name} is missing") from None
    except (errors.SafetensorsParsingError, *_MALFORMED):
        raise ModelError("a safetensors file or its index is damaged, or is only a Git LFS pointer") from None


def _headers(files: Iterable[Any]) -> dict[str, Header]:
    headers = {}
    for name, tensor in (entry for file in files for entry in file.tensors.items()):
        numbers = [*tensor.data_offsets, tensor.parameter_count]
        if list(map(type, numbers)) != [int, int, int] or not 0 <= numbers[0] <= numbers[1]:
            raise ModelError(f"the header of {name!r:.80} is damaged")
        if name in headers:
            raise ModelError(f"two safetensors files hold {name!r:.80}")
        start, end, elements = numbers
        headers[name] = Header(str(tensor.dtype), elements, end - start)
    return headers

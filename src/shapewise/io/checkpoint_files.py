"""All that a checkpoint's analysis reads from its files, read once. A trace depends on the files only through this."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shapewise.errors import ModelError
from shapewise.io.checkpoint import Location
from shapewise.io.headers import Header, fetch_headers, read_headers, tensors_in
from shapewise.io.hub import HubAddress

# Early quantisers, and NVIDIA's, keep their settings in a file of their own. Each has its method.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class CheckpointFiles:
    location: Location
    config: bytes
    quantizer_files: Mapping[Path, bytes]
    headers: Sequence[bytes]  # parsed only for a trace, since a mixture of experts may have 100,000 tensors
    headers_fault: str | None  # why there are none, although it has safetensors files

    @property
    def digest(self) -> str:
        """Of the content, wherever it lies."""
        beside = {path.name: content for path, content in self.quantizer_files.items()}
        headers = [hashlib.sha256(each).digest() for each in self.headers]
        return hashlib.sha256(ascii([self.config, beside, headers, self.headers_fault]).encode()).hexdigest()

    def tensors(self) -> tuple[dict[str, Header], str | None]:
        """Those in the headers, or else none and the reason."""
        try:
            return tensors_in(self.headers), self.headers_fault
        except ModelError as error:
            return {}, str(error)


def read_files(location: Location, fetch: Callable[[HubAddress, str], list[bytes]] = fetch_headers) -> CheckpointFiles:
    """`fetch` gives the headers that a commit on the hub has."""
    config, folder = read_whole(location.config), location.config.parent
    try:
        headers, fault = _headers_of(location, fetch), None
    except ModelError as error:
        headers, fault = [], str(error)
    return CheckpointFiles(location, config, read_quantizer_files(folder), headers, fault)


def _headers_of(location: Location, fetch: Callable[[HubAddress, str], list[bytes]]) -> list[bytes]:
    hub = location.on_hub
    try:
        return read_headers(location.config.parent, is_whole=hub is None)
    except ModelError:
        if hub is None:
            raise
    return fetch(hub, hub.commit_of(location.config))


def read_quantizer_files(folder: Path) -> dict[Path, bytes]:
    paths = (folder / name for name in QUANTIZER_FILES)
    return {path: read_whole(path) for path in paths if path.is_file()}


def read_whole(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None

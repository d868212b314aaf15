"""All that a checkpoint's analysis reads from its files, read once. A trace depends on the files only through this."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shapewise.errors import ModelError
from shapewise.io.checkpoint import Location
from shapewise.io.headers import Header, fetch_headers, read_headers
from shapewise.io.hub import HubAddress

# Early quantisers, and NVIDIA's, keep their settings in a file of their own. Each has its method.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class CheckpointFiles:
    location: Location
    config: bytes
    quantizer_files: Mapping[Path, bytes]
    headers: Mapping[str, Header]
    headers_fault: str | None  # why there are none, although it has safetensors files

    @property
    def digest(self) -> str:
        """Of the content, wherever it lies."""
        beside = {path.name: content for path, content in self.quantizer_files.items()}
        headers = [(name, *header) for name, header in self.headers.items()]
        return hashlib.sha256(ascii([self.config, beside, headers, self.headers_fault]).encode()).hexdigest()


def read_files(
    location: Location, fetch: Callable[[HubAddress, str], dict[str, Header]] = fetch_headers
) -> CheckpointFiles:
    """`fetch` gives the headers that a commit on the hub has."""
    config, folder = read_whole(location.config), location.config.parent
    try:
        headers, fault = _headers_of(location, fetch), None
    except ModelError as error:
        headers, fault = {}, str(error)
    return CheckpointFiles(location, config, read_quantizer_files(folder), headers, fault)


def _headers_of(location: Location, fetch: Callable[[HubAddress, str], dict[str, Header]]) -> dict[str, Header]:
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

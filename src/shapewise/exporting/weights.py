"""A checkpoint's model with its weights, in float32. Only safetensors files are opened."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from shapewise.errors import ModelError, import_extra
from shapewise.exporting.companions import is_companion, read_companions
from shapewise.io.checkpoint import Location
from shapewise.io.checkpoint_files import read_quantizer_files
from shapewise.io.headers import INDEX, WEIGHTS, read_headers, tensors_in
from shapewise.progress import working_on
from shapewise.torch.checkpoints.building import build_model, fetching_nothing, read_entries
from shapewise.torch.checkpoints.settings import quantization_settings
from shapewise.torch.exporting import blaming_its_line
from shapewise.torch.patches.internals import reading_without_maps
from shapewise.units import counted


class Loading(NamedTuple):
    """What is known of a model's files."""

    name: str
    missing: Set[str] = frozenset()  # the parameters that they lack, which hold made-up values
    companions: Mapping[str, bytes] = MappingProxyType({})
    notes: Sequence[str] = ()


@working_on("Loading the weights")
def load_checkpoint(location: Location) -> tuple[Any, Loading]:
    entries, folder = read_entries(location.config), location.config.parent
    if quantization_settings(entries, read_quantizer_files(folder)):
        raise ModelError(f"{location.address} is quantised: export the checkpoint that it came from, with --quantize")
    entries.pop("transformers_weights", None)  # it may name any file
    empty = build_model(entries, location.config, torch.float32)
    _fetch_and_check(location)
    with (
        blaming_its_line(f"cannot load {location.address}"),
        fetching_nothing(),
        reading_without_maps(),
        _without_progress_bars(),
    ):
        model, found = type(empty).from_pretrained(
            folder,
            config=empty.config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # its own error names no tensor
            output_loading_info=True,
        )
    for name, stored, needed in sorted(found["mismatched_keys"]):
        raise ModelError(f"{name} is {list(stored)} in {location.address}, but its config.json needs {list(needed)}")
    companions, outside = read_companions(location.config)
    notes = [f"{', '.join(outside)} lead out of the checkpoint, and are not copied"] if outside else []
    if unused := found["unexpected_keys"]:
        notes.append(
            f"{type(model).__name__} does not use {counted(len(unused), 'stored tensor')}, such as {min(unused)}"
        )
    return model.float().eval(), Loading(location.name, set(found["missing_keys"]), companions, notes)


def _fetch_and_check(location: Location) -> None:
    folder, hub = location.config.parent, location.on_hub
    if hub:
        small = (name for name in hub.names_beside() if is_companion(name) or name in (WEIGHTS, INDEX))
        hub.download_beside(location.config, small)
    if (folder / "adapter_config.json").exists():
        raise ModelError(f"{location.address} holds an adapter too: merge it into the weights, or move it away")
    if not (folder / WEIGHTS).exists():
        shards = _shards(folder / INDEX, location.address)
        if hub:
            hub.download_beside(location.config, shards)
    try:
        tensors_in(read_headers(folder))
    except ModelError as error:
        raise ModelError(f"cannot load {location.address}: {error}") from None


def _shards(index: Path, address: str) -> list[str]:
    if not index.exists():
        if others := sorted(each.name for each in index.parent.glob("*.safetensors")):
            raise ModelError(f"{address} has no {WEIGHTS}: if {others[0]} holds the weights, give it that name")
        raise ModelError(f"{address} has no {WEIGHTS}. Weights in pickles, such as .bin files, are never loaded")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError(f"{index} is damaged") from None
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"{index} names {name!r:.80}, which is no safetensors file beside it")
    return names


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    logging = import_extra("transformers.utils.logging", "export")
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()

"""The model that a configuration describes, built on the meta device by transformers' own code."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from shapewise.errors import ModelError, import_extra
from shapewise.io.checkpoint_files import read_whole
from shapewise.torch.checkpoints.classes import choose_class
from shapewise.torch.exporting import blaming_its_line

_LIMITS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "model_max_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)


def read_entries(path: Path) -> dict[str, Any]:
    return entries_in(read_whole(path), path)


def entries_in(config: bytes, path: Path) -> dict[str, Any]:
    """A config.json, whose model type transformers knows."""
    transformers = import_extra("transformers", "transformers")
    try:
        entries = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    kind = entries.get("model_type") if isinstance(entries, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        known = f"transformers {transformers.__version__} does not know the model type {kind!r}"
        raise ModelError(
            f"{known}, and a repository's own code is never run" if kind else f"{path} names no model_type"
        )
    names = entries.get("architectures")
    if names is not None and not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
        raise ModelError(f"`architectures` in {path} must be a list of class names, not {names!r:.80}")
    return dict(entries)


def build_model(entries: dict[str, Any], path: Path, dtype: torch.dtype) -> Any:
    """The class that `architectures` names, unquantised, with its floats in `dtype`."""
    transformers = import_extra("transformers", "transformers")
    entries = _with_timm_backbone(_without_code(entries))
    title = f"cannot build a {entries['model_type']} from {path}"
    with blaming_its_line(title), fetching_nothing(), _naming_missing_packages():
        with tempfile.TemporaryDirectory(prefix="shapewise-") as folder:
            Path(folder, "config.json").write_text(json.dumps(entries), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        chosen, config = choose_class(config, entries)
        for level in levels_of(config):
            level.dtype = dtype
        with torch.device("meta"):
            model = chosen._from_config(config, dtype=dtype)  # noqa: SLF001 (what the Auto classes call)
        model.to("meta").eval()  # torch.FloatTensor ignores the default device
        with suppress(ValueError):  # it has no experts
            model.set_experts_implementation("grouped_mm")
    return model


def levels_of(config: Any) -> Iterator[Any]:
    """A configuration and those within it, at any depth."""
    yield config
    for each in vars(config).values():
        if isinstance(each, import_extra("transformers", "transformers").PreTrainedConfig):
            yield from levels_of(each)


def context_limit(model: Any) -> int | None:
    """The most tokens that its configuration allows, by vLLM's rule."""
    config = model.config.get_text_config(decoder=True)
    stated = {key: value for key in _LIMITS if type(value := getattr(config, key, None)) is int and value > 0}
    if not stated:
        return None
    limit = stated.get("model_max_length", min(stated.values()))
    rope = getattr(config, "rope_parameters", None) or {}
    # Where each type of layer has its own scaling, one that is not scaled shows that the stated limit is the final one.
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    return min(_extended(limit, each) for each in ropes) - _reserved_positions(model, limit)


def stated_lengths(config: Any) -> set[int]:
    """Each length that some level of it gives as a limit, of one input or another."""
    keys = *_LIMITS, "max_source_positions", "max_encoder_position_embeddings", "max_decoder_position_embeddings"
    stated = (getattr(level, key, None) for level in levels_of(config) for key in keys)
    return {each for each in stated if type(each) is int}


def _extended(limit: int, rope: dict[str, Any]) -> int:
    """With other types of scaling (llama3, longrope), the stated limit is already the extended one."""
    kind, factor = rope.get("rope_type"), rope.get("factor")
    if kind not in ("linear", "dynamic", "yarn") or not factor:
        return limit
    trained = rope.get("original_max_position_embeddings") if kind == "yarn" else None
    return int((trained or limit) * factor)


def _reserved_positions(model: Any, limit: int) -> int:
    """RoBERTa and its like number the tokens from one past the padding index."""
    for module in model.modules():
        table, padding = getattr(module, "position_embeddings", None), getattr(module, "padding_idx", None)
        if isinstance(padding, int) and getattr(table, "padding_idx", None) == padding:
            return padding + 1 if len(table.weight) == limit else 0  # type: ignore[union-attr]
    return 0


@contextmanager
def fetching_nothing() -> Iterator[None]:
    """A configuration may name a backbone on the hub, and some models load a kernel from there as they are built."""
    constants, errors = (import_extra(f"huggingface_hub.{name}", "transformers") for name in ("constants", "errors"))
    with patch.object(constants, "HF_HUB_OFFLINE", True), patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        try:
            yield
        except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
            raise ModelError(
                "it needs another repository, which is not fetched: if that is a backbone, put it in `backbone_config`"
            ) from error


@contextmanager
def configurations_opened() -> Iterator[set[str]]:
    """The folders and repositories in which transformers looks for a config.json. A backbone may be in a second one."""
    module, places = import_extra("transformers.configuration_utils", "transformers"), set()
    find = module.cached_file

    def noting(place: object, *given: Any, **named: Any) -> Any:
        places.add(str(place))
        return find(place, *given, **named)

    with patch.object(module, "cached_file", noting):
        yield places


@contextmanager
def _naming_missing_packages() -> Iterator[None]:
    """transformers says how to install one on a later line, which would be cut."""
    try:
        yield
    except ImportError as error:
        if missing := re.search(r"requires the (\S+) library", str(error)):
            raise ModelError(f"it needs the package {missing[1]}, which is not installed") from error
        raise


def _with_timm_backbone(entries: dict[str, Any]) -> dict[str, Any]:
    """For a backbone with settings, transformers asks the hub whether its name is one of timm's."""
    settings = entries.get("backbone_kwargs")
    if not (entries.get("use_timm_backbone") and isinstance(settings, dict) and settings) or entries.get(
        "backbone_config"
    ):
        return entries
    return entries | {
        "backbone_config": settings | {"model_type": "timm_backbone", "backbone": entries.get("backbone")}
    }


def _without_code(entries: Any) -> Any:
    """Some entries name classes or kernels that transformers would fetch and run, or a pickle that timm would load."""
    if not isinstance(entries, dict):
        return entries
    risky = ("auto_map", "quantization_config", "checkpoint_path")
    return {
        key: _without_code(value) for key, value in entries.items() if key not in risky and "_implementation" not in key
    }

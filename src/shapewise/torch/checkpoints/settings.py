"""The float type and the quantisation that a configuration gives, at whichever of its levels."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shapewise.errors import ModelError
from shapewise.io.checkpoint_files import QUANTIZER_FILES
from shapewise.io.headers import Header
from shapewise.torch.checkpoints.quantization import Settings, method_of
from shapewise.torch.checkpoints.storage import PLAIN_FLOATS

_ALSO_BEARING = ("expert_dtype", "transformers_version")  # of the entries outside a quantization_config


def _levels(entries: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """From the top down, and at each level the text model's first."""
    levels = [entries]
    for level in levels:
        yield level
        inner = [key for key, value in level.items() if isinstance(value, Mapping) and key.endswith("config")]
        inner = [key for key in inner if not key.startswith(("quantization", "compression"))]
        levels += [level[key] for key in sorted(inner, key=lambda key: "text" not in key)]


def quantization_settings(entries: Mapping[str, Any], quantizer_files: Mapping[Path, bytes]) -> Settings | None:
    keys = "quantization_config", "compression_config", "quantization"
    given = next((level[key] for level in _levels(entries) for key in keys if level.get(key)), None)
    if given is not None:
        settings = given if isinstance(given, Mapping) else {"quant_method": given}
        named = {"quant_method": "mlx"} if entries.get("quantization") else {}  # it names no method
        return {**{key: entries.get(key) for key in _ALSO_BEARING}, **named, **settings}
    for path, content in quantizer_files.items():
        try:
            beside = json.loads(content)
            return {"quant_method": QUANTIZER_FILES[path.name], **beside.get("quantization", {}), **beside}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None
    return None


def float_type(
    entries: Mapping[str, Any], settings: Settings | None, headers: Mapping[str, Header]
) -> tuple[torch.dtype, list[str]]:
    """That of the activations and of all that is not quantised, with a note where the configuration gives none."""
    for given in (level.get(key) for level in _levels(entries) for key in ("dtype", "torch_dtype")):
        name = given.get("") if isinstance(given, Mapping) else given
        dtype = getattr(torch, str(name).removeprefix("torch."), None)
        if isinstance(dtype, torch.dtype) and dtype in PLAIN_FLOATS.values():
            return dtype, []
        if name not in (None, "auto") and not (settings and isinstance(dtype, torch.dtype)):
            raise ModelError(f"the configuration's dtype, {name!r:.40}, is none of float32, float16 and bfloat16")
    counts: Counter[str] = Counter()
    for each in (each for each in headers.values() if each.dtype in PLAIN_FLOATS):
        counts[each.dtype] += each.elements
    if counts:
        dtype, reason = PLAIN_FLOATS[counts.most_common(1)[0][0]], "most floats in its files have it"
    elif settings:
        dtype = torch.float16 if method_of(settings) in ("awq", "gptq") else torch.bfloat16
        reason = "quantised checkpoints keep the rest in 16 bits"
    else:
        dtype, reason = torch.float32, "that is transformers' default. --dtype gives another"
    return dtype, [f"The configuration names no dtype. {str(dtype).removeprefix('torch.')} is taken, because {reason}."]

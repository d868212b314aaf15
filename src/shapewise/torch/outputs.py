"""Names for the tensors that a module returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch


def named_outputs(result: Any, inputs: Container[str]) -> dict[str, torch.Tensor]:
    """Under such names as `logits`, `feature_maps.0` and `output`. None has the name of an input."""
    return {f"output.{name}" if name in inputs else name: each for name, each in _named(result)}


def _named(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value))
    if isinstance(value, torch.Tensor):
        yield path or "output", value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _named(each, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple):
        for at, each in enumerate(value):
            yield from _named(each, f"{path or 'output'}.{at}")

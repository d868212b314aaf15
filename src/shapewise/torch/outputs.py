"""Names for the tensors that a module returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch


def named_outputs(result: Any, inputs: Container[str]) -> dict[str, torch.Tensor]:
    """Under such names as `logits`, `feature_maps.0`, `output` and `output.0`. None has the name of an input."""
    is_unnamed = isinstance(result, torch.Tensor | list | tuple) and not hasattr(result, "_fields")
    named = tensors_in(result, "output" if is_unnamed else "")
    return {f"output.{name}" if name in inputs else name: each for name, each in named}


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, leaf) for name, leaf in leaves_in(value, path) if isinstance(leaf, torch.Tensor))


def leaves_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each with its path, such as `logits` or `hidden_states.0`."""
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    else:
        yield path, value
    for key, each in items:
        yield from leaves_in(each, f"{path}.{key}" if path else str(key))

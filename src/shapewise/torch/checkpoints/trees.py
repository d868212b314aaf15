"""The tensors and values in a KV cache or in a layer's arguments, whichever classes hold them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Path = tuple[Any, ...]


def contents(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, after the keys, indices and attributes that lead to it."""
    if isinstance(tree, Mapping):
        children = list(tree.items())
    elif isinstance(tree, list | tuple):
        children = list(enumerate(tree))
    elif isinstance(tree, partial):
        children = list(enumerate((tree.func, tree.args, tree.keywords)))
    elif type(tree).__module__.startswith("transformers.") and _is_record(tree):
        children = list(vars(tree).items())
    else:
        yield path, tree
        return
    for key, child in children:
        yield from contents(child, (*path, key))


def _is_record(value: object) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not is_config(value)


def is_config(value: object) -> bool:
    return hasattr(type(value), "model_type")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in contents(tree) if isinstance(leaf, torch.Tensor)]


def copied(tree: T, replacements: Mapping[int, object] | None = None) -> T:
    """New containers around the same leaves, but for those whose `id` has a replacement."""
    return copy.deepcopy(tree, {id(leaf): leaf for _, leaf in contents(tree)} | dict(replacements or {}))

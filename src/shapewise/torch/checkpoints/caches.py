"""A decoder's KV cache or recurrent state as a list of tensors, each with its shape after any number of tokens."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from shapewise.errors import ModelError, import_extra
from shapewise.torch.checkpoints.trees import Path, contents, copied
from shapewise.torch.patches.internals import transformers_attributes

CACHE = "cache"  # among what a model keeps between steps, the key of its cache object
CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


def cache_keyword(model: torch.nn.Module) -> str:
    """The parameter of `forward` that takes the cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0])


def new_cache(model: Any) -> Any:
    """An empty cache, as `generate` makes it. None for a model that makes its own."""
    if not model._supports_default_dynamic_cache():  # noqa: SLF001 (what `generate` asks)
        return None
    return import_extra("transformers", "transformers").DynamicCache(config=model.config)


@dataclass(frozen=True)
class State:
    """One tensor of the cache. Its first axis is the batch, and at most one other grows with the tokens."""

    path: Path
    dtype: torch.dtype
    one_sequence: tuple[int, ...]  # its shape for a batch of 1
    axis: int | None = None
    most: int | None = None  # the tokens that a sliding window keeps
    group: int = 1  # the tokens that are compressed into one entry

    @property
    def name(self) -> str:
        """As `3.keys` for the keys of layer 3. The first of numbered states has no number."""
        keys = [key for key in self.path if key not in (CACHE, "layers", "self_attention_cache")]
        if len(keys) == 3 and isinstance(keys[0], int) and isinstance(keys[2], int):
            return f"{keys[0]}.{keys[1]}{keys[2] or ''}"
        return ".".join(map(str, keys))

    def shape(self, batch: Any, tokens: Any) -> list[Any]:
        shape = [batch * self.one_sequence[0], *self.one_sequence[1:]]
        if self.axis is not None:
            shape[self.axis] = _kept(tokens, self.most) if self.group == 1 else (tokens + self.group - 1) // self.group
        return shape


def states_of(cache: Any, batch: int, tokens: int) -> list[State]:
    """From a cache that holds so many tokens. How each tensor grows is a hypothesis, which the trace then proves."""
    states, seen = [], set()
    for path, tensor in contents(cache):
        if not _is_state(tensor) or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        growth: dict[str, Any] = {}
        if path[-1] in ("keys", "values"):
            window = getattr(_at(cache, path[:-1]), "sliding_window", None)
            growth = {"axis": tensor.dim() - 2, "most": window and window - 1}
        elif path[-2:-1] == ("compressed_states",):
            growth = {"axis": 1, "group": _at(cache, path[:-2]).group_sizes[path[-1]]}
        state = State(path, tensor.dtype, (tensor.shape[0] // batch, *tensor.shape[1:]), **growth)
        if state.shape(batch, tokens) != list(tensor.shape):
            raise ModelError(
                f"its cache holds {state.name} of shape {list(tensor.shape)} after {batch} sequences of {tokens} "
                "tokens, which is not understood"
            )
        states.append(state)
    return states


def refilled(cache: Any, states: list[State], tensors: list[torch.Tensor], past: Any) -> Any:
    """A cache like this one, which holds these tensors after `past` tokens."""
    others = (leaf for _, leaf in contents(cache) if isinstance(leaf, torch.Tensor) and not _is_state(leaf))
    replacements = {id(each): torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in others}
    cache = copied(cache, replacements | dict(zip(map(id, held_by(cache, states)), tensors)))
    for path, _ in contents(cache):
        if path[-1] == "cumulative_length":
            _at(cache, path[:-1]).cumulative_length = past
    return cache


def held_by(cache: Any, states: list[State]) -> list[torch.Tensor]:
    return [_at(cache, each.path) for each in states]


@contextmanager
def states_on_modules(model: torch.nn.Module, kept: Mapping[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
    """Some models keep states in their modules' attributes. These start as `kept` has them, by their paths.

    The dictionary gets the states that a run leaves there, and the modules are then as they were.
    """
    places = {f"{path}.": vars(module) for path, module in model.named_modules()}
    saved = {prefix: dict(attributes) for prefix, attributes in places.items()}
    for prefix, key, tensor in ((*path.rpartition(".")[::2], kept[path]) for path in kept.keys() - {CACHE}):
        places[f"{prefix}."][key] = tensor
    left: dict[str, torch.Tensor] = {}
    try:
        yield left
    finally:
        for prefix, attributes in places.items():
            for key in [key for key, value in attributes.items() if value is not saved[prefix].get(key)]:
                if _is_state(value := attributes.pop(key)) and value.is_floating_point():
                    left[prefix + key] = value
            attributes.update(saved[prefix])


def _is_state(value: object) -> bool:
    """Counters are left out."""
    return isinstance(value, torch.Tensor) and value.dim() > 1


def _at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key] if isinstance(tree, dict | list | tuple) else getattr(tree, key)
    return tree


def _kept(tokens: Any, most: int | None) -> Any:
    return tokens if most is None else torch.sym_min(tokens, most)  # type: ignore[no-untyped-call]


@contextmanager
def caches_at_any_length() -> Iterator[None]:
    """transformers' cache layers, without the tests of a length that would tie a trace to one side of them."""
    caches = import_extra("transformers.cache_utils", "transformers")
    sliding, compressed = caches.DynamicSlidingWindowLayer, caches.DynamicCompressedLayer

    def update(layer: Any, *arguments: Any, **named: Any) -> Any:
        layer.cumulative_length += arguments[0].shape[-2]
        whole = caches.DynamicLayer.update(layer, *arguments, **named)
        layer.keys, layer.values = (_window_of(each, layer.sliding_window - 1) for each in whole)
        return whole

    def mask_sizes(layer: Any, query_length: Any) -> tuple[Any, Any]:
        kept = _kept(layer.cumulative_length, layer.sliding_window - 1)
        return kept + query_length, layer.cumulative_length - kept

    compress = compressed.update_compressed_states

    def update_compressed(
        layer: Any, states: Any, mask: Any, length: Any, group_size: int = 1, name: str = "indexer", *others: Any
    ) -> Any:
        layer.group_sizes = getattr(layer, "group_sizes", {}) | {name: group_size}
        if (old := layer.compressed_states.get(name)) is not None:
            capacity = (mask.shape[1] + group_size - 2) // group_size
            layer.compressed_states[name] = _grown(old, capacity)
        return compress(layer, states, mask, length, group_size, name, *others)

    with transformers_attributes(
        (sliding, "update", update),
        (sliding, "get_mask_sizes", mask_sizes),
        (sliding, "get_seq_length", lambda layer: layer.cumulative_length),
        (compressed, "update_compressed_states", update_compressed),
    ):
        yield


def _window_of(x: torch.Tensor, most: int) -> torch.Tensor:
    """A view, of which only the shape matters. A slice would make torch guard on whether it takes everything."""
    shape = [*x.shape[:-2], _kept(x.shape[-2], most), x.shape[-1]]
    return x.as_strided(shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _grown(x: torch.Tensor, length: Any) -> torch.Tensor:
    """Only its shape matters. Padding would make torch guard on whether anything is added."""
    return x.new_empty([x.shape[0], length, *x.shape[2:]])

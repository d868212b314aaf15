"""The bytes of a checkpoint's weights as they are stored: by its files' headers, or else by its configuration."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shapewise.errors import ModelError
from shapewise.io.checkpoint import Storage, Stored
from shapewise.io.headers import Header
from shapewise.torch.checkpoints.published import Published
from shapewise.torch.checkpoints.quantization import (
    NotUnderstood,
    Quantization,
    Settings,
    cache_type,
    method_of,
    read_quantization,
)

PLAIN_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, re.error)
_NARROW_TYPES = ("int8", "float8", "float4")
_MAY_BE_ABSENT = 0.02  # of the parameters: files often lack a pooler, or what only training needs


def read_storage(model: Any, settings: Settings | None, headers: Mapping[str, Header], notes: list[str]) -> Storage:
    """`settings` is its `quantization_config`."""
    published = Published(model)
    plain = {key: _plain(published.tensors[key]) for key in published.original.values()}
    storage = Storage("configuration", plain)
    if headers:
        try:
            storage = _by_headers(published, headers)
        except ModelError as error:
            notes = [*notes, not_by_headers(str(error))]
    if settings is not None:
        storage = _with_cache_type(_quantized(storage, published, settings), settings)
    weights = {key: storage.weights[original] for key, original in published.original.items()}
    scale_bytes = sum(each.scale_bytes for each in storage.weights.values() if each)
    return replace(storage, weights=weights, scale_bytes=scale_bytes, notes=tuple(notes))


def not_by_headers(reason: str) -> str:
    return f"The weights are counted from the configuration, because {reason}."


def _plain(tensor: torch.Tensor) -> Stored:
    return _stored(tensor.numel() * tensor.element_size(), tensor.numel() * tensor.is_floating_point())


def _stored(nbytes: int, floats: int) -> Stored:
    return Stored(nbytes, 0, floats, nbytes if floats else 0)


def _quantized(storage: Storage, published: Published, settings: Settings) -> Storage:
    """Where the headers have given the bytes, this only names the method."""
    by_headers, method = storage.source == "headers", method_of(settings)
    try:
        quantization = read_quantization(settings)
        weights = storage.weights if by_headers else {**storage.weights, **_packed(published, quantization)}
    except (NotUnderstood, *_MALFORMED) as error:
        storage = replace(storage, quantization=method, narrow_types=_NARROW_TYPES)
        if by_headers:
            return storage
        unknown = dict.fromkeys(key for key in storage.weights if published.tensors[key].dim() > 1)
        reason = error if isinstance(error, NotUnderstood) else f"a setting is missing or odd: {error!s:.80}"
        refusal = f"the {method} quantization_config is not understood ({reason})"
        return replace(storage, weights={**storage.weights, **unknown}, weights_refusal=refusal)
    return replace(storage, weights=weights, quantization=quantization.title, narrow_types=quantization.types)


def _packed(published: Published, quantization: Quantization) -> dict[str, Stored]:
    packed: dict[str, list[Stored]] = {}
    left: Counter[str] = Counter()
    for key, matrix, (count, rows, columns) in published.matrices():
        if packing := quantization.packing_of(matrix):
            packed.setdefault(key, []).extend([packing.stored(rows, columns)] * count)
        else:
            left[key] += count * rows * columns
    if quantization.types and not packed:
        raise NotUnderstood("it names none of the model's matrices")
    return {
        key: Stored.total([*parts, _stored(left[key] * published.tensors[key].element_size(), left[key])])
        for key, parts in packed.items()
    }


def _with_cache_type(storage: Storage, settings: Settings) -> Storage:
    try:
        return replace(storage, cache_type=cache_type(settings))
    except NotUnderstood as error:
        return replace(storage, cache_refusal=f"the quantisation of the KV cache is not understood ({error})")


def _by_headers(published: Published, headers: Mapping[str, Header]) -> Storage:
    """Every byte of the files is counted once: for the weight that it is loaded into, or as unused."""
    parts: dict[tuple[str, str], list[Header]] = {}
    others: list[Header] = []
    loaded: dict[str, str] = {}  # of weights that are tied, the one that counts
    for name, header in headers.items():
        owner = published.owner(name)
        if owner and loaded.setdefault(published.original[owner[0]], owner[0]) == owner[0]:
            parts.setdefault(owner, []).append(header)
        else:
            others.append(header)
    found: dict[str, list[Stored]] = {key: [] for key in published.original.values()}
    for (key, _), own in parts.items():
        found[published.original[key]].append(_weight(own))
    weights = {key: Stored.total(own) for key, own in found.items()}
    unused = Stored.total(_weight([each]) for each in others)

    counts = {key: x.numel() for key in found if isinstance(x := published.tensors[key], torch.nn.Parameter)}
    absent = {key: count for key, count in counts.items() if not found[key]}
    if (missing := sum(absent.values())) > _MAY_BE_ABSENT * sum(counts.values()):
        if 8 * unused.nbytes < missing:
            raise ModelError(f"the safetensors files lack {next(iter(absent))} and {len(absent) - 1:,} more")
        # The files hold them under names that transformers does not know, so they share the bytes by their sizes.
        shares = {key: Stored(*(part * count // missing for part in unused)) for key, count in absent.items()}
        first, shared = next(iter(shares)), Stored.total(shares.values())
        shares[first] = Stored(*(own + whole - given for own, whole, given in zip(shares[first], unused, shared)))
        weights, unused = weights | shares, Stored()
    return Storage("headers", weights, unused)


def _weight(headers: list[Header]) -> Stored:
    """The largest tensor holds its elements, and any others their scales."""
    nbytes, largest = sum(each.nbytes for each in headers), max(headers, key=lambda each: each.nbytes)
    if len(headers) == 1 and largest.dtype in PLAIN_FLOATS:
        return _stored(nbytes, largest.elements)
    return Stored(nbytes, nbytes - largest.nbytes)

"""Operators that ask whether a tensor is contiguous.

torch's C++ answers from the example sizes, and records that none of them is 1 (or that one is). These copy unless
no size would need a copy, which gives the same values at every size.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._prims_common import canonicalize_dims, infer_size, is_contiguous_or_false
from torch._subclasses.fake_impls import _compute_stride
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from shapewise.torch.patches.sizes import Shape
from shapewise.torch.patches.switch import Function

aten = torch.ops.aten


def _may_have_gaps(tensor: Any, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    return (
        memory_format == torch.contiguous_format
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and has_free_symbols(tensor)
        and not is_contiguous_or_false(tensor)
    )


def _copy(tensor: Any) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format)


def reshape(original: Function, tensor: Any, shape: Shape) -> Any:
    if not _may_have_gaps(tensor):
        return original(tensor, shape)
    sizes = infer_size(tuple(shape), tensor.numel())
    if _compute_stride(tensor.shape, tensor.stride(), sizes, size_oblivious=True) is None:
        return aten._unsafe_view(_copy(tensor), shape)
    return tensor.view(shape)


def flatten(original: Function, tensor: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    if _may_have_gaps(tensor):
        first, last = canonicalize_dims(tensor.dim(), (start_dim, end_dim))
        if first < last:
            sizes = tensor.shape
            return tensor.reshape(*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :])
    return original(tensor, start_dim, end_dim)


def linear(original: Function, tensor: Any, *args: Any, **options: Any) -> Any:
    return original(_copy(tensor) if tensor.dim() > 2 and _may_have_gaps(tensor) else tensor, *args, **options)


def contiguous(original: Function, tensor: Any, **options: Any) -> Any:
    return _copy(tensor) if _may_have_gaps(tensor, **options) else original(tensor, **options)


def contiguous_method(original: Function, tensor: Any, **options: Any) -> Any:
    """The method asks the question itself, before it calls the operator."""
    return (aten.contiguous.default if _may_have_gaps(tensor, **options) else original)(tensor, **options)

"""Tells the arguments of one call from a list of several example calls."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import torch

from shapewise.errors import UsageError
from shapewise.torch.arguments import Arguments, arguments_of


def read_examples(module: torch.nn.Module, given: object) -> list[Arguments]:
    """One for each example. Several have real tensors, whose names, types and ranks are the same in all."""
    if not isinstance(given, list) or not given or not _are_examples(module, given):
        return [arguments_of(module, given)]
    first, *others = examples = [arguments_of(module, each) for each in given]
    for number, each in enumerate(others, 2):
        if _form(each) != _form(first):
            raise UsageError(f"example {number} has {_form(each)}, but example 1 has {_form(first)}")
        if each.values != first.values:
            raise UsageError(f"example {number} differs from example 1 in an argument that is no tensor: pass a tensor")
    return examples


def _form(example: Arguments) -> str:
    return ", ".join(f"{name} ({x.dtype}, rank {len(x.shape)})" for name, x in sorted(example.inputs.items()))


def _are_examples(module: torch.nn.Module, given: Sequence[object]) -> bool:
    if all(isinstance(each, tuple | Mapping) for each in given):
        calls = (arguments_of(module, each) for each in given)
        return all(each.tensors.keys() == each.inputs.keys() for each in calls)
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    if len(tensors) < max(len(given), 2) or not _takes(module, 1):
        return False
    if not _takes(module, len(tensors)):
        return True
    if len({(x.dtype, x.dim()) for x in tensors}) == 1 and len({x.shape for x in tensors}) > 1:
        raise UsageError(
            "these inputs may be the arguments of one call, or several examples:"
            " write (a, b) for one call, or [(a,), (b,)] for two examples"
        )
    return False


def _takes(module: torch.nn.Module, count: int) -> bool:
    try:
        inspect.signature(module.forward).bind(*range(count))
    except TypeError:
        return False
    return True

"""Reads --at, --input and --value."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis.sizes import read_size_or_range, with_rank_of
from shapewise.api.analysis import Analysis
from shapewise.cli.assignments import assignments, shape_from, value_from, without_digit_groups
from shapewise.cli.options import ASSIGNING_OPTIONS
from shapewise.dims import Dim
from shapewise.errors import UsageError, not_found


def at_given_sizes(analysis: Analysis, options: argparse.Namespace) -> Analysis:
    return Analysis(analysis.inner.narrowed(given_sizes(analysis, options), given_inputs(analysis, options)))


def given_sizes(analysis: Analysis, options: argparse.Namespace, option: str = "--at") -> dict[str, str]:
    return typed_sizes(options, analysis.inner.nameable.every_name, option, analysis.inner.free)


def given_inputs(analysis: Analysis, options: argparse.Namespace) -> dict[str, object]:
    return {
        name: with_rank_of(name, value, analysis.shape(name)) if isinstance(value, np.ndarray) else value
        for name, value in typed_inputs(options, analysis.inner.program.graph.inputs).items()
    }


def typed_sizes(
    options: argparse.Namespace, symbols: Mapping[str, Dim], option: str = "--at", listed: Collection[str] = ()
) -> dict[str, str]:
    """`listed` are the names to offer after a wrong one, where that is not all of them."""
    sizes: dict[str, str] = {}
    for name, typed in _assigned(options, option, "symbol", symbols, listed or symbols):
        text = typed if typed in symbols else without_digit_groups(typed)
        if read_size_or_range(name, sizes.setdefault(name, text), symbols) != read_size_or_range(name, text, symbols):
            raise UsageError(f"{name} is given twice, as {sizes[name]} and as {text}")
    return sizes


def typed_inputs(options: argparse.Namespace, names: Collection[str]) -> dict[str, object]:
    shapes: dict[str, object] = {}
    for name, text in _assigned(options, "--input", "input", names, names):
        if shapes.setdefault(name, shape := shape_from(text)) != shape:
            raise UsageError(f"input {name!r} is given twice, with different shapes")
    values: dict[str, NDArray[Any]] = {}
    for name, text in _assigned(options, "--value", "input", names, names):
        if name in shapes:
            raise UsageError(f"input {name!r} has both --input and --value: a value gives its shape too")
        array = _array(name, text)
        if not np.array_equal(values.setdefault(name, array).squeeze(), array.squeeze(), equal_nan=True):
            raise UsageError(f"input {name!r} is given twice, with different values")
    return {**shapes, **values}


def _assigned(
    options: argparse.Namespace, option: str, kind: str, names: Collection[str], listed: Collection[str]
) -> Iterator[tuple[str, str]]:
    for text in getattr(options, option.removeprefix("--")):
        for name, value in assignments(text, names, f"{option} {ASSIGNING_OPTIONS[option][0]}"):
            if name not in names:
                raise not_found(kind, name, listed)
            yield name, value


def _array(name: str, text: str) -> NDArray[Any]:
    value = value_from(name, text)
    try:
        array = np.array(value)
    except ValueError:
        raise UsageError(f"the value of {name!r} has rows of different lengths") from None
    if array.dtype == object:
        raise UsageError(f"the value of {name!r} has an integer that 64 bits cannot hold")
    return array

"""Applies --at, --input and --value to an analysis."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import Analysis
from shapewise.analysis.sizes import not_found, read_size
from shapewise.cli.assignments import assignments, shape_from, value_from, without_digit_groups
from shapewise.cli.options import ASSIGNING_OPTIONS
from shapewise.errors import UsageError


def at_given_sizes(analysis: Analysis, options: argparse.Namespace) -> Analysis:
    sizes, inputs = given_sizes(analysis, options), given_inputs(analysis, options)
    if not inputs:
        return _at(analysis, sizes)
    # Inputs are checked against the symbols' sizes, and decide which unknowns are left.
    of_unknowns = {name: sizes.pop(name) for name in list(sizes) if name not in analysis.symbols}
    return _at(_at(analysis, sizes).with_inputs(inputs), of_unknowns)


def _at(analysis: Analysis, sizes: dict[str, str]) -> Analysis:
    return analysis.at(sizes) if sizes else analysis


def assigned(options: argparse.Namespace, option: str, kind: str, names: Collection[str]) -> Iterator[tuple[str, str]]:
    for text in getattr(options, option.removeprefix("--")):
        for name, value in assignments(text, names, f"{option} {ASSIGNING_OPTIONS[option][0]}"):
            if name not in names:
                raise not_found(kind, name, names)
            yield name, value


def given_sizes(analysis: Analysis, options: argparse.Namespace, option: str = "--at") -> dict[str, str]:
    sizes: dict[str, str] = {}
    free = analysis._free
    for name, typed in assigned(options, option, "symbol", free):
        text = typed if typed in free else without_digit_groups(typed)
        if read_size(name, sizes.setdefault(name, text), free) != read_size(name, text, free):
            raise UsageError(f"{name} is given twice, as {sizes[name]} and as {text}")
    return sizes


def given_inputs(analysis: Analysis, options: argparse.Namespace) -> dict[str, object]:
    names = analysis._program.graph.inputs
    shapes: dict[str, object] = {}
    for name, text in assigned(options, "--input", "input", names):
        if shapes.setdefault(name, shape := shape_from(text)) != shape:
            raise UsageError(f"input {name!r} is given twice, with different shapes")
    values: dict[str, NDArray[Any]] = {}
    for name, text in assigned(options, "--value", "input", names):
        if name in shapes:
            raise UsageError(f"input {name!r} has both --input and --value: a value gives its shape too")
        array = _array(name, text, analysis)
        if not np.array_equal(values.setdefault(name, array), array, equal_nan=True):
            raise UsageError(f"input {name!r} is given twice, with different values")
    return {**shapes, **values}


def _array(name: str, text: str, analysis: Analysis) -> NDArray[Any]:
    """The value, with leading axes of 1 added or dropped to reach the input's rank."""
    value = value_from(name, text)
    try:
        array = np.array(value)
    except ValueError:
        raise UsageError(f"the value of {name!r} has rows of different lengths") from None
    if array.dtype == object:
        raise UsageError(f"the value of {name!r} has an integer that 64 bits cannot hold")
    if (shape := analysis.shape(name)) is None:
        return array
    if not shape and array.size != 1:
        raise UsageError(f"input {name!r} takes one number, not a list of {array.size}")
    while array.ndim > len(shape) and len(array) == 1:
        array = array[0, ...]
    return np.array(array, ndmin=len(shape))

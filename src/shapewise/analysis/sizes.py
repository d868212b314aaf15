"""Reading the sizes, shapes and values that a user gives."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from numbers import Integral
from typing import TypeAlias

import numpy as np
from onnx import helper

from shapewise.dims import Dim, Size, Substitution, at_least, equal, parse, symbol, symbols_of
from shapewise.dims.expr.core import atom_of, factor_out
from shapewise.dims.expr.printer import PLAIN_NAME, formula
from shapewise.dims.solver.ties import Ties
from shapewise.errors import ShapeError, UsageError, not_found
from shapewise.graph.dtypes import FLOATS, NAMES, STRING, UNDEFINED, name_of
from shapewise.infer.inputs import shaped
from shapewise.infer.stored import array_tensor
from shapewise.opkit.containers import OptionalValue
from shapewise.opkit.tensor import MAX_SIZE, Fact, Tensor

Asked: TypeAlias = Mapping[str, Size | range]  # sizes and ranges, by symbol

_FLOAT_ALIASES = {
    **dict.fromkeys(["float32", "fp32", "f32"], "float"),
    **dict.fromkeys(["float64", "fp64", "f64"], "double"),
    **dict.fromkeys(["half", "fp16", "f16"], "float16"),
    **dict.fromkeys(["float8", "fp8"], "float8e4m3fn"),
    "bf16": "bfloat16",
}
_WHOLE = r"\s*([0-9]{1,30}(?:_[0-9]{1,30}){0,9})\s*"
_RANGE = re.compile(rf"{_WHOLE}\.\.{_WHOLE}(?::{_WHOLE})?")


class Aliased(dict[str, Dim]):
    """Symbols by name. Some answer to a second name, which is not listed."""

    def __init__(self, symbols: Mapping[str, Dim], aliases: Mapping[str, str]) -> None:
        super().__init__(symbols)
        self._aliases = {alias: name for alias, name in aliases.items() if name in symbols and alias not in symbols}

    def own_name(self, name: str) -> str:
        return self._aliases.get(name, name)

    @property
    def every_name(self) -> dict[str, Dim]:
        return {**self, **{alias: self[name] for alias, name in self._aliases.items()}}


def spelt(sizes: Asked) -> str:
    return ", ".join(f"{name}={as_typed(size)}" for name, size in sizes.items()) or "its fixed sizes"


def as_typed(size: Size | range) -> str:
    if not isinstance(size, range):
        return str(size)
    return f"{size[0]}..{size[-1]}" + (f":{size.step}" if size.step > 1 else "")


def is_range(value: object, symbols: Container[str]) -> bool:
    """Whether it is meant as one, well formed or not. Only a quoted name has two dots otherwise."""
    if isinstance(value, str):
        return value not in symbols and ".." in re.sub("`[^`]*`", "", value)
    return isinstance(value, range)


def read_range(name: str, value: object) -> range:
    """`1..4096` has both ends, and `32..1024:32` a step. A Python range leaves its stop out, as ever."""
    if isinstance(value, range):
        if not value:
            raise UsageError(f"the range of {name} is empty: {value!r}")
        sizes = value if value.step > 0 else value[::-1]
    elif found := _RANGE.fullmatch(str(value)):
        low, high, step = (int(each) for each in found.groups("1"))
        if low > high:
            raise UsageError(f"the range of {name} runs backwards: write {high}..{low}, not {value}")
        if not step:
            raise UsageError(f"the step in the range of {name} must be at least 1")
        sizes = range(low, high + 1, step)
    else:
        raise UsageError(f"the range of {name} must be two whole numbers, as in 1..4096 or 32..1024:32, not {value!r}")
    for end in (sizes[0], sizes[-1]):
        _in_range(name, end)
    return sizes


def read_ranges(typed: Mapping[str, object], free: Aliased) -> tuple[dict[str, range], dict[str, object]]:
    """The ranges by symbol, and the other entries as they are."""
    ranges, others, symbols = {}, {}, free.every_name
    for name, value in typed.items():
        if not is_range(value, symbols):
            others[name] = value
        elif name not in symbols:
            raise not_found("symbol", name, free)
        else:
            ranges[free.own_name(name)] = read_range(name, value)
    return ranges, others


def read_size_or_range(name: str, value: object, symbols: Mapping[str, Dim]) -> Size | range:
    return read_range(name, value) if is_range(value, symbols) else read_size(name, value, symbols)


def read_size(what: str, value: object, symbols: Mapping[str, Dim]) -> Size:
    if is_range(value, symbols):
        raise UsageError(f"{what} takes one size here, and not the range {value}")
    size: Size
    if isinstance(value, str | Dim):
        try:
            size = parse(formula(value) if isinstance(value, Dim) else value, symbols)
        except UsageError as error:
            raise UsageError(f"{what} must be a whole number or a formula, not {value!r} ({error})") from None
    elif isinstance(value, Integral) and not isinstance(value, bool):
        size = int(value)
    else:
        raise UsageError(f"{what} must be a whole number or a formula, not {value!r}")
    return _in_range(what, size)


def _in_range(what: str, size: Size) -> Size:
    if at_least(size, 0) is False:
        raise UsageError(f"{what} cannot be negative, and is {size}")
    if isinstance(size, int) and size > MAX_SIZE:
        raise UsageError(f"{what} is past the largest size that ONNX can hold, 2**63-1")
    return size


def read_sizes(typed: Mapping[str, object], free: Aliased) -> dict[str, Size]:
    """Sizes by symbol. One may be a formula in the others, which are then put into it."""
    sizes: dict[str, Size] = {}
    given, symbols = {free.own_name(name): value for name, value in typed.items()}, free.every_name
    for name, value in given.items():
        if name not in free:
            raise not_found("symbol", name, free)
        if (size := read_size(name, value, symbols)) != symbols[name]:
            sizes[name] = size
    if Dim not in map(type, sizes.values()):
        return sizes
    try:
        for name in TopologicalSorter({name: symbols_of(size) for name, size in sizes.items()}).static_order():
            if name in sizes:
                # The formula was simplified for symbols of at least 1, so it is read again with these sizes.
                known = {name: sizes.get(free.own_name(name), size) for name, size in symbols.items()}
                sizes[name] = _in_range(
                    name,
                    parse(text, known) if isinstance(text := given[name], str) else Substitution(sizes)(sizes[name]),
                )
    except CycleError as error:
        raise UsageError(f"{error.args[1][0]} is given in terms of itself") from None
    except ZeroDivisionError:
        raise UsageError("these sizes divide by zero") from None
    return sizes


def read_float_type(dtype: object) -> int:
    """A name such as `float16` or `bf16`, a numpy type, or a number in TensorProto."""
    names = {NAMES[number]: number for number in sorted(FLOATS)}
    name = NAMES.get(dtype) if type(dtype) is int else str(getattr(dtype, "__name__", dtype)).strip().lower()
    name = _FLOAT_ALIASES.get(name or "", name)
    if name not in names:
        raise UsageError(f"{dtype!r} is not a float type: the types are float32, {', '.join(list(names)[1:])}")
    return names[name]


def new_symbols(shapes: Iterable[object], taken: Container[str]) -> dict[str, Dim]:
    """The new symbols in the shapes that the user gives for inputs of unknown rank."""
    sizes = (size for shape in shapes if isinstance(shape, tuple | list) for size in shape)
    names = (str(size) for size in sizes if isinstance(size, str | Dim))
    return {name: symbol(name) for name in names if PLAIN_NAME.fullmatch(name) and name not in taken}


def read_input(name: str, value: object, declared: Fact, symbols: Mapping[str, Dim]) -> Fact:
    """A tuple or a list is a shape. An array or a scalar gives its value too."""
    content = declared.content if isinstance(declared, OptionalValue) else declared
    if not isinstance(content, Tensor):
        raise UsageError(f"input {name!r} is a {declared!r}, not a tensor")
    if isinstance(value, tuple | list):
        fact = shaped(content, [read_size(f"a size of {name!r}", size, symbols) for size in value])
    else:
        fact = _valued(name, np.asarray(value), content.dtype)
    return OptionalValue(fact, True) if isinstance(declared, OptionalValue) else fact


def with_rank_of(name: str, array: np.ndarray, shape: tuple[Size, ...] | None) -> np.ndarray:
    """An input's value, with leading axes of 1 added or dropped to reach its rank."""
    if shape is None:
        return array
    if not shape and array.size != 1:
        raise UsageError(f"input {name!r} takes one number, not a list of {array.size}")
    while array.ndim > len(shape) and len(array) == 1:
        array = array[0, ...]
    return np.array(array, ndmin=len(shape))


def _valued(name: str, array: np.ndarray, dtype: int) -> Tensor:
    if dtype == STRING:
        return Tensor(dtype, array.shape)
    if array.dtype.kind in "OUS":
        raise UsageError(f"input {name!r} needs a shape (a tuple) or an array of numbers")
    if array.dtype.kind in "mM" or array.dtype.type is np.void:
        raise UsageError(f"input {name!r} needs an array of numbers, not of {array.dtype}")
    if array.dtype.kind == "c" and dtype != UNDEFINED and helper.tensor_dtype_to_np_dtype(dtype).kind != "c":
        raise UsageError(f"input {name!r} is {name_of(dtype)}, which cannot hold complex numbers")
    if dtype == UNDEFINED:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(helper.tensor_dtype_to_np_dtype(dtype), copy=False)
    if converted.dtype.kind in "iub" and not np.array_equal(converted, array):
        raise UsageError(f"input {name!r} is {name_of(dtype)}, which cannot hold the value given")
    return array_tensor(dtype, converted)


def sizes_from_shapes(pairs: Mapping[str, tuple[Fact, Fact]], symbols: Mapping[str, Dim]) -> dict[str, Size]:
    """Solve for the sizes at which each input has its given shape. `pairs` holds (declared, given)."""
    equations = []
    for name, facts in pairs.items():
        declared, given = (fact.content if isinstance(fact, OptionalValue) else fact for fact in facts)
        if declared.dims is not None and given.dims is not None:
            subject = f"input {name!r} is {declared!r}"
            mismatch = f"{subject}, so it cannot be {given!r}"
            if len(declared.dims) != len(given.dims):
                raise ShapeError(mismatch)
            equations += [(left, right, subject, mismatch) for left, right in zip(declared.dims, given.dims)]
    ties = Ties()
    sizes = ties.sizes
    # Plain symbols go first, so that a dimension such as past+seq has at most one left to solve for.
    for left, right, subject, mismatch in sorted(equations, key=lambda equation: len(symbols_of(equation[0]))):
        known = ties.put
        gap = known(left - right)
        if equal(gap, 0):
            continue
        solved = _solve(gap, [symbols[name] for name in sorted(symbols_of(known(left)))])
        if solved is None and equal(gap, 0) is None:
            raise UsageError(f"{subject}: give sizes for {', '.join(sorted(symbols_of(gap)))}")
        if solved is None or at_least(solved[1], 0) is False:
            where = ", ".join(f"{name}={sizes[name]}" for name in sorted(symbols_of(left)) if name in sizes)
            raise ShapeError(f"{mismatch} where {where}" if where else mismatch)
        if not ties.add(*solved):
            raise UsageError("these sizes divide by zero")
    return sizes


def _solve(gap: Size, candidates: list[Dim]) -> tuple[str, Size] | None:
    """A symbol, and the size for it that makes `gap` 0."""
    for candidate in candidates:
        if atom := atom_of(candidate):
            count, rest = factor_out(gap, atom)
            if isinstance(count, int) and count and str(candidate) not in symbols_of(rest) and rest % count == 0:
                return str(candidate), -rest // count
    return None

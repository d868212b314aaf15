"""One set of inputs for one or two models: their shapes, and then their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis import Roles, SizedModel
from shapewise.analysis.followers import completed, followers
from shapewise.analysis.sizes import with_rank_of
from shapewise.dims import Size
from shapewise.errors import ModelError, ShapeError, UsageError, blamed_on
from shapewise.graph.dtypes import STRING, UNDEFINED, name_of
from shapewise.results.bench.shared_cache import require_same_tokens
from shapewise.results.diff.pairing import paired
from shapewise.results.diff.sizes import narrowed
from shapewise.runtime.typical import Fed, typical_inputs

LETTERS = ("A", "B")
_MOST_NAMED = 3
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_INPUT_TYPES = frozenset(["float16", "float", "double", "bool", "string", *_INTEGERS])
_OUTPUT_TYPES = _INPUT_TYPES | {"float8e4m3fn"}  # which it gives as bytes


@dataclass(frozen=True)
class Entrant:
    """One of the models. `letter` is empty where it is alone."""

    model: SizedModel
    name: str
    letter: str = ""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.letter})" if self.letter else self.name

    def blamed(self) -> AbstractContextManager[None]:
        return blamed_on(self.title, *((ModelError, ShapeError, UsageError) if self.letter else ()))

    def with_inputs(self, inputs: Mapping[str, object]) -> Entrant:
        own = {name: value for name, value in inputs.items() if name in self.model.program.graph.inputs}
        with self.blamed():
            return replace(self, model=self.model.with_inputs(own)) if own else self


class Workload:
    """`entrants` have every size. `given` are the user's arrays, in the types that the models take."""

    def __init__(
        self,
        entrants: Sequence[Entrant],
        sizes: Mapping[str, object],
        inputs: Mapping[str, object],
        padding: Fraction | None,
    ) -> None:
        for each in entrants:
            with each.blamed():
                require_numpy_types(each.model)
        if len(entrants) > 1:
            _require_same_inputs(entrants[0], entrants[1], inputs)
        inputs = {name: shape_or_array(entrants[0].model, name, value) for name, value in inputs.items()}
        self.entrants, self._padding = _with_every_size(_narrowed(entrants, sizes, inputs)), padding
        for one, other in permutations(self.entrants, 2):
            require_same_tokens(one.model, other.model)
        first = self.entrants[0].model
        self.given = {name: _typed(x, first.dtype(name)) for name, x in inputs.items() if isinstance(x, np.ndarray)}
        self.sizes = {name: size for name, size in first.sizes.items() if name in first.narrowing.symbols}

    def inputs(self, integers: int) -> dict[str, Fed]:
        return typical_inputs(self.entrants[0].model, self._roles, self.given, self._padding, integers)

    @property
    def _roles(self) -> Roles:
        """The first model's. A fused kernel may hide what a mask means, so the other's masks fill the gaps."""
        first, last = self.entrants[0].model.roles, self.entrants[-1].model.roles
        masks = {name: first.masks.get(name) or last.masks.get(name) for name in {**first.masks, **last.masks}}
        return replace(first, masks=masks)


def require_numpy_types(model: SizedModel) -> None:
    """onnxruntime takes and gives arrays only of numpy's own real types, and of strings."""
    for side, names, types in ("input", model.inputs, _INPUT_TYPES), ("output", model.outputs, _OUTPUT_TYPES):
        for name in names:
            if (dtype := model.fact(name).dtype) != UNDEFINED and name_of(dtype) not in types:
                raise UsageError(
                    f"{side} {name!r} is {name_of(dtype)}, which onnxruntime does not exchange as a numpy array."
                    f" To run the model, give that {side} another type, with a Cast in the graph"
                )


def _require_same_inputs(a: Entrant, b: Entrant, given: Mapping[str, object]) -> None:
    problem = "the models cannot get the same inputs"
    for one, other in (a, b), (b, a):
        fed = [name for name in one.model.program.graph.inputs if name in one.model.inputs or name in given]
        if own := [name for name in fed if name not in other.model.program.graph.inputs]:
            raise UsageError(f"{problem}: only {one.title} has {_some(own)}")
        if needed := [name for name in one.model.inputs if name not in (*other.model.inputs, *given)]:
            raise UsageError(f"{problem}: only {other.title} has a default for {_some(needed)}, so give a value")
    for name in a.model.inputs:
        first, second = a.model.fact(name), b.model.fact(name)
        if first.dtype != second.dtype:
            types = f"{name_of(first.dtype)} in {a.title}, and {name_of(second.dtype)} in {b.title}"
            raise UsageError(f"{problem}: {name!r} is {types}")
        if first.dims is not None and second.dims is not None and _cannot_match(first.dims, second.dims):
            raise UsageError(f"{problem}: {name!r} is {first!r} in {a.title}, and {second!r} in {b.title}")


def _cannot_match(first: Sequence[Size], second: Sequence[Size]) -> bool:
    fixed = ((a, b) for a, b in zip(first, second) if isinstance(a, int) and isinstance(b, int))
    return len(first) != len(second) or any(a != b for a, b in fixed)


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + (f" and {rest} more" if rest > 0 else "")


def shape_or_array(model: SizedModel, name: str, value: object) -> object:
    if isinstance(value, tuple | list) or name not in model.program.graph.inputs:
        return value
    array = np.asarray(value)
    return with_rank_of(name, _as_text(name, array) if model.fact(name).dtype == STRING else array, model.shape(name))


def _as_text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """onnxruntime would take the repr of anything else, bytes included."""
    if array.dtype.kind not in "OUST" or not all(isinstance(each, str | bytes) for each in array.flat):
        raise UsageError(f"input {name!r} needs an array of strings, not of {array.dtype}")
    try:
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeDecodeError:
        raise UsageError(f"input {name!r} needs strings, and the bytes given are not UTF-8") from None
    return np.array(texts, object).reshape(array.shape)


def _typed(array: NDArray[Any], dtype: int) -> NDArray[Any]:
    return np.asarray(array, None if dtype == UNDEFINED else helper.tensor_dtype_to_np_dtype(dtype), order="C")


def _narrowed(entrants: Sequence[Entrant], sizes: Mapping[str, object], inputs: Mapping[str, object]) -> list[Entrant]:
    if len(entrants) == 1:
        models = [entrants[0].model.narrowed(sizes, inputs)]
    else:
        pair = narrowed(paired(*(each.model for each in entrants)), sizes, inputs, LETTERS)
        models = [side.sized for side in pair]
    for model in models:
        model.require_no_ranges("a measurement")
    return [replace(each, model=model) for each, model in zip(entrants, models)]


def _with_every_size(entrants: list[Entrant]) -> list[Entrant]:
    """A shape that either model has settled, by being fixed or by its requirements, holds for the other."""
    for leader in range(len(entrants)):
        with entrants[leader].blamed():
            entrants[leader] = replace(entrants[leader], model=(model := completed(entrants[leader].model)))
        shapes = {name: model.shape(name) for name in model.inputs}
        settled = {name: x for name, x in shapes.items() if x is not None and all(isinstance(n, int) for n in x)}
        entrants = [
            each.with_inputs({name: shape for name, shape in settled.items() if each.model.shape(name) != shape})
            for each in entrants
        ]
    for each in entrants:
        if free := [name for name in each.model.symbols if name not in followers(each.model)] or each.model.symbols:
            example = ",".join(f"{name}=..." for name in free)
            raise UsageError(f"a measurement needs every size: give --at {example}, or inputs that settle them")
    return entrants

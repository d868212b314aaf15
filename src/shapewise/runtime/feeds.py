"""Made-up inputs of given sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis import SizedModel
from shapewise.dims import Dim
from shapewise.errors import UsageError
from shapewise.graph.dtypes import BOOL, FLOATS, STRING, UNDEFINED
from shapewise.opkit.containers import OptionalValue
from shapewise.opkit.tensor import Fact, Tensor

_MAX_INPUT_ELEMENTS = 1 << 28


def make_feeds(sized: SizedModel, integers: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Inputs for an analysis without free symbols: given values, random floats, and `integers` for the rest."""
    return feeds_like({name: sized.fact(name) for name in sized.inputs}, integers, seed)


def feeds_like(facts: Mapping[str, Fact], integers: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    rng, feeds = np.random.default_rng(seed), {}
    for name, fact in facts.items():
        if isinstance(fact, OptionalValue):
            # The formulas describe an optional's content, so we omit it only where we cannot make one up.
            if fact.present is False or (fact.present is None and fact.content.dims is None):
                continue
            fact = fact.content
        if not isinstance(fact, Tensor) or fact.dtype == UNDEFINED:
            raise UsageError(f"cannot make up a value for input {name!r}, which is {fact!r}")
        if fact.dims is None:
            raise UsageError(f"input {name!r} has no declared rank: give its shape with --input")
        if fact.size > _MAX_INPUT_ELEMENTS:
            raise UsageError(f"input {name!r} would be {fact!r}, which is too large to run")
        shape, values = fact.fixed_shape, _values(fact, integers, rng)
        feeds[name] = np.array(np.broadcast_to(values, shape), helper.tensor_dtype_to_np_dtype(fact.dtype))
    return feeds


def _values(fact: Tensor, integers: int, rng: np.random.Generator) -> Any:
    if fact.values is not None:
        known = (integers if value is None or isinstance(value, Dim) else value for value in fact.values)
        return np.fromiter(known, object).reshape(fact.fixed_shape)
    if fact.dtype in FLOATS:
        return rng.uniform(0.1, 1, fact.fixed_shape)
    return {STRING: "a b", BOOL: bool(integers)}.get(fact.dtype, integers)

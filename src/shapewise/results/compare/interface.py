"""Which input and output of one model is which of the other's."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product

import numpy as np

from shapewise.errors import UsageError
from shapewise.graph.dtypes import FLOATS, STRING
from shapewise.opkit.tensor import Fact
from shapewise.results.compare.likeness import FAR, distance
from shapewise.results.compare.sides import OnnxSide, Values


def paired_inputs(a: OnnxSide, b: OnnxSide) -> dict[str, str]:
    """B's name for each of A's inputs that it has: the same, or else that of the next one of its type and role."""
    pairs = {name: name for name in a.names if name in b.names}
    for name in (name for name in a.inputs if name in b.inputs):
        if (a.inputs[name].dtype == STRING) != (b.inputs[name].dtype == STRING):
            raise UsageError(f"input {name!r} is {a.inputs[name]!r} in A, and {b.inputs[name]!r} in B")
    own, others = ([name for name in side.inputs if name not in pairs] for side in (a, b))
    for is_strict in (True, False) if len(own) == len(others) else (True,):
        for name, other in product(own, others):
            roles = {_role(a, name), _role(b, other)}
            is_alike = len(roles if is_strict else roles - {None}) <= 1 and _can_be_one(a.inputs[name], b.inputs[other])
            if is_alike and name not in pairs and other not in pairs.values():
                pairs[name] = other
    if a.inputs and b.inputs and not pairs:
        takes = (", ".join(f"{name} as {fact!r}" for name, fact in list(x.inputs.items())[:3]) for x in (a, b))
        raise UsageError("the models have no input in common: A takes {}, and B takes {}".format(*takes))
    return pairs


def _role(side: OnnxSide, name: str) -> str | None:
    if side.model is None:
        return None
    roles = side.model.roles
    known = {"mask": roles.masks, "positions": roles.positions, "tokens": roles.tokens, "cache": roles.cache}
    return next((role for role, names in known.items() if name in names), None)


def _can_be_one(first: Fact, second: Fact) -> bool:
    if any((first.dtype in kind) != (second.dtype in kind) for kind in (FLOATS, [STRING])):
        return False
    if first.dims is None or second.dims is None:
        return True
    fixed = ((a, b) for a, b in zip(first.dims, second.dims) if isinstance(a, int) and isinstance(b, int))
    return len(first.dims) == len(second.dims) and all(a == b for a, b in fixed)


def paired_outputs(a: Values, b: Values) -> dict[str, str]:
    """B's name for each of A's outputs that it has: the same, or that of one with near values, or the next in order."""
    pairs = {name: name for name in a if name in b}
    own, others = [name for name in a if name not in pairs], [name for name in b if name not in pairs]
    in_order = dict(zip(own, others))
    pairs |= {name: other for name, other in in_order.items() if distance(a[name], b[other]) < FAR / 50}
    gaps = {(x, y): distance(a[x], b[y]) for x in _unpaired(own, pairs) for y in others if y not in pairs.values()}
    for name, other in sorted(gaps, key=lambda both: min(gaps[both], FAR)):
        is_possible = gaps[name, other] < FAR or _shape(a[name]) == _shape(b[other])
        if is_possible and name not in pairs and other not in pairs.values():
            pairs[name] = other
    if len(own) == len(others):
        pairs |= zip(_unpaired(own, pairs), [name for name in others if name not in pairs.values()])
    return {name: pairs[name] for name in a if name in pairs}


def _unpaired(names: list[str], pairs: Mapping[str, str]) -> list[str]:
    return [name for name in names if name not in pairs]


def _shape(value: object) -> tuple[int, ...] | None:
    return value.shape if isinstance(value, np.ndarray) else None

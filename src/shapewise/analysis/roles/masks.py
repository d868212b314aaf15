"""Which value of a mask means padding: what a 0 and a 1 in it have become when they reach attention's scores."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx import numpy_helper

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.attention import weighing
from shapewise.analysis.roles.names import input_role_by_name
from shapewise.analysis.roles.paths import Paths, Use
from shapewise.analysis.roles.record import ADDITIVE, MASK
from shapewise.graph.dtypes import BOOL, FLOATS
from shapewise.opkit.tensor import Shape

HIDING = -1e4  # the mildest number that exporters add to the score of a padded key
# Operators whose results hold the numbers of their first input.
CARRYING = frozenset(
    [
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "Cast",
        "CastLike",
        "Identity",
        "Expand",
        "Tile",
        "Slice",
        "Split",
        "Pad",
        "Trilu",
        "Gather",
        "GatherND",
    ]
)
COUNTING = frozenset(
    ["Shape", "Size", "CumSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "NonZero"]
)
COMPARISONS: dict[str, Callable[[float, float], float]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
# Each with the number that stands for an operand which is no constant: the one that leaves the mask as it is.
_BINARY: dict[str, tuple[Callable[[float, float], float], float]] = {
    "Add": (operator.add, 0),
    "Sum": (operator.add, 0),
    "Sub": (operator.sub, 0),
    "Mul": (operator.mul, 1),
    "Div": (lambda left, right: left / (right or 1), 1),
    "And": (min, 1),
    "Or": (max, 0),
    "Min": (min, 0),
    "Max": (max, float("-inf")),
}
_UNARY: dict[str, Callable[[float], float]] = {"Not": operator.not_, "Neg": operator.neg, "Abs": abs}


class _Pair(NamedTuple):
    """What a 0 and a 1 have become, at a key that nothing else hides."""

    zero: float
    one: float
    is_bias: bool = False  # it has been combined with an activation, such as the scores
    is_factor: bool = False  # it has been multiplied by something that is not one number

    def map(self, change: Callable[[float], float]) -> _Pair:
        return self._replace(zero=float(change(self.zero)), one=float(change(self.one)))


def paddings_at_attention(paths: Paths, name: str) -> set[str | None]:
    """For each path from an input to attention's scores, the value that hides a key there. None where neither does."""
    fact, paddings = paths.facts[name], set[str | None]()
    for use, pair in paths.follow(name, _Pair(0, 1), _onward).uses:
        is_score = use.node.op_type == "Softmax" and pair.is_bias and weighing(use.flow, use.node) is not None
        if is_score and pair[:2] == (0, 1) and _may_be_scores(name, fact.dims, use.fact(use.node.inputs[0]).dims):
            continue
        if (
            is_score
            or use.parameter == "score_bias"
            or (use.parameter == "mask" and use.fact(use.node.inputs[use.at]).dtype in FLOATS)
        ):
            paddings.update(_hidden_by_bias(pair, fact.dtype))
        elif use.parameter in ("mask", "last_positions") and len(fact.dims or ()) > 1:  # else it holds lengths
            paddings.add("0" if pair.zero < pair.one else "1" if pair.one < pair.zero else None)
    return paddings


def _may_be_scores(name: str, dims: Shape | None, scores: Shape | None) -> bool:
    """An input that is added as it is, and is not broadcast. Only its name can say that it is a mask."""
    return dims is not None and dims == scores and 1 not in dims and input_role_by_name(name) != MASK


def _hidden_by_bias(pair: _Pair, dtype: int) -> list[str | None]:
    """Nothing for numbers that only weight or shift the scores a little, as gates and distances do."""
    if (pair.zero <= HIDING) != (pair.one <= HIDING):
        return ["0" if pair.zero <= HIDING else "1"]
    if dtype in FLOATS and (pair.zero, pair.one) == (0, 1) and not pair.is_factor:
        return [ADDITIVE]
    return [] if dtype != BOOL and pair.zero == 0 and 0 < abs(pair.one) <= 1 else [None]


def _onward(use: Use, pair: _Pair) -> Iterator[tuple[str, _Pair]]:
    if use.node.op_type == "EmbedLayerNormalization" and use.parameter == "mask":
        yield from ((name, pair) for name in use.node.outputs[1:2])  # each row's count of ones
    elif (after := _after(use, pair)) is not None:
        for name in filter(None, use.node.outputs):
            yield name, after.map(bool) if use.fact(name).dtype == BOOL else after


def _after(use: Use, pair: _Pair) -> _Pair | None:
    name = use.node.op_type
    if name in CARRYING or name in ("ReduceSum", "Clip"):  # kernels take a mask's sum as a length
        return pair if use.at == 0 else None
    if name == "Concat" or (name == "ScatterND" and use.at != 1):
        return pair
    if name in _UNARY:
        return pair.map(_UNARY[name])
    if name == "Where":
        then, otherwise = (_constant(use.flow, each) or 0 for each in use.node.inputs[1:])
        chosen = pair if use.at else pair.map(lambda flag: then if flag else otherwise)
        return chosen._replace(is_bias=pair.is_bias or use.meets_activation)
    if not use.others or not (name in _BINARY or name in COMPARISONS):
        return None
    function, neutral = _BINARY.get(name) or (COMPARISONS[name], 0)
    constant = _constant(use.flow, use.others[0])
    if name == "Sub" and constant is None and use.fact(use.node.outputs[0]).dtype not in FLOATS:
        return None  # a distance between positions, or between the numbers of segments
    other = neutral if constant is None else constant
    result = pair.map(lambda own: function(other, own) if use.at else function(own, other))
    is_factor = pair.is_factor or (name == "Mul" and constant is None)
    return result._replace(is_bias=pair.is_bias or use.meets_activation, is_factor=is_factor)


def _constant(flow: Flow, name: str) -> float | None:
    """The number that fills a tensor, if one does."""
    while not (values := flow.trace.facts[name].values):
        node = flow.producer.get(name)
        if node and node.op_type == "ConstantOfShape":
            fill = node.signature.attributes.get("value")
            return float(numpy_helper.to_array(fill.t).item()) if fill else 0
        if node is None or node.op_type not in CARRYING or node.op_type in ("Pad", "Trilu"):
            return None
        name = node.inputs[0]
    return float(values[0]) if len(set(values)) == 1 and isinstance(values[0], int | float) else None

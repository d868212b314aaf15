"""Constants of well-known idioms, such as GELU's or attention's scale, which no input size produced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np

from shapewise.analysis.flow import Flow
from shapewise.graph.records import Node

_REACH = 48  # nodes that a search looks at
_LARGEST_LOG_SIDE = math.log(1000 / 16)  # the cap before Exp, in the box coders that come from Detectron
_POINTS = np.linspace(-7.3, 7.3, 23)
_erf = np.vectorize(math.erf)

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Erf": _erf,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, low=-np.inf, high=np.inf: np.clip(x, low, high),
    "Min": lambda *all_: reduce(np.minimum, all_),
    "Max": lambda *all_: reduce(np.maximum, all_),
    "Cast": lambda x: x,
}

# Hard swish, hard sigmoid, ReLU6, and GELU in its three forms.
_ACTIVATIONS = [
    _POINTS * np.clip(_POINTS + 3, 0, 6) / 6,
    np.clip(_POINTS + 3, 0, 6) / 6,
    np.clip(_POINTS, 0, 6),
    _POINTS * (1 + _erf(_POINTS / math.sqrt(2))) / 2,
    _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))) / 2,
    _POINTS / (1 + np.exp(-1.702 * _POINTS)),
]


def is_explained(flow: Flow, node: Node, at: int, number: float, tolerance: float, *, is_far: bool) -> bool:
    """Whether an idiom explains the number. With `is_far`, the old sizes hardly do, so weaker idioms count too."""
    if node.op_type == "Pow" and at == 1:
        return abs(number) in (0.5, 2, 3)
    if node.op_type in ("Clip", "Min") and math.isclose(number, _LARGEST_LOG_SIDE, rel_tol=tolerance):
        return True
    if node.op_type in ("Mul", "Div"):
        data = node.inputs[1 - at]
        producer = flow.producer.get(data)
        if producer and producer.op_type == "Gather" and producer.inputs[0] in flow.fixed:  # an embedding
            return _is_power_of_width(flow, data, number, tolerance, -0.5 if node.op_type == "Div" else 0.5)
        tensors = [data, *(producer.inputs[:1] if producer else ())] if is_far else []
        if any(_is_power_of_width(flow, each, number, tolerance, 1, -1) for each in tensors):
            return True
    return _is_in_activation(flow, node)


def scaled_scores(flow: Flow, node: Node, number: float, tolerance: float) -> list[Node]:
    """The query-key products whose head size explains this scale, applied to the scores or to both operands."""
    if node.op_type not in ("Mul", "Div"):
        return []
    ahead = list(_reached(flow, node, forward=True))
    products = [each for each in ahead if _has_softmax_after(flow, each)]
    if any(each.op_type == "Softmax" for each in ahead):
        products += _reached(flow, node, forward=False)
    scores = [x for x in products if flow.steps[x].contractions and flow.fixed.isdisjoint(x.inputs[:2])]
    powers = (0.5, 0.25) if node.op_type == "Div" else (-0.5, -0.25)
    return [each for each in scores if _is_power_of_width(flow, each.inputs[0], number, tolerance, *powers)]


def _is_power_of_width(flow: Flow, name: str, number: float, tolerance: float, *powers: float) -> bool:
    widths = [each for each in (flow.shape(name) or ())[-1:] if isinstance(each, int) and each > 0]
    return any(math.isclose(abs(number), width**p, rel_tol=2 * tolerance) for width in widths for p in powers)


def _has_softmax_after(flow: Flow, node: Node) -> bool:
    is_product = bool(flow.steps[node].contractions)
    return is_product and any(each.op_type == "Softmax" for each in _reached(flow, node, forward=True))


def _reached(flow: Flow, start: Node, *, forward: bool) -> Iterator[Node]:
    """The nodes that follow or precede `start`, up to and including the next matrix product or Softmax."""
    queue = [start]
    for node in islice(queue, _REACH):
        if node is not start:
            yield node
        if node is start or not (flow.steps[node].contractions or node.op_type in ("Softmax", "Shape")):
            later = (each for name in node.outputs if name for each in flow.consumers[name])
            earlier = (flow.producer[name] for name in node.inputs if name in flow.producer)
            queue += [each for each in dict.fromkeys(later if forward else earlier) if each not in queue]


def _is_in_activation(flow: Flow, node: Node) -> bool:
    """Whether the node is part of a known activation function, however the exporter decomposed it."""
    roots = [name for name in node.inputs if name not in flow.fixed]
    for root in islice(roots, _REACH // 4):
        for values, steps in _functions_of(flow, root):
            if node in steps and any(np.allclose(values, each, rtol=2e-3, atol=2e-3) for each in _ACTIVATIONS):
                return True
        if (producer := flow.producer.get(root)) and producer.op_type in _OPERATORS:
            roots += [name for name in producer.inputs if name not in flow.fixed and name not in roots]
    return False


@np.errstate(all="ignore")
def _functions_of(flow: Flow, root: str) -> list[tuple[Any, frozenset[Node]]]:
    """Each tensor that is made from the root and scalars alone: its values at the sample points, and its nodes."""
    known: dict[str, tuple[Any, frozenset[Node]]] = {root: (_POINTS, frozenset())}
    queue = list(flow.consumers[root])
    for node in islice(queue, _REACH):
        scalars = {name: getattr(flow.facts.get(name), "item", None) for name in node.inputs}
        operands = [known.get(name, (scalars[name], frozenset[Node]())) for name in node.inputs]
        is_numeric = all(isinstance(value, np.ndarray | float) for value, _ in operands)
        if is_numeric and node.signature.qualified_name in _OPERATORS and node.outputs[0] not in known:
            values = _OPERATORS[node.op_type](*(value for value, _ in operands))
            known[node.outputs[0]] = values, frozenset([node]).union(*(steps for _, steps in operands))
            queue += flow.consumers[node.outputs[0]]
    return list(known.values())

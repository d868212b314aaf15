"""Telling a decoder's real limits from the tests of a length in its code, such as `if length < budget: pad`.

Each leaves a guard in the trace. A run on the other side of the guard shows which it is: the run fails at a limit, and
after a harmless test it makes the products and the cache that the trace's formulas give there.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import product
from math import prod
from typing import Any

from onnx import helper
from torch.overrides import TorchFunctionMode

from shapewise.dims import Substitution, symbol
from shapewise.dims.expr.core import all_atoms, terms_of
from shapewise.dims.solver.conditions import Condition, sides
from shapewise.io.source import Source
from shapewise.ops.aten.call import DOMAIN, words
from shapewise.torch.checkpoints.trees import tensors_in

Point = Mapping[str, int]

_PRODUCTS = words("linear matmul __matmul__ mm addmm bmm baddbmm einsum conv1d grouped_mm_fallback")
_SAME_MEMORY = "where the code tests a length and makes the same products either way, it needs the same memory"
_LONG_ONLY = "the context is as long as the requirements say: at shorter ones the model runs too, but in another way"
_SAMPLES = {
    "batch": (1, 2, 3, 67),
    "seq": (1, 2, 3, 67, 4099),
    "past": (1, 2, 3, 4, 6, 7, 8, 63, 64, 127, 128, 1001, 2**15, 2**20 + 1),
}


class Products(TorchFunctionMode):
    """Records the shapes of the operands of each product."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[list[Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default")
        if name == "scaled_dot_product_attention":  # whose heads transformers groups in several ways, at one cost
            query, key, value = tensors_in([args, kwargs])[:3]
            self.shapes.append([prod(query.shape), key.shape[-2], value.shape[-1]])
        elif name in _PRODUCTS:
            self.shapes += (list(each.shape) for each in tensors_in(args[:3]))
        return func(*args, **kwargs or {})


def drop_harmless_guards(source: Source, names: Collection[str], agrees: Callable[[Point], bool | None]) -> list[Point]:
    """Remove the guards beyond which the model does the same work. Returns the points at which it runs differently.

    `agrees` runs the model at a point, and says whether that matches the trace. It gives None if the run fails.
    """
    graph, at_least_one = source.proto.graph, Substitution({name: symbol(name) for name in names})
    guards = [
        each for node in graph.node if node.op_type == "guard" for each in node.attribute if each.name == "clauses"
    ]
    harmless: list[bytes] = []
    different: list[Point] = []
    for text in dict.fromkeys(text for each in guards for text in each.strings):
        condition = Condition(source.formulas.clauses[text.decode()])
        if not set(condition.symbols) <= set(names):  # it is about a size that depends on the data
            continue
        condition = condition.map(at_least_one)
        points = _breaking(condition, names)
        if points and agrees(points[0]) and False not in map(agrees, points):
            harmless.append(text)
        different += ({name: point[name] for name in condition.symbols} for point in points if agrees(point) is False)
    for each in guards:
        each.strings[:] = [text for text in each.strings if text not in harmless]
    if assumptions := [text for text, applies in ((_SAME_MEMORY, harmless), (_LONG_ONLY, different)) if applies]:
        graph.node.append(helper.make_node("guard", [], [], "lengths", domain=DOMAIN, assumptions=assumptions))
    return different


def _breaking(condition: Condition, names: Collection[str]) -> list[Point]:
    """Two points at which it is false: the smallest, and the one with the longest past and largest batch."""
    numbers = _numbers_in(condition)
    near = {size for number in numbers for size in (number - 1, number, number + 1) if 0 < size < _SAMPLES["past"][-1]}
    choices = [sorted({*_SAMPLES[name], *near}) if name in condition.symbols else [1] for name in names]
    points = (dict(zip(names, sizes)) for sizes in product(*choices))
    false = [point for point in points if condition.map(Substitution(point)).decide() is False]
    if not false:
        return []
    least = min(false, key=lambda point: (point.get("seq"), point.get("past"), point["batch"]))
    return [least, max(false, key=lambda point: (point.get("past"), point["batch"], -point.get("seq", 1)))]


def _numbers_in(condition: Condition) -> set[int]:
    """Its constants and coefficients at every depth, without their signs."""
    outer = sides([condition.relations])
    inner = [operand for side in outer for atom in all_atoms(side) for operand in atom.operands]
    return {abs(count) for size in (*outer, *inner) for count in terms_of(size).values()}

"""One fact that covers two: for the branches of an If, and the iterations of a Loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from shapewise.dims import Relation, Size, at_least, ge, ne
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import atom_of
from shapewise.graph.dtypes import UNDEFINED
from shapewise.opkit.containers import OptionalValue, TensorSequence, common_item
from shapewise.opkit.tensor import Element, Fact, Tensor


@dataclass(frozen=True)
class Merger:
    """Merges two facts, given how to merge two sizes and how to merge two elements."""

    sizes: Callable[[Size, Size], Size]
    elements: Callable[[Element, Element], Element]

    def __call__(self, first: Fact, second: Fact) -> Fact:
        if isinstance(first, OptionalValue) or isinstance(second, OptionalValue):
            return self._optionals(_as_optional(first), _as_optional(second))
        if isinstance(first, TensorSequence) and isinstance(second, TensorSequence):
            return self._sequences(first, second)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return self._tensors(first, second)
        return first if type(first) is type(second) else Tensor(UNDEFINED, None)

    def _tensors(self, first: Tensor, second: Tensor) -> Tensor:
        dtype = first.dtype or second.dtype
        if first.dims is None or second.dims is None or first.rank != second.rank:
            return Tensor(dtype, None)
        merged = Tensor(dtype, map(self.sizes, first.dims, second.dims))
        if first.values is not None and second.values is not None and first.dims == second.dims:
            values = tuple(map(self.elements, first.values, second.values))
            merged.values = None if values and values.count(None) == len(values) else values
        return merged

    def _sequences(self, first: TensorSequence, second: TensorSequence) -> TensorSequence:
        dtype = first.dtype or second.dtype
        if first.runs is None or second.runs is None:
            return TensorSequence(dtype, None)
        # Where one has more runs, the other has those too, with nothing in them.
        mine = first.runs + tuple((0, item) for _, item in second.runs[len(first.runs) :])
        theirs = second.runs + tuple((0, item) for _, item in first.runs[len(second.runs) :])
        runs = [
            (self.sizes(count, other_count), common_item(dtype, (item, other)))
            for (count, item), (other_count, other) in zip(mine, theirs)
        ]
        return TensorSequence(dtype, tuple(runs))

    def _optionals(self, first: OptionalValue, second: OptionalValue) -> OptionalValue:
        present = first.present if first.present == second.present else None
        if first.present is False or second.present is False:
            return OptionalValue(second.content if first.present is False else first.content, present)
        return OptionalValue(self(first.content, second.content), present)


def _as_optional(fact: Fact) -> OptionalValue:
    return fact if isinstance(fact, OptionalValue) else OptionalValue(fact, True)


def meaning_of(flag: Size) -> Relation:
    """The relation that a boolean element, a formula that is 0 or 1, stands for."""
    for candidate in (flag, 1 - flag):
        clamp = atom_of(candidate)
        if isinstance(clamp, Extreme) and clamp.sign < 0 and len(clamp.operands) == 2 and clamp.operands[0] == 1:
            relation = _is_positive(clamp.operands[1])
            return relation if candidate is flag else relation.negated()
    return _is_positive(flag)


def _is_positive(size: Size) -> Relation:
    inner = atom_of(size)
    if isinstance(inner, Extreme) and inner.sign > 0 and len(inner.operands) == 2:
        first, second = inner.operands
        if first == 0:
            return ge(second, 1)
        if first == -second:
            return ne(second, 0)
    return ne(size, 0) if at_least(size, 0) else ge(size, 1)

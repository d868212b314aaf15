"""What is known about a value in the graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TypeProto

from shapewise.dims import Dim, Ratio, Size, ceil_divide, product
from shapewise.dims.expr.core import CACHE_SIZE
from shapewise.graph.dtypes import BITS, FLOAT, INT64, UNDEFINED, name_of

MAX_SIZE = 2**63 - 1
MAX_VALUES = 256  # larger tensors carry only their shapes

Shape: TypeAlias = tuple[Size, ...]
Span: TypeAlias = tuple[Size, Size]
# Integers and booleans (0 or 1) are Sizes, floats are floats or Ratios, and None is an element that we do not know.
Element: TypeAlias = Any

_element_count = lru_cache(CACHE_SIZE)(product)


class Undetermined(Exception):
    """Raised by a rule that lacks what it needs. The node becomes a gap, and the walk goes on."""


class Fact:
    """A value of any kind. The base class serves where only the declared type is known, as for a map."""

    __slots__ = ("declared", "dims", "dtype", "values")
    dtype: int
    dims: Shape | None  # None unless it is a tensor of known rank
    values: tuple[Element, ...] | None

    def __init__(self, declared: TypeProto) -> None:
        self.dtype, self.dims, self.values, self.declared = UNDEFINED, None, None, declared

    def key(self) -> Hashable:
        """Equal for two facts that say the same."""
        return self

    def map(self, change: Callable[[Size], Size]) -> Fact:
        """The same fact with every size changed."""
        return self

    @property
    def nbytes(self) -> Size | None:
        return None

    def type_proto(self) -> TypeProto:
        return self.declared

    def __repr__(self) -> str:
        return (self.declared.WhichOneof("value") or "unknown").removesuffix("_type")


class Tensor(Fact):
    """An element type and a shape, with the flattened values where the tensor is small and they are known.

    `span` is the least and the greatest element of a tensor of whole numbers, for one too large to carry its values.
    Both occur in it, unless it is empty. `columns` is the same for each place on the last axis.
    """

    __slots__ = ("columns", "span")

    def __init__(
        self,
        dtype: int,
        shape: Iterable[Size] | None,
        values: Iterable[Element] | None = None,
        span: Span | None = None,
        columns: tuple[Span | None, ...] | None = None,
    ) -> None:
        self.dtype = dtype
        self.dims = None if shape is None else tuple(shape)
        self.values = None if values is None else tuple(values)
        self.span, self.columns = span, columns

    @staticmethod
    def vector(values: Sequence[Element], dtype: int = INT64) -> Tensor:
        return Tensor(dtype, (len(values),), values)

    @staticmethod
    def from_array(dtype: int, elements: NDArray[Any]) -> Tensor:
        elements = np.asarray(elements, object)
        return Tensor(dtype, elements.shape, elements.flat if elements.size <= MAX_VALUES else None)

    @staticmethod
    def literal(value: int | float | Sequence[int] | Sequence[float]) -> Tensor:
        """A numeric attribute as the tensor that later opsets pass in its place."""
        if isinstance(value, int | float):
            return Tensor(INT64 if isinstance(value, int) else FLOAT, (), (value,))
        return Tensor.vector(value, FLOAT if value and isinstance(value[0], float) else INT64)

    @property
    def shape(self) -> Shape:
        """Its dimensions. Asking where the rank is unknown ends the rule, and leaves a gap."""
        if self.dims is None:
            raise Undetermined("the rank of an input is unknown")
        return self.dims

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """Its dimensions as plain integers. Ends the rule where one is symbolic."""
        return tuple(map(int, self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return _element_count(self.shape)

    @property
    def nbytes(self) -> Size | None:
        return None if self.dims is None else self.bytes_for(self.size)

    def bytes_for(self, count: Size) -> Size | None:
        """The bytes that so many of its elements take, packed where they are narrower than a byte."""
        bits = BITS.get(self.dtype)
        if bits is None:
            return None
        return count * (bits // 8) if bits % 8 == 0 else ceil_divide(count * bits, 8)

    @property
    def item(self) -> Element:
        """Its only element, or None if that is unknown."""
        return self.values[0] if self.values is not None and len(self.values) == 1 else None

    @property
    def elements(self) -> tuple[Element, ...]:
        """Its values, with None for each that is unknown. Ends the rule unless it is small and of fixed size."""
        if self.values is not None:
            return self.values
        count = self.size
        if isinstance(count, Dim) or count > MAX_VALUES:
            raise Undetermined("the length of a shape or axes input is unknown")
        return (None,) * count

    @property
    def ints(self) -> tuple[int, ...] | None:
        """Its values, if every one is a known integer."""
        if self.values is None:
            return () if self.dims is not None and 0 in self.dims else None
        return self.values if all(type(value) is int for value in self.values) else None

    @property
    def is_small(self) -> bool:
        """Whether it could carry its values."""
        return self.dims is not None and Dim not in map(type, self.dims) and self.size <= MAX_VALUES

    def array(self) -> NDArray[np.object_]:
        """Its elements in its shape, so that numpy can move them about."""
        return np.fromiter(self.elements, object).reshape(self.fixed_shape)

    def with_shape(self, shape: Iterable[Size] | None) -> Tensor:
        """A tensor of the same element type, of whose contents nothing is known."""
        return Tensor(self.dtype, shape)

    def blank(self, dtype: int | None = None) -> Tensor:
        """A tensor of the same shape, even an unknown one, of whose contents nothing is known."""
        return Tensor(self.dtype if dtype is None else dtype, self.dims)

    def key(self) -> Hashable:
        return self.dtype, self.dims, self.values, self.span, self.columns

    def map(self, change: Callable[[Size], Size]) -> Tensor:
        def changed(value: Element) -> Element:
            if isinstance(value, Ratio):
                parts = change(value.numerator), change(value.denominator)
                if parts == (value.numerator, value.denominator):
                    return value
                return replace(Ratio.reduced(*parts), drifts=value.drifts)  # its history is in the old sizes
            return change(value) if isinstance(value, Dim) else value

        return Tensor(
            self.dtype,
            None if self.dims is None else map(change, self.dims),
            None if self.values is None else map(changed, self.values),
            self.span and (change(self.span[0]), change(self.span[1])),
            self.columns and tuple(span and (change(span[0]), change(span[1])) for span in self.columns),
        )

    def type_proto(self) -> TypeProto:
        proto = TypeProto()
        proto.tensor_type.elem_type = self.dtype
        if self.dims is not None:
            shape = proto.tensor_type.shape
            shape.SetInParent()
            for size in self.dims:
                if isinstance(size, Dim):
                    shape.dim.add().dim_param = str(size)
                else:
                    shape.dim.add().dim_value = size
        return proto

    def __repr__(self) -> str:
        return name_of(self.dtype) + ("" if self.dims == () else f"[{','.join(map(str, self.dims or ()))}]")

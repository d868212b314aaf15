"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from onnx import TypeProto

from shapewise.dims import Size, total
from shapewise.graph.dtypes import UNDEFINED
from shapewise.opkit.tensor import Fact, Tensor


class Ragged(Tensor):
    """Stands for tensors of one rank that differ in size. `outline` has None for each axis on which they do."""

    __slots__ = ("outline",)

    def __init__(self, dtype: int, outline: Iterable[Size | None]) -> None:
        super().__init__(dtype, None)
        self.outline = tuple(outline)

    def key(self) -> Hashable:
        return "ragged", self.dtype, self.outline

    def map(self, change: Callable[[Size], Size]) -> Ragged:
        return Ragged(self.dtype, (None if size is None else change(size) for size in self.outline))


def outline_of(item: Tensor) -> tuple[Size | None, ...] | None:
    return item.outline if isinstance(item, Ragged) else item.dims


def outlined(dtype: int, outline: Sequence[Size | None]) -> Tensor:
    steady = [size for size in outline if size is not None]
    return Tensor(dtype, steady) if len(steady) == len(outline) else Ragged(dtype, outline)


def common_item(dtype: int, items: Iterable[Tensor]) -> Tensor:
    """The most specific fact that holds for every one of these tensors."""
    outlines = list(map(outline_of, items))
    known = [outline for outline in outlines if outline is not None]
    if len(known) < len(outlines) or len(set(map(len, known))) != 1:
        return Tensor(dtype, None)
    return outlined(dtype, [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known)])


class TensorSequence(Fact):
    """Tensors of one element type, as runs of (count, what each tensor of that run is)."""

    __slots__ = ("runs",)

    def __init__(self, dtype: int, runs: tuple[tuple[Size, Tensor], ...] | None) -> None:
        self.dtype, self.dims, self.values, self.runs = dtype, None, None, runs

    def key(self) -> Hashable:
        return "sequence", self.dtype, self.runs is None, *((count, item.key()) for count, item in self.runs or ())

    def map(self, change: Callable[[Size], Size]) -> TensorSequence:
        return TensorSequence(self.dtype, self.runs and tuple((change(n), item.map(change)) for n, item in self.runs))

    @property
    def nbytes(self) -> Size | None:
        if self.runs is None:
            return None
        sizes = [count * each for count, item in self.runs if (each := item.nbytes) is not None]
        return total(sizes) if len(sizes) == len(self.runs) else None

    def type_proto(self) -> TypeProto:
        shapes = {item.dims for _, item in self.runs or ()}
        proto = TypeProto()
        item = Tensor(self.dtype, shapes.pop() if len(shapes) == 1 else None)
        proto.sequence_type.elem_type.CopyFrom(item.type_proto())
        return proto

    def __repr__(self) -> str:
        return f"sequence({', '.join(f'{count} x {item}' for count, item in self.runs or ())})"


class OptionalValue(Fact):
    """`content` is its value if it has one. `present` is None where we do not know whether it has."""

    __slots__ = ("content", "present")

    def __init__(self, content: Fact, present: bool | None) -> None:
        self.dtype, self.dims, self.values, self.content, self.present = (
            UNDEFINED,
            None,
            None,
            content,
            present,
        )

    def key(self) -> Hashable:
        return "optional", self.content.key(), self.present

    def map(self, change: Callable[[Size], Size]) -> OptionalValue:
        return OptionalValue(self.content.map(change), self.present)

    @property
    def nbytes(self) -> Size | None:
        return 0 if self.present is False else self.content.nbytes

    def type_proto(self) -> TypeProto:
        proto = TypeProto()
        proto.optional_type.elem_type.CopyFrom(self.content.type_proto())
        return proto

    def __repr__(self) -> str:
        return f"optional({self.content})"


def from_type(proto: TypeProto) -> Fact:
    """The fact for a declared type, ignoring its shapes."""
    match proto.WhichOneof("value"):
        case "tensor_type" | None:
            return Tensor(proto.tensor_type.elem_type, None)
        case "sparse_tensor_type":
            return Tensor(proto.sparse_tensor_type.elem_type, None)
        case "sequence_type" if proto.sequence_type.elem_type.HasField("tensor_type"):
            return TensorSequence(proto.sequence_type.elem_type.tensor_type.elem_type, None)
        case "optional_type":
            return OptionalValue(from_type(proto.optional_type.elem_type), None)
    return Fact(proto)

"""onnx-light's description of a tensor, and the operator rules applied to a node on its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

from onnx import ModelProto, NodeProto, helper

from shapewise.analysis.derivation import Derivation
from shapewise.dims import Dim, Size, parse, symbol
from shapewise.errors import UsageError
from shapewise.graph.dtypes import INT32, INT64
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.opkit.tensor import Fact, Tensor


def plain(size: Size) -> int | str:
    return str(size) if isinstance(size, Dim) else size


def size_from(size: int | str) -> Size:
    if not isinstance(size, str):
        return int(size)
    with suppress(UsageError):
        return parse(size)
    return symbol(size)


class SymShape(tuple[int | str, ...]):
    """Integers and formulas."""

    def dims(self) -> list[int | str]:
        return list(self)

    def rank(self) -> int:
        return len(self)


class SymTensor:
    """An element type and a shape, which is None where the rank is unknown. A shape tensor has its values too."""

    def __init__(self, dtype: int = 0, shape: Iterable[int | str] | None = ()) -> None:
        self.dtype, self.shape = int(dtype), None if shape is None else SymShape(shape)
        self._values: SymShape | None = None

    def __repr__(self) -> str:
        return f"SymTensor({self.dtype}, {self.shape})"

    @classmethod
    def from_fact(cls, fact: Fact) -> SymTensor:
        tensor = cls(fact.dtype, None if fact.dims is None else map(plain, fact.dims))
        is_shape = fact.dtype in (INT32, INT64) and len(fact.dims or ()) <= 1
        if is_shape and fact.values is not None and None not in fact.values:
            tensor.set_value_as_shape(map(plain, fact.values))
        return tensor

    def to_fact(self, name: str) -> Tensor:
        """A dimension without a name gets one from the tensor's."""
        dims = (
            size_from(f"{name}_{axis}" if size in ("", None) else size) for axis, size in enumerate(self.shape or ())
        )
        values = None if self._values is None else map(size_from, self._values)
        return Tensor(self.dtype, None if self.shape is None else dims, values)

    def has_value_as_shape(self) -> bool:
        return self._values is not None

    def value_as_shape(self) -> SymShape:
        if self._values is None:
            raise UsageError("this tensor's values are not known")
        return self._values

    def set_value_as_shape(self, values: Iterable[int | str]) -> None:
        self._values = SymShape(values)


def derive_alone(node: NodeProto, inputs: Mapping[str, Fact], opsets: Mapping[str, int]) -> Derivation:
    """Raises ShapeError where the node cannot run on these inputs."""
    graph = helper.make_graph([node], "node", [helper.make_empty_tensor_value_info(name) for name in inputs], [])
    model = ModelProto(graph=graph, opset_import=[helper.make_opsetid(*each) for each in opsets.items()])
    return Derivation(Program(Source(model)), Given({}, inputs))

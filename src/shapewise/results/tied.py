"""An embedding table that an export stores again for the output layer, though the model has it once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from onnx import TensorProto

from shapewise.analysis import SizedModel
from shapewise.io.source import Source
from shapewise.io.tensors import RAW_DATA, is_external

_SAMPLES = 64
_LEAST_SHARE = 100  # a table that is less than a hundredth of the parameters is not worth a line


class TiedCopy(NamedTuple):
    name: str
    table: str
    parameters: int
    is_compared: bool  # False where the weights are not at hand, so that only the shapes agree


def tied_copies(model: SizedModel) -> Iterator[TiedCopy]:
    """A few values are read from each, and no weight is loaded."""
    graph, whole = model.trace.graph, model.parameters
    stored = {name: x for name, x in graph.initializers.items() if isinstance(x, TensorProto) and len(x.dims) == 2}
    tables = dict.fromkeys(x.inputs[0] for x in graph.nodes if x.op_type == "Gather" and x.inputs[0] in stored)
    if not tables or not isinstance(whole, int):
        return
    widths = {dims[-1] for name in model.outputs if (dims := model.walked(name).dims)}
    for table in tables:
        first, (rows, columns) = stored[table], stored[table].dims
        if rows in widths and rows != columns and _LEAST_SHARE * rows * columns >= whole:
            for name, second in stored.items():
                is_alike = sorted(second.dims) == sorted(first.dims) and second.data_type == first.data_type
                agree = is_alike and name not in tables and _samples_agree(model.source, first, second)
                if agree is not False:
                    yield TiedCopy(name, table, rows * columns, agree is True)


def _samples_agree(source: Source, table: TensorProto, other: TensorProto) -> bool | None:
    rows, columns = table.dims
    places = [(at * (rows - 1) // (_SAMPLES - 1), at * 37 % columns) for at in range(_SAMPLES)]
    straight, turned = [r * columns + c for r, c in places], [c * rows + r for r, c in places]
    ours, theirs = _items(source, table, straight), _items(source, other, straight if other.dims[0] == rows else turned)
    if ours is None or theirs is None or len({*ours, *theirs}) == 1:  # placeholder weights, all alike, show nothing
        return None
    return ours == theirs


def _items(source: Source, tensor: TensorProto, places: list[int]) -> list[bytes] | None:
    """The bytes of the elements at these places."""
    if not is_external(tensor):
        array = source.array(tensor)
        return None if array is None else [array.flat[at].tobytes() for at in places]
    span = source.span(tensor)
    if span is None or span.field != RAW_DATA or (width := span.length // prod(tensor.dims)) == 0:
        return None
    return [replace(span, offset=span.offset + at * width, length=width).read() for at in places]

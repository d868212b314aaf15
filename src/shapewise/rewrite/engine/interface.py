"""What a pass changes on purpose of a model's inputs and shapes, and how the file then declares them."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from shapewise.dims import Size
from shapewise.rewrite.engine.names import graphs_in


@dataclass
class Interface:
    sizes: dict[str, dict[int, Size | str]] = field(default_factory=dict)  # by tensor and axis
    removed: set[str] = field(default_factory=set)  # inputs
    is_stale: bool = False  # the declared shapes, other than those of the inputs

    def write(self, graph: GraphProto) -> None:
        for at in reversed([at for at, value in enumerate(graph.input) if value.name in self.removed]):
            del graph.input[at]
        for value in (*graph.input, *graph.output, *graph.value_info):
            for axis, size in self.sizes.get(value.name, {}).items():
                for dim in dim_protos(value)[axis : axis + 1]:
                    if isinstance(size, int):
                        dim.dim_value = size
                    else:
                        dim.dim_param = str(size)
        for each in graphs_in(graph) if self.is_stale else ():
            each.ClearField("value_info")
            for value in (*each.output, *(() if each is graph else each.input)):
                for dim in dim_protos(value):
                    dim.ClearField("value")


def dim_protos(value: ValueInfoProto) -> list[TensorShapeProto.Dimension]:
    """Of a tensor, or of the tensors in an optional or a sequence."""
    proto = value.type
    while (kind := proto.WhichOneof("value")) in ("optional_type", "sequence_type"):
        proto = getattr(proto, kind).elem_type
    return list(proto.tensor_type.shape.dim)

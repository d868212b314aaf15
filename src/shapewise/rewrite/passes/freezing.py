"""Writing sizes into a model's inputs, which then accept no others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnx import ModelProto, TensorShapeProto, TypeProto

from shapewise.analysis import SizedModel, model_of
from shapewise.dims import Size
from shapewise.errors import UsageError
from shapewise.infer.derive import certain_trace
from shapewise.infer.program import Program
from shapewise.opkit.containers import OptionalValue
from shapewise.opkit.tensor import Fact
from shapewise.rewrite.request import Done, Request


def fix_sizes(model: SizedModel, request: Request) -> Done | None:
    return Done(frozen(model, request.fix), is_new_baseline=True) if request.fix else None


def frozen(general: SizedModel, sizes: Mapping[str, object]) -> SizedModel:
    """The analysis of a copy of the model. A dimension that these sizes do not settle keeps its spelling."""
    sized, proto = general.at(sizes), ModelProto()
    proto.CopyFrom(general.source.proto)
    for value in proto.graph.input:
        if declared := general.program.inputs.get(value.name):
            for dim, old, new in zip(_declared(value.type), _dims(declared), _dims(sized.fact(value.name))):
                if new != old:
                    _write(dim, new)
    source = replace(general.source, proto=proto)
    program = Program(source)
    if left := [name for name in sized.sizes if name in program.symbols or name not in general.symbols]:
        raise UsageError(f"cannot fix {left[0]}, which is not a dimension of an input tensor")
    facts = certain_trace(program).facts
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.name in facts and len(dims := _declared(value.type)) == len(_dims(facts[value.name])):
            for dim, old, new in zip(dims, _dims(general.walked(value.name)), _dims(facts[value.name])):
                if isinstance(new, int) and (new != old or dim.dim_param in sizes):
                    _write(dim, new)
    return model_of(source)


def _dims(fact: Fact) -> tuple[Size, ...]:
    return tuple((fact.content if isinstance(fact, OptionalValue) else fact).dims or ())


def _declared(proto: TypeProto) -> list[TensorShapeProto.Dimension]:
    return list((proto.optional_type.elem_type if proto.HasField("optional_type") else proto).tensor_type.shape.dim)


def _write(dim: TensorShapeProto.Dimension, size: Size) -> None:
    if isinstance(size, int):
        dim.dim_value = size
    else:
        dim.dim_param = str(size)

"""Keeping onnxruntime from holding a graph's tensors twice.

From its second run on, a graph takes one block for all its tensors: its memory pattern. The first run's buffers stay in
the arena beside that block. A body that captures a sequence has no pattern, so the nodes move into a branch of an If,
and each body captures an empty sequence.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from shapewise.analysis import SizedModel, model_of
from shapewise.graph.dtypes import BOOL, UNDEFINED
from shapewise.opkit.tensor import Tensor
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.engine.interface import Interface
from shapewise.rewrite.engine.model_checks import check_model
from shapewise.rewrite.engine.names import Names, graphs_in

_STEM = "no_memory_pattern"


def has_memory_pattern(model: SizedModel) -> bool:
    """False for what `without_memory_pattern` has written."""
    return not any(node.op_type == "If" and node.name.startswith(_STEM) for node in model.source.proto.graph.node)


def without_memory_pattern(model: SizedModel) -> SizedModel:
    """Raises Refusal."""
    proto = ModelProto()
    proto.CopyFrom(model.source.proto)
    graph, fresh = proto.graph, Names.of(proto).fresh
    made = {name for node in graph.node for name in node.output}
    types = {name: model.dtype(name) for name in model.outputs if name in made}
    if UNDEFINED in types.values() or not all(isinstance(model.fact(name), Tensor) for name in types):
        raise Refusal("an output is no tensor of a known type")
    if proto.training_info or graph.quantization_annotation:
        raise Refusal("other parts of the file refer to the main graph's tensors")

    empty, length, never = (fresh(f"{_STEM}/{name}") for name in ("empty", "length", "never"))
    branch = _moved_out(graph, {name: fresh(name) for name in types})
    for body in (each for each in graphs_in(branch) if each is branch or each.input):
        body.node.append(helper.make_node("SequenceLength", [empty], [fresh(length)]))
    stand_ins = [helper.make_node("Cast", [never], [fresh(never)], to=dtype) for dtype in types.values()]
    unused = helper.make_graph(stand_ins, never, [], [ValueInfoProto(name=node.output[0]) for node in stand_ins])
    graph.node.extend(
        [
            helper.make_node("SequenceEmpty", [], [empty]),
            helper.make_node("SequenceLength", [empty], [length]),
            helper.make_node("Cast", [length], [never], to=BOOL),
            helper.make_node("If", [never], list(types), fresh(_STEM), then_branch=unused, else_branch=branch),
        ]
    )
    result = model_of(replace(model.source, proto=proto))
    check_model(model, result, Interface(), copied=())
    return named_as(model, result)


def _moved_out(graph: GraphProto, outputs: Mapping[str, str]) -> GraphProto:
    """A graph that takes over the nodes, with new names for these outputs."""
    branch = GraphProto(name=_STEM, node=graph.node, output=[ValueInfoProto(name=name) for name in outputs.values()])
    branch.value_info.extend(each for each in graph.value_info if each.name not in outputs)
    graph.ClearField("node")
    graph.ClearField("value_info")
    _move_weights(graph, branch, {value.name for value in (*graph.input, *graph.output)})
    for inner in graphs_in(branch):
        for names in (names for node in inner.node for names in (node.input, node.output)):
            names[:] = [outputs.get(name, name) for name in names]
        named: list[ValueInfoProto | TensorProto] = [*inner.input, *inner.output, *inner.value_info, *inner.initializer]
        for value in named:
            value.name = outputs.get(value.name, value.name)
    return branch


def _move_weights(graph: GraphProto, branch: GraphProto, staying: Collection[str]) -> None:
    """onnxruntime fuses a convolution, and gives it its fast layout, only where its weights are in the same graph."""
    branch.initializer.extend(each for each in graph.initializer if each.name not in staying)
    kept = GraphProto(initializer=[each for each in graph.initializer if each.name in staying])
    graph.ClearField("initializer")
    graph.initializer.extend(kept.initializer)

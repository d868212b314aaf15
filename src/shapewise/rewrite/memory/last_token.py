"""Keeping only the last position's logits, and computing only what those need."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto, NodeProto, helper

from shapewise.analysis import SizedModel, model_of
from shapewise.analysis.flow import Flow
from shapewise.graph.metadata import write_entries
from shapewise.graph.records import Node
from shapewise.infer.derive import certain_trace
from shapewise.io.source import Source
from shapewise.opkit.indexing import Part
from shapewise.rewrite.engine.names import Names, graphs_in
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.engine.writer import FIRST_OPSET, Writer, with_nodes
from shapewise.rewrite.memory.loudness import disarmed
from shapewise.rewrite.memory.regions import Region, upstream
from shapewise.rewrite.memory.token_axis import Logits
from shapewise.rewrite.memory.writing import Span, write_piece

_LAST_TOKEN_KEY = "shapewise.last_token"  # in the model's metadata, as `output=axis`


def sliced_at_the_end(source: Source, logits: Logits, opset: int) -> Source:
    proto = ModelProto()
    proto.CopyFrom(source.proto)
    names = Names.of(proto)
    whole, writer = names.fresh(f"{logits.name}/whole"), Writer(names, opset, logits.name)
    for graph in graphs_in(proto.graph):
        for listed in (each for node in graph.node for each in (node.input, node.output) if logits.name in each):
            listed[:] = [whole if name == logits.name else name for name in listed]
    writer.last(whole, logits.axis, logits.name)
    proto.graph.node.extend(writer.nodes)
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.name == logits.name and (dims := value.type.tensor_type.shape.dim)[logits.axis :]:
            dims[logits.axis].dim_value = 1
    write_entries(proto, {_LAST_TOKEN_KEY: f"{logits.name}={logits.axis}"})
    return replace(source, proto=proto)


def sliced_early(source: Source, logits: Logits, opset: int) -> Source:
    """The Slice moves up through every node whose other positions nothing needs."""
    late = model_of(sliced_at_the_end(source, logits, opset))
    if opset < FIRST_OPSET:
        return late.source
    # As an Identity, the Slice is the first member of the region.
    proto = ModelProto()
    proto.CopyFrom(late.source.proto)
    whole = proto.graph.node[-1].input[0]
    proto.graph.node[-1].CopyFrom(helper.make_node("Identity", [whole], [logits.name]))
    plain = model_of(replace(source, proto=proto))
    flow = Flow(certain_trace(plain.program, set(emptying(plain.shape(whole) or ()))), opset)
    shape = flow.shape(whole)
    while shape and (seed := flow.making(logits.name, Part(logits.axis, shape[logits.axis]))):
        members, inputs = upstream(flow, [seed], seed.takes, lambda _, is_all: is_all) or ([], [])
        if not inputs or members == [seed]:
            break
        early = with_nodes(plain.source, flow, _last_of(flow, Region(members[:-1], inputs, seed.takes, []), plain))
        if not (silenced := disarmed(late, model_of(early), members)):
            return early
        if silenced <= flow.barred:
            break
        flow.barred |= silenced
    return late.source


def _last_of(flow: Flow, region: Region, plain: SizedModel) -> dict[Node, list[NodeProto]]:
    """The nodes that take the place of the Identity at the end."""
    (end,) = flow.consumers[region.outputs[0][0]]
    writer = Writer(Names.of(plain.source.proto), flow.opset, f"{end.outputs[0]}/last")
    whole = writer.at_least_one(writer.size(region.inputs[0][0], region.inputs[0][1].axis))
    span = Span(whole, writer.add("Sub", whole, 1), writer.constant(1))
    (result,) = write_piece(writer, flow, region, span, writer.last)
    for node in writer.nodes:
        node.output[:] = [end.outputs[0] if name == result else name for name in node.output]
    return {end: writer.nodes}

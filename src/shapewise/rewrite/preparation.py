"""Carrying a model into onnx_ir and back, with the parts that onnx_ir drops or that no node reads."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

import onnx_ir as ir
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from shapewise.analysis import Analysis
from shapewise.errors import ModelError
from shapewise.graph.metadata import subgraphs
from shapewise.graph.tensors import all_tensors, extent_of, is_external, location_of
from shapewise.infer.program import Program
from shapewise.rewrite.opsets import raise_opset
from shapewise.rewrite.surgery import is_read
from shapewise.rewrite.workspace import Workspace

_STALE_KEYS = ("onnx_light.", "shapewise.")  # what they say of costs and buffers no longer holds
_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def prepared(before: Analysis, opset: int | None) -> Program:
    """A copy to rewrite, at its new opset. onnx_ir renames tensors in the very protobuf that it wraps."""
    proto = ModelProto()
    proto.CopyFrom(before._program.source.proto)
    _refuse_inner_sparse(proto)
    _copy_captured_outputs(proto)
    if opset is not None:
        raise_opset(proto, before, opset)
    _shelter(proto)
    return Program(replace(before._program.source, proto=proto))


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for _, body in subgraphs(node.attribute):
            yield from _graphs(body)


def _refuse_inner_sparse(proto: ModelProto) -> None:
    graphs = list(_graphs(proto.graph))
    nodes: list[NodeProto] = [node for holder in (*graphs, *proto.functions) for node in holder.node]  # type: ignore[attr-defined]
    if any(graph.sparse_initializer for graph in graphs[1:]) or any(
        each.type in (each.SPARSE_TENSOR, each.SPARSE_TENSORS) for node in nodes for each in node.attribute
    ):
        raise ModelError("cannot optimise a model with a sparse tensor in a node's attribute or in a subgraph")


def _copy_captured_outputs(proto: ModelProto) -> None:
    """Some bodies give an outer value as their output, which onnx_ir does not count as reading it."""
    graphs = list(_graphs(proto.graph))
    taken = {name for graph in graphs for name in _defined(graph)}
    for body in graphs[1:]:
        own = _defined(body)
        for output in (each for each in body.output if each.name not in own):
            name = next(name for at in count() if (name := f"{output.name}_copy_{at}") not in taken)
            taken.add(name)
            body.node.append(helper.make_node("Identity", [output.name], [name]))
            output.name = name


def _defined(graph: GraphProto) -> set[str]:
    given = {each.name for each in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
    return given.union(*(node.output for node in graph.node))


def _shelter(proto: ModelProto) -> None:
    """What training, an annotation or a sparse tensor needs becomes an input or an output, which rules leave alone."""
    graph = proto.graph
    needed = {entry.value for each in graph.quantization_annotation for entry in each.quant_parameter_tensor_names}
    for training in proto.training_info:
        needed.update(entry.key for entry in (*training.initialization_binding, *training.update_binding))
        for inner in _graphs(training.algorithm):
            needed.update(name for node in inner.node for name in node.input)
            needed.update(value.name for value in inner.output)
    needed -= {"", *(value.name for value in graph.input)}
    stored = [(each.name, each.data_type, each.dims) for each in graph.initializer if each.name in needed]
    stored += [(each.values.name, each.values.data_type, each.dims) for each in graph.sparse_initializer]
    inputs = {value.name for value in graph.input}
    graph.input.extend(helper.make_tensor_value_info(*each) for each in stored if each[0] not in inputs)
    graph.ClearField("sparse_initializer")
    if needed := needed - {value.name for value in graph.output}:
        graph.output.extend(ValueInfoProto(name=name) for node in graph.node for name in node.output if name in needed)


def finished(workspace: Workspace, before: Analysis) -> ModelProto:
    _tidy(workspace)
    proto, original = ir.to_proto(workspace.model), before._program.source.proto
    for target, source, fields in (
        (proto, original, ("metadata_props", "training_info", "configuration")),
        (proto, workspace.program.source.proto, ("functions",)),
        (proto.graph, original.graph, ("input", "output", "sparse_initializer", "metadata_props")),
    ):
        for field in fields:
            del getattr(target, field)[:]
            getattr(target, field).extend(getattr(source, field))
    _restore_annotations(proto.graph, original.graph)
    _restore_tensors(proto, original)
    declared = {value.name for graph in _graphs(original.graph) for value in graph.value_info}
    _keep_value_info(proto, declared and declared - {conflict.tensor for conflict in before.conflicts})
    _keep_ir_version(proto)
    return proto


def _tidy(workspace: Workspace) -> None:
    model = workspace.model
    for value in workspace.orphans:
        if value.is_initializer() and value.graph is not None and not is_read(value):
            del value.graph.initializers[value.name or ""]
    for graph in model.graphs():
        for node in graph:
            model.opset_imports.setdefault(node.domain, 1)  # a user's rule may bring a new domain
            for entries in (node.metadata_props, *(value.metadata_props for value in node.outputs)):
                for key in [key for key in entries if key.startswith(_STALE_KEYS)]:
                    del entries[key]


def _restore_annotations(graph: GraphProto, original: GraphProto) -> None:
    """A name that is still there stands for the same tensor."""
    graph.ClearField("quantization_annotation")
    if original.quantization_annotation:
        names = _defined(graph)
        graph.quantization_annotation.extend(a for a in original.quantization_annotation if a.tensor_name in names)


def _restore_tensors(proto: ModelProto, original: ModelProto) -> None:
    """onnx_ir writes a tensor's metadata twice, and drops the checksum from a reference."""
    with_checksum = {
        (location_of(tensor), extent_of(tensor)): tensor
        for tensor in all_tensors(original)
        if any(entry.key == "checksum" for entry in tensor.external_data)
    }
    for tensor in all_tensors(proto):
        if entries := {entry.key: entry.value for entry in tensor.metadata_props}:
            del tensor.metadata_props[:]
            for key, value in entries.items():
                tensor.metadata_props.add(key=key, value=value)
        if is_external(tensor) and (known := with_checksum.get((location_of(tensor), extent_of(tensor)))):
            del tensor.external_data[:]
            tensor.external_data.extend(known.external_data)


def _keep_value_info(proto: ModelProto, names: Collection[str]) -> None:
    for graph in _graphs(proto.graph):
        kept = [value for value in graph.value_info if value.name in names]
        del graph.value_info[:]
        graph.value_info.extend(kept)


def _keep_ir_version(proto: ModelProto) -> None:
    """Write new weights as Constant nodes. At a later version, a runtime would take the old ones for mere defaults."""
    for graph in list(_graphs(proto.graph))[::-1] if proto.ir_version < _FREE_INITIALIZERS else ():
        inputs = {value.name for value in graph.input}
        for at in reversed(range(len(graph.initializer))):
            if (tensor := graph.initializer[at]).name not in inputs:
                graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
                del graph.initializer[at]

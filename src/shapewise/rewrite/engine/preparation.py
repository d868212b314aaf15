"""Carrying a model into onnx_ir and back, with the parts that onnx_ir drops or that no node reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from shapewise.analysis import SizedModel
from shapewise.collector import collect_young
from shapewise.graph.build import opsets_of
from shapewise.graph.metadata import subgraphs
from shapewise.io.source import Source
from shapewise.io.tensors import all_tensors, extent_of, is_external, location_of
from shapewise.rewrite.engine.names import Names, defined_in, graphs_in
from shapewise.rewrite.engine.surgery import is_read
from shapewise.rewrite.engine.workspace import Workspace

_STALE_KEYS = ("onnx_light.", "shapewise.")  # what they say of costs and buffers no longer holds
_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def prepared(model: SizedModel) -> Source:
    """A copy that onnx_ir can hold without loss. Only the model's source is read, so a lazy analysis stays lazy."""
    collect_young()  # an earlier pass's graph, with its copies of the inline weights
    proto = plain_copy(model.source.proto)
    _copy_captured_outputs(proto)
    _protect_side_tensors(proto)
    return replace(model.source, proto=proto)


def plain_copy(original: ModelProto) -> ModelProto:
    """A copy that imports each domain once, and has no input that cannot be fed."""
    proto = ModelProto()
    proto.CopyFrom(original)
    opsets = opsets_of(proto.opset_import)  # in which `ai.onnx` is "", and the last import of a domain counts
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    inputs = _true_inputs(original)
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    return proto


def _true_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Before IR version 4 each weight had to be listed as an input too, and could not be fed."""
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < _FREE_INITIALIZERS else ()
    return [value for value in model.graph.input if value.name not in weights]


def _copy_captured_outputs(proto: ModelProto) -> None:
    """Some bodies give an outer value as their output, which onnx_ir does not count as reading it."""
    if bodies := list(graphs_in(proto.graph))[1:]:
        names = Names.of(proto)
        for body in bodies:
            own = defined_in(body)
            for output in (each for each in body.output if each.name not in own):
                body.node.append(helper.make_node("Identity", [output.name], [names.fresh(f"{output.name}_copy")]))
                output.name = body.node[-1].output[0]


def _protect_side_tensors(proto: ModelProto) -> None:
    """Turn tensors that training, annotations or sparse storage need into inputs or outputs, so rules keep them."""
    graph = proto.graph
    needed = {entry.value for each in graph.quantization_annotation for entry in each.quant_parameter_tensor_names}
    for training in proto.training_info:
        needed.update(entry.key for entry in (*training.initialization_binding, *training.update_binding))
        for inner in graphs_in(training.algorithm):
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


def finished(workspace: Workspace, before: SizedModel, corrected: Collection[str]) -> ModelProto:
    """The workspace as a proto, with what onnx_ir dropped. `corrected` names outputs whose declared shapes changed."""
    _tidy(workspace)
    proto, original = workspace.to_proto(), before.source.proto
    outputs = [new if new.name in corrected else old for old, new in zip(original.graph.output, proto.graph.output)]
    for target, field, entries in (
        *((proto, field, getattr(original, field)) for field in ("metadata_props", "training_info", "configuration")),
        *((proto.graph, field, getattr(original.graph, field)) for field in ("sparse_initializer", "metadata_props")),
        (proto, "functions", workspace.program.source.proto.functions),
        (proto.graph, "input", _true_inputs(original)),
        (proto.graph, "output", GraphProto(output=outputs).output),
    ):
        del getattr(target, field)[:]
        getattr(target, field).extend(entries)
    _restore_annotations(proto.graph, original.graph)
    _restore_tensors(proto, original)
    _keep_value_info(proto, {value.name for graph in graphs_in(original.graph) for value in graph.value_info})
    _declare_captured_weights(proto.graph)
    if proto.ir_version < _FREE_INITIALIZERS:
        _list_weights_as_inputs(proto.graph, original.graph)
    return proto


def _tidy(workspace: Workspace) -> None:
    for value in workspace.orphans:
        if value.is_initializer() and value.graph is not None and not is_read(value):
            del value.graph.initializers[value.name or ""]
    for node in (node for graph in workspace.graphs() for node in graph):
        if node.domain not in workspace.domains:  # a runtime takes a domain that is used but not imported as the newest
            workspace.model.opset_imports.setdefault(node.domain, 1)
        _drop_stale_notes((node, *node.outputs))
    _drop_stale_notes(workspace.model.graph.initializers.values())  # some were the outputs of Constants


def _drop_stale_notes(holders: Iterable[ir.Node | ir.Value]) -> None:
    for entries in (each.metadata_props for each in holders):
        for key in [key for key in entries if key.startswith(_STALE_KEYS)]:
            del entries[key]


def _restore_annotations(graph: GraphProto, original: GraphProto) -> None:
    """Keep the quantisation annotations of the tensors that remain. A name still stands for the same tensor."""
    graph.ClearField("quantization_annotation")
    if original.quantization_annotation:
        names = defined_in(graph)
        graph.quantization_annotation.extend(a for a in original.quantization_annotation if a.tensor_name in names)


def _restore_tensors(proto: ModelProto, original: ModelProto) -> None:
    """onnx_ir writes a tensor's metadata twice, and drops the checksum from a reference."""
    with_checksum = {
        (location_of(tensor), extent_of(tensor)): tensor
        for tensor in all_tensors(original)
        if any(entry.key == "checksum" for entry in tensor.external_data)
    }
    for tensor in all_tensors(proto):
        last = {entry.key: at for at, entry in enumerate(tensor.metadata_props)}
        for at in reversed(range(len(tensor.metadata_props))):
            if last[tensor.metadata_props[at].key] != at:
                del tensor.metadata_props[at]
        if is_external(tensor) and (known := with_checksum.get((location_of(tensor), extent_of(tensor)))):
            del tensor.external_data[:]
            tensor.external_data.extend(known.external_data)


def _declare_captured_weights(graph: GraphProto) -> None:
    """Declare outer weights in the bodies of BeamSearch and the like, or older onnxruntimes do not load them."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for body in (each for node in graph.node if node.domain for _, each in subgraphs(node.attribute)):
        captured = {name for node in body.node for name in node.input} - defined_in(body)
        for name in sorted(captured.intersection(weights) - {value.name for value in body.value_info}):
            body.value_info.append(helper.make_tensor_value_info(name, weights[name].data_type, weights[name].dims))


def _keep_value_info(proto: ModelProto, names: Collection[str]) -> None:
    for graph in graphs_in(proto.graph):
        kept = [value for value in graph.value_info if value.name in names]
        del graph.value_info[:]
        graph.value_info.extend(kept)


def _list_weights_as_inputs(graph: GraphProto, original: GraphProto) -> None:
    """IR version 3 lists weights as inputs. A body's inputs are fixed, so its new weights move to the main graph."""
    graphs = list(graphs_in(graph))
    uses = Counter(name for each in graphs for name in defined_in(each))
    for body in graphs[1:]:
        inputs = {value.name for value in body.input}
        for at in reversed(range(len(body.initializer))):
            if (tensor := body.initializer[at]).name not in inputs and uses[tensor.name] == 1:
                graph.initializer.append(tensor)
                del body.initializer[at]
    declared = {value.name: value for value in original.input}
    order = {name: at for at, name in enumerate(declared)}
    weights = (
        declared.get(tensor.name) or helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    )
    listed = GraphProto(input=sorted([*graph.input, *weights], key=lambda value: order.get(value.name, len(order))))
    del graph.input[:]
    graph.input.extend(listed.input)

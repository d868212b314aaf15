"""The exporter's model as a Source, with its weights streamed to a temporary file, so that torch's can be freed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from shapewise.analysis import SizedModel
from shapewise.cost.modules import SCOPES_KEY
from shapewise.dims import symbols_of
from shapewise.io.source import Source
from shapewise.io.spill import Spill
from shapewise.io.tensors import INLINE_BYTES
from shapewise.progress import working_on
from shapewise.torch.arguments import Input

WRAPPER = "module"  # the attribute of `Calling` that holds the user's module


@working_on("Storing the weights")
def stored(model: ir.Model, name: str, inputs: Mapping[str, Input], outputs: Sequence[str]) -> Source:
    passes.RemoveUnusedNodesPass()(model)
    model.graph.name = name
    _drop_traces(model)
    _name_interface(model, inputs, outputs)
    _transpose_weights(model.graph)
    spill = Spill()
    for value in _weights_of(model.graph):
        value.const_value = spill.tensor_of(_array_of(value))
    proto = ir.serde.serialize_model(model)
    proto.graph.ClearField("value_info")  # they are in torch's own symbols
    return Source(proto, spilled=(spill.finish(),))


def _weights_of(graph: ir.Graph) -> Iterator[ir.Value]:
    return (x for x in graph.initializers.values() if x.const_value and x.const_value.nbytes > INLINE_BYTES)


def _drop_traces(model: ir.Model) -> None:
    """torch's records hold paths and lines of the user's source. Only each node's module is kept."""
    graphs: list[ir.Graph] = [*model.graphs(), *(each.graph for each in model.functions.values())]
    for graph in graphs:
        graph.metadata_props.clear()
    for node in (node for graph in graphs for node in graph):
        scopes = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))
        node.metadata_props.clear()
        if len(scopes) > 1 and (path := scopes[-2].removeprefix(WRAPPER).lstrip(".")):
            node.metadata_props[SCOPES_KEY] = repr([path, node.name])
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for value in list(model.graph.initializers.values()):
        if (name := str(value.name).removeprefix(f"{WRAPPER}.")) not in model.graph.initializers:
            value.name = name


def _name_interface(model: ir.Model, inputs: Mapping[str, Input], outputs: Sequence[str]) -> None:
    graph = model.graph
    passes.OutputFixPass()(model)  # an input, a weight or another output gets a node of its own
    for at, value in enumerate(graph.outputs):
        if value.is_initializer():
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type = value.type
            graph.outputs[at] = copy.outputs[0]
    wanted = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    taken = set(wanted.values())
    for value in [*graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs)]:
        if value.name in taken and value not in wanted:
            value.name = f"{value.name}.inner"
    for value, name in wanted.items():
        value.name, value.shape = name, ir.Shape(inputs[name].shape) if name in inputs else None
    passes.NameFixPass()(model)


def _transpose_weights(graph: ir.Graph) -> None:
    """A Linear's weight is transposed as it is written. The optimiser would hold all the transposes in memory."""
    for weight in list(_weights_of(graph)):
        readers = weight.consumers()
        orders = {tuple(x.attributes.get_ints("perm") or ()) if x.op_type == "Transpose" else () for x in readers}
        if len(orders) > 1 or not (order := orders.pop()) or any(x.outputs[0].is_graph_output() for x in readers):
            continue
        weight.const_value = tensor = ir.Tensor(_array_of(weight).transpose(order))  # a view
        weight.shape = tensor.shape
        for node in readers:
            node.outputs[0].replace_all_uses_with(weight)
            assert node.graph is not None
            node.graph.remove(node, safe=True)


def _array_of(weight: ir.Value) -> NDArray[Any]:
    assert weight.const_value is not None
    return weight.const_value.numpy()


def declare_outputs(model: SizedModel) -> None:
    """Writes the derived shapes into the graph, whose analysis holds as it is. Sizes from the data stay blank."""
    for value in model.source.proto.graph.output:
        if (shape := model.fact(value.name).dims) is not None:
            declared = value.type.tensor_type.shape
            declared.SetInParent()
            for size in shape:
                dim = declared.dim.add()
                if isinstance(size, int):
                    dim.dim_value = size
                elif symbols_of(size) <= set(model.symbols):
                    dim.dim_param = str(size)

"""A batch for a model with a node that has no rule for one: the whole graph runs once for each row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnx import ModelProto, TensorProto, helper

from shapewise.analysis import SizedModel
from shapewise.dims import symbols_of
from shapewise.io.source import Source
from shapewise.rewrite.engine.names import Names, graphs_in
from shapewise.rewrite.engine.writer import Writer
from shapewise.rewrite.reshaping.repairs import Stuck


def row_by_row(model: SizedModel, inputs: Mapping[str, int], cause: Stuck) -> tuple[Source, dict[str, int]]:
    """With the batch's axis in each output, which is its first of size 1."""
    axes = {name: _axis_for_batch(model, name, set(inputs.values()), cause) for name in model.outputs}
    proto = ModelProto()
    proto.CopyFrom(model.source.proto)
    graph, names, opset = proto.graph, Names.of(proto), model.program.opsets[""]
    outer, body = (Writer(names, opset, stem) for stem in ("rows", "row"))
    number, go_on = names.fresh("row/number"), names.fresh("row/go_on")
    row = body.unsqueezed(number, 0)
    renamed = {name: body.add("Gather", name, row, axis=axis) for name, axis in inputs.items()}
    renamed |= {name: names.fresh(f"{name}/row") for name in axes}
    for inner in graphs_in(graph):
        for listed in (each for node in inner.node for each in (node.input, node.output)):
            listed[:] = [renamed.get(name, name) for name in listed]
        for value in inner.output if inner is not graph else ():
            value.name = renamed.get(value.name, value.name)
    body.nodes += [graph.node[node.index] for node in model.trace.graph.nodes]
    results = [helper.make_tensor_value_info(body.add("Identity", go_on), TensorProto.BOOL, [])]
    for name, axis in axes.items():
        results.append(
            helper.make_tensor_value_info(body.add("Gather", renamed[name], 0, axis=axis), model.dtype(name), None)
        )
    state = [
        helper.make_tensor_value_info(*each, []) for each in ((number, TensorProto.INT64), (go_on, TensorProto.BOOL))
    ]
    stacks = [names.fresh(f"{name}/stacked") for name in axes]
    count = outer.size(*next(iter(inputs.items())))
    loop = helper.make_graph(body.nodes, "row", state, results)
    outer.nodes.append(helper.make_node("Loop", [count, ""], stacks, names.fresh("rows/Loop"), body=loop))
    for stack, (name, axis) in zip(stacks, axes.items()):
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(model.shape(name) or ()))]
        outer.add("Transpose", stack, output=name, perm=order)
    del graph.node[:]
    graph.node.extend(outer.nodes)
    return replace(model.source, proto=proto), axes


def _axis_for_batch(model: SizedModel, output: str, of_inputs: set[int], cause: Stuck) -> int:
    shape = model.shape(output) or ()
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    unknowns = {each.name for each in model.unknowns}
    if any(symbols_of(size) & unknowns for size in shape):
        raise Stuck(cause.place, f"{cause.reason}, and the shape of output {output!r} may differ from row to row")
    if output in model.inputs or not ones or (ones[0] not in of_inputs and ones[1:]):
        raise Stuck(cause.place, f"{cause.reason}, and output {output!r} has no clear axis for the rows")
    return ones[0]

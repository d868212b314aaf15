"""Exporting each distinct layer once. torch takes about a second over a layer, and a copy of its nodes takes no time.

A layer that is like an earlier one, its template, is traced as one Repeat node. That reads the template's inputs, the
template's outputs and the layer's own inputs, so the nodes between the first two can be copied onto the third.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from shapewise.cost.modules import SCOPES_KEY
from shapewise.torch.checkpoints.layers import LayerCall, Layers, NotRepeatableError, Template
from shapewise.torch.checkpoints.trees import tensors_in
from shapewise.torch.patches.internals import writes_into

_DOMAIN, _REPEAT = "shapewise", "Repeat"


class RepeatedLayers(Layers):
    """The trace itself is the probe. Likeness misses some uses of a layer's index, so verify the result."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._inputs: dict[str, list[torch.Tensor]] = {}  # of each layer: its arguments, its cache and its weights
        self._writes: dict[str, list[tuple[torch.Tensor, int]]] = {}  # of the tensors that a layer took and made

    def _probe(self, call: LayerCall) -> Any:
        self._inputs[call.path] = inputs = tensors_in(
            [call.given, self._slots(call), list(map(vars, call.layer.modules()))]
        )
        before = [(each, writes_into(each)) for each in inputs]
        result = super()._probe(call)
        self._writes[call.path] = before + [(x, writes_into(x)) for x in self._made(result, self._slots(call))]
        return result

    def _imitate(self, template: Template, call: LayerCall) -> Any:
        if any(writes_into(tensor) != count for tensor, count in self._writes[template.call.path]):
            del self.templates[call.path]  # those tensors no longer hold what the template read and wrote
            return call.run()
        return super()._imitate(template, call)

    def _stand_ins(self, made: list[torch.Tensor], template: Template, call: LayerCall) -> Sequence[torch.Tensor]:
        read = [*self._inputs[template.call.path], *made, *self._inputs[call.path]]
        paths: dict[str, Any] = {"template": template.call.path, "layer": call.path}
        dtypes, shapes = [each.dtype for each in made], [list(each.shape) for each in made]
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{_REPEAT}", read, paths, dtypes=dtypes, shapes=shapes, version=1
        )


def expand_repeats(model: ir.Model, root: str) -> None:
    """`root` starts the paths of the model's modules."""
    graph = model.graph
    for node in [each for each in graph if each.domain == _DOMAIN]:
        template, layer = (f"{root}.{node.attributes.get_string(key)}" for key in ("template", "layer"))
        read, count = [each for each in node.inputs if each], (len(node.inputs) - len(node.outputs)) // 2
        theirs, made, own = read[:count], read[count : len(read) - count], read[len(read) - count :]
        values = dict(zip(theirs, own))
        if any(values[old] is not new for old, new in zip(theirs, own)):  # two inputs turned out to be one tensor
            raise NotRepeatableError
        for each in _nodes_between(theirs, made, graph):
            if any(values.get(x, x) is not x for x in each.inputs if x):
                graph.insert_before(node, copy := _copy(each, values, template, layer))
                values |= zip(each.outputs, copy.outputs)
        for stand_in, value in zip(node.outputs, made):
            stand_in.replace_all_uses_with(values.get(value, value), replace_graph_outputs=True)
        graph.remove(node, safe=True)
    model.opset_imports.pop(_DOMAIN, None)


def _nodes_between(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], graph: ir.Graph) -> list[ir.Node]:
    seen, pending, needed = set(inputs), list(outputs), set[ir.Node]()
    while pending:
        if (value := pending.pop()) not in seen and (producer := value.producer()) is not None:
            if any(each.type == ir.AttributeType.GRAPH for each in producer.attributes.values()):
                raise NotRepeatableError  # its body may read tensors that it does not list
            seen.add(value)
            needed.add(producer)
            pending += filter(None, producer.inputs)
    return [node for node in graph if node in needed]


def _copy(node: ir.Node, values: dict[ir.Value, ir.Value], template: str, layer: str) -> ir.Node:
    suffix = layer.removeprefix(template.rpartition(".")[0])  # the position, within one stack
    outputs = [ir.Value(name=f"{each.name}{suffix}", type=each.type) for each in node.outputs]
    inputs = [each and values.get(each, each) for each in node.inputs]
    attributes = node.attributes.values()
    copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=f"{node.name}{suffix}")
    scopes = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))
    copy.metadata_props[SCOPES_KEY] = repr([each.replace(template, layer, 1) for each in scopes])
    return copy

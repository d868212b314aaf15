"""The pairs of QuantizeLinear and DequantizeLinear that onnxruntime would add as it loads a model, and gets wrong.

It repeats a pair on the far side of each node that only moves elements. That aborts the process where a subgraph reads
the node's result, and from opset 21 a pair in int8 does not load. With the pair in the file it adds none. No value
changes, since these are quantised already, or are about to be in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.lazy import opset_of
from shapewise.graph.dtypes import INT8
from shapewise.graph.records import Node
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.request import Done, Request

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MOVES = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_INT8_FAILS_FROM = 21


class _Site(NamedTuple):
    move: Node
    like: Node  # whose scale and zero point the pair takes
    is_after: bool  # the pair follows the move, and does not come before it


def complete_quantized_pairs(model: SizedModel, request: Request) -> Done | None:
    if not any(node.op_type == _QUANTIZE for node in model.source.proto.graph.node):
        return None
    if not (sites := _faulty_sites(model)):
        return None
    editor = Editor(model, model.trace)
    for move, like, is_after in sites:
        # A pair after a node is sorted into its place when the edit is finished.
        editor.go_to(move)
        quantised = editor.add(_QUANTIZE, move.outputs[0] if is_after else move.inputs[0], *like.inputs[1:])
        again = editor.add(_DEQUANTIZE, quantised, *like.inputs[1:])
        if is_after:
            editor.replace(move.outputs[0], again)
        else:
            editor.rewire(move, {0: again})
    return Done(editor.finish(), Tally({"QuantizedPair": len(sites)}))


def _faulty_sites(model: SizedModel) -> list[_Site]:
    flow, sites = Flow(model.trace), list[_Site]()
    captured = {name for node in flow.nodes for name in node.signature.captures}
    for node in filter(lambda each: _is_per_tensor(flow, each), flow.nodes):
        chain = list(_after(flow, node, node) if node.op_type == _DEQUANTIZE else _before(flow, node))
        fails_in_int8 = opset_of(model) >= _INT8_FAILS_FROM and flow.facts[node.inputs[2]].dtype == INT8
        if fails_in_int8 or any(each.is_after and each.move.outputs[0] in captured for each in chain):
            sites += chain
    return sites


def _is_per_tensor(flow: Flow, node: Node) -> bool:
    """Whether it quantises or dequantises an activation, with one stored scale and zero point."""
    if node.signature.qualified_name not in (_QUANTIZE, _DEQUANTIZE) or node.inputs[0] in flow.fixed:
        return False
    numbers = [name for name in node.inputs[1:] if name in flow.fixed and flow.facts[name].dims in ((), (1,))]
    return len(numbers) == 2 and node.signature.attributes.keys() <= {"axis"}


def _is_move(node: Node | None) -> bool:
    return node is not None and node.signature.qualified_name in _MOVES and len(node.outputs) == 1


def _after(flow: Flow, node: Node, like: Node) -> Iterator[_Site]:
    for move in filter(_is_move, flow.consumers[node.outputs[0]]):
        is_quantised = any(each.op_type == _QUANTIZE for each in flow.consumers[move.outputs[0]])
        if move.inputs[0] == node.outputs[0] and not is_quantised:
            yield _Site(move, like, is_after=True)
            yield from _after(flow, move, like)


def _before(flow: Flow, like: Node) -> Iterator[_Site]:
    name = like.inputs[0]
    while (move := flow.producer.get(name)) and _is_move(move) and len(flow.consumers[name]) == 1:
        if name in flow.outputs or flow.made_by(name := move.inputs[0]) == _DEQUANTIZE:
            return
        yield _Site(move, like, is_after=False)

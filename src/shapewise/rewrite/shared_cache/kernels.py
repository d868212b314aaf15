"""The attention kernel that extends a past, as the Attention rule leaves it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from shapewise.dims import Dim, Size, Substitution
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.rules.attention.bias import ABSORBING
from shapewise.rewrite.rules.attention.by_row import kernel_behind
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import input_at, number, operand
from shapewise.rewrite.shared_cache.decoder import Decoder

GROUPED, MULTI_HEAD = "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"


class _Form(NamedTuple):
    """Of an operator, as the rule writes it."""

    past: int  # the place of the past's keys, before its values
    bias: int
    inputs: frozenset[int]
    attributes: frozenset[str]


_FORMS = {
    GROUPED: _Form(
        3, 10, frozenset([*range(7), 10, 16]), frozenset(["num_heads", "kv_num_heads", "scale", "softcap", "causal"])
    ),
    MULTI_HEAD: _Form(6, 5, frozenset([0, 1, 2, 5, 6, 7]), frozenset(["num_heads", "scale"])),
}


class Heads(NamedTuple):
    groups: int  # the heads of keys and values
    repeats: int  # the heads of queries that share each of those
    width: int
    is_stacked: bool  # the kernel takes the repeats as more queries, as MultiHeadAttention does


class Fill(NamedTuple):
    """The nodes that give a fully masked row the mean of all values."""

    mean: ir.Node
    unfilled: ir.Value
    result: ir.Value  # of the same shape
    bias: ir.Value
    masked: float  # the bias throughout such a row


@dataclass(frozen=True)
class Kernel:
    node: ir.Node  # of the main graph: the kernel, or the If of `by_row.py`
    call: ir.Node  # the kernel itself
    pasts: tuple[ir.Value, ir.Value]  # inputs of the model: keys and values
    presents: tuple[ir.Value, ir.Value]  # its outputs
    heads: Heads | None  # None for a model's own GroupQueryAttention, with features that the rule does not use

    @property
    def is_grouped(self) -> bool:
        return qualified_name(self.call) == GROUPED

    @property
    def bias(self) -> ir.Value | None:
        return input_at(self.call, _FORMS[qualified_name(self.call)].bias)


def kernels_of(edit: Edit, decoder: Decoder) -> list[Kernel]:
    """Those that can write in place, in running order."""
    return [kernel for node in edit.main_graph if (kernel := _kernel(edit, decoder, node))]


def _kernel(edit: Edit, decoder: Decoder, node: ir.Node) -> Kernel | None:
    call = kernel_behind(node) or node
    if (form := _FORMS.get(qualified_name(call))) is None or len(node.outputs) < 3:
        return None
    pasts = _before_cast(operand(call, form.past)), _before_cast(operand(call, form.past + 1))
    presents = _after_cast(node.outputs[1]), _after_cast(node.outputs[2])
    if [decoder.pairs.get(each.name or "", 0) for each in pasts] != [each.name for each in presents]:
        return None
    heads = _heads_of(edit, decoder, call) if _has_form(edit, call, form) and len(node.outputs) == 3 else None
    if qualified_name(call) == MULTI_HEAD:
        return Kernel(node, call, pasts, presents, heads) if heads else None
    is_direct = pasts == call.inputs[3:5] and presents == tuple(node.outputs[1:3])
    heads = heads if _fills_rows_alike(edit, decoder, call) else None
    return Kernel(node, call, pasts, presents, heads) if is_direct and (heads or node is call) else None


def _has_form(edit: Edit, call: ir.Node, form: _Form) -> bool:
    given = {at for at, value in enumerate(call.inputs) if value is not None}
    is_by_token = all(len(edit.fact(operand(call, at)).dims or ()) == 3 for at in range(3))
    return is_by_token and given <= form.inputs and call.attributes.keys() <= form.attributes


def _heads_of(edit: Edit, decoder: Decoder, call: ir.Node) -> Heads | None:
    """None where GroupQueryAttention could not run a step of it."""
    (_, queries, hidden), keys, values = (edit.fact(operand(call, at)).shape for at in range(3))
    count = call.attributes["num_heads"].as_int()
    groups, width = call.attributes.get_int("kv_num_heads", count), hidden // count
    rows = 1 if qualified_name(call) == GROUPED else _for_one_token(decoder, decoder.from_mask(queries))
    if not isinstance(rows, int) or not isinstance(width, int) or width % 8 or keys != values:
        return None
    return Heads(groups, count // groups * rows, width, is_stacked=rows > 1)


def _fills_rows_alike(edit: Edit, decoder: Decoder, call: ir.Node) -> bool:
    """Whether each row has the whole past and all the new tokens. A model's own kernel may give rows other lengths."""
    total = edit.fact(call.inputs[3]).shape[2] + decoder.new
    wanted = ((input_at(call, at), size) for at, size in ((5, total - 1), (6, total), (16, decoder.new)))
    found = ((_repeated_size(edit, x), size) for x, size in wanted if x)
    return all(isinstance(own, int | Dim) and decoder.from_mask(own) == decoder.from_mask(size) for own, size in found)


def _repeated_size(edit: Edit, value: ir.Value) -> object:
    while edit.fact(value).item is None and (node := edit.producer(value, "Expand", "Gather", shared=True)):
        value = operand(node)
    return edit.fact(value).item


def _for_one_token(decoder: Decoder, size: Size) -> Size | None:
    if isinstance(decoder.new, int):
        return size if decoder.new == 1 else None
    return Substitution({str(decoder.new): 1})(size)


def _before_cast(value: ir.Value) -> ir.Value:
    """MultiHeadAttention works in float, so Casts stand between it and a float16 cache."""
    node = value.producer()
    return operand(node) if node and qualified_name(node) == "Cast" and len(value.uses()) == 1 else value


def _after_cast(value: ir.Value) -> ir.Value:
    readers = value.consumers()
    is_cast = [qualified_name(each) for each in readers] == ["Cast"] and not value.is_graph_output()
    return readers[0].outputs[0] if is_cast else value


def fill_after(edit: Edit, kernel: Kernel) -> Fill | None:
    """Where(ReduceMax(bias) == masked, ReduceMean(values), y), with views between the nodes."""
    y = kernel.node.outputs[0]
    wheres = [node for node in _readers_past_views(y) if qualified_name(node) == "Where"]
    if len(wheres) != 1 or kernel.bias is None:
        return None
    condition, filling, kept = (_before(operand(wheres[0], at), *MOVES) for at in range(3))
    mean, test = edit.producer(filling, "ReduceMean"), edit.producer(condition, "Equal", shared=True)
    if mean is None or test is None or kept is not y or mean.inputs[0] is not kernel.presents[1]:
        return None
    top, masked = edit.producer(operand(test), "ReduceMax", shared=True), number(edit, operand(test, 1))
    if top is None or masked is None or masked > ABSORBING:
        return None
    biases = {_before(each, "Cast", "Expand", *MOVES) for each in (operand(top), kernel.bias)}
    has_axes = edit.ints(mean, "axes", 1) == (2,) and edit.ints(top, "axes", 1) == (3,)
    if len(biases) > 1 or not has_axes or len(_readers_past_views(y)) > 1:
        return None
    unfilled, result = operand(wheres[0], 2), wheres[0].outputs[0]
    views = [node.outputs[0] for node in result.consumers() if qualified_name(node) == "Reshape"]
    if edit.has_one_use(result) and views and _before(unfilled, "Reshape") is y and edit.same_shape(views[0], y):
        unfilled, result = y, views[0]  # so the two Reshapes go too
    return Fill(mean, unfilled, result, kernel.bias, masked)


def _before(value: ir.Value, *op_types: str) -> ir.Value:
    while (node := value.producer()) and qualified_name(node) in op_types:
        value = operand(node)
    return value


def _readers_past_views(value: ir.Value) -> list[ir.Node]:
    readers = []
    for node in value.consumers():
        readers += _readers_past_views(node.outputs[0]) if qualified_name(node) in MOVES else [node]
    return readers

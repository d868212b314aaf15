"""The rotary position embedding, as x*cos + rotate_half(x)*sin."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.dims import Size
from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements
from shapewise.rewrite.options import ONNXRUNTIME, has_attention_kernel
from shapewise.rewrite.pattern.terms import op, var, variables
from shapewise.rewrite.rules.layout.factors import (
    Arranger,
    Axis,
    ValueWithLayout,
    broadcast_against,
    fresh,
    leaves,
    size_of,
    upstream,
)
from shapewise.rewrite.rules.layout.parts import part_of
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.rules.operands import ELEMENTWISE, operand

_X, _COS, _SIN, _LOW, _HIGH = variables("x cos sin low high")
_TURNED = op.Concat(op.Neg(_HIGH), _LOW, axis=var("axis"))


@rule("RotaryEmbedding", _X * _COS + _TURNED * _SIN, rounds=True)
def rotary_embedding(
    edit: Edit, node: ir.Node, x: ir.Value, cos: ir.Value, sin: ir.Value, low: ir.Value, high: ir.Value, axis: int
) -> Replacements:
    """Fuse x*cos + rotate_half(x)*sin into RotaryEmbedding, from opset 23 or for onnxruntime."""
    fact, options = edit.fact(x), edit.options
    if not has_attention_kernel(options, edit.opset):
        raise Mismatch("it needs --target onnxruntime, or --opset 23")
    width = fact.shape[-1] if fact.rank > 1 and axis % fact.rank == fact.rank - 1 else None
    if not isinstance(width, int) or not width or width % 2 or not _are_halves(edit, x, low, high, width // 2):
        raise Mismatch("it does not swap the two halves of its input's last axis")
    if fact.dtype not in (FLOAT, FLOAT16) or not all(_has_equal_halves(edit, each, width) for each in (cos, sin)):
        raise Mismatch("its tables are not proved to repeat after half their width, or are not float or float16")
    edit.take_as_nonempty(fact.shape)
    layout = fresh(edit.simplest_shape(x))
    layouts = [(each, broadcast_against(edit, each, layout)) for each in (cos, sin)]
    tables = [ValueWithLayout(each, own) for each, own in layouts if own is not None]
    if len(tables) < 2:
        raise Mismatch("its tables may be larger than its input")
    x, result = _whole_head(edit, x, node.outputs[0]) or (x, node.outputs[0])
    rotated, layout = layout[-1], (*layout[:-1], *fresh(edit.simplest_shape(x)[-1:]))
    source, tables = upstream(edit, ValueWithLayout(x, layout)), [upstream(edit, each) for each in tables]
    in_tables, row = leaves(*tables[0].layout, *tables[1].layout), leaves(layout[-1])
    outer = [each for each in leaves(*layout) if each not in row]
    batch = tuple(each for each in leaves(layout[0]) if fact.rank > 2)
    heads = tuple(each for each in outer if each not in (*batch, *in_tables) and isinstance(each.size, int))
    tokens = tuple(each for each in outer if each not in (*batch, *heads))
    arrange = Arranger(edit, [source.value])
    merged = arrange(source, batch, tokens, heads + row)

    def halves(*axes: Axis) -> list[ir.Value]:
        bounds = edit.store([0]), edit.store([width // 2]), edit.store([-1])
        return [edit.add("Slice", arrange(table, *axes, rotated), *bounds) for table in tables]

    attributes = {"num_heads": size_of(heads), "rotary_embedding_dim": width}
    if options.runtime != ONNXRUNTIME:
        y = edit.add("RotaryEmbedding", merged, *halves(batch, tokens), **attributes)
    else:
        # Its tables have one row for each position, so here each token gets a position of its own.
        rows = tokens if set(batch).isdisjoint(in_tables) else batch + tokens
        positions = edit.store([0]) if rows == tokens else _numbered(arrange, size_of(batch), size_of(tokens))
        y = edit.add("com.microsoft.RotaryEmbedding", merged, positions, *halves(rows), **attributes)
    return {result: arrange(ValueWithLayout(y, (batch, tokens, heads + row)), *layout)}


def _whole_head(edit: Edit, x: ir.Value, rotated: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Where only the start of each head is rotated: the whole heads, before the cut and after the Concat."""
    concat, shape = rotated.consumers()[0] if edit.has_one_use(rotated) else None, edit.fact(x).shape
    if concat is None or concat.op_type != "Concat" or concat.graph is not edit.graph or len(concat.inputs) != 2:
        return None
    if (cut := edit.producer(x, "Slice", "Split", shared=True)) is None:
        return None
    whole, result, (root, start) = operand(cut), concat.outputs[0], _origin(edit, x)
    origins = [_origin(edit, whole), _origin(edit, operand(concat, 1))]
    is_restored = concat.inputs[0] is rotated and origins == [(root, start), (root, start + shape[-1])]
    is_on_last_axis = concat.attributes.get_int("axis", 0) % len(shape) == len(shape) - 1
    is_whole = edit.same_shape(whole, result) and isinstance(edit.fact(whole).shape[-1], int)
    return (whole, result) if is_restored and is_on_last_axis and is_whole else None


def _numbered(arrange: Arranger, batch: Size, tokens: Size) -> ir.Value:
    edit = arrange.edit
    count = edit.add_with_axes("Squeeze", arrange.sizes.vector([batch * tokens]), [0])
    return arrange.reshaped(edit.add("Range", 0, count, 1), [batch, tokens])


def _are_halves(edit: Edit, x: ir.Value, low: ir.Value, high: ir.Value, half: int) -> bool:
    """All three may be cut from a wider tensor, where only a part of each head is rotated."""
    whole, start = _origin(edit, x)
    are_half = all(edit.fact(each).shape[-1] == half for each in (low, high))
    return are_half and [_origin(edit, low), _origin(edit, high)] == [(whole, start), (whole, start + half)]


def _origin(edit: Edit, value: ir.Value) -> tuple[ir.Value, Size]:
    """The tensor out of whose last axis it is cut, and from where."""
    start: Size = 0
    while node := edit.producer(value, "Slice", "Split", shared=True):
        part = part_of(edit, node, value.index() or 0)
        if part is None or part.axis != edit.fact(value).rank - 1:
            break
        value, start = operand(node), start + part.start
    return value, start


def _has_equal_halves(edit: Edit, value: ir.Value | None, width: int) -> bool:
    shape, node = edit.fact(value).shape, value.producer() if value else None
    if shape[-1:] != (width,):
        return False
    if edit.is_constant(value):
        first, second = np.split(np.asarray(edit.constant(value)), 2, axis=-1)
        return np.array_equal(first, second)
    if node is None or node.domain or not node.inputs:
        return False
    last = len(shape) - 1
    if node.op_type == "Concat" and node.attributes.get_int("axis", 0) % len(shape) == last:
        return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if node.op_type in (*ELEMENTWISE, "Concat"):
        wide = [each for each in node.inputs if each and edit.fact(each).shape[-1:] not in ((), (1,))]
        return all(_has_equal_halves(edit, each, width) for each in wide)
    if node.op_type not in (*MOVES, "Slice", "Gather", "Expand"):
        return False
    known = edit.index_map(node)
    is_uncut = any(each.axis == last and each.window.stride == 1 for each in known.slides)  # if the width stays
    keeps_rows = is_uncut or known.source_axis(last) == edit.fact(node.inputs[0]).rank - 1
    return keeps_rows and _has_equal_halves(edit, node.inputs[0], width)

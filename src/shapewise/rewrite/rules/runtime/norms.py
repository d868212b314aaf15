"""Norms that take in the residual sum, or the embeddings, before them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shapewise.dims import ne
from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.rewrite.engine.edit import Edit, Mismatch
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, is_read
from shapewise.rewrite.options import ONNXRUNTIME
from shapewise.rewrite.pattern.terms import op, optional, variables
from shapewise.rewrite.rules.fusion.formulas import require_opset
from shapewise.rewrite.rules.fusion.norms import LAYER_NORM, RMS_NORM, Norm, checked_norm
from shapewise.rewrite.rules.operands import operand

_Maybe = ir.Value | None  # a capture that only some forms of a pattern have

_X, _SCALE, _BIAS = variables("x scale bias")
_LAYER_NORM = op.LayerNormalization(_X, _SCALE, optional(_BIAS), stash_type=FLOAT) | LAYER_NORM
_RMS_NORM = op.RMSNormalization(_X, _SCALE, stash_type=FLOAT) | RMS_NORM


def _norm_of_sum(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: _Maybe, scale: _Maybe, bias: _Maybe
) -> Norm:
    """Over the last axis. It is written out as arithmetic if `epsilon` is a value, and is one node otherwise."""
    fact, last = edit.fact(x), nodes[0]
    if edit.producer(x, "Add", shared=True) is None:
        raise Mismatch("it does not follow an Add")
    if epsilon is not None:
        norm = checked_norm(edit, nodes, x, epsilon, scale, bias)
    elif any(map(is_read, last.outputs[1:])):
        raise Mismatch("its statistics are read")
    else:
        axis = last.attributes.get_int("axis", -1) % fact.rank - fact.rank
        norm = Norm(x, scale, bias, axis, last.attributes.get_float("epsilon", 1e-5))
    weights = [each for each in (scale, bias) if each is not None]
    are_vectors = all(edit.is_constant(each) and edit.fact(each).shape[:-1] == () for each in weights)
    is_one_type = {edit.fact(each).dtype for each in weights} <= {fact.dtype} <= {FLOAT, FLOAT16}
    if norm.axis != -1 or fact.rank not in (2, 3) or not are_vectors or not is_one_type:
        raise Mismatch("the kernel takes rank 2 or 3, the last axis, and constant vectors of its input's type")
    return norm


def _terms(total: ir.Value) -> list[ir.Value]:
    add = total.producer()
    return list(filter(None, add.inputs)) if add else []


def _with_skip(edit: Edit, op_type: str, norm: Norm, result: ir.Value, *, gives_sum: bool) -> Replacements:
    terms = _terms(norm.x)
    if not all(edit.same_shape(each, norm.x) for each in terms):
        raise Mismatch("its Add broadcasts")
    inputs = [*terms, *norm.weights(edit)]
    node = edit.add_node(f"com.microsoft.{op_type}", inputs, {"epsilon": norm.epsilon}, 4 if gives_sum else 1)
    for statistic in node.outputs[1:3]:
        statistic.name = ""
    edit.place_after(norm.x)
    return {result: node.outputs[0], **({norm.x: node.outputs[3]} if gives_sum else {})}


def _is_read_elsewhere(value: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return value.is_graph_output() or any(each not in nodes for each in value.consumers())


# No default: it is faster than the nodes apart only before onnxruntime 1.30.
@rule("SkipLayerNormalization", _LAYER_NORM, default=False, rounds=True)
def skip_layer_normalization(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: _Maybe, scale: _Maybe, bias: _Maybe
) -> Replacements:
    """Fuse an Add into the layer norm after it, where nothing else reads the sum."""
    norm = _norm_of_sum(edit, nodes, x, epsilon, scale, bias)
    if _is_read_elsewhere(x, nodes):
        raise Mismatch("its sum is read elsewhere, and then onnxruntime is faster with the nodes apart")
    return _with_skip(edit, "SkipLayerNormalization", norm, nodes[0].outputs[0], gives_sum=False)


@rule("SkipSimplifiedLayerNormalization", _RMS_NORM, rounds=True, target=ONNXRUNTIME)
def skip_simplified_layer_normalization(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: _Maybe, scale: _Maybe
) -> Replacements:
    """Fuse an Add into the RMS norm after it."""
    norm, result = _norm_of_sum(edit, nodes, x, epsilon, scale, None), nodes[0].outputs[0]
    return _with_skip(edit, "SkipSimplifiedLayerNormalization", norm, result, gives_sum=_is_read_elsewhere(x, nodes))


def _look_ups(edit: Edit, value: ir.Value) -> list[ir.Node]:
    """The Gathers from tables of which it is the sum."""
    if (gather := edit.producer(value, "Gather")) and edit.is_constant(gather.inputs[0]):
        ranks = [edit.fact(each).rank for each in gather.inputs]
        if ranks == [2, 2] and gather.attributes.get_int("axis", 0) == 0:
            return [gather]
    if add := edit.producer(value, "Add"):
        return [gather for at in (0, 1) for gather in _look_ups(edit, operand(add, at))]
    raise Mismatch("its input is not a sum of look-ups, by indices of rank 2, that nothing else reads")


# No default: quantize_dynamic drops the kernel's positions, and counts from 0 instead.
@rule("EmbedLayerNormalization", _LAYER_NORM, default=False, rounds=True)
def embed_layer_normalization(
    edit: Edit, nodes: Sequence[ir.Node], x: ir.Value, epsilon: _Maybe, scale: _Maybe, bias: _Maybe
) -> ir.Value:
    """Fuse two or three embedding look-ups, their sum and the layer norm after it."""
    norm, shape = _norm_of_sum(edit, nodes, x, epsilon, scale, bias), edit.fact(x).shape
    gathers = [gather for term in _terms(x) for gather in _look_ups(edit, term)]
    require_opset(edit, 11)
    whole = [each for each in gathers if edit.same(edit.fact(each.inputs[1]).shape, shape[:2])]
    gathers.sort(key=lambda each: each not in whole)
    rows, length = edit.fact(gathers[-1].inputs[1]).shape
    positions_fit = gathers[-1] in whole or (rows == 1 and not edit.holds(ne(length, shape[1])))
    fits = len(gathers) in (2, 3) and len(whole) >= len(gathers) - 1 and positions_fit
    if not fits or bias is None or edit.fact(x).dtype != FLOAT or _is_read_elsewhere(x, nodes):
        raise Mismatch("the kernel takes words, positions and perhaps segments, in float, with a bias")
    if not all(edit.same(edit.fact(each.inputs[0]).shape[1:], shape[2:]) for each in gathers):
        raise Mismatch("the kernel does not broadcast a table that is narrower than the sum")
    words, *segments, positions = gathers

    def narrow(gather: ir.Node) -> ir.Value:
        """The kernel takes int32, from 0. A Gather counts negative indices from the end, and still checks them."""
        bounds = map(np.int32, (0, int(edit.fact(gather.inputs[0]).shape[0]), 1))
        return edit.add("Gather", edit.add("Range", *bounds), gather.inputs[1])

    segment_ids, segment_table = (narrow(segments[0]), segments[0].inputs[0]) if segments else (None, None)
    inputs = [narrow(words), segment_ids, words.inputs[0], positions.inputs[0], segment_table, *norm.weights(edit)]
    inputs += [None, narrow(positions)]
    return edit.add_node("com.microsoft.EmbedLayerNormalization", inputs, {"epsilon": norm.epsilon}, 2).outputs[0]

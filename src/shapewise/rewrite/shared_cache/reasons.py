"""Why no kernel can write a KV cache in place, and what the user can do about it."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.graph.dtypes import FLOAT16
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.rules.layout.views import MOVES
from shapewise.rewrite.shared_cache.decoder import Decoder
from shapewise.rewrite.shared_cache.kernels import GROUPED, MULTI_HEAD
from shapewise.runtime.session import operators_in

_PASSING = frozenset([*MOVES, "Expand", "Tile", "Cast", "Mul", "Div"])  # what may stand between a present and its block


def why_no_kernel(edit: Edit, decoder: Decoder, original: SizedModel) -> str:
    """The first cause that holds for the first layer."""
    names = list(decoder.pairs)[:2]
    widths = sorted({str((decoder.model.shape(name) or ())[-1]) for name in names})
    if len(widths) > 1 or not widths[0].isdigit() or int(widths[0]) % 8:
        return f"keys and values must have one width, which is a multiple of 8, and they have {' and '.join(widths)}"
    takers = {qualified_name(node) for name in names for node in _readers(edit.value(name))}
    if MULTI_HEAD in takers and isinstance(decoder.new, int) and decoder.new > 1:
        return (
            f"this attention is written in place only in a step of one token, and the model takes {decoder.new}."
            " Leave the number of new tokens free, or fix it at 1"
        )
    if not takers.isdisjoint((GROUPED, MULTI_HEAD)):
        return "the kernel that takes the past has inputs, lengths or attributes that a step in place would not honour"
    for name in names:
        if reason := _why_not_taken(edit, name, decoder.pairs[name]):
            return reason
    if any(f"{domain}.{name}" in (GROUPED, MULTI_HEAD) for domain, name in operators_in(original.source.proto)):
        return (
            "its attention was fused before, with the cache's Concat left outside the kernel."
            " Give --shared-cache the model as it was exported"
        )
    if decoder.model.dtype(names[0]) == FLOAT16:
        return _why_not_in_float16(original, {decoder.pairs[name] for name in names})
    return f"the block that reads {decoder.pairs[names[0]]!r} changes its type, scale or layout before it attends to it"


def _why_not_taken(edit: Edit, past: str, present: str) -> str | None:
    concat = edit.value(present).producer()
    if concat is None or qualified_name(concat) != "Concat" or list(concat.inputs[:-1]) != [edit.value(past)]:
        return f"{past!r} must go straight into a Concat with the new tokens that makes {present!r}, outside any If"
    readers = _readers(edit.value(present))
    if others := [node for node in readers if qualified_name(node) not in (GROUPED, MULTI_HEAD, "If")]:
        return f"only a fused block may read {present!r}, but the {others[0].op_type} node {others[0].name!r} does"
    if len(readers) != 1:
        return f"one fused block must read {present!r}, and {len(readers)} do"
    return None


def _why_not_in_float16(original: SizedModel, presents: set[str]) -> str:
    reached, is_widened = set(presents), False
    for node in original.program.graph.nodes:
        if node.op_type in _PASSING and node.inputs[0] in reached:
            reached.update(node.outputs)
            is_widened |= original.dtype(node.outputs[0]) != FLOAT16
    if is_widened:
        cause = "this attention casts its keys or values to a wider type"
    else:
        cause = "this attention's mask or bias is not proved to be a float16 number that is added to the scores"
    return (
        f"a float16 cache is written in place only by a float16 kernel, and {cause}. Export the model in float32, or"
        " with attention that stays in float16 and adds its mask, as transformers' attn_implementation='eager' does"
    )


def _readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that compute with its elements."""
    found: list[ir.Node] = []
    for node in value.consumers():
        if qualified_name(node) in _PASSING:
            found += _readers(node.outputs[0])
        elif qualified_name(node) not in ("Shape", "Size"):
            found.append(node)
    return list(dict.fromkeys(found))

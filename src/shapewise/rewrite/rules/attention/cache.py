"""Keys and values that are a KV cache with new rows appended, which a kernel can do itself."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.rules.attention.block import Block
from shapewise.rewrite.rules.layout.factors import Axis, ValueWithLayout, fresh, leaves, size_of, upstream


class Appended(NamedTuple):
    past: ir.Value
    new: ValueWithLayout
    rows: Axis  # of `new`
    present: ir.Value


def is_in_cache_layout(block: Block) -> bool:
    """Whether keys and values both come as [batch, heads, length, width]."""
    roles = block.roles
    return all(
        list(map(leaves, tensor.layout)) == list(map(leaves, (roles.batch, roles.groups, roles.keys, width)))
        for tensor, width in ((block.k, roles.width), (block.v, roles.value_width))
    )


def caches_of(edit: Edit, block: Block) -> tuple[Appended, Appended] | None:
    if not is_in_cache_layout(block):
        return None
    keys, values = _appended(edit, block.k), _appended(edit, block.v)
    if keys is None or values is None or keys.present is values.present:
        return None
    are_alike = edit.same(*(edit.fact(each.past).shape[2:3] for each in (keys, values)))
    return (keys, values) if are_alike and edit.at_least_one(size_of(keys.rows)) else None  # a kernel needs a new key


def _appended(edit: Edit, tensor: ValueWithLayout) -> Appended | None:
    """The kernel will make the joined tensor later than the Concat did, so no other node may read it."""
    concat = edit.producer(tensor.value, "Concat", shared=True)
    if concat is None or len(concat.inputs) != 2 or concat.attributes.get_int("axis", 0) % 4 != 2:
        return None
    past, new = concat.inputs
    if past is None or new is None or len(tensor.value.uses()) != 1:
        return None
    batch, groups, _, width = tensor.layout
    (rows,) = fresh(edit.simplest_shape(new)[2:3])
    return Appended(past, upstream(edit, ValueWithLayout(new, (batch, groups, rows, width))), rows, tensor.value)

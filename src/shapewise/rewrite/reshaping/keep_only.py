"""Doubts that cannot be followed automatically. The user keeps the constant, or exports the model again."""

from __future__ import annotations

from shapewise.dims import symbols_of
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.reshaping.readings import Nearness
from shapewise.rewrite.reshaping.stated import INDEXING, indexed_axes, is_at_an_end
from shapewise.rewrite.reshaping.visit import Visit


def raise_keep_only_doubts(visit: Visit) -> None:
    for rule in (_stray_indices, _odd_scales, _empty_padding, _equal_parts, _table_of_the_old_size, _stored_for_one):
        rule(visit)


def _odd_scales(visit: Visit) -> None:
    """A Resize scale that was computed from a target size is seldom a small integer or the reciprocal of one."""
    at = max(visit.inputs.keys() & {1, 2}, default=0)
    if visit.node.signature.qualified_name not in ("Resize", "Upsample") or not visit.is_fixed(at) or visit.values(3):
        return
    if visit.varying() and set(visit.values(at)) == {1}:
        visit.follows("scales by 1, as it would to reach the size that it had", "it does nothing")
    for axis, scale in zip(visit.node.attribute("axes") or range(visit.rank()), visit.values(at)):
        times = max(scale, 1 / scale)
        if axis % visit.rank() in visit.varying():
            is_safe = times in (3, 4, 8, 16, 32) and not visit.sizes.could_make(int(times), Nearness.SAME)
        else:
            is_safe = not visit.sizes.of_number(scale)
        if not is_safe and times not in (1, 2):
            visit.follows(f"has the scale {scale:g} on axis {axis}", f"it stays {scale:g}")


def _empty_padding(visit: Visit) -> None:
    if visit.node.op_type == "Pad" and visit.varying() and visit.is_fixed(1) and set(visit.values(1)) == {0}:
        visit.follows("pads by nothing, as it would up to a multiple that the old size was", "it pads by nothing")


def _equal_parts(visit: Visit) -> None:
    """torch exports `chunk` and `split` alike, but only `chunk` keeps its number of parts at other sizes."""
    node = visit.node
    is_even = node.op_type == "Split" and 1 not in visit.inputs and "split" not in node.signature.attributes
    if is_even and (axis := visit.axis) in visit.varying():
        visit.follows(f"cuts axis {axis} into {len(node.outputs)} equal parts", "their number stays, and they grow")


def _table_of_the_old_size(visit: Visit) -> None:
    """A Slice clamps its end, so it would hide a computed tensor that kept the old length. Stored tables are fine."""
    if visit.node.signature.qualified_name == "Slice" and not visit.is_fixed(0):
        axes = visit.values(3) or range(len(visit.values(2)))
        for axis, end, old_end in zip(axes, visit.values(2), visit.old_fact(2).values or ()):
            size = visit.dims()[axis] if isinstance(axis, int) else None
            if end is not None and old_end == size and not symbols_of(end).isdisjoint(visit.freed):
                constant = f"cuts {visit.node.inputs[0]!r} to {end}, but that tensor keeps the size {size}"
                visit.follows(constant, f"it is at most {size} long")


def _stored_for_one(visit: Visit) -> None:
    """At a length of 1, a mask or a slice of a table looks like a constant that is broadcast."""
    for link in visit.flow.node_map(visit.node).links if any(map(visit.is_fixed, visit.inputs)) else ():
        owns = [visit.varying(at).get(axis) for at, axis in link.inputs.items()]
        if any(own and own.old == 1 and visit.sizes.olds.get(own.new) == 1 for own in owns):
            for at, axis in link.inputs.items():
                if link.broadcasts and visit.is_fixed(at) and visit.dims(at)[axis] == 1:
                    constant = f"has the stored {visit.old_fact(at)!r} for a length of 1"
                    visit.follows(constant, "it is the same at every place")


def _stray_indices(visit: Visit) -> None:
    """Constant indices that pick several positions of an axis that varies."""
    node, indices = visit.node, visit.facts.get(1)
    if node.signature.qualified_name not in INDEXING or not isinstance(indices, Tensor) or 0 in (indices.dims or ()):
        return
    if not (visit.is_fixed(1) or indices.ints) or visit.varying(1):
        return  # the graph computes them from the sizes, or we have rebuilt them
    axes, known = indexed_axes(visit), visit.old_fact(1).values
    for column, axis in enumerate(axes):
        span = indices.columns[column] if indices.columns and len(axes) > 1 else indices.span
        places = set(known[column :: len(axes)] if known else span or [None])
        own, is_stated = visit.varying().get(axis), known and len(places) == 1 and None not in places
        if own and not is_stated and not all(isinstance(x, int) and is_at_an_end(x, own) for x in places):
            visit.follows(f"has stored indices into axis {axis}, whose size was {own.old}", "they name the same places")

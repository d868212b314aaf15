"""The targets of Reshape and Expand, where the old and the new shape of the input show what a constant stood for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

from shapewise.dims import Size, exact_quotient, product, symbols_of
from shapewise.rewrite.engine.building import axis_size
from shapewise.rewrite.reshaping.factors import Factor, Factors, merged
from shapewise.rewrite.reshaping.readings import Nearness, Reading
from shapewise.rewrite.reshaping.repairs import Stuck
from shapewise.rewrite.reshaping.visit import Visit


def follow_target(visit: Visit, known: Factors) -> None:
    name = visit.node.signature.qualified_name
    if name == "Reshape":
        _reshape(visit, known)
    elif name == "Expand":
        _expand(visit)
    elif name == "Resize" and "axes" not in visit.node.signature.attributes and visit.rank() > 2:
        batch = visit.varying().get(0)  # which is not resized
        _scale(visit, 3, {0: [batch]} if batch and visit.values(3)[:1] == (batch.old,) else {})


def _reshape(visit: Visit, known: Factors) -> None:
    node, varying, entries = visit.node, visit.varying(), visit.values(1)
    if not varying or not entries or None in entries:
        return
    new, result = visit.dims(), visit.flow.shape(node.outputs[0]) or ()
    axes = known.regrouped(visit.flow.dims(node.inputs[0]), new, result)
    if axes is None:
        _split(visit)
        return
    sizes = {}
    for axis, (entry, factors) in enumerate(zip(entries, axes)):
        wanted = product(each.new for each in factors)
        if entry not in (-1, wanted) and not (entry == 0 and new[axis : axis + 1] == (wanted,)):
            computed = symbols_of(entry).intersection(visit.freed)
            baked = [each for each in factors if each.varies and computed.isdisjoint(symbols_of(each.new))]
            if not baked or not computed <= symbols_of(wanted):  # the graph computes the entry, so leave it
                return
            sizes[axis] = baked
    if _may_be_windows(entries, axes, sizes):
        keep, follow = "it cuts windows of that size", "it takes the whole axis"
        visit.follows(f"has the target {list(entries)}", keep, follow)
        if visit.doubts.choices.keeps(node.name):
            return
    _scale(visit, 1, sizes)
    # onnxslim leaves a dynamic batch to the -1. Beside lengths that vary, it could no longer be shown to be the batch.
    if sizes and entries[0] == -1 and not isinstance(new[0], int) and axes[0] == [Factor(new[0], new[0])]:
        visit.restate(1, 0, new[0], axis_size(visit.editor, node.inputs[0], 0))


def _split(visit: Visit) -> None:
    """A Reshape splits a varying size. The graph must compute the parts, or leave the varying one to a -1."""
    node, varying, entries = visit.node, visit.varying(), visit.values(1)
    is_computed = entries != visit.old_fact(1).values
    if not is_computed and not (-1 in entries and len(varying) == 1 and all(x.old != 1 for x in varying.values())):
        parts = f"{visit.facts[0]!r} into {list(entries)}"
        raise Stuck(node, f"splits {parts}, and which part should vary is not clear")
    for at in _beside_minus_one(visit.dims(), entries):
        entry = int(entries[at])
        olds = {own.new: own.old for own in varying.values() if isinstance(own.old, int)}
        shares = [Reading(new // (old // entry), Nearness.ANY) for new, old in olds.items() if old % entry == 0]
        readings = [*visit.sizes.of_count(entry), *shares]
        if readings and (chosen := visit.doubts.pick(node, f"has the size {entry} beside a -1", entry, readings)):
            visit.restate(1, at, chosen.size)


def _expand(visit: Visit) -> None:
    entries = visit.values(1)
    shift = len(entries) - visit.rank()
    varying = {axis + shift: each for axis, each in visit.varying().items() if 0 <= axis + shift < len(entries)}
    _scale(visit, 1, {at: [each] for at, each in varying.items() if entries[at] == each.old != 1})


def _scale(visit: Visit, at: int, sizes: Mapping[int, Sequence[Factor]]) -> None:
    """Rescale these elements of input `at` from their factors' old sizes to the new ones."""
    editor = visit.editor
    for element, factors in sizes.items():
        old, new = merged(factors)
        rest = exact_quotient(entry := visit.values(at)[element], old)
        if rest is None or not (isinstance(old, int) or isinstance(rest, int)):
            raise Stuck(visit.node, f"has a size of {entry}, and how that follows from {old} is not clear")
        if isinstance(rest, int):
            size = editor.store(rest)
        else:
            size = editor.add("Div", editor.add("Gather", visit.inputs[at], element), int(old))
        for factor in factors:
            size = editor.add("Mul", size, visit.scalar(factor.new))
        visit.restate(at, element, rest * new, size)


def _beside_minus_one(dims: Sequence[Size], entries: Sequence[Size]) -> list[int]:
    """The positions of the target's constants whose error a -1 would absorb. Unchanged axes do not count."""
    if -1 not in entries:
        return []
    front, back = (
        len(list(takewhile(lambda pair: pair[1] in (pair[0], 0), zip(dims[::way], entries[::way])))) for way in (1, -1)
    )
    return [at for at in range(front, len(entries) - back) if isinstance(size := entries[at], int) and size > 1]


def _may_be_windows(entries: Sequence[Size], axes: Sequence[Sequence[Factor]], baked: Mapping[int, object]) -> bool:
    """Whether the target may split into windows, of which the old size had one: [1, n] twice, or a -1 that was 1."""
    whole = [axis for axis in baked if axis > 1 and len(axes[axis]) == 1 and not axes[axis - 1]]
    return len(whole) > 1 or any(entries[axis - 1] == -1 for axis in whole)

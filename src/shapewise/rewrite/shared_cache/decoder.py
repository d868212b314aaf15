"""The inputs of a decoder that sharing changes: the KV cache that grows, and the mask that gives its length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from shapewise.analysis import Roles, SizedModel, model_of
from shapewise.analysis.roles.caches import growing_axes
from shapewise.analysis.roles.record import PAST, TOTAL
from shapewise.dims import Size, Substitution, eq, le, symbols_of
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import atom_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import UsageError
from shapewise.graph.metadata import NO_PADDING
from shapewise.infer.inputs import fresh_name
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.interface import dim_protos
from shapewise.runtime.buffers import has_shared_cache

LENGTH_AXIS = 2  # of [batch, heads, length, width]


class Unshareable(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot share the KV cache: {reason}")


@dataclass(frozen=True)
class Decoder:
    model: SizedModel  # in which the mask's length is a symbol of its own
    pairs: dict[str, str]  # each past that grows by the new tokens, and its present
    mask: str
    padding: str  # the mask's value for it, as in `Roles`
    new: Size  # the number of new tokens

    @property
    def total(self) -> Size:
        """The length of the mask."""
        return (self.model.shape(self.mask) or ())[-1]

    @property
    def batch(self) -> Size:
        return (self.model.shape(next(iter(self.pairs))) or ())[0]

    def capacity(self, past: str) -> Size:
        """The size that was the past's length, and becomes its buffer's."""
        return (self.model.shape(past) or ())[LENGTH_AXIS]

    @cached_property
    def capacities(self) -> dict[str, Size]:
        """By their symbols' names."""
        return {str(size): size for size in map(self.capacity, self.pairs)}

    def depends_on_past(self, size: Size) -> bool:
        return not symbols_of(size).isdisjoint(self.capacities)

    def from_mask(self, size: Size) -> Size:
        """A size of the old model, in terms of the mask's length."""
        return Substitution(dict.fromkeys(self.capacities, self.total - self.new))(size)


def shared_already(model: SizedModel, roles: Roles) -> dict[str, str]:
    """The pairs of an earlier result, or of a graph like onnxruntime-genai's. Empty for any other model.

    There, GroupQueryAttention takes its lengths from the mask, and no other node sees a buffer or its capacity.
    """
    if has_shared_cache(model.source.proto):
        return _growing_in_place(model, roles)
    model = model.without_formula_names() if model.program.name_assumptions else model
    pairs = _growing_in_place(model, roles)
    if not pairs or any(_growth(model, *pair) is not None for pair in roles.cache.items()):
        return {}
    buffers, capacities = {*pairs, *pairs.values()}, {(model.shape(past) or ())[LENGTH_AXIS] for past in pairs}
    for node in model.program.graph.nodes:
        if node.op_type != "GroupQueryAttention" and not buffers.isdisjoint(node.reads):
            sizes = model.fact(node.outputs[0]).values if node.op_type == "Shape" else None
            if sizes is None or any(symbols_of(each) & symbols_of(size) for each in sizes for size in capacities):
                raise Unshareable(f"its kernels take their lengths from the mask, but node {node.name!r} does not")
    return pairs


def _growing_in_place(model: SizedModel, roles: Roles) -> dict[str, str]:
    """The pairs whose present is longer than the past only where that has no room."""
    pairs = {}
    for past, present in roles.cache.items():
        for capacity, length in growing_axes(model.fact(past), model.fact(present)):
            atom = atom_of(length)
            if isinstance(atom, Extreme) and atom.sign > 0 and capacity in atom.operands:
                pairs[past] = present
    return pairs


def decoder_of(model: SizedModel, original: SizedModel) -> Decoder:
    """Raises Unshareable. State that does not grow, as the keys of cross-attention, is left as it is.

    The `original` shows the mask, which no kernel of the model may read any more.
    """
    roles = original.roles
    growths = {past: new for past, present in roles.cache.items() if (new := _growth(model, past, present)) is not None}
    if not growths:
        raise Unshareable(_why_none_grows(roles))
    if len(set(growths.values())) > 1:
        raise Unshareable(f"its parts grow by different lengths: {', '.join(sorted(set(map(str, growths.values()))))}")
    pairs, new = {past: roles.cache[past] for past in growths}, next(iter(growths.values()))
    mask, padding = _mask_of(original, {(original.shape(past) or ())[LENGTH_AXIS] for past in growths}, new)
    decoder = Decoder(_with_own_length(model, mask), pairs, mask, padding, new)
    for name in (each for each in model.inputs if each not in pairs):
        if any(map(decoder.depends_on_past, decoder.model.shape(name) or ())):
            raise Unshareable(f"{name!r} is as long as the past, but does not come out again with the new tokens added")
    return decoder


def _growth(model: SizedModel, past: str, present: str) -> Size | None:
    """The number of new tokens, where the present is the whole past and those."""
    shape, changed = model.shape(past) or (), growing_axes(model.fact(past), model.fact(present))
    if len(shape) != 4 or [old for old, _ in changed] != [length := shape[LENGTH_AXIS]]:
        return None
    if str(length) not in model.symbols or shape.count(length) != 1:
        return None
    growths = (each - length for each in _equals_of(model, changed[0][1]))
    return next((new for new in growths if symbols_of(new) <= set(model.symbols) - {str(length)}), None)


def _equals_of(model: SizedModel, size: Size) -> Iterator[Size]:
    """The size, and what the model requires it to equal. Positions cut from the mask put its length into others."""
    yield size
    for relation, *alternatives in filter(None, model.clauses):
        if relation.sign == "==" and not alternatives:
            yield from (b for a, b in permutations((relation.left, relation.right)) if a == size)


def _why_none_grows(roles: Roles) -> str:
    if not roles.symbols_for(PAST):
        return "its length is fixed, or does not grow"
    return "no past is [batch, heads, length, width] and is proved to come out again whole, with the new tokens added"


def _mask_of(model: SizedModel, pasts: set[Size], new: Size) -> tuple[str, str]:
    """The mask whose last axis covers the past and the new tokens, and its value for padding."""
    roles, names = model.roles, set(map(str, pasts))

    def covers_both(length: Size) -> bool:
        if roles.symbols.get(str(length)) == TOTAL:
            return any(str(length) in used and not names.isdisjoint(used) for used in map(names_in, model.clauses))
        ties = {tie(past + new, length) for past in pasts for tie in (eq, le)} | {eq(length, x + new) for x in pasts}
        is_tied = any(not ties.isdisjoint(clause) for clause in model.clauses)
        return length not in pasts and (is_tied or not names.isdisjoint(symbols_of(length)))

    masks = [name for name in roles.masks if (shape := model.shape(name)) and covers_both(shape[-1])]
    if not masks and any(entry.key == NO_PADDING for entry in model.source.proto.metadata_props):
        raise Unshareable(
            "an earlier --no-padding freed its mask's length. Give both options the model as it was exported"
        )
    if not masks:
        raise Unshareable(
            "no input is a mask of the past and the new tokens, so nothing would say how full a buffer is."
            " Export the model with an attention mask"
        )
    for name in masks:
        if (padding := roles.masks[name]) is not None:
            return name, padding
    raise Unshareable(
        f"the graph does not show which value of {masks[0]!r} means padding, so a mask that is padded to the buffer's"
        f" length could not be told from a full one. Say so with --role {masks[0]}=mask:0, or mask:1 or mask:-inf"
    )


def _with_own_length(model: SizedModel, mask: str) -> SizedModel:
    """A mask whose length is declared as `past + seq` gets a new name for it, since that will no longer hold."""
    labels = {each.name: dim.dim_param for each in model.source.proto.graph.input for dim in dim_protos(each)[-1:]}
    length = (model.shape(mask) or ())[-1]
    if str(length) in model.symbols and labels[mask] in ("", str(length)):
        return model
    editor, total = Editor(model), fresh_name("total_sequence_length", set(model.symbols))
    for name in model.inputs:
        if (model.shape(name) or ())[-1:] == (length,):
            editor.resize(name, -1, total)
    return model_of(editor.draft())

"""The inputs of a decoder that sharing changes: the KV cache that grows, and the mask that gives its length."""

from __future__ import annotations

from dataclasses import dataclass

from shapewise.analysis import Roles, SizedModel, model_of
from shapewise.analysis.roles.caches import growing_axes
from shapewise.analysis.roles.record import PAST, TOTAL
from shapewise.dims import Size, Substitution, symbols_of
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import atom_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import UsageError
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
    padding: str | None  # the mask's value for it, as in `Roles`
    new: Size  # the number of new tokens

    @property
    def total(self) -> Size:
        """The length of the mask."""
        return (self.model.shape(self.mask) or ())[-1]

    def capacity(self, past: str) -> Size:
        """The size that was the past's length, and becomes its buffer's."""
        return (self.model.shape(past) or ())[LENGTH_AXIS]

    @property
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
    mask = _mask_of(original, {(original.shape(past) or ())[LENGTH_AXIS] for past in growths})
    pairs, new = {past: roles.cache[past] for past in growths}, next(iter(growths.values()))
    decoder = Decoder(_with_own_length(model, mask), pairs, mask, roles.masks[mask], new)
    for name in (each for each in model.inputs if each not in pairs):
        if any(map(decoder.depends_on_past, decoder.model.shape(name) or ())):
            raise Unshareable(f"{name!r} is as long as the past, but does not come out again with the new tokens added")
    return decoder


def _growth(model: SizedModel, past: str, present: str) -> Size | None:
    """The number of new tokens, where the present is the whole past and those."""
    shape, changed = model.shape(past) or (), growing_axes(model.fact(past), model.fact(present))
    if len(shape) != 4 or [old for old, _ in changed] != [length := shape[LENGTH_AXIS]]:
        return None
    new = changed[0][1] - length
    is_from_other_inputs = symbols_of(new) <= set(model.symbols) - {str(length)}
    return new if str(length) in model.symbols and shape.count(length) == 1 and is_from_other_inputs else None


def _why_none_grows(roles: Roles) -> str:
    if not roles.symbols_for(PAST):
        return "its length is fixed, or does not grow"
    return "no past is [batch, heads, length, width] and is proved to come out again whole, with the new tokens added"


def _mask_of(model: SizedModel, pasts: set[Size]) -> str:
    """The mask whose last axis covers the past and the new tokens."""
    roles, names = model.roles, set(map(str, pasts))

    def covers_both(length: Size) -> bool:
        if roles.symbols.get(str(length)) == TOTAL:
            return any(str(length) in used and not names.isdisjoint(used) for used in map(names_in, model.clauses))
        return length not in pasts and not names.isdisjoint(symbols_of(length))

    masks = [name for name in roles.masks if (shape := model.shape(name)) and covers_both(shape[-1])]
    if not masks:
        raise Unshareable(
            "no input is a mask of the past and the new tokens, so nothing would say how full a buffer is."
            " Export the model with an attention mask"
        )
    return masks[0]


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

"""Made-up inputs that cost what real ones would: valid token ids and positions, and masks with a share of padding."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import Roles, SizedModel
from shapewise.analysis.roles.inputs import table_lengths
from shapewise.analysis.roles.record import BATCH, PAST, SEQUENCE, TOTAL
from shapewise.dims import Dim
from shapewise.errors import UsageError
from shapewise.runtime.buffers import mask_of_shared_cache
from shapewise.runtime.feeds import feeds_like
from shapewise.runtime.masks import mask_of

GIVEN = "given"
_SPECIAL_IDS = 4  # a vocabulary's first ids may mean padding, which some models look for
_SMALL_VOCABULARY = 16


class Fed(NamedTuple):
    array: NDArray[Any]
    values: str  # in words, for the reader to judge
    is_guess: bool = False  # for integers and booleans of which nothing shows the purpose


def typical_inputs(
    model: SizedModel, roles: Roles, given: Mapping[str, NDArray[Any]], padding: Fraction | None, integers: int = 1
) -> dict[str, Fed]:
    """For a model without free symbols. `integers` fills the inputs whose purpose is not known."""
    facts = {name: model.fact(name) for name in model.inputs if name not in given}
    padded = {} if padding is None else _masks_to_pad(model, roles, given)
    tables, rng = table_lengths(model.narrowing.general.trace, model.inputs), np.random.default_rng(0)
    past = _tokens_so_far(model, roles)

    def typical(name: str, plain: NDArray[Any]) -> Fed:
        if facts[name].values is not None and name in model.given.inputs:
            return Fed(plain, GIVEN)
        if name in padded:
            return _padded(plain, roles.masks[name], padded[name], padding or Fraction(), on_left=past > 0)
        if name in roles.masks and roles.masks[name] is None:
            return Fed(np.ones_like(plain), "all 1", is_guess=True)
        if name in roles.masks:
            return Fed(mask_of(np.ones(plain.shape, bool), roles.masks[name], plain.dtype), "no padding")
        if name in roles.positions and plain.ndim:
            axis = _length_axis(model, roles, name)
            count = _along(np.arange(past, past + plain.shape[axis]), axis, plain.ndim)
            return Fed(np.broadcast_to(count, plain.shape).astype(plain.dtype, order="C"), f"positions from {past:,}")
        if name in tables and plain.dtype.kind in "iu":
            if name not in roles.tokens or not integers:
                return Fed(np.zeros_like(plain), "all 0")
            stop = min(tables[name], np.iinfo(plain.dtype).max)
            ids = rng.integers(_SPECIAL_IDS if stop > _SMALL_VOCABULARY else 0, max(stop, 1), plain.shape)
            return Fed(ids.astype(plain.dtype), f"random ids below {stop:,}")
        if plain.dtype.kind == "b" and plain.size == 1 and roles.symbols_for(PAST):  # it says whether to use the cache
            return Fed(np.full_like(plain, past > 0), f"all {past > 0}")
        if plain.dtype.kind in "iubO":
            return Fed(plain, f"all {plain.item(0)!r}" if plain.size else "empty", is_guess=plain.size > 0)
        return Fed(plain, "random" if plain.size else "empty")

    made = {name: typical(name, plain) for name, plain in feeds_like(facts, integers).items()}
    made |= {name: Fed(array, GIVEN) for name, array in given.items()}
    return {name: made[name] for name in model.program.graph.inputs if name in made}


def _tokens_so_far(model: SizedModel, roles: Roles) -> int:
    """The length of the KV cache. Where that is a buffer's capacity, it is the mask's length less the new tokens."""

    def sizes(role: str) -> list[int]:
        return [int(model.sizes.get(name, 0)) for name in roles.symbols_for(role)]

    if mask := mask_of_shared_cache(model):
        total = int((model.shape(mask) or ())[-1])
    elif sizes(TOTAL) and roles.cache and all(model.shape(a) == model.shape(b) for a, b in roles.cache.items()):
        total = sizes(TOTAL)[0]  # nothing grows, as in onnxruntime-genai's graphs
    else:
        return max(sizes(PAST), default=0)
    by_token = (name for name in (*roles.positions, *roles.tokens) if name in model.inputs)
    new = [int(shape[_length_axis(model, roles, name)]) for name in by_token if (shape := model.shape(name))]
    return max(total - [*new, *sizes(SEQUENCE), 1][0], 0)


def row_lengths(rows: int, length: int, padding: Fraction) -> list[int]:
    """Uneven lengths, none empty, that leave this share of the positions as padding, to the nearest position.

    A batch is padded to its longest row, so the first is full where that leaves a token for each of the others.
    """
    if not rows * length:
        return [0] * rows
    real = max(round((1 - padding) * rows * length), rows)
    if rows > 1 and real - length >= rows - 1:
        return [length, *_spread(real - length, rows - 1, length)]
    return _spread(real, rows, length)


def _spread(total: int, count: int, longest: int) -> list[int]:
    """Falling numbers from 1 to `longest` with this sum, evenly spaced and as far apart as they can be."""
    mean = Fraction(total, count)
    reach = min(mean - 1, longest - mean)
    exact = [mean + reach * Fraction(count - 1 - 2 * at, max(count - 1, 1)) for at in range(count)]
    lengths, running, placed = [], Fraction(), 0
    for each in exact:  # rounding the running sum keeps the total
        running += each
        lengths.append(int(running) - placed)
        placed = int(running)
    return lengths


def _masks_to_pad(model: SizedModel, roles: Roles, given: Mapping[str, object]) -> dict[str, int]:
    """Each mask with the axis along which it is padded. One of queries by keys, with no batch, has no rows to pad."""
    facts = model.narrowing.general.trace.facts
    shapes = {name: facts[name].dims or model.shape(name) or () for name in roles.masks if name in model.inputs}
    masks = [name for name, dims in shapes.items() if dims and not _is_square(dims)]
    if not masks:
        raise UsageError("padding needs a mask, and no input is known to be one: name it with --role NAME=mask:0")
    free = [name for name in masks if name not in given and model.fact(name).values is None]
    if not free:
        raise UsageError(f"the mask {masks[0]!r} is given, which settles the padding: leave one of the two out")
    clear = [name for name in free if roles.masks[name] is not None]
    if not clear:
        advice = f"say so with --role {free[0]}=mask:0, or mask:1"
        raise UsageError(f"the graph does not show which value of {free[0]!r} means padding: {advice}")
    return {name: _length_axis(model, roles, name) for name in clear}


def _is_square(dims: tuple[object, ...]) -> bool:
    return len(dims) == 2 and isinstance(dims[0], Dim) and dims[0] == dims[1]


def _length_axis(model: SizedModel, roles: Roles, name: str) -> int:
    """The last axis, unless the input has its sequence first and its batch last."""
    axes = [roles.symbols.get(str(size)) for size in model.narrowing.general.trace.facts[name].dims or ()]
    return 0 if axes == [SEQUENCE, BATCH] else -1


def _along(values: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    shape = [1] * rank
    shape[axis] = len(values)
    return values.reshape(shape)


def _padded(plain: NDArray[Any], value: str | None, axis: int, padding: Fraction, *, on_left: bool) -> Fed:
    """A decoder's new tokens come last, so after a past its rows are padded on the left."""
    row_axis = -1 if axis == 0 else 0
    rows, length = plain.shape[row_axis] if plain.ndim > 1 else 1, plain.shape[axis]
    lengths = row_lengths(rows, length, padding)
    places = np.arange(length)[::-1] if on_left else np.arange(length)
    is_real = _along(places, axis, plain.ndim) < _along(np.array(lengths), row_axis, plain.ndim)
    mask = mask_of(np.broadcast_to(is_real, plain.shape), value, plain.dtype)
    if not mask.size:
        return Fed(mask, "empty")
    extremes = " to ".join(f"{each:,}" for each in sorted({min(lengths), max(lengths)}))
    return Fed(mask, f"{1 - sum(lengths) / (rows * length):.0%} padding, in rows of {extremes}")

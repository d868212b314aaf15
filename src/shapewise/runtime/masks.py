"""Made-up padding: masks with padded positions, and token ids that a model takes for padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapewise.analysis import SizedModel
from shapewise.analysis.roles.masks import CARRYING, HIDING
from shapewise.analysis.roles.record import ADDITIVE, SEQUENCE
from shapewise.runtime.session import operators_in

_SHARE = 0.3  # of the positions that are padding


def is_padding(mask: NDArray[Any], value: str | None) -> NDArray[np.bool_]:
    """`value` is the one that means padding, as in `Roles.masks`."""
    return np.asarray(mask <= HIDING if value == ADDITIVE else mask == (value == "1"))


def mask_of(is_real: NDArray[np.bool_], padding: str | None, dtype: np.dtype[Any]) -> NDArray[Any]:
    if padding == ADDITIVE:
        least = np.finfo(dtype).min if dtype.kind == "f" else int(HIDING)
        return np.where(is_real, 0, least).astype(dtype, order="C")
    return np.array(~is_real if padding == "1" else is_real, dtype, order="C")


@dataclass(frozen=True)
class Padder:
    model: SizedModel
    ends_in_token: bool  # after a past, no row of a mask may end in padding

    def masks(self, name: str, feeds: Mapping[str, NDArray[Any]], rng: np.random.Generator) -> Iterator[NDArray[Any]]:
        """Values to try for a mask of the shape that it has in `feeds`, the best first."""
        plain, value = feeds[name], self.model.roles.masks[name]
        holes = self.holes(name, feeds, rng)
        if value == ADDITIVE and plain.dtype.kind == "f":
            bias = rng.standard_normal(plain.shape)  # such a mask may shift the scores of real tokens too
            yield from (np.where(holes, low, bias) for low in (np.finfo(plain.dtype).min, HIDING))
        else:
            yield mask_of(~holes, value, plain.dtype)

    def holes(self, name: str, feeds: Mapping[str, NDArray[Any]], rng: np.random.Generator) -> NDArray[np.bool_]:
        """The positions to pad: at least one, if there is room. A row's first is kept, or it would hold only noise."""
        axis = self._length_axis(name, feeds[name].ndim)
        shape = np.moveaxis(feeds[name], axis, -1).shape
        first, stop = 1, shape[-1] - self.ends_in_token
        if self.reads_masks_as_lengths:
            # Each row keeps its new tokens. For a padded one, onnxruntime 1.27 returns whatever its memory held.
            first = self._new_tokens(feeds, but_for=name) or shape[-1]
            stop = 0 if self.ends_in_token else stop
        holes = np.zeros(shape, bool)
        if (room := holes[..., first:stop]).size:
            room[...] = rng.random(room.shape) < _SHARE
            room.flat[-1] |= not room.any()
        return np.moveaxis(np.sort(holes) if self.reads_masks_as_lengths else holes, -1, axis)

    def has_room(self, name: str) -> bool:
        """Whether a mask can have more than one position."""
        dims = self.model.fact(name).dims
        return dims is None or any(size != 1 for size in dims)

    def pad_ids(self, name: str) -> list[int]:
        """The numbers that an input is tested for equality with, as where a model makes its mask from its token ids."""
        copies, found = {name}, list[int]()
        for node in self.model.program.graph.nodes:
            if node.op_type in CARRYING and node.inputs[0] in copies:
                copies.update(node.outputs)
            elif node.op_type == "Equal" and not copies.isdisjoint(node.inputs):
                others = (self.model.fact(each).values or () for each in node.inputs if each not in copies)
                found += [values[0] for values in others if len(values) == 1 and isinstance(values[0], int)]
        return list(dict.fromkeys(found))

    def _length_axis(self, name: str, rank: int) -> int:
        """The last that is not declared to be 1."""
        dims = self.model.fact(name).dims or ()
        return max((axis for axis, size in enumerate(dims) if size != 1), default=rank - 1)

    def _new_tokens(self, feeds: Mapping[str, NDArray[Any]], but_for: str) -> int | None:
        roles = self.model.roles
        for name in (name for name in self.model.inputs if name in feeds and name != but_for):
            for size, length in zip(self.model.fact(name).dims or (), feeds[name].shape):
                if roles.symbols.get(str(size)) == SEQUENCE:
                    return int(length)
        return next((feeds[name].shape[-1] for name in roles.tokens if name in feeds and feeds[name].ndim), None)

    @cached_property
    def reads_masks_as_lengths(self) -> bool:
        """Such a model takes padding only at the end of a row."""
        return any(name == "GroupQueryAttention" for _, name in operators_in(self.model.source.proto))

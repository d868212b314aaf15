"""Index maps: which elements of its inputs a node reads for each element of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shapewise.dims import Size, exact_quotient, product


class Window(NamedTuple):
    """A window along one axis."""

    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    same: bool  # padded to suit the input, whatever `before` and `after` say

    @property
    def extent(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def slack(self, size: Size) -> Size:
        """How much longer the padded input is than the window."""
        return size + (self.before + self.after - self.extent)

    def covering(self, count: Size) -> Size:
        """The length, without padding, that so many steps of the window cover."""
        return (count - 1) * self.stride + self.extent - self.before - self.after


class Link(NamedTuple):
    """An axis along which the node is independent: run on a tile of these inputs, it gives that tile of its outputs."""

    inputs: Mapping[int, int]  # the axis, by the input's place; the other inputs are read whole
    outputs: Mapping[int, int]
    stated: tuple[int, int] | None = None  # an input that holds sizes, and its element for this axis
    shifted: tuple[int, int] | None = None  # an input that counts from the tile's start, and the sign of that
    broadcasts: bool = False  # an input of size 1 along the axis serves an output of any size


class Slide(NamedTuple):
    """Position `i` of an output's axis reads the window of an input's axis that starts at `i * stride - before`."""

    output: int
    axis: int
    input: int
    input_axis: int
    window: Window


class Part(NamedTuple):
    """The middle factor of an axis of size `outer * length * inner`."""

    axis: int
    length: Size
    outer: Size = 1
    inner: Size = 1

    @property
    def is_whole(self) -> bool:
        return self.outer == 1 and self.inner == 1


@dataclass(frozen=True)
class IndexMap:
    """An axis of an input that no link or slide names is read whole, as in a reduction."""

    links: tuple[Link, ...] = ()
    slides: tuple[Slide, ...] = ()
    is_view: bool = False  # the first output has the first input's elements in their order: see `places_in_view`


def places_in_view(
    part: Part, source: Sequence[Size], view: Sequence[Size], same: Callable[[Size, Size], bool]
) -> Iterator[Part]:
    """Where a part of an axis of `source` lies in a view. Only a part of length 1 can have several places.

    Axis 0 of [5,2,3] is axis 0 of [5,3,2], and its axis 1 has no place there. `same` proves two sizes equal.
    """
    before, after = product(source[: part.axis]) * part.outer, part.inner * product(source[part.axis + 1 :])
    for axis, size in enumerate(view if 0 not in view else ()):
        outer, inner = exact_quotient(before, product(view[:axis])), exact_quotient(after, product(view[axis + 1 :]))
        if outer is not None and inner is not None and same(outer * part.length * inner, size):
            yield Part(axis, part.length, outer, inner)

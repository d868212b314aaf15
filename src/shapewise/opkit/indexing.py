"""Index maps: which elements of its inputs a node reads for each element of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from shapewise.dims import Size, equal, exact_quotient, product

Sizes: TypeAlias = Sequence[Size]
Same: TypeAlias = Callable[[Size, Size], bool | None]  # true where it proves two sizes equal
Span: TypeAlias = tuple[Size, Size]  # a start and an exclusive stop
Box: TypeAlias = Mapping[int, Span]  # a region of a tensor, by axis; the other axes are whole


class Window(NamedTuple):
    """A window along one axis."""

    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    same: bool  # SAME padding, which overrides `before` and `after`

    @property
    def extent(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def slack(self, size: Size) -> Size:
        """How much longer the padded input is than the window."""
        return size + (self.before + self.after - self.extent)

    def covering(self, count: Size) -> Size:
        """The length, without padding, that so many steps of the window cover."""
        return (count - 1) * self.stride + self.extent - self.before - self.after

    def reads(self, span: Span) -> Span:
        """What these steps of the window read. Positions outside the input are padding."""
        first, last = (span[0], span[1] - 1) if self.stride > 0 else (span[1] - 1, span[0])
        return first * self.stride - self.before, last * self.stride - self.before + self.extent

    def touching(self, span: Span) -> Span:
        """The steps of the window that overlap these positions."""
        start, stop = (each + self.before for each in span)
        return (start - self.extent) // self.stride + 1, (stop - 1) // self.stride + 1


class Link(NamedTuple):
    """An axis along which the node is independent: run on a tile of these inputs, it gives that tile of its outputs."""

    inputs: Mapping[int, int]  # the axis, by the input's place; the other inputs are read whole
    outputs: Mapping[int, int]
    stated: tuple[int, int] | None = None  # (input, element) that holds this axis's size, as in a Reshape
    shifted: tuple[int, int] | None = None  # (input, sign) of an offset that a tile's start changes
    broadcasts: bool = False  # an input of size 1 along the axis serves an output of any size


class Slide(NamedTuple):
    """Position `i` of an output's axis reads the window of an input's axis that starts at `i * stride - before`."""

    output: int
    axis: int
    input: int
    input_axis: int
    window: Window
    fill: str = "constant"  # what the padding holds, as in the modes of Pad


class Spread(NamedTuple):
    """A Slide in reverse, as in upsampling: position `i` of the input bears only on that window of the output."""

    axis: int  # of the first input, and of the only output
    window: Window
    stated: tuple[int, int] | None = None  # as in a Link


class Part(NamedTuple):
    """The middle factor of an axis of size `outer * length * inner`."""

    axis: int
    length: Size
    outer: Size = 1
    inner: Size = 1

    @property
    def axis_size(self) -> Size:
        return self.outer * self.length * self.inner

    @property
    def is_whole(self) -> bool:
        return self.outer == 1 and self.inner == 1


@dataclass(frozen=True)
class IndexMap:
    """An axis of an input that nothing here names is read whole, as in a reduction. `NodeMap` answers questions.

    A window computes the same thing at each of its positions.
    A view needs no links. Where it has some, they say which axis holds each of the input's, alone or merged.
    """

    links: tuple[Link, ...] = ()
    slides: tuple[Slide, ...] = ()
    spreads: tuple[Spread, ...] = ()
    is_view: bool = False  # the first output has the first input's elements in their order: see `overlaps`


class Overlap(NamedTuple):
    """A factor that an axis of a view has in common with the view's source."""

    source: range  # one axis, or several that the view cuts across
    axis: int
    size: Size


def overlaps(source: Sizes, view: Sizes, same: Same = equal) -> list[Overlap] | None:
    """How a view splits and merges axes: the factors of both shapes, outermost first. An axis of size 1 has none.

    [6,4] as [2,12] has the factors 2, 3 and 4. [5,2,3] as [5,3,2] has 5 from axis 0, then 3 and 2 from axes 1 and 2
    together. The shapes are taken to hold equally many elements. None where one of them runs out before the other.
    """
    pending = [(range(axis, axis + 1), size) for axis, size in enumerate(source) if size != 1]
    found: list[Overlap] = []
    for axis, size in enumerate(view):
        later = product(view[axis + 1 :])
        count = len(pending) if later == 1 else 1  # how many of the pending factors are tried as one
        while size != 1:
            run, is_last = pending[:count], count >= len(pending)
            whole = product(each for _, each in run)
            if later == 1 or (run and same(whole, size)):
                unfilled: Size | None = 1
            elif not run:
                return None
            else:
                unfilled = None if is_last else exact_quotient(size, whole)
            if unfilled is not None:  # the run lies within this axis
                found += [Overlap(axes, axis, each) for axes, each in run]
                pending, size, count = pending[count:], unfilled, 1
            elif (left_over := later if is_last else exact_quotient(whole, size)) is not None:  # this axis splits it
                axes = range(run[0][0].start, run[-1][0].stop)
                found.append(Overlap(axes, axis, size))
                pending, size = [(axes, left_over), *pending[count:]], 1
            else:
                count += 1
    return None if pending else found


def places_in_view(part: Part, source: Sizes, view: Sizes, same: Same = equal) -> Iterator[Part]:
    """Where a part of an axis of `source` lies in a view. Only a part of length 1 can have several places.

    Axis 0 of [5,2,3] is axis 0 of [5,3,2], and its axis 1 has no place there.
    """
    split = (*source[: part.axis], part.outer, part.length, part.inner, *source[part.axis + 1 :])
    if 0 in view or (found := overlaps(split, view, same)) is None:
        return
    at = part.axis + 1
    before, after = [x for x in found if x.source.stop <= at], [x for x in found if x.source.start > at]
    own = [each for each in found if at in each.source]
    if len(own) > 1 or any(len(each.source) > 1 for each in own):
        return
    first, last = before[-1].axis if before else 0, after[0].axis if after else len(view) - 1
    for axis in [own[0].axis] if own else range(first, last + 1):
        outer, inner = (product(each.size for each in side if each.axis == axis) for side in (before, after))
        if same(outer * part.length * inner, view[axis]):
            yield Part(axis, part.length, outer, inner)


def _view_groups(source: Sizes, view: Sizes, same: Same) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements in both shapes: [5,2,3] and [5,3,2] have two."""
    groups: list[tuple[range, range]] = []
    for old, axis, _ in overlaps(source, view, same) or ():
        new = range(axis, axis + 1)
        if groups and (old.start in groups[-1][0] or axis in groups[-1][1]):
            earlier_old, earlier_new = groups.pop()
            old, new = range(earlier_old.start, old.stop), range(earlier_new.start, new.stop)
        groups.append((old, new))
    return groups


def box_in_view(box: Box, source: Sizes, view: Sizes, same: Same) -> dict[int, Span]:
    """A region of `view` that holds this region of `source`: in each group of axes, its first element to its last."""
    found: dict[int, Span] = {}
    for old, new in _view_groups(source, view, same) if 0 not in (*source, *view) else ():
        if box.keys().isdisjoint(old):
            continue
        first: Size = 0
        last: Size = 0
        for axis in old:
            start, stop = box.get(axis, (0, source[axis]))
            first, last = first * source[axis] + start, last * source[axis] + stop - 1
        for axis in new:
            stride = product(view[axis + 1 : new.stop])
            found[axis] = (first // stride, last // stride + 1)
            if not same(first // stride, last // stride):
                break  # the axes after it wrap around
            first, last = first % stride, last % stride
    return found
